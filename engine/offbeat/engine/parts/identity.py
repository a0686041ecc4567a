"""The parts that say who and where an entity is, and what has happened to its stay."""

from collections.abc import Sequence
from typing import Any

import msgspec

from offbeat.base.arrays import Ints, Records
from offbeat.engine.locations import Location
from offbeat.engine.merges import Merge, plain_id
from offbeat.engine.parcels import encoded
from offbeat.engine.parts.part import ByName, Frozen, Joining, Leaving, Part, Stored, decoded
from offbeat.engine.stays import RETRACTIONS_KEPT_FOR, Close, Reopening, Retraction


class StayStart(ByName):
    name = "began"
    value_type = int
    outlasts = ("closed",)

    @property
    def values(self) -> dict[str, Any]:
        return self.stores.stays.began

    def take(self, slot: int, until: int) -> Records:
        return encoded(self.values.get(self.stores.entities.names[slot]))

    def put(self, rows: Records, joining: Joining) -> None:
        began = decoded(rows, int)
        if joining.reopened:
            self.values[joining.name] = began
        else:
            self.stores.stays.join_stay(joining.name, began, joining.newest, joining.now)


class Place(ByName):
    name = "locations"
    value_type = Location
    outlasts = ("closed",)

    @property
    def values(self) -> dict[str, Any]:
        return self.stores.stays.locations

    def take(self, slot: int, until: int) -> Records:
        return encoded(self.values.get(self.stores.entities.names[slot]))

    def put(self, rows: Records, joining: Joining) -> None:
        self.stores.stays.locate(joining.name, decoded(rows, Location), joining.now)


class Provenance(Part):
    """The Reconciler's record: authority, visits, units and corrections. A parcel has the units in a field apart.

    A merged name keeps it too, since its later readings are reconciled before they are sent on.
    """

    name = "reconciler"
    outlasts = ("closed", "merged", "silent")  # a copy may still need it, so `age` decides

    def take(self, slot: int, until: int) -> Records:
        return encoded(self.stores.reconciler.corrections(self.stores.entities.names[slot]) or None)

    def put(self, rows: Records, joining: Joining) -> None:
        self.stores.reconciler.join_corrections(joining.name, decoded(rows, dict[str, int]))

    def drop(self, leaving: Leaving) -> None:
        self.stores.reconciler.forget(leaving.names)

    def age(self, now: int) -> None:
        stores = self.stores
        if stores.reconciler:
            stores.reconciler.keep(stores.entities.slots.keys() | stores.outside.copies.entities.slots.keys())

    def freeze(self, slots: Ints) -> Frozen:
        data = self.stores.reconciler.dump()
        return lambda: {self.name: data}

    def load(self, stored: Stored) -> None:
        self.stores.reconciler.load(stored.arrays[self.name].tobytes())


class Closes(ByName):
    """The parcels of each close that can still be undone."""

    name = "closes"
    value_type = Close
    outlasts = ("closed",)

    @property
    def values(self) -> dict[str, Any]:
        return self.stores.stays.closes

    def age(self, now: int) -> None:
        since = now - self.stores.settings.reopen_within
        _remove(self.values, [name for name, close in self.values.items() if close.arrival < since])


class Reopenings(ByName):
    name = "reopenings"
    value_type = Reopening
    outlasts = ("closed", "merged")

    @property
    def values(self) -> dict[str, Any]:
        return self.stores.stays.reopenings


class Retractions(ByName):
    name = "retractions"
    value_type = tuple[Retraction, ...]
    outlasts = ("closed", "merged")

    @property
    def values(self) -> dict[str, Any]:
        return self.stores.stays.retractions

    def age(self, now: int) -> None:
        since = now - RETRACTIONS_KEPT_FOR
        _remove(self.values, [name for name, latest in self.values.items() if latest[-1].arrival < since])


class FormerNames(ByName):
    name = "former_names"
    value_type = tuple[str, ...]
    outlasts = ("closed", "merged")

    @property
    def values(self) -> dict[str, Any]:
        return self.stores.stays.former_names

    def drop(self, leaving: Leaving) -> None:
        super().drop(leaving)
        if leaving.ending == "erased":
            erased = set(map(plain_id, leaving.names))
            for name, ids in self.values.items():
                self.values[name] = tuple(former for former in ids if former not in erased)


class MergedNames(Part):
    """Which name became which. It is kept as long as the audit is, so that erasing one name erases the other."""

    name = "merges"
    outlasts = ("closed", "merged", "silent")

    def drop(self, leaving: Leaving) -> None:
        self.stores.stays.merges.erase(set(leaving.names))

    def age(self, now: int) -> None:
        settings = self.stores.settings
        self.stores.stays.merges.age(now - settings.audit.keep, 2 * settings.limits.entities)

    def freeze(self, slots: Ints) -> Frozen:
        merges = dict(self.stores.stays.merges.by_name)
        return lambda: {self.name: msgspec.msgpack.encode(merges)}

    def load(self, stored: Stored) -> None:
        for name, merge in decoded(stored.arrays[self.name], dict[str, Merge]).items():
            self.stores.stays.merges.add(name, merge)


def _remove(values: dict[str, Any], names: Sequence[str]) -> None:
    for name in names:
        del values[name]
