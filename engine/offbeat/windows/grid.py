"""Windows as plain data: each one's observed cells, in the order of its canonical pre-alignment (CPA) grid.

A window's rows are its distinct times, and its mask is true exactly at its cells. It covers
(origin - lookback, origin], and also holds each static variable's newest earlier reading.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Records, joined, offsets, owners, ranges
from offbeat_models.runtime.compiled import compiled

CELL = np.dtype([("time", np.int64), ("value", np.float64), ("variable", np.int32)])


@dataclass(frozen=True)
class Grid:
    """One window, densely."""

    times: Ints  # (rows,) microseconds, ascending
    values: Floats  # (rows, variables), 0 where unobserved
    mask: Flags  # (rows, variables)


@dataclass(frozen=True)
class Windows:
    origin: Ints  # (W,) microseconds
    start: Ints  # (W + 1,) window w owns cells[start[w]:start[w + 1]]
    cells: Records  # CELL, by window, time and variable

    def __len__(self) -> int:
        return len(self.origin)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        lengths = np.concatenate([np.diff(part.start) for part in parts])
        origin = np.concatenate([part.origin for part in parts])
        return cls(origin, offsets(lengths), joined([part.cells for part in parts], CELL))

    def take(self, chosen: Ints) -> Self:
        lengths = np.diff(self.start)[chosen]
        return type(self)(self.origin[chosen], offsets(lengths), self.cells.take(ranges(self.start[chosen], lengths)))

    def keep(self, kept: Flags) -> Self:
        """The same windows with only the flagged cells."""
        return type(self)(self.origin, offsets(kept.astype(np.int64))[self.start], self.cells.compress(kept))

    def cell_window(self) -> Ints:
        return owners(np.diff(self.start))

    def cell_row(self) -> Ints:
        """Each cell's row in its window's grid."""
        return _rows(self.start, self.cells)

    def row_starts(self) -> Self:
        """The same windows with only the first cell of each row."""
        row = self.cell_row()
        return self.keep((np.diff(row, prepend=-1) != 0) | (np.diff(self.cell_window(), prepend=-1) != 0))

    def grid(self, window: int, variables: int) -> Grid:
        own = self.take(np.array([window]))
        cells, row, times = own.cells, own.cell_row(), own.row_starts().cells["time"].copy()
        grid = Grid(times, np.zeros((len(times), variables)), np.zeros((len(times), variables), bool))
        grid.values[row, cells["variable"]] = cells["value"]
        grid.mask[row, cells["variable"]] = True
        return grid


@compiled
def _rows(start: Ints, cells: Records) -> Ints:
    rows = np.zeros(len(cells), np.int64)
    for w in range(len(start) - 1):
        for i in range(start[w] + 1, start[w + 1]):
            rows[i] = rows[i - 1] + (cells[i].time != cells[i - 1].time)
    return rows
