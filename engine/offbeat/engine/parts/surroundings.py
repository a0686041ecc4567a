"""The parts that lie outside an entity's window: its readings ahead, and its copy as another partition's neighbour."""

from collections.abc import Sequence

import numpy as np

from offbeat.base.arrays import Flags, Ints, Records, joined, key_of, offsets
from offbeat.engine.parts.part import Frozen, Joining, Leaving, Part, Stored, with_counts
from offbeat.engine.parts.readings import fill, freeze_clocks, load_clocks, stored_changes
from offbeat.engine.revisions import Revision
from offbeat.windows.ahead import AHEAD


class Ahead(Part):
    """Readings ahead. They need no slot, and age by themselves. A close only hides those that were known by then."""

    name = "ahead"
    layout = AHEAD
    outlasts = ("closed", "silent")
    levels = ("value",)

    def take(self, slot: int, until: int) -> Records:
        stores = self.stores
        rows = stores.outside.ahead.of(int(stores.entities.table["key"][slot]))
        close = stores.stays.closes.get(stores.entities.names[slot])
        # Those that a close hides go too, while it can be undone.
        closed = close.earlier if close else stores.entities.closed(slot)
        return rows.compress(rows["known"] > closed)

    def put(self, rows: Records, joining: Joining) -> None:
        stores = self.stores
        key = key_of(joining.name)
        rows = rows.compress(stores.variables.ahead[rows["variable"]])
        rows = joined([rows, stores.outside.ahead.of(key)], AHEAD)  # of two that agree, the later stays
        stores.outside.ahead.add(np.full(len(rows), key), rows)
        stores.entities.owe_forecast(joining.slot, joining.now)

    def drop(self, leaving: Leaving) -> None:
        self.stores.outside.ahead.drop(map(key_of, leaving.names))

    def age(self, now: int) -> None:
        self.stores.outside.age_ahead(self.stores.idle_ticks)

    def freeze(self, slots: Ints) -> Frozen:
        ahead = self.stores.outside.ahead
        owners = [(key, len(rows), ahead.idle[key]) for key, rows in ahead.issues.items()]
        arrays = {"ahead": joined(ahead.issues.values(), AHEAD), "ahead_owners": np.array(owners, np.int64)}
        return lambda: arrays

    def load(self, stored: Stored) -> None:
        ahead = self.stores.outside.ahead
        variables = self.stores.variables
        rows = stored.arrays["ahead"]
        valid = self.still_valid(rows, variables.names, stored.revision) & variables.ahead[rows["variable"]]
        owners = stored.arrays["ahead_owners"].reshape(-1, 3)
        for (key, count, idle), first in zip(owners.tolist(), offsets(owners[:, 1]).tolist(), strict=False):
            run = slice(first, first + count)
            if valid[run].any():
                ahead.issues[key] = rows[run].compress(valid[run])
                ahead.idle[key] = idle

    def still_valid(self, rows: Records, variables: Sequence[str], revision: Revision) -> Flags:
        valid: Flags = revision.accepts(rows, variables) | np.isnan(rows["value"])
        return valid

    def renumber(self, numbers: Ints) -> None:
        self.stores.outside.ahead.renumber(numbers)


class Copies(Part):
    """Copies of other partitions' entities. Their closes and merges reach them as rows, and they age by themselves."""

    name = "copied_cells"
    outlasts = ("closed", "merged", "silent")

    def drop(self, leaving: Leaving) -> None:
        self.stores.outside.erase_copies(leaving.names)

    def age(self, now: int) -> None:
        self.stores.outside.age_copies(self.stores.idle_ticks)

    def freeze(self, slots: Ints) -> Frozen:
        copies = self.stores.outside.copies
        clocks = freeze_clocks(copies.entities, copies.clocks, "copied_")
        frozen = copies.store.freeze(copies.entities.used())
        return lambda: clocks | with_counts(self.name, frozen.cells(), frozen.sizes)

    def load(self, stored: Stored) -> None:
        if not self.stores.settings.neighbours:
            return
        copies = self.stores.outside.copies
        variables = self.stores.variables.names
        load_clocks(copies.entities, copies.clocks, "copied_", stored, variables)
        changes = stored_changes(stored.arrays, self.name)
        fill(copies.store, changes.compress(stored.revision.accepts(changes, variables)), len(copies.entities))

    def variables_in_use(self) -> Sequence[int]:
        copies = self.stores.outside.copies
        return [*copies.store.variables_in_use().tolist(), *copies.clocks.variables_in_use()]

    def renumber(self, numbers: Ints) -> None:
        self.stores.outside.copies.store.renumber(numbers)
        self.stores.outside.copies.clocks.renumber(numbers)
