"""Windows as they stood at one moment, copied on another thread while the store goes on changing."""

import threading

import numpy as np

from offbeat.base.arrays import Flags, Ints, Records, offsets
from offbeat.windows.grid import CELL
from offbeat_models.runtime.compiled import compiled

RUN = 128  # windows copied at a time, which is the longest that the store waits


class FrozenCells:
    def __init__(self, arena: Records, slots: Ints, starts: Ints, sizes: Ints) -> None:
        self.sizes, self._slots, self._lock = sizes, slots, threading.Lock()
        edges, self._waiting = offsets(sizes), np.zeros(slots.max(initial=-1) + 1, bool)
        self._arena, self._cells = arena, np.empty(edges[-1], CELL)
        self._moves = np.zeros((len(self._waiting), 3), np.int64)  # by slot: from where, to where, how many
        self._waiting[slots], self._moves[slots] = True, np.stack([starts, edges[:-1], sizes], axis=1)

    def keep(self, slots: Ints) -> None:
        """Call it before these slots' cells change."""
        with self._lock:
            _copy(self._arena, self._cells, self._moves, self._waiting, slots)

    def cells(self) -> Records:
        """Of each slot in turn."""
        for first in range(0, len(self._slots), RUN):
            self.keep(self._slots[first : first + RUN])
        self._arena = self._cells  # so that an arena which the store has left is freed
        return self._cells


@compiled
def _copy(arena: Records, cells: Records, moves: Ints, waiting: Flags, slots: Ints) -> None:
    for slot in slots:
        if slot < len(waiting) and waiting[slot]:
            waiting[slot], start, to = False, np.uint64(moves[slot, 0]), np.uint64(moves[slot, 1])
            for i in range(np.uint64(moves[slot, 2])):
                cells[to + i] = arena[start + i]
