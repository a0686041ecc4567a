"""Gives each entity a slot, and keeps its few numbers in one table."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from offbeat.base.arrays import NEVER, Ints, Records, key_of, places_in, with_room
from offbeat.windows.variables import number_names

ENTITY = np.dtype(
    [
        ("key", np.int64),  # a hash of its name, which stands for it in training data
        ("clock", np.int64),  # newest accepted event time
        ("closed", np.int64),  # event time of its latest close
        ("unfounded", np.int64),  # 1 if that came before any reading, so that nothing bears its date out
        ("arrived", np.int64),  # arrival time of the reading that set the clock
        ("arrived_before", np.int64),  # and of the one that set it before that
        ("support", np.int64),  # how many times the clock has advanced, since it last leapt a whole window
        ("gap", np.int64),  # the longest recent advance
        ("lull", np.int64),  # the longest recent wait for one, in arrival time
        # Its latest run of times that are older than the look-back: how many, their span, and when the first arrived.
        *((f"older_{name}", np.int64) for name in ("times", "from", "until", "arrived")),
        ("early", np.int64),  # a bit for each variable, modulo 63, that may have readings dated in the future
        ("standing", np.int64),  # origin of the published forecast that is to be scored for this stride
        ("doubted", np.int64),  # event time up to which its doubted readings have been counted
        ("idle", np.int64),  # ticks of arrival time since it was last heard from
        ("waiting", np.int64),  # arrival time of the oldest change that no forecast reflects yet
        ("issued", np.int64),  # wall time of its last forecast
    ]
)
NEW_ENTITY = np.zeros((), ENTITY)
NEW_ENTITY[["clock", "closed", "arrived", "arrived_before", "standing", "doubted", "waiting", "issued"]] = NEVER


class Entities:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_key: tuple[Ints, Ints] | None = None  # sorted keys, and their slots then -1; made when needed
        self._free: list[int] = []
        self.slots: dict[str, int] = {}
        self.names: list[str] = []  # by slot; "" where free
        self._table: Records = np.zeros(0, ENTITY)

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def full(self) -> bool:
        return len(self) >= self._limit

    @property
    def table(self) -> Records:
        return self._table[: len(self.names)]

    def admit(self, names: pl.Series) -> Ints:
        """Each name's slot, adding new names in order of appearance. -1 past the limit."""
        slots = number_names(names, self.slots)
        if len(unknown := np.flatnonzero(slots < 0)):
            new = names.gather(unknown)
            self.add(new.unique(maintain_order=True)[: max(self._limit - len(self), 0)])
            slots[unknown] = number_names(new, self.slots)
        return slots

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            if not self._free:
                self._free.append(len(self.names))
                self.names.append("")
                self._table = with_room(self._table, len(self.names))
            slot = self.slots[name] = self._free.pop()
            self.names[slot], self._table[slot] = name, NEW_ENTITY
            self._table["key"][slot], self._by_key = key_of(name), None

    def find(self, keys: Ints) -> Ints:
        """Their slots, or -1."""
        if self._by_key is None:
            order = (own := self._table["key"][used := self.used()]).argsort()
            self._by_key = own[order], np.append(used[order], -1)
        return self._by_key[1].take(places_in(self._by_key[0], keys))

    def has_window(self, name: str) -> bool:
        return name in self.slots and bool(self._table["clock"][self.slots[name]] != NEVER)

    def closed(self, slot: int) -> int:
        """Returns the time of an entity's latest close, or NEVER if no reading bears that out."""
        entity = self._table[slot]
        return NEVER if entity["unfounded"] else int(entity["closed"])

    def owe_forecast(self, slot: int, arrival: int) -> None:
        """Notes a change other than a reading, if the entity has a window."""
        entity = self._table[slot]
        if entity["waiting"] == NEVER and entity["clock"] != NEVER:
            entity["waiting"] = arrival

    def mark_issued(self, slots: Ints, now: int) -> None:
        self._table["waiting"][slots], self._table["issued"][slots] = NEVER, now

    def used(self) -> Ints:
        return np.fromiter(self.slots.values(), np.int64, len(self.slots))

    def release(self, slots: Ints) -> None:
        self._table[slots], self._by_key = NEW_ENTITY, None
        for slot in slots.tolist():
            del self.slots[self.names[slot]]
            self.names[slot] = ""
            self._free.append(slot)
