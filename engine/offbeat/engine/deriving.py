"""Keeps derived variables in step with their inputs, by adding changes of its own to those that readings make.

It has its own copy of the inputs, which reaches further back than the window, so that a correction near the window's
old end still finds all that it needs.
"""

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Ints, Records, joined, offsets, owners
from offbeat.engine.rounds import in_rounds
from offbeat.features.derived import derive
from offbeat.settings import Settings
from offbeat.settings.expressions import Derivation
from offbeat.windows.grid import Windows
from offbeat.windows.store import CHANGE, WindowStore
from offbeat.windows.thinning import thinned
from offbeat.windows.variables import AMOUNT, COUNTER, STATIC, Variables
from offbeat_connectors.readings import CLOSE, RETRACT, SET

QUERY_CELLS = 500_000
# A stored cell, whose `change` is -1, or a change.
_ROW = np.dtype(
    [*((name, np.int64) for name in ("owner", "time", "variable", "change", "action")), ("value", np.float64)]
)


class Deriver:
    def __init__(self, settings: Settings, variables: Variables) -> None:
        self.derivations, self._variables, self._lookback = (
            settings.derivations(),
            variables,
            settings.forecast.lookback,
        )
        self._reach = max((own.reach for own in self.derivations), default=0)
        self._names = list({name for own in self.derivations for name in (own.variable, *own.inputs)})
        most = settings.limits.entity_readings * (2 + self._reach // self._lookback)
        self.store = WindowStore(self._lookback, variables, most, 0, self._reach)

    def expand(self, changes: Records) -> Records:
        """The same CHANGE records in the same order within each entity, with derived ones among them."""
        if not self.derivations or not len(changes):
            return changes
        rounds = in_rounds(changes, changes["action"] == CLOSE)
        return joined([self._expand(own) for _, own in rounds], CHANGE)

    def preview(self, changes: Records) -> Records:
        """Returns readings that do not enter the window, with the derived values at their times. Stores nothing."""
        for derivation in self.derivations if len(changes) else ():
            inputs = self._variables.find(derivation.inputs)
            touching = np.flatnonzero(np.isin(changes["variable"], inputs) & (changes["action"] == SET))
            found = [self._previewed(derivation, changes, part) for part in self._parts(changes, touching)]
            changes = _inserted(changes, found)
        return changes

    def _parts(self, changes: Records, touching: Ints) -> list[Ints]:
        """Splits the places of some changes by entity, so that no query has many more than QUERY_CELLS."""
        if not len(touching):
            return []
        slots, owner = np.unique(changes["slot"][touching].astype(np.int64), return_inverse=True)
        part = self.store.sizes(slots).cumsum()[owner] // QUERY_CELLS
        return [touching[part == number] for number in np.unique(part)]

    def _previewed(self, derivation: Derivation, changes: Records, touching: Ints) -> tuple[Ints, Records]:
        """Returns its values at the times of some readings, each with the place of the last reading of its time."""
        given = changes.take(touching)
        slots, owner = np.unique(given["slot"].astype(np.int64), return_inverse=True)
        stored = self.store.cut(slots, np.full(len(slots), NEVER))
        rows = _merged(stored, given, owner, touching)
        newest = np.full(len(slots), NEVER)
        np.maximum.at(newest, owner, given["time"])
        read = np.isin(rows["variable"], self._variables.find(derivation.inputs))
        cells = rows.compress(read & _last_of_each(rows, "variable") & (rows["time"] <= newest[rows["owner"]]))
        last, values = derive(derivation, cells["owner"].copy(), cells, self._variables)
        after = np.maximum.reduceat(cells["change"], np.append(0, last[:-1] + 1))
        wanted = (after >= 0) & ~np.isnan(values)
        made = changes.take(after[wanted])
        made["variable"] = self._variables.find([derivation.variable])
        made["value"] = values[wanted]
        made["source"] = made["record"] = -1
        return after[wanted], made

    def _expand(self, changes: Records) -> Records:
        """Each entity has at most one close, which comes first."""
        if (closes := changes["action"] == CLOSE).any():
            self.store.write(changes.compress(closes))
        for derivation in self.derivations:
            present, inputs = ~changes["past"], self._variables.find(derivation.inputs)
            touching = np.flatnonzero(present & (np.isin(changes["variable"], inputs) | (changes["action"] == CLOSE)))
            found = [self._changes(derivation, changes, part) for part in self._parts(changes, touching)]
            changes = _inserted(changes, found)
        kept = np.isin(changes["variable"], self._variables.find(self._names)) & (changes["action"] != CLOSE)
        self.store.write(changes.compress(kept & ~changes["past"]))
        return changes

    def _changes(self, derivation: Derivation, changes: Records, touching: Ints) -> tuple[Ints, Records]:
        """Where its value is no longer what is stored; each with the place of the last change that it rests on."""
        variables, own = self._variables, changes.take(touching)
        inputs, (number,) = variables.find(derivation.inputs), variables.find([derivation.variable])
        slots, first, owner = np.unique(own["slot"].astype(np.int64), return_index=True, return_inverse=True)
        since, counters = np.full(len(slots), -NEVER), bool((variables.kind[inputs] == COUNTER).any())
        np.minimum.at(since, owner, own["time"])
        # A counter's rise rests on the readings either side of it, however far off.
        needed = np.full(len(slots), NEVER) if counters else since - derivation.reach - 1
        stored = self.store.cut(slots, needed + self._lookback + self._reach)
        rows = _merged(stored, own, owner, touching)
        ends = np.append((np.diff(rows["owner"]) != 0) | (np.diff(rows["time"]) != 0), True)
        moment = offsets(ends.astype(np.int64))[:-1]
        old, new = np.full((2, moment[-1] + 1), np.nan)
        old[moment[rows["variable"] == number]] = rows["value"][rows["variable"] == number]

        standing = ends | np.append(np.diff(rows["variable"]) != 0, True)
        read = standing & (rows["action"] == SET) & np.isin(rows["variable"], inputs)
        cells = rows.compress(read)
        cells["change"] = moment[read]
        if derivation.over:  # as the store has them, so that a span is the same however its readings were batched
            cells = thinned(cells, cells["owner"].copy(), variables.kind == AMOUNT, self._lookback)
        last, values = derive(derivation, cells["owner"].copy(), cells, variables)
        new[cells["change"][last]] = values
        if counters:
            earlier = cells.compress(
                (cells["time"] < since[cells["owner"]]) & (variables.kind[cells["variable"]] == COUNTER)
            )
            since[earlier["owner"]] = earlier["time"]

        whose, time, size = rows["owner"][ends], rows["time"][ends], len(changes) + 1
        after = np.maximum.accumulate(rows["owner"] * size + rows["change"] + 1)[ends] - whose * size - 1
        after = np.maximum(after, touching[first][whose])
        differs = (old != new) & ~(np.isnan(old) & np.isnan(new)) & (time >= since[whose])
        clock = changes["clock"][after]
        differs &= (clock != NEVER) & ((time > clock - self._lookback) | (variables.kind[number] == STATIC))
        made = changes.take(after[differs])
        made["time"], made["value"], made["variable"], made["before"] = (
            time[differs],
            new[differs],
            number,
            clock[differs],
        )
        made["action"], made["source"], made["record"] = np.where(np.isnan(new[differs]), RETRACT, SET), -1, -1
        return after[differs], made


def _merged(stored: Windows, given: Records, owner: Ints, places: Ints) -> Records:
    """Returns stored cells and CHANGE records as _ROW, ordered by owner, time, variable and place."""
    rows = np.empty(len(stored.cells) + len(given), _ROW)
    rows["owner"] = np.append(owners(np.diff(stored.start)), owner)
    rows["change"] = np.append(np.full(len(stored.cells), -1), places)
    rows["action"] = np.append(np.full(len(stored.cells), SET), given["action"])
    for column in ("time", "variable", "value"):
        rows[column] = np.append(stored.cells[column], given[column])
    rows["variable"][rows["action"] == CLOSE] = -1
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
