"""Which entities an Engine takes next: those owed a forecast, and those whose alert rules another model judged."""

from collections.abc import Iterator

import numpy as np

from offbeat.base.arrays import NEVER, Ints
from offbeat.windows.entities import Entities
from offbeat.windows.store import WindowStore

# One pass through features and the model takes at most this much, which bounds memory and keeps it in cache.
PASS_WINDOWS = 256
PASS_CELLS = 100_000


class Agenda:
    def __init__(self, entities: Entities, store: WindowStore, min_interval: int) -> None:
        self._entities, self._store, self._min_interval = entities, store, min_interval
        self._queue: Ints = np.empty(0, np.int64)  # slots that were due when last sought, longest waiting first
        self.unjudged: Ints = np.empty(0, np.int64)

    def next_due(self, now: int) -> int | None:
        _, due = self._owed(now)
        return now if len(self.unjudged) else int(due.min()) if len(due) else None

    def take_due(self, now: int, sharing: int, *, throttle: bool) -> Ints:
        """The next slots to forecast, in a pass shared with so many Engines."""
        if not len(self._queue):
            slots, due = self._owed(now)
            slots = slots[due <= now] if throttle else slots
            self._queue = slots[np.argsort(self._entities.table["waiting"][slots], kind="stable")]
        slots, self._queue = self._split(self._queue, sharing)
        return slots

    def take_unjudged(self, sharing: int) -> Ints:
        """The same, but for those that are owed a forecast, which will be judged with it."""
        if not len(self.unjudged):
            return self.unjudged
        (slots, self.unjudged), table = self._split(self.unjudged, sharing), self._entities.table
        return slots.compress((table["clock"][slots] != NEVER) & (table["waiting"][slots] == NEVER))

    def drop_closed(self) -> None:
        self._queue = self._queue[self._entities.table["waiting"][self._queue] != NEVER]

    def passes(self, slots: Ints, sharing: int = 1) -> Iterator[slice]:
        cells, start = self._store.sizes(slots).cumsum() if len(slots) else slots, 0
        while start < len(slots):
            fitting = int(np.searchsorted(cells, cells[start] + 2 * PASS_CELLS // (sharing + 1), side="right"))
            stop = min(fitting, start + PASS_WINDOWS)
            yield slice(start, stop)
            start = stop

    def _split(self, slots: Ints, sharing: int) -> tuple[Ints, Ints]:
        count = next(self.passes(slots[:PASS_WINDOWS], sharing), slice(0)).stop
        return slots[:count], slots[count:]

    def _owed(self, now: int) -> tuple[Ints, Ints]:
        table = self._entities.table
        slots = np.flatnonzero(table["waiting"] != NEVER)
        issued = table["issued"][slots]
        return slots, np.where(issued > now, now, issued + self._min_interval)
