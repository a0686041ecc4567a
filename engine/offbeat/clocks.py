"""Decides which readings an entity's clock accepts, so that no single wrong timestamp can empty or block a window.

A reading within a look-back of the clock is accepted. One further off is held:

- ahead, until a second time confirms the jump (or at once, if as much wall time has really passed);
- behind, until enough consistent times outvote the clock, which resets the entity.

Held readings are rejected as soon as the feed carries on from its clock. Ordinary readings take a compiled loop;
from an entity's first unusual one, the rest of its batch is judged in Python by the full rules.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from offbeat.arrays import NEVER, Flags, Ints, Records, joined
from offbeat.entities import Entities
from offbeat.store import CHANGE
from offbeat.variables import STATIC, Variables
from offbeat_connectors.readings import CLOSE, RETRACT, SET
from offbeat_models.compiled import compiled

RESET_RUN = 8  # distinct older times that outvote any clock; a younger clock needs one more than its own
MAX_HELD = 100_000  # readings, over all entities
FOREVER = -NEVER


class Row(NamedTuple):
    slot: int
    time: int
    variable: int
    value: float
    action: int
    arrival: int
    source: int
    record: int


ROW = np.dtype([(name, np.float64 if name == "value" else np.int64) for name in Row._fields])


@dataclass
class Verdict:
    """Of the rows given, and of rows held earlier that these decided."""

    changes: Records = field(default_factory=lambda: np.empty(0, CHANGE))  # in order within each entity
    accepted: int = 0
    rejected: list[tuple[Row, str]] = field(default_factory=list)
    resets: int = 0


class Clocks:
    def __init__(self, lookback: int, entities: Entities, variables: Variables) -> None:
        self._lookback = lookback
        self._entities = entities
        self._variables = variables
        self.held: dict[int, list[Row]] = {}
        self.held_count = 0
        self._verdict = Verdict()
        self._changes: list[tuple[int | float, ...]] = []

    def judge(self, rows: Records) -> Verdict:
        unusual = np.zeros(len(self._entities.table), bool)
        unusual[list(self.held)] = True
        changes, left = _accept_ordinary(
            rows, self._entities.table, unusual, self._lookback, np.empty(len(rows), CHANGE)
        )
        for row in rows.compress(left).tolist():
            self._judge(Row(*row))
        return self._conclude(changes)

    def forget(self, slots: Ints) -> Verdict:
        for slot in slots.tolist():
            self._reject_held(slot)
            self._close(slot, FOREVER)
        return self._conclude(np.empty(0, CHANGE))

    def hold(self, row: Row) -> None:
        self.held.setdefault(row.slot, []).append(row)
        self.held_count += 1

    def variables_in_use(self) -> list[int]:
        return [row.variable for rows in self.held.values() for row in rows]

    def renumber(self, numbers: Ints) -> None:
        for rows in self.held.values():
            rows[:] = [row._replace(variable=int(numbers[row.variable])) for row in rows]

    def _conclude(self, ordinary: Records) -> Verdict:
        verdict, self._verdict = self._verdict, Verdict()
        verdict.changes = joined([ordinary, np.array(self._changes, CHANGE)], CHANGE) if self._changes else ordinary
        verdict.accepted += len(ordinary)
        self._changes = []
        return verdict

    def _judge(self, row: Row) -> None:
        entity = self._entities.table[row.slot]
        clock = int(entity["clock"])
        jump = 0 if clock == NEVER else row.time - clock
        if row.action == CLOSE:
            # A close dated implausibly late must not bar the readings that follow it.
            time = clock if jump > self._lookback else row.time
            self._reject_held(row.slot)
            self._close(row.slot, time)
            entity["closed"], entity["idle"] = max(entity["closed"], time), 0
            self._verdict.accepted += 1
        elif row.time <= entity["closed"]:
            self._verdict.rejected.append((row, "closed"))
        elif row.action == RETRACT:
            for held in self._take_held(row.slot):
                if (held.time, held.variable) == (row.time, row.variable):
                    self._verdict.accepted += 1
                else:
                    self.hold(held)
            self._accept(row)
        elif jump > max(self._lookback, row.arrival - int(entity["arrived"]) + self._lookback // 2):
            self._suspect_ahead(row, clock)
        elif jump <= -self._lookback and self._variables.kind[row.variable] != STATIC:
            self._suspect_behind(row, clock)
        else:
            if jump > self._lookback and self.held.get(row.slot, [row])[0].time > clock:
                self._confirm_up_to(row)
            elif jump >= 0:
                self._reject_held(row.slot)
            self._accept(row)

    def _suspect_ahead(self, row: Row, clock: int) -> None:
        earlier = self.held.get(row.slot, [row])[0]
        if earlier.time < clock or earlier.time - row.time > self._lookback:
            self._reject_held(row.slot)
        elif earlier.time != row.time:
            for held in self._take_held(row.slot):
                self._accept(held)
            self._judge(row)
            return
        self._hold_if_room(row, clock)

    def _confirm_up_to(self, row: Row) -> None:
        if self.held.get(row.slot, [row])[0].time - row.time > self._lookback:
            self._reject_held(row.slot)
        for held in self._take_held(row.slot):
            self._accept(held)

    def _suspect_behind(self, row: Row, clock: int) -> None:
        previous = self.held.get(row.slot, [row])[-1]
        if abs(previous.time - row.time) > self._lookback:
            self._reject_held(row.slot)
        self._hold_if_room(row, clock)
        needed = min(self._entities.table[row.slot]["support"] + 1, RESET_RUN)
        # Counting costs a pass over the held rows, so it is done only when the time has changed.
        if previous.time != row.time and len({held.time for held in self.held.get(row.slot, ())}) >= needed:
            self._close(row.slot, FOREVER)
            self._verdict.resets += 1
            for held in self._take_held(row.slot):
                self._accept(held)

    def _hold_if_room(self, row: Row, clock: int) -> None:
        if self.held_count < MAX_HELD:
            self.hold(row)
            self._entities.table[row.slot]["idle"] = 0
        else:
            self._verdict.rejected.append((row, _reason(row, clock)))

    def _take_held(self, slot: int) -> list[Row]:
        rows = self.held.pop(slot, [])
        self.held_count -= len(rows)
        return rows

    def _reject_held(self, slot: int) -> None:
        clock = self._entities.table[slot]["clock"]
        self._verdict.rejected += [(row, _reason(row, clock)) for row in self._take_held(slot)]

    def _accept(self, row: Row) -> None:
        entity = self._entities.table[row.slot]
        before = entity["clock"]
        _note(entity, row.time, row.action, row.arrival)
        change = row.time, row.value, before, entity["clock"], row.slot, row.variable, row.action
        self._changes.append((*change, row.source, row.record))
        self._verdict.accepted += 1

    def _close(self, slot: int, time: int) -> None:
        entity = self._entities.table[slot]
        before = entity["clock"]
        if before <= time:
            entity["clock"], entity["support"], entity["waiting"] = NEVER, 0, NEVER
        elif entity["waiting"] == NEVER:
            entity["waiting"] = entity["arrived"]
        self._changes.append((time, 0.0, before, entity["clock"], slot, 0, CLOSE, -1, -1))


def _reason(row: Row, clock: int) -> str:
    return "clock_jump" if row.time > clock else "too_late"


@compiled
def _note(entity: Records, time: int, action: int, arrival: int) -> None:
    if action == SET and time > entity["clock"]:
        entity["clock"], entity["arrived"] = time, arrival
        entity["support"] += 1
    if entity["waiting"] == NEVER and entity["clock"] != NEVER:
        entity["waiting"] = arrival
    entity["idle"] = 0


@compiled
def _accept_ordinary(
    rows: Records, table: Records, unusual: Flags, lookback: int, out: Records
) -> tuple[Records, Flags]:
    """Returns the changes, written to `out`, and which rows are left for the full rules."""
    left, count = np.zeros(len(rows), np.bool_), 0
    for i in range(len(rows)):
        row = rows[i]
        entity = table[row.slot]
        near = entity.clock == NEVER or -lookback < row.time - entity.clock <= lookback
        if unusual[row.slot] or row.action == CLOSE or row.time <= entity.closed or not near:
            unusual[row.slot] = left[i] = True
            continue
        change = out[count]
        change.before = entity.clock
        _note(entity, row.time, row.action, row.arrival)
        change.time, change.value, change.clock = row.time, row.value, entity.clock
        change.slot, change.variable, change.action = row.slot, row.variable, row.action
        change.source, change.record = row.source, row.record
        count += 1
    return out[:count], left
