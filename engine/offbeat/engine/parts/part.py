"""The verbs that every part of an entity's state offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import GenericAlias
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.engine.parcels import BYTES, has_variables
from offbeat.engine.revisions import Revision
from offbeat.engine.stores import Stores
from offbeat.engine.writing import Writer

Ending = Literal["closed", "merged", "silent", "erased"]
Frozen = Callable[[], Mapping[str, Records | bytes]]  # gives a snapshot's arrays, on any thread


class Leaving(NamedTuple):
    names: Sequence[str]
    slots: Ints  # of those that have one. An erased name may not.
    ending: Ending
    now: int


class Joining(NamedTuple):
    """The entity that a parcel is put into."""

    name: str
    slot: int
    now: int
    newest: int  # the time of the parcel's newest reading
    reopened: bool  # and otherwise, the parcel is from a merge


class Stored(NamedTuple):
    """A snapshot in today's format. Its entities have the slots from 0 on."""

    arrays: Mapping[str, Records]
    revision: Revision


class Part(ABC):
    """A part must say how it is dropped, frozen and loaded. If it follows its entity, it has `take` and `put` too."""

    name: ClassVar[str]  # in snapshots and parcels
    layout: ClassVar[np.dtype[Any]] = BYTES  # of what `take` gives. A `variable` field is numbered again for it.
    outlasts: ClassVar[tuple[Ending, ...]] = ()  # the endings at which it is not dropped
    journalled: ClassVar[bool] = True  # false if its size may depend on more than the journal
    # Fields in the variable's unit. With none, its rows of a variable are left out when that changes its unit.
    levels: ClassVar[tuple[str, ...]] = ()
    differences: ClassVar[tuple[str, ...]] = ()

    def __init__(self, stores: Stores, writer: Writer) -> None:
        self.stores = stores
        self.writer = writer

    def take(self, slot: int, until: int) -> Records:
        """Returns one entity's state as it would be with no reading after `until`. Changes nothing."""
        return np.empty(0, self.layout)

    def put(self, rows: Records, joining: Joining) -> None:
        """Joins what `take` gave to an entity's state. Where they disagree, the entity's stands."""
        raise NotImplementedError

    @abstractmethod
    def drop(self, leaving: Leaving) -> None:
        """Forgets these entities."""

    def age(self, now: int) -> None:
        """Forgets what has grown too old. It is called at each tick, once idle entities have been dropped."""
        return

    @abstractmethod
    def freeze(self, slots: Ints) -> Frozen:
        """Fixes the state of all entities, in this order. The slow work is left to what it returns."""

    @abstractmethod
    def load(self, stored: Stored) -> None:
        """Fills an empty part from a snapshot, less what changed settings have outdated."""

    def still_valid(self, rows: Records, variables: Sequence[str], revision: Revision) -> Flags:
        """Marks the rows that changed settings leave standing. `variables` names their numbers."""
        if not has_variables(self.layout):
            return np.ones(len(rows), bool)
        valid: Flags = ~revision.outdates(variables)[rows["variable"]]
        return valid

    def convert(self, rows: Records, factors: Floats, offsets: Floats) -> Records:
        """Returns rows in other units, given each row's factor and offset."""
        differ = (factors != 1) | (offsets != 0)
        if not (self.levels or self.differences):
            return rows.compress(~differ)
        for field in self.levels:
            rows[field][differ] = (rows[field] * factors + offsets)[differ].round(10)  # as Intake rounds them
        for field in self.differences:
            rows[field] = (rows[field].T * factors).T
        return rows

    def variables_in_use(self) -> Sequence[int] | Ints:
        """Returns the numbers of the variables that must not be forgotten."""
        return ()

    def renumber(self, numbers: Ints) -> None:
        """Gives variables their new numbers, and forgets those whose number is -1."""
        return


class ByName(Part):
    """A part that is a dictionary of immutable values, by entity."""

    value_type: ClassVar[Any]

    @property
    @abstractmethod
    def values(self) -> dict[str, Any]: ...

    def drop(self, leaving: Leaving) -> None:
        for name in leaving.names:
            self.values.pop(name, None)

    def freeze(self, slots: Ints) -> Frozen:
        values = dict(self.values)
        return lambda: {self.name: msgspec.msgpack.encode(values)}

    def load(self, stored: Stored) -> None:
        self.values.update(decoded(stored.arrays[self.name], GenericAlias(dict, (str, self.value_type))))


def decoded(rows: Records, kind: Any) -> Any:
    """Returns the plain data that `parcels.encoded` was given."""
    return msgspec.msgpack.decode(rows.tobytes(), type=kind)


def with_counts(name: str, rows: Records, counts: Ints) -> dict[str, Records]:
    """Names the arrays of a part whose rows are stored entity by entity."""
    return {name: rows, f"{name}_counts": counts}


def places_of(slots: Ints) -> Ints:
    """Returns, by slot, its place among these."""
    places = np.zeros(slots.max(initial=-1) + 1, np.int64)
    places[slots] = np.arange(len(slots))
    return places
