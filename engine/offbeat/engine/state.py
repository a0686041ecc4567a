"""What happens to all of an entity's state at once. Each operation is a loop over `PARTS`."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl
from msgspec.structs import replace

from offbeat.base.arrays import NEVER, Floats, Ints, Records
from offbeat.engine.parcels import BYTES, Parcel, has_variables
from offbeat.engine.parts import PARTS
from offbeat.engine.parts.part import Ending, Frozen, Joining, Leaving, Part, Stored
from offbeat.engine.parts.readings import Cells, Clock, Window, retract_invalid
from offbeat.engine.revisions import Revision, with_derived
from offbeat.engine.stays import Retraction
from offbeat.engine.stores import Stores
from offbeat.engine.writing import Writer
from offbeat.windows.grid import CELL
from offbeat.windows.joining import among
from offbeat.windows.store import as_changes
from offbeat.windows.variables import number_names, renumbered

PIECE_BYTES = 2**18


class EntityState:
    def __init__(self, stores: Stores, writer: Writer) -> None:
        self._stores = stores
        self._writer = writer
        self.parts = [kind(stores, writer) for kind in PARTS]
        # The lasting parts are those that an entity has even while it is closed.
        self._lasting = [part for part in self.parts if "closed" in part.outlasts and not isinstance(part, Clock)]
        self._of_a_stay = [part for part in self.parts if part not in self._lasting]

    def take(self, slot: int, until: int) -> Parcel:
        """Returns a copy of an entity's state, with no reading after `until`."""
        stores = self._stores
        self._writer.score()
        newest = min(int(stores.entities.table["clock"][slot]), until)
        units = stores.reconciler.stated_units(stores.entities.names[slot])
        rows = {part.name: part.take(slot, until) for part in self.parts}
        return Parcel.of(newest, stores.variables.names, units, rows)

    def put_lasting(self, parcel: Parcel, slot: int, now: int, *, reopened: bool = False) -> None:
        """Gives an entity the parts of a parcel that it has even while it is closed, such as its place."""
        self._put(self._lasting, parcel, slot, now, reopened)

    def put_stay(self, parcel: Parcel, slot: int, now: int, *, reopened: bool = False) -> None:
        """Gives an entity the rest of a parcel, unless all of its readings precede the entity's close."""
        if parcel.newest > self._stores.entities.closed(slot):
            self._put(self._of_a_stay, parcel, slot, now, reopened)

    def drop(self, names: Sequence[str], ending: Ending, now: int) -> None:
        stores = self._stores
        slots = number_names(names, stores.entities.slots)
        slots = slots[slots >= 0]
        # The window ends as it does at a close, so that what can be scored is, and the Learner is told.
        if ending != "closed":
            verdict = stores.clocks.forget(slots)
            if ending == "erased":  # a dead letter would name the entity again
                verdict.accepted = len(verdict.rejected)
                verdict.rejected = []
            self._writer.enact(verdict, moved_at=None if ending == "silent" else now)
        self._writer.score()
        for part in reversed(self.parts):
            if ending not in part.outlasts:
                part.drop(Leaving(names, slots, ending, now))

    def age(self, now: int) -> None:
        for part in reversed(self.parts):
            part.age(now)

    def freeze(self) -> Frozen:
        slots = self._stores.entities.used()
        frozen = [part.freeze(slots) for part in self.parts]
        return lambda: {name: array for arrays in frozen for name, array in arrays().items()}

    def load(self, stored: Stored) -> None:
        for part in self.parts:
            part.load(stored)
        retract_invalid(self._stores, self._writer, stored)
        if stored.revision.changed:
            closes = self._stores.stays.closes
            for name, close in closes.items():
                closes[name] = replace(
                    close, parcels=tuple(self._revised(one, stored.revision) for one in close.parcels)
                )

    def forget_unused_variables(self) -> Ints:
        """Returns each variable's new number, or -1."""
        in_use = [np.array(part.variables_in_use(), np.int64) for part in self.parts]
        used = np.unique(np.concatenate(in_use))
        self._stores.collector.sensors.end_all_but(used)  # while their variables still have names
        numbers = self._stores.variables.keep(used)
        for part in self.parts:
            part.renumber(numbers)
        return numbers

    # Parcels

    def only_stay(self, parcel: Parcel) -> Parcel:
        """Returns the parcel without what `put_lasting` uses."""
        names = {part.name for part in self._of_a_stay}
        return replace(parcel, parts={name: data for name, data in parcel.parts.items() if name in names})

    def without(self, parcel: Parcel, retractions: Iterable[Retraction]) -> Parcel:
        """Returns the parcel without these readings, or any value that was derived at their times."""
        variables = self._stores.variables
        derived = {variables.names[number] for number in np.flatnonzero(variables.derived)}
        gone = [
            (retraction.time, 0.0, number)
            for retraction in retractions
            for number, name in enumerate(parcel.variables)
            if name == retraction.variable or name in derived
        ]
        if not gone:
            return parcel
        rows = self._rows(parcel)
        newest = parcel.newest
        for part in self.parts:
            if isinstance(part, Cells):
                retracted = among(rows[part.name], np.array(gone, CELL))
                newest_went = (rows[part.name]["time"][retracted] == parcel.newest).any()
                rows[part.name] = rows[part.name].compress(~retracted)
                if isinstance(part, Window) and newest_went:
                    newest = int(rows[part.name]["time"].max(initial=NEVER))
        return Parcel.of(newest, parcel.variables, parcel.units, rows)

    def pieces(self, parcel: Parcel) -> Iterator[Parcel]:
        """Splits a parcel into ones that each fit in a journal record. Put in order, they do what the whole would.

        Repeats are told by their position, so the number of pieces must depend on the journal alone. Parts that may
        depend on more share the room of one extra piece, and their oldest rows stay behind if they do not fit.
        """
        rows = self._rows(parcel)
        piece: dict[str, Records] = {}
        for part in (part for part in self.parts if part.journalled):
            count = PIECE_BYTES // part.layout.itemsize if part.layout != BYTES else max(len(rows[part.name]), 1)
            for first in range(0, len(rows[part.name]), count):
                run = rows[part.name][first : first + count]
                if piece and (first or sum(one.nbytes for one in piece.values()) + run.nbytes > PIECE_BYTES):
                    yield Parcel.of(parcel.newest, parcel.variables, parcel.units, piece)
                    piece = {}
                piece[part.name] = run
        room = PIECE_BYTES
        for part in sorted((part for part in self.parts if not part.journalled), key=lambda one: rows[one.name].nbytes):
            left_behind = max(len(rows[part.name]) - room // part.layout.itemsize, 0)
            piece[part.name] = rows[part.name][left_behind:]
            room -= piece[part.name].nbytes
        yield Parcel.of(parcel.newest, parcel.variables, parcel.units, piece)

    def _rows(self, parcel: Parcel) -> dict[str, Records]:
        return {part.name: parcel.rows(part.name, part.layout) for part in self.parts}

    def _revised(self, parcel: Parcel, revision: Revision) -> Parcel:
        rows = self._rows(parcel)
        for part in self.parts:
            rows[part.name] = rows[part.name].compress(part.still_valid(rows[part.name], parcel.variables, revision))
        return Parcel.of(parcel.newest, parcel.variables, parcel.units, rows)

    def _put(self, parts: Sequence[Part], parcel: Parcel, slot: int, now: int, reopened: bool) -> None:
        stores = self._stores
        self._writer.score()
        joining = Joining(stores.entities.names[slot], slot, now, parcel.newest, reopened)
        factors, offsets = self._conversions(parcel, joining.name)
        numbers = stores.variables.admit(pl.Series(parcel.variables, dtype=pl.String))
        for part in parts:
            rows = parcel.rows(part.name, part.layout)
            if has_variables(part.layout):
                inconvertible = np.isnan(factors[rows["variable"]])
                if isinstance(part, Window):
                    self._reject_for_unit(renumbered(rows.compress(inconvertible), numbers), slot)
                rows = rows.compress(~inconvertible & (numbers[rows["variable"]] >= 0))
                factor = factors[rows["variable"]]
                offset = offsets[rows["variable"]]
                rows["variable"] = numbers[rows["variable"]]
                rows = part.convert(rows, factor, offset)
            if len(rows):
                part.put(rows, joining)

    def _conversions(self, parcel: Parcel, name: str) -> tuple[Floats, Floats]:
        """Returns the factor and offset that take each of a parcel's variables to an entity's unit; NaN if none does.

        Nothing takes a derived value there, if its inputs are in other units.
        """
        differing = self._stores.reconciler.join_units(name, parcel.units)
        affected = with_derived(self._stores.settings, differing)
        factors = np.ones(len(parcel.variables))
        offsets = np.zeros(len(parcel.variables))
        for place, variable in enumerate(parcel.variables):
            if variable in affected:
                factors[place], offsets[place] = differing.get(variable) or (np.nan, 0.0)
        return factors, offsets

    def _reject_for_unit(self, cells: Records, slot: int) -> None:
        cells = cells.compress(~self._stores.variables.derived[cells["variable"]])
        if len(cells):
            self._writer.reject(as_changes(cells, slot), ["bad_unit"] * len(cells))
