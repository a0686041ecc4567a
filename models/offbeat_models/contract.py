"""What every model takes and returns. `offbeat_models.checks` holds a model to it."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from offbeat_models.ragged import pick

QUANTILES = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)


class ModelError(Exception):
    """A model cannot be built, loaded, placed on a device or trained. The message is fit to show to a user."""


@dataclass(frozen=True)
class Shape:
    """The sizes that a model takes from its data."""

    variables: int
    features: int
    leans: int
    query_features: int


@dataclass(frozen=True)
class Batch:
    """W windows as their observed cells, and Q questions about them. Nothing is padded.

    A series is one variable's cells in one window. The S series are ordered by window; the C cells by series, then
    time. Times are in look-backs, with the window's newest reading at 1. Values are standardised per variable.
    """

    span: Tensor  # (W, 2) times of each window's first and last grid row
    series_window: Tensor  # (S,)
    series_variable: Tensor  # (S,)
    series_start: Tensor  # (S + 1,) series s owns cells start[s] to start[s + 1], at least one
    features: Tensor  # (S, Shape.features)
    anchor: Tensor  # (S,) where a forecast starts from, usually the last value; standardised like the answers
    step: Tensor  # (S,) size of a typical change, in the same units
    leans: Tensor  # (S, Shape.leans) changes worth considering, such as "back to the mean", in the same units
    cell_time: Tensor  # (C,)
    cell_value: Tensor  # (C,)
    cell_row: Tensor  # (C,) the cell's row in its window's grid
    query_window: Tensor  # (Q,)
    query_variable: Tensor  # (Q,) need not have a series in that window
    query_time: Tensor  # (Q,)
    query_features: Tensor  # (Q, Shape.query_features)

    def to(self, device: torch.device) -> Self:
        return type(self)(**{field.name: getattr(self, field.name).to(device) for field in fields(self)})

    def cell_series(self) -> Tensor:
        """(C,) the series that owns each cell."""
        return torch.repeat_interleave(self.series_start.diff(), output_size=len(self.cell_time))

    def by_variable(self, per_series: Tensor, variables: int, absent: float = 0.0) -> Tensor:
        """Lays (S, ...) out as (W, variables, ...)."""
        table = per_series.new_full((len(self.span), variables, *per_series.shape[1:]), absent)
        return table.index_put((self.series_window, self.series_variable), per_series)

    def for_queries(self, table: Tensor) -> Tensor:
        """Picks (Q, width) from (W, variables, width)."""
        return pick(table.flatten(0, 1), self.query_window * table.shape[1] + self.query_variable)


class Model(nn.Module):
    """Maps a Batch to (Q, len(quantiles)) standardised values, ascending along the last axis.

    An answer depends on the weights, its own window and its own query, and on nothing else in the batch.
    `type(model)(model.shape, **model.options)` builds the same architecture. With more variables, each tensor may only
    grow at the far end of its axes, so that what was learned keeps its place.
    """

    name: ClassVar[str]

    def __init__(self, shape: Shape, options: dict[str, Any], quantiles: tuple[float, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.options = options
        self.quantiles = quantiles

    @classmethod
    def options_for(cls, sample: Batch) -> dict[str, Any]:
        """Options chosen from a sample of the training windows. Those that the user gives come first."""
        return {}
