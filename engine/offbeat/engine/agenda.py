"""Which entities an Engine takes next: those owed a forecast, and those whose alert rules another model judged."""

from collections.abc import Iterator

import numpy as np

from offbeat.base.arrays import FOREVER, NEVER, Flags, Ints, Records
from offbeat.windows.entities import Entities
from offbeat.windows.store import WindowStore
from offbeat_models.runtime.compiled import compiled

# One pass through features and the model takes at most this much, which bounds memory and keeps it in cache.
PASS_WINDOWS = 256
PASS_CELLS = 100_000


class Agenda:
    def __init__(self, entities: Entities, store: WindowStore, min_interval: int) -> None:
        self._entities, self._store, self._min_interval = entities, store, min_interval
        self._queue: Ints = np.empty(0, np.int64)  # slots that were due when last sought, longest waiting first
        self._owed: list[tuple[Ints, Ints]] = []  # the other slots that are owed a forecast, and when each is due
        self._earliest, self._latest = FOREVER, NEVER  # of those times
        self._listed = np.zeros(0, bool)  # by slot: whether it is in either
        self.unjudged: Ints = np.empty(0, np.int64)

    def note(self, slots: Ints) -> None:
        """Must be told of every slot that may have come to be owed a forecast. It never looks through them all."""
        table = self._entities.table
        if len(self._listed) < len(table):
            self._listed = np.append(self._listed, np.zeros(len(table), bool))
        if len(new := _newly_owed(slots, table, self._listed)):
            self._put_off(new, table["issued"][new] + self._min_interval)

    def next_due(self, now: int) -> int | None:
        if len(self.unjudged) or len(self._queue) or self._latest > now + self._min_interval:
            return now
        return self._earliest if self._owed else None

    def take_due(self, now: int, sharing: int, *, throttle: bool) -> Ints:
        """The next slots to forecast, in a pass shared with so many Engines."""
        limit = now + self._min_interval  # one that is due later was issued before the clock was set back
        if not len(self._queue) and self._owed and not (throttle and now < self._earliest <= self._latest <= limit):
            slots, due = self._take_owed()
            if throttle and (later := (now < due) & (due <= limit)).any():
                self._put_off(slots[later], due[later])
                slots = slots[~later]
            slots.sort()
            self._queue = slots[np.argsort(self._entities.table["waiting"][slots], kind="stable")]
        if not len(self._queue):
            return self._queue
        slots, self._queue = self._split(self._queue, sharing)
        self._listed[slots] = False
        return slots

    def take_unjudged(self, sharing: int) -> Ints:
        """The same, but for those that are owed a forecast, which will be judged with it."""
        if not len(self.unjudged):
            return self.unjudged
        (slots, self.unjudged), table = self._split(self.unjudged, sharing), self._entities.table
        return slots.compress((table["clock"][slots] != NEVER) & (table["waiting"][slots] == NEVER))

    def drop_closed(self) -> None:
        waiting, (slots, due) = self._entities.table["waiting"], self._take_owed()
        for listed in (self._queue, slots):
            self._listed[listed] = waiting[listed] != NEVER
        self._queue = self._queue[self._listed[self._queue]]
        if (kept := self._listed[slots]).any():
            self._put_off(slots[kept], due[kept])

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

    def _put_off(self, slots: Ints, due: Ints) -> None:
        self._owed.append((slots, due))
        self._earliest, self._latest = min(self._earliest, int(due.min())), max(self._latest, int(due.max()))

    def _take_owed(self) -> tuple[Ints, Ints]:
        owed = self._owed or [(self._queue[:0], self._queue[:0])]
        self._owed, self._earliest, self._latest = [], FOREVER, NEVER
        slots, due = owed[0] if len(owed) == 1 else map(np.concatenate, zip(*owed, strict=True))
        return slots, due


@compiled
def _newly_owed(slots: Ints, table: Records, listed: Flags) -> Ints:
    """Lists them."""
    new, count = np.empty(len(slots), np.int64), 0
    for slot in slots:
        if not listed[slot] and table[slot].waiting != NEVER:
            listed[slot], new[count], count = True, slot, count + 1
    return new[:count].copy()
