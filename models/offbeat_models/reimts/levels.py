"""The sub-windows that a batch comes with, level by level, as the backbones read them.

A sub-window, or part, is a range of rows of its window's grid. Cells stay where they are, with their true times.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from offbeat_models.contract import Batch


@dataclass(frozen=True)
class Level:
    """P parts, by window and oldest first, any of which may be empty. R rows, by part and time.

    A node is one variable in one part. Queries belong to their window's newest part.
    """

    batch: Batch
    variables: int
    period: float  # in look-backs
    fan: int  # parts per part of the level above
    ends: Tensor  # (parts per window,) when each ends
    row_time: Tensor  # (R,)
    row_part: Tensor  # (R,)
    row_later: Tensor  # (R,) the `Batch.cell_part` of its cells
    cell_row: Tensor  # (C,) among all R rows
    cell_variable: Tensor  # (C,)

    @classmethod
    def whole(cls, batch: Batch, variables: int) -> Self:
        series = batch.cell_series()
        window = batch.series_window[series]
        row, rows = batch.grid_rows(window)
        used = row.new_zeros(rows).scatter(0, row, 1)
        cell_row, rows = used.cumsum(0)[row] - 1, batch.row_room or int(used.sum())
        # Rows that padding leaves over go to its window.
        row_time = batch.cell_time.new_ones(rows).scatter(0, cell_row, batch.cell_time)
        row_part = row.new_full((rows,), len(batch.span) - 1).scatter(0, cell_row, window)
        ends, later = batch.cell_time.new_ones(1), row.new_zeros(rows).scatter(0, cell_row, batch.cell_part)
        return cls(batch, variables, 1.0, 1, ends, row_time, row_part, later, cell_row, batch.series_variable[series])

    def below(self, period: float, fan: int, finest: int) -> Self:
        """The next level down, each of whose parts holds `finest` of the finest level's."""
        ends = (self.ends[:, None] - period * torch.arange(fan - 1, -1, -1, device=self.ends.device)).flatten()
        window, later = self.row_part // len(self.ends), (self.row_later // finest).clamp(max=len(ends) - 1)
        return replace(self, period=period, fan=fan, ends=ends, row_part=(window + 1) * len(ends) - 1 - later)

    @property
    def parts(self) -> int:
        return len(self.batch.span) * len(self.ends)

    @cached_property
    def row_start(self) -> Tensor:
        """(P + 1,) part p owns rows row_start[p] to row_start[p + 1]."""
        return torch.searchsorted(self.row_part, torch.arange(self.parts + 1, device=self.row_part.device))

    @cached_property
    def cell_node(self) -> Tensor:
        return self.row_part[self.cell_row] * self.variables + self.cell_variable

    @cached_property
    def query_part(self) -> Tensor:
        return (self.batch.query_window + 1) * len(self.ends) - 1

    @cached_property
    def query_node(self) -> Tensor:
        return self.query_part * self.variables + self.batch.query_variable

    def references(self, count: int) -> Tensor:
        """(parts per window, count) times spread evenly over each part, ends included."""
        return self.ends[:, None] + torch.linspace(-self.period, 0, count, device=self.ends.device)

    def dense_rows(self) -> tuple[Tensor, Tensor]:
        """(R, variables) values, 0 where unobserved, and their mask."""
        zeros, where = self.row_time.new_zeros(len(self.row_time), self.variables), (self.cell_row, self.cell_variable)
        return zeros.index_put(where, self.batch.cell_value), zeros.index_put(where, zeros.new_ones(()))


def coarsened(batch: Batch, most_rows: int) -> Batch:
    """Merges neighbouring rows of any window that has too many. Each keeps the newest time and values."""
    whole, series = Level.whole(batch, 1), batch.cell_series()
    ends = whole.row_start[whole.row_part + 1] - 1
    merging = -(-whole.row_start.diff()[whole.row_part] // most_rows)
    newest = (ends - (ends - torch.arange(len(ends), device=ends.device)) // merging * merging)[whole.cell_row]
    kept = (newest != newest.roll(-1)).index_fill(0, batch.series_start[1:] - 1, True)
    return replace(
        batch,
        series_start=torch.searchsorted(series[kept], torch.arange(len(batch.series_start), device=ends.device)),
        cell_time=whole.row_time[newest[kept]],
        cell_value=batch.cell_value[kept],
        cell_part=whole.row_later[newest[kept]],
        cell_row=(newest - whole.row_start[whole.row_part[newest]])[kept],
    )


def levels(batch: Batch, variables: int, cuts: Sequence[tuple[float, int]]) -> list[Level]:
    """The whole windows, then one level for each of the `cuts`."""
    made = [Level.whole(batch, variables)]
    for place, (period, fan) in enumerate(cuts):
        made.append(made[-1].below(period, fan, math.prod(count for _, count in cuts[place + 1 :])))
    return made


def cuts_for(periods: Sequence[float]) -> tuple[tuple[float, int], ...]:
    """Each of the descending `periods`, with how many of it cover the one before."""
    return tuple((period, math.ceil(above / period - 1e-6)) for above, period in pairwise([1.0, *periods]))
