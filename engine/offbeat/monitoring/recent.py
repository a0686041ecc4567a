"""The latest scored forecasts, for the page to draw against what then happened. It is no part of a snapshot."""

import numpy as np

from offbeat.base.arrays import Ints, Records

KEPT = 250_000  # per Engine, which is a day of ten variables at two horizons for 500 entities
_SHOWN = ("time", "variable", "horizon", "value", "lower", "upper")
RECENT_FORECAST = np.dtype(
    list(zip(_SHOWN, (np.int64, np.int16, np.int16, np.float32, np.float32, np.float32), strict=True))
)


class RecentForecasts:
    def __init__(self) -> None:
        self._keys, self._rows, self._added = np.zeros(KEPT, np.int64), np.zeros(KEPT, RECENT_FORECAST), 0

    def add(self, keys: Ints, scored: Records) -> None:
        places = (self._added + np.arange(len(keys))) % KEPT
        self._keys[places], self._added = keys, self._added + len(keys)
        for name in _SHOWN:
            self._rows[name][places] = scored[name]

    def forget(self, keys: Ints) -> None:
        if len(keys):
            self._clear(np.flatnonzero(np.isin(self._keys[: self._added], keys)))

    def renumber(self, numbers: Ints) -> None:
        """Gives variables their new numbers, and forgets those whose number is -1."""
        used = np.flatnonzero(self._keys[: self._added])
        self._rows["variable"][used] = numbers[self._rows["variable"][used]]
        self._clear(used[self._rows["variable"][used] < 0])

    def _clear(self, places: Ints) -> None:
        self._keys[places] = 0
        self._rows[places] = 0

    def of(self, key: int) -> Records:
        return self._rows.take(np.flatnonzero(self._keys[: self._added] == key))
