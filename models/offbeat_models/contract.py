"""What every model takes and returns. `offbeat_models.checks` holds a model to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from offbeat_models.ragged import pick

QUANTILES = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Shape:
    """The sizes that a model takes from its data."""

    variables: int  # 0 for a model that takes any: `series_variable` then only tells a window's series apart
    features: int
    leans: int
    query_features: int
    query_leans: int = 0
    priors: int = 0


@dataclass(frozen=True)
class Batch:
    """W windows as their observed cells, and Q questions about them. Nothing is padded, but for a GPU.

    A series is one variable's cells in one window. The S series are ordered by window; the C cells by series, then
    time. Times are in look-backs, with the window's newest reading at 1. Values are standardised per variable or, for
    a model that is `relative`, by each series' own window.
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
    # (Q, Shape.query_leans) as `leans`, for those that depend on the query, such as "as at this time yesterday"
    query_leans: Tensor
    cell_part: Tensor  # (C,) how many of the model's finest `sub_windows` come after the cell's own
    series_prior: Tensor  # (S,) below Shape.priors: the well-known variable that it is, or 0
    row_room: int | None = None  # only where padded: more than the rows of all windows together

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in TENSORS}
        firsts = list(accumulate((len(part.span) for part in parts), initial=0))
        for name in ("series_window", "query_window"):
            joined[name] = torch.cat([getattr(part, name) + first for part, first in zip(parts, firsts, strict=False)])
        lengths = torch.cat([part.series_start.diff() for part in parts])
        return cls(**joined | {"series_start": nn.functional.pad(lengths.cumsum(0), (1, 0))}, row_room=None)

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: getattr(self, name).to(device) for name in TENSORS})

    def split(self, count: int) -> Iterator[tuple[Self, NDArray[np.int64]]]:
        """Runs of about as many windows each, with the places that their queries had. On the CPU."""
        whole = {name: getattr(self, name).numpy() for name in TENSORS}
        edges = np.arange(count + 1) * len(self.span) // count
        series_edges = np.searchsorted(whole["series_window"], edges)
        for first, last, begin, end in zip(edges, edges[1:], series_edges, series_edges[1:], strict=False):
            start = whole["series_start"][begin : end + 1]
            asked = np.flatnonzero((first <= whole["query_window"]) & (whole["query_window"] < last))
            places = {"span": slice(first, last), "cell": slice(start[0], start[-1]), "query": asked}
            part = {name: array[places.get(name.partition("_")[0], slice(begin, end))] for name, array in whole.items()}
            part |= {name: part[name] - first for name in ("series_window", "query_window")}
            part["series_start"] = start - start[0]
            yield replace(self, **{name: torch.from_numpy(array) for name, array in part.items()}), asked  # type: ignore[arg-type]

    def window_rows(self) -> Tensor:
        """(W,) the rows of each window's grid, up to its last cell."""
        last_rows = self.cell_row[self.series_start[1:] - 1]
        return last_rows.new_zeros(len(self.span)).scatter_reduce(0, self.series_window, last_rows + 1, "amax")

    def grid_rows(self, cell_window: Tensor) -> tuple[Tensor, int]:
        """(C,) each cell's row among those of all windows, and a number above them all."""
        rows = self.window_rows()
        return (rows.cumsum(0) - rows)[cell_window] + self.cell_row, self.row_room or int(rows.sum())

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


TENSORS = tuple(field.name for field in fields(Batch) if field.type is Tensor)


class ReadsSubWindows(nn.Module):
    cuts: tuple[tuple[float, int], ...]


class Model(nn.Module):
    """Maps a Batch to (Q, len(quantiles)) standardised values, ascending along the last axis.

    An answer depends on the weights, its own window and its own query, and on nothing else in the batch.
    `type(model)(model.shape, **model.options)` builds the same architecture. With more variables, each tensor may only
    grow at the far end of its axes, so that what was learned keeps its place.
    """

    name: ClassVar[str]
    # Whether, on a padded batch, no size depends on the data and nothing is read back. It can then be a CUDA graph.
    fixed_shapes = False
    # Whether it is to be trained on series scaled by their own windows, with long memory among the features and leans,
    # and asked about spans. Only `query_features` tell a span's query from an ordinary one.
    relative: ClassVar[bool] = False

    def __init__(self, shape: Shape, options: dict[str, Any], quantiles: tuple[float, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.options = options
        self.quantiles = quantiles

    def sub_windows(self) -> tuple[tuple[float, int], ...]:
        """How its windows are to be cut, for `Batch.cell_part`: as the first of its layers that has `cuts` says.

        For each level, that is the period in look-backs, and the number of sub-windows in each of the level above.
        """
        return next((layer.cuts for layer in self.modules() if isinstance(layer, ReadsSubWindows)), ())

    @classmethod
    def options_for(cls, sample: Batch) -> dict[str, Any]:
        """Options chosen from a sample of the training windows. Those that the user gives come first."""
        return {}
