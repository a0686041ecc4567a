"""Keeps derived variables in step with their inputs, by adding changes of its own to those that readings make.

It has its own copy of the inputs, which reaches further back than the window, so that a correction near the window's
old end still finds all that it needs.

A value can also change because an input lapses. That value enters the window when the entity's clock passes the lapse.
The clock stands still while nothing arrives, so alert rules are also given it by the wall clock.
"""

import numpy as np

from offbeat.base.arrays import FOREVER, NEVER, Flags, Ints, Records, joined, offsets, owners
from offbeat.engine.lapses import LAPSE, Lapses
from offbeat.engine.rounds import in_rounds
from offbeat.features.derived import derive
from offbeat.settings import Settings
from offbeat.settings.expressions import Derivation
from offbeat.windows.entities import Entities
from offbeat.windows.grid import Windows
from offbeat.windows.joining import write_among
from offbeat.windows.store import CHANGE, WindowStore, as_changes
from offbeat.windows.thinning import thinned
from offbeat.windows.variables import AMOUNT, COUNTER, STATIC, Variables
from offbeat_connectors.readings import CLOSE, RETRACT, SET
from offbeat_models.runtime.compiled import compiled

QUERY_CELLS = 500_000
# A stored cell, a change, or a lapse. `change` is the place of the change that brings it, or -1 for a stored cell.
# `derived` is the value that has just been worked out for its time, or NaN.
_ROW = np.dtype(
    [
        *((name, np.int64) for name in ("owner", "time", "variable", "change", "action")),
        ("value", np.float64),
        ("derived", np.float64),
    ]
)
_NO_VARIABLE = -2  # since an input that has never been read is numbered -1
_NO_CHANGES = np.empty(0, CHANGE)


class Deriver:
    def __init__(self, settings: Settings, variables: Variables, entities: Entities) -> None:
        self.derivations = settings.derivations()
        self._variables = variables
        self._entities = entities
        self._lookback = settings.forecast.lookback
        self._reach = max((one.reach for one in self.derivations), default=0)
        self._names = list({name for one in self.derivations for name in (one.variable, *one.inputs)})
        self._lapses = {one.variable: Lapses(len(one.inputs)) for one in self.derivations}
        self.most = settings.limits.entity_readings * (2 + self._reach // self._lookback)
        self.store = WindowStore(self._lookback, variables, self.most, 0, self._reach)

    def expand(self, changes: Records, *, joining: bool = False) -> Records:
        """Returns the same CHANGE records in the same order within each entity, with derived ones among them.

        With `joining`, they are a whole window, which goes among one entity's readings.
        """
        if not self.derivations or not len(changes):
            return changes
        rounds = in_rounds(changes, changes["action"] == CLOSE)
        return joined([self._expand(part, joining) for _, part in rounds], CHANGE)

    def preview(self, changes: Records) -> Records:
        """Returns readings that do not enter the window, with the derived values at their times. Stores nothing."""
        for derivation in self.derivations if len(changes) else ():
            inputs = self._variables.find(derivation.inputs)
            touching = np.flatnonzero(np.isin(changes["variable"], inputs) & (changes["action"] == SET))
            found = [self._previewed(derivation, changes, part) for part in self._parts(changes, touching)]
            changes = _inserted(changes, found)
        return changes

    def next_lapse(self) -> int | None:
        """Returns the wall time at which `take_lapsed` next has something to give."""
        due = min((lapses.next_due() for lapses in self._lapses.values()), default=FOREVER)
        return None if due == FOREVER else due

    def take_lapsed(self, now: int) -> Records:
        """Returns CHANGE records, for alert rules only, of the values that lapses have brought by this wall time."""
        found = []
        for name, lapses in self._lapses.items():
            if lapses.next_due() <= now:
                due = lapses.take_due(now)
                changes = self._at_clocks(due["slot"])
                changes["variable"] = self._variables.find([name])
                changes["time"] = due["time"]
                changes["value"] = due["value"]
                changes["arrival"] = due["due"]
                found.append(changes)
        return self.preview(joined(found, CHANGE)) if found else _NO_CHANGES

    def resume(self) -> None:
        """Finds the lapses that are still to come, once the store has been filled from a snapshot."""
        changes = self._at_clocks(np.flatnonzero(self._entities.table["clock"] != NEVER))
        for derivation in self.derivations:
            if not derivation.over:
                for part in self._parts(changes, np.arange(len(changes))):
                    self._changes(derivation, changes, part)

    def _at_clocks(self, slots: Ints) -> Records:
        """Returns a CHANGE record of no variable for each slot, dated at its clock."""
        cells = np.zeros(len(slots), CHANGE)
        cells["time"] = self._entities.table["clock"][slots]
        cells["variable"] = _NO_VARIABLE
        return as_changes(cells, slots, cells["time"])

    def _parts(self, changes: Records, touching: Ints) -> list[Ints]:
        """Splits the places of some changes by entity, so that no query has many more than QUERY_CELLS."""
        if not len(touching):
            return []
        slots, owner = np.unique(changes["slot"][touching].astype(np.int64), return_inverse=True)
        part = self.store.sizes(slots).cumsum()[owner] // QUERY_CELLS
        return [touching[part == number] for number in np.unique(part)] if part.any() else [touching]

    def _previewed(self, derivation: Derivation, changes: Records, touching: Ints) -> tuple[Ints, Records]:
        """Returns its values at the times of some readings, each with the place of the last reading of its time."""
        given = changes.take(touching)
        slots, owner = np.unique(given["slot"].astype(np.int64), return_inverse=True)
        rows = _merged(self.store.cut(slots, np.full(len(slots), NEVER)), given, owner, touching)
        newest = np.full(len(slots), NEVER)
        np.maximum.at(newest, owner, given["time"])
        read = np.isin(rows["variable"], self._variables.find(derivation.inputs))
        cells = rows.compress(read & _last_of_each(rows, "variable") & (rows["time"] <= newest[rows["owner"]]))
        found = derive(derivation, cells["owner"].copy(), cells, self._variables)
        moment = offsets(_last_of_each(cells).astype(np.int64))[:-1]
        latest = np.full(len(cells), -1)
        np.maximum.at(latest, moment, cells["change"])
        after = latest[moment[found.cell]]
        wanted = (after >= 0) & ~found.lapse
        made = changes.take(after[wanted])
        made["variable"] = self._variables.find([derivation.variable])
        made["value"] = found.value[wanted]
        made["source"] = made["record"] = -1
        return after[wanted], made

    def _expand(self, changes: Records, joining: bool) -> Records:
        """Each entity has at most one close, which comes first."""
        if (closes := changes["action"] == CLOSE).any():
            self.store.write(changes.compress(closes))
        for derivation in self.derivations:
            touches = np.isin(changes["variable"], self._variables.find(derivation.inputs))
            touches |= changes["action"] == CLOSE
            touches |= changes["clock"] >= self._lapses[derivation.variable].first_times(changes["slot"])
            touching = np.flatnonzero(touches & ~changes["past"])
            found = [self._changes(derivation, changes, part) for part in self._parts(changes, touching)]
            changes = _inserted(changes, found)
        kept = np.isin(changes["variable"], self._variables.find(self._names)) & (changes["action"] != CLOSE)
        stored = changes.compress(kept & ~changes["past"])
        if joining:
            write_among(self.store, stored, self.most)
        else:
            self.store.write(stored)
        return changes

    def _changes(self, derivation: Derivation, changes: Records, touching: Ints) -> tuple[Ints, Records]:
        """Returns changes where its value is no longer what is stored, and notes the lapses still to come.

        With each change comes the place of the last one that it rests on.
        """
        given = changes.take(touching)
        slots, first, owner = np.unique(given["slot"].astype(np.int64), return_index=True, return_inverse=True)
        since = self._lapses[derivation.variable].first_times(slots)
        np.minimum.at(since, owner, given["time"])
        inputs = self._variables.find(derivation.inputs)
        counters = inputs[(inputs >= 0) & (self._variables.kind[inputs] == COUNTER)]
        # A lapse comes a microsecond past the reach, and a cut leaves out the time at which it begins.
        # A counter's rise rests on the readings either side of it, however far off.
        needed = np.full(len(slots), NEVER) if len(counters) else since - derivation.reach - 2
        rows = _merged(self.store.cut(slots, needed + self._lookback + self._reach), given, owner, touching)

        read = _last_of_each(rows, "variable") & (rows["action"] == SET) & np.isin(rows["variable"], inputs)
        cells = rows.compress(read)
        cells["change"] = np.flatnonzero(read)
        if derivation.over:  # as the store has them, so that a span is the same however its readings were batched
            cells = thinned(cells, cells["owner"].copy(), self._variables.kind == AMOUNT, self._lookback)
        found = derive(derivation, cells["owner"].copy(), cells, self._variables)
        rows["derived"][cells["change"][found.cell[~found.lapse]]] = found.value[~found.lapse]
        if len(counters):
            earlier = cells.compress((cells["time"] < since[cells["owner"]]) & np.isin(cells["variable"], counters))
            since[earlier["owner"]] = earlier["time"]

        coming = np.empty(0, LAPSE)
        if found.lapse.any():
            lapses = cells.take(found.cell[found.lapse])
            lapses["variable"] = _NO_VARIABLE
            lapses["time"] = found.time[found.lapse]
            lapses["derived"] = found.value[found.lapse]
            lapses["change"] = _first_to_reach(changes, slots[lapses["owner"]], lapses["time"].copy())
            passed = lapses["change"] >= 0
            rows = _in_order(joined([rows, lapses.compress(passed)], _ROW))
            heard = self._entities.table["arrived"][slots]
            np.maximum.at(heard, owner, given["arrival"])
            coming = self._scheduled(derivation, lapses.compress(~passed), slots, heard)
        self._lapses[derivation.variable].replace(slots, coming)
        return self._differences(derivation, changes, rows, since, touching[first])

    def _scheduled(self, derivation: Derivation, rows: Records, slots: Ints, heard: Ints) -> Records:
        """Returns lapses as LAPSE records. `heard` is when each owner's last reading arrived."""
        lapses = np.empty(len(rows), LAPSE)
        lapses["slot"] = slots[rows["owner"]]
        lapses["time"] = rows["time"]
        lapses["value"] = rows["derived"]
        entities = self._entities.table.take(lapses["slot"])
        # A feed that runs late is given as long to bring its next reading. One that runs fast is given no longer.
        delay = (entities["arrived"] - entities["clock"]).clip(0)
        lapses["due"] = np.minimum(rows["time"] + delay, heard[rows["owner"]] + derivation.max_age + 1)
        return lapses

    def _differences(
        self, derivation: Derivation, changes: Records, rows: Records, since: Ints, first: Ints
    ) -> tuple[Ints, Records]:
        """Compares the stored values with those worked out, from each owner's `since` and `first` change on."""
        (number,) = self._variables.find([derivation.variable])
        ends = _last_of_each(rows)
        moment = offsets(ends.astype(np.int64))[:-1]
        old, new = np.full((2, moment[-1] + 1), np.nan)
        stored = rows["variable"] == number
        old[moment[stored]] = rows["value"][stored]
        worked_out = ~np.isnan(rows["derived"])
        new[moment[worked_out]] = rows["derived"][worked_out]

        owner = rows["owner"][ends]
        time = rows["time"][ends]
        size = len(changes) + 1
        after = np.maximum.accumulate(rows["owner"] * size + rows["change"] + 1)[ends] - owner * size - 1
        after = np.maximum(after, first[owner])
        clock = changes["clock"][after]
        differs = (old != new) & ~(np.isnan(old) & np.isnan(new)) & (time >= since[owner])
        differs &= (clock != NEVER) & ((time > clock - self._lookback) | (self._variables.kind[number] == STATIC))
        chosen = np.flatnonzero(differs)
        # Retractions go first, so that a value on its way out cannot thin one that stays.
        chosen = chosen[np.argsort(~np.isnan(new[chosen]), kind="stable")]
        made = changes.take(after[chosen])
        made["time"] = time[chosen]
        made["value"] = new[chosen]
        made["variable"] = number
        made["before"] = clock[chosen]
        made["action"] = np.where(np.isnan(made["value"]), RETRACT, SET)
        made["past"] = made["remembered"] = False
        made["source"] = made["record"] = -1
        return after[chosen], made


def _merged(stored: Windows, given: Records, owner: Ints, places: Ints) -> Records:
    """Returns stored cells and CHANGE records together, as _ROW records in order."""
    rows = np.empty(len(stored.cells) + len(given), _ROW)
    rows["owner"] = np.append(owners(np.diff(stored.start)), owner)
    rows["change"] = np.append(np.full(len(stored.cells), -1), places)
    rows["action"] = np.append(np.full(len(stored.cells), SET), given["action"])
    for column in ("time", "variable", "value"):
        rows[column] = np.append(stored.cells[column], given[column])
    rows["variable"][rows["action"] == CLOSE] = _NO_VARIABLE
    rows["derived"] = np.nan
    return _in_order(rows)


def _in_order(rows: Records) -> Records:
    return rows.take(np.lexsort((rows["change"], rows["variable"], rows["time"], rows["owner"])))


def _last_of_each(rows: Records, *columns: str) -> Flags:
    """Marks the last of each run of rows that agree in owner, time and these columns."""
    last = np.zeros(len(rows), bool)
    last[-1:] = True
    for column in ("owner", "time", *columns):
        last[:-1] |= rows[column][:-1] != rows[column][1:]
    return last


def _inserted(changes: Records, found: list[tuple[Ints, Records]]) -> Records:
    """Puts each of the changes found after the change whose place is given with it."""
    if not found:
        return changes
    after = np.concatenate([np.arange(len(changes)), *(places for places, _ in found)])
    return joined([changes, *(made for _, made in found)], CHANGE).take(np.argsort(after, kind="stable"))


@compiled
def _first_to_reach(changes: Records, slots: Ints, times: Ints) -> Ints:
    """Returns the place of the first change that has each slot's clock at or past its time, or -1.

    The pairs of `slots` and `times` are in ascending order.
    """
    places = np.full(len(slots), -1)
    reached = np.zeros(len(slots) + 1, np.int64)  # at each slot's first pair, how many of its pairs have a place
    for place in range(len(changes)):
        change = changes[place]
        first = np.searchsorted(slots, change.slot)
        at = first + reached[first]
        while at < len(slots) and slots[at] == change.slot and times[at] <= change.clock:
            places[at] = place
            reached[first] += 1
            at += 1
    return places
