"""Windows as plain data: each one's observed cells, in the order of its canonical pre-alignment (CPA) grid.

A window's rows are its distinct times, and its mask is true exactly at its cells. It covers
(origin - lookback, origin], and also holds each static variable's newest earlier reading.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Ragged, Records, joined, offsets, owners, ranges
from offbeat.windows.summary import SUMMARY
from offbeat_models.runtime.compiled import compiled

CELL = np.dtype([("time", np.int64), ("value", np.float64), ("variable", np.int32)])
# What may be known of a window from outside it: readings ahead, its neighbours, and its entity's constants.
GUIDANCE, NEARBY, CONSTANTS = "guidance", "nearby", "constants"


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
    memory: Records = field(default_factory=lambda: np.empty(0, SUMMARY))  # of what came before, by window
    memory_start: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # (W + 1,)
    outside: Mapping[str, Ragged] = field(default_factory=dict)  # a run per window, of those that the settings use

    def __post_init__(self) -> None:
        if not len(self.memory_start):
            object.__setattr__(self, "memory_start", np.zeros_like(self.start))

    def __len__(self) -> int:
        return len(self.origin)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        origin = np.concatenate([part.origin for part in parts])
        start = offsets(np.concatenate([np.diff(part.start) for part in parts]))
        memory_start = offsets(np.concatenate([np.diff(part.memory_start) for part in parts]))
        cells, memory = joined([part.cells for part in parts], CELL), joined([part.memory for part in parts], SUMMARY)
        outside = {name: Ragged.concat([part.outside[name] for part in parts]) for name in parts[0].outside}
        return cls(origin, start, cells, memory, memory_start, outside)

    def take(self, chosen: Ints) -> Self:
        lengths, rows = np.diff(self.start)[chosen], np.diff(self.memory_start)[chosen]
        cells = self.cells.take(ranges(self.start[chosen], lengths))
        memory = self.memory.take(ranges(self.memory_start[chosen], rows))
        outside = {name: runs.take(chosen) for name, runs in self.outside.items()}
        return type(self)(self.origin[chosen], offsets(lengths), cells, memory, offsets(rows), outside)

    def keep(self, kept: Flags) -> Self:
        """The same windows with only the flagged cells."""
        return replace(self, start=offsets(kept.astype(np.int64))[self.start], cells=self.cells.compress(kept))

    def without_memory(self, chosen: Flags) -> Self:
        rows = np.diff(self.memory_start)
        return replace(self, memory=self.memory.compress(~chosen.repeat(rows)), memory_start=offsets(rows * ~chosen))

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
