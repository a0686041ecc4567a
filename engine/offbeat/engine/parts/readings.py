"""The parts that hold an entity's readings: its clock, window, long memory, and the inputs of derived variables."""

from collections.abc import Mapping, Sequence

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Floats, Ints, Records, joined, owners
from offbeat.engine.parcels import encoded
from offbeat.engine.parts.part import Frozen, Joining, Leaving, Part, Stored, decoded, places_of, with_counts
from offbeat.engine.revisions import Revision
from offbeat.engine.stores import Stores
from offbeat.engine.writing import Writer
from offbeat.windows.clocks import ROW, Clocks, Row, Verdict
from offbeat.windows.entities import Entities
from offbeat.windows.grid import CELL
from offbeat.windows.joining import among, write_among
from offbeat.windows.memory import MEMORY, converted
from offbeat.windows.store import CHANGE, WindowStore, as_changes
from offbeat.windows.variables import STATIC
from offbeat_connectors.readings import RETRACT, SET

_HABITS = ("arrived", "arrived_before", "support", "gap", "lull", "doubted")  # of ENTITY


class Clock(Part):
    """The entity's slot and its row of ENTITY, with the readings that are held. Those are refused when a stay ends."""

    name = "entities"
    layout = np.dtype([(field, np.int64) for field in _HABITS])
    outlasts = ("closed", "merged")  # the clock rules stop the clock, and the name is still known

    def take(self, slot: int, until: int) -> Records:
        entity = self.stores.entities.table[slot]
        return np.array([tuple(entity[field] for field in _HABITS)] if entity["clock"] != NEVER else [], self.layout)

    def put(self, rows: Records, joining: Joining) -> None:
        entity = self.stores.entities.table[joining.slot]
        if joining.newest > entity["clock"] or not entity["support"]:
            entity["clock"] = joining.newest
            for field in _HABITS:
                entity[field] = rows[field][0]

    def drop(self, leaving: Leaving) -> None:
        self.stores.entities.release(leaving.slots)

    def freeze(self, slots: Ints) -> Frozen:
        arrays = freeze_clocks(self.stores.entities, self.stores.clocks, "")
        return lambda: arrays

    def load(self, stored: Stored) -> None:
        load_clocks(self.stores.entities, self.stores.clocks, "", stored, self.stores.variables.names)

    def variables_in_use(self) -> Sequence[int]:
        return self.stores.clocks.variables_in_use()

    def renumber(self, numbers: Ints) -> None:
        self.stores.clocks.renumber(numbers)


class Memory(Part):
    name = "memory"
    layout = MEMORY

    def take(self, slot: int, until: int) -> Records:
        return self.stores.store.memory.dump(np.array([slot]))[0]

    def put(self, rows: Records, joining: Joining) -> None:
        self.stores.store.memory.put(joining.slot, rows)

    def drop(self, leaving: Leaving) -> None:
        self.stores.store.memory.drop(leaving.slots)

    def freeze(self, slots: Ints) -> Frozen:
        arrays = with_counts(self.name, *self.stores.store.memory.dump(slots))
        return lambda: arrays

    def load(self, stored: Stored) -> None:
        if not self.stores.settings.forecast.remembered:
            return
        memory = self.stores.store.memory
        names = self.stores.variables.names
        revision = stored.revision
        memory.load(stored.arrays["memory"], stored.arrays["memory_counts"])
        if revision.changed:
            memory.renumber(np.where(revision.redefines(names), -1, np.arange(len(names))))
            memory.recheck(np.flatnonzero(revision.outdates(names)), lambda cells: revision.accepts(cells, names))

    def convert(self, rows: Records, factors: Floats, offsets: Floats) -> Records:
        for place in np.unique(rows["variable"], return_index=True)[1]:
            variable = int(rows["variable"][place])
            if factors[place] != 1 or offsets[place]:
                is_angle = bool(self.stores.variables.turn[variable])
                rows = converted(rows, variable, factors[place], offsets[place], is_angle=is_angle)
        return rows


class Cells(Part):
    """A part that is a WindowStore."""

    layout = CELL
    levels = ("value",)

    @property
    def store(self) -> WindowStore:
        return self.stores.store

    def take(self, slot: int, until: int) -> Records:
        cells = self.store.cells_of(slot)
        return cells.compress(cells["time"] <= until)

    def drop(self, leaving: Leaving) -> None:
        self.store.clear(leaving.slots)

    def freeze(self, slots: Ints) -> Frozen:
        frozen = self.store.freeze(slots)
        return lambda: with_counts(self.name, frozen.cells(), frozen.sizes)

    def still_valid(self, rows: Records, variables: Sequence[str], revision: Revision) -> Flags:
        derived = np.isin(variables, revision.derived_then) & revision.outdates(variables)
        valid: Flags = revision.accepts(rows, variables) & ~derived[rows["variable"]]
        return valid

    def variables_in_use(self) -> Ints:
        return self.store.variables_in_use()

    def renumber(self, numbers: Ints) -> None:
        self.store.renumber(numbers)  # and its long memory

    def _new_cells(self, cells: Records, slot: int) -> Records:
        """Returns those that come after the entity's close, and whose time and variable it has no reading of."""
        after_close = cells["time"] > self.stores.entities.closed(slot)
        return cells.compress(after_close & ~among(cells, self.store.cells_of(slot)))

    def _stored_changes(self, stored: Stored) -> Records:
        """Returns the changes that fill the store, with no derived values if those must be worked out again."""
        changes = stored_changes(stored.arrays, self.name)
        if stored.revision.derivations_changed:
            derived = self.stores.variables.find(stored.revision.derived_then)
            changes = changes.compress(~np.isin(changes["variable"], derived))
        return changes


class Inputs(Cells):
    """The Deriver's copy of its inputs. Its lapses are worked out from these, so they need not be kept apart."""

    name = "inputs"

    @property
    def store(self) -> WindowStore:
        return self.stores.deriver.store

    def take(self, slot: int, until: int) -> Records:
        cells = super().take(slot, until)
        return cells.compress(~self.stores.variables.derived[cells["variable"]])

    def put(self, rows: Records, joining: Joining) -> None:
        changes = as_changes(self._new_cells(rows, joining.slot), joining.slot)
        write_among(self.store, changes, self.stores.deriver.most)

    def load(self, stored: Stored) -> None:
        fill(self.store, self._stored_changes(stored), len(self.stores.entities))


class Window(Cells):
    name = "cells"

    def put(self, rows: Records, joining: Joining) -> None:
        stores = self.stores
        clock = int(stores.entities.table["clock"][joining.slot])
        cells = self._new_cells(rows, joining.slot)
        too_old = cells["time"] <= clock - stores.settings.forecast.lookback
        too_old &= stores.variables.kind[cells["variable"]] != STATIC
        if clock == joining.newest:  # they were waiting to leave at the clock's next advance, and still are
            waiting = as_changes(cells.compress(too_old), joining.slot)
            write_among(self.store, waiting, stores.settings.limits.entity_readings)
            cells = cells.compress(~too_old)
            too_old = too_old.compress(~too_old)
        changes = as_changes(cells, joining.slot, clock)
        changes["past"] = too_old
        changes["remembered"] = too_old
        derived_again = stores.variables.derived[cells["variable"]] & ~too_old
        stores.entities.owe_forecast(joining.slot, joining.now)
        self.writer.enact(Verdict(changes.compress(~derived_again)), moved_at=joining.now, joining=True)

    def load(self, stored: Stored) -> None:
        stores = self.stores
        revision = stored.revision
        changes = self._stored_changes(stored)
        if revision.changed or revision.derivations_changed:  # those that are too old now must go
            changes["clock"] = stores.entities.table["clock"][changes["slot"]]
            changes["before"] = changes["clock"] + 1
            changes = changes.compress(revision.accepts(changes, stores.variables.names))
        if revision.derivations_changed:
            changes = stores.deriver.expand(changes)
        fill(self.store, changes, len(stores.entities))
        stores.deriver.resume()


def retract_invalid(stores: Stores, writer: Writer, stored: Stored) -> None:
    """Retracts the stored readings that changed settings refuse, so that derived values and alerts follow."""
    if not stored.revision.changed:
        return
    found = []
    for name in (Inputs.name, Window.name):
        changes = stored_changes(stored.arrays, name)
        found.append(changes.compress(~stored.revision.accepts(changes, stores.variables.names)))
    changes = joined(found, CHANGE)
    changes = changes.take(np.unique(changes[["slot", "time", "variable"]], return_index=True)[1])
    changes["action"] = RETRACT
    changes["clock"] = stores.entities.table["clock"][changes["slot"]]
    changes["before"] = changes["clock"]
    changes["arrival"] = stores.entities.table["arrived"][changes["slot"]]
    for slot in np.unique(changes["slot"]).tolist():
        stores.entities.owe_forecast(slot, stores.entities.table["arrived"][slot])
    writer.enact(Verdict(changes))


def stored_changes(arrays: Mapping[str, Records], name: str) -> Records:
    return as_changes(arrays[name], owners(arrays[f"{name}_counts"]))


def fill(store: WindowStore, changes: Records, slots: int) -> None:
    store.reserve(np.bincount(changes["slot"], minlength=slots))
    store.write(changes)


def freeze_clocks(entities: Entities, clocks: Clocks, prefix: str) -> dict[str, Records]:
    slots = entities.used()
    places = places_of(slots)
    held = np.array([row for rows in clocks.held.values() for row in rows], ROW)
    older = clocks.older.copy()
    for rows in (held, older):
        rows["slot"] = places[rows["slot"]]
    arrays = {
        "names": encoded(list(entities.slots)),
        "entities": entities.table.take(slots),
        "held": held,
        "older": older,
    }
    return {prefix + name: array for name, array in arrays.items()}


def load_clocks(entities: Entities, clocks: Clocks, prefix: str, stored: Stored, variables: Sequence[str]) -> None:
    arrays = stored.arrays
    entities.add(decoded(arrays[f"{prefix}names"], list[str]))
    table = entities.table
    table[:] = arrays[f"{prefix}entities"]
    table["issued"] = NEVER  # it was another host's clock
    table["idle"] = table["idle"] * stored.revision.lookback_ratio  # a tick's length follows the look-back

    def still_valid(rows: Records) -> Records:
        return rows.compress(stored.revision.accepts(rows, variables) | (rows["action"] != SET))

    clocks.older = still_valid(arrays[f"{prefix}older"])
    for row in still_valid(arrays[f"{prefix}held"]).tolist():
        clocks.hold(Row(*row))
