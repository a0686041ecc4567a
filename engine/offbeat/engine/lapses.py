"""The values that derived variables will take when an input lapses, unless it is read again first."""

import numpy as np

from offbeat.base.arrays import FOREVER, Ints, Records

# `time` is on the entity's clock. `due` is on the wall clock, and is FOREVER once alert rules have been given it.
LAPSE = np.dtype([("slot", np.int64), ("time", np.int64), ("due", np.int64), ("value", np.float64)])
_NONE = np.array((0, FOREVER, FOREVER, 0.0), LAPSE)


class Lapses:
    """Those of one derived variable. An entity has at most one for each input."""

    def __init__(self, inputs: int) -> None:
        self._table: Records = np.empty((0, inputs), LAPSE)  # a row for each slot, soonest first
        self._next_due: int | None = FOREVER  # None until it is worked out again

    def first_times(self, slots: Ints) -> Ints:
        """Returns the time of each slot's first lapse, or FOREVER."""
        if (missing := slots.max(initial=-1) + 1 - len(self._table)) > 0:
            more = np.full((max(missing, len(self._table)), self._table.shape[1]), _NONE)
            self._table = np.concatenate([self._table, more])
        times: Ints = self._table["time"][slots, 0]
        return times

    def replace(self, slots: Ints, lapses: Records) -> None:
        """Gives these slots the `lapses`, which are in order of slot and time, in place of any that they had."""
        had = slots[self.first_times(slots) != FOREVER]
        if len(had) or len(lapses):
            self._table[had] = _NONE
            place = np.arange(len(lapses)) - np.searchsorted(lapses["slot"], lapses["slot"])
            self._table[lapses["slot"], place] = lapses
            self._next_due = None

    def next_due(self) -> int:
        """Returns the wall time at which one is next due, or FOREVER."""
        if self._next_due is None:
            self._next_due = int(self._table["due"].min())
        return self._next_due

    def take_due(self, now: int) -> Records:
        """Returns those that have come due since the last call."""
        due = self._table["due"] <= now
        taken: Records = self._table[due]
        self._table["due"][due] = FOREVER
        self._next_due = None
        return taken
