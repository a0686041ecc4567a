"""Decides what each reading may do to its entity's clock. The present is never displaced by the past.

- A reading that is older than the look-back is history: it goes to training and long memory, never to the window.
- One that jumps further ahead than the time gone by explains is held, until a second time bears it out.
- An entity starts again only if its own clock was wrong.
- A device that is a little fast is read as it stands. If it is corrected, `fast_clocks` moves its readings back.

Ordinary readings and history take a compiled loop. From an entity's first unusual row, the rest of its batch is judged
in Python, by the same `clock_rules`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from offbeat.base.arrays import FOREVER, NEVER, Ints, Records, joined
from offbeat.windows import clock_rules as rules
from offbeat.windows.clock_rules import AHEAD, BARRED, HISTORY
from offbeat.windows.entities import Entities
from offbeat.windows.fast_clocks import true_times
from offbeat.windows.store import CHANGE, WindowStore, as_changes
from offbeat.windows.variables import STATIC, Variables, renumbered
from offbeat_connectors.readings import CLOSE, RETRACT

MAX_HELD = 100_000  # readings, over all entities
POSTPONED_ROWS = 256  # judged at a time, since each retraction at an entity's clock has the rest judged again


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
    # Readings that have just been held, or refused as a clock jump. They are for alert rules, and are not written.
    held: Records = field(default_factory=lambda: np.empty(0, CHANGE))
    accepted: int = 0
    rejected: list[tuple[Row, str]] = field(default_factory=list)
    resets: int = 0
    redated: bool = False  # the changes only give other times to readings that the window already had
    # Where a retraction was dated at the clock, only the window can say whether the clock still stands. Write the
    # changes, call `rewind` for each of these, and then judge the `postponed` rows, which came after it.
    shaken: list[int] = field(default_factory=list)
    # Readings that may show their device's clock to have been corrected. They too wait for the changes to be written.
    correcting: list[Row] = field(default_factory=list)
    postponed: Records = field(default_factory=lambda: np.empty(0, ROW))


class Clocks:
    def __init__(self, lookback: int, entities: Entities, variables: Variables, store: WindowStore) -> None:
        self._lookback = lookback
        self._entities = entities
        self._variables = variables
        self._store = store  # which is only read here
        self.held: dict[int, list[Row]] = {}
        self.held_count = 0
        # Copies of each entity's latest run of older rows, from which its window starts if they are the present.
        self.older: Records = np.empty(0, ROW)
        self._verdict = Verdict()
        self._changes: list[Records] = []
        self._newly_held: dict[Row, None] = {}  # an ordered set

    def judge_all(self, rows: Records, enact: Callable[[Verdict], None]) -> None:
        """`enact` must write each verdict's changes, and `rewind` its shaken entities."""
        postponed = self._judge_and_enact(rows, enact)
        for start in range(0, len(postponed), POSTPONED_ROWS):
            rows = postponed[start : start + POSTPONED_ROWS]
            while len(rows):
                rows = self._judge_and_enact(rows, enact)

    def _judge_and_enact(self, rows: Records, enact: Callable[[Verdict], None]) -> Records:
        """Returns the rows that are still to be judged."""
        verdict = self.judge(rows)
        enact(verdict)
        if verdict.correcting:
            moves = joined(map(self._moved_back, verdict.correcting), CHANGE)
            enact(Verdict(moves, redated=True, shaken=np.unique(moves["slot"]).tolist()))
            for row in verdict.correcting:
                self._judge(row)
            enact(self._conclude(np.empty(0, CHANGE)))
        return verdict.postponed

    def judge(self, rows: Records) -> Verdict:
        table, kind = self._entities.table, self._variables.kind
        unusual = np.zeros(len(table), bool)
        unusual[list(self.held)] = True
        changes, left, past = rules.accept_ordinary(
            rows, table, unusual, kind, self._lookback, np.empty(len(rows), CHANGE)
        )
        paused = set[int]()
        postponed = []
        for place, row in zip(np.flatnonzero(left).tolist(), map(Row._make, rows.compress(left).tolist()), strict=True):
            if row.slot in paused:
                postponed.append(place)
            elif row.action == CLOSE:
                self._judge_close(row)
            elif self._standing(row) == HISTORY:
                past[place] = True
                self._enter(row, past=True)
                if rules.outvotes(table[row.slot], row.time, row.action, row.arrival, self._lookback):
                    self._start_again(row.slot, rows[: place + 1].compress(past[: place + 1]))
            elif rules.may_be_corrected(table[row.slot], row.time, row.variable, row.action, row.arrival):
                paused.add(row.slot)
                self._verdict.correcting.append(row)
            elif self._judge(row):
                paused.add(row.slot)
                self._verdict.shaken.append(row.slot)
        if past.any() or len(self.older):
            self.older = self._in_runs(rows.compress(past))[-MAX_HELD:]
        self._verdict.postponed = rows.take(postponed)
        return self._conclude(changes)

    def rewind(self, slot: int, newest: int) -> bool:
        """Given the time of the newest reading that the entity has left. Says whether its clock had to give way."""
        entity = self._entities.table[slot]
        if newest == entity["clock"]:
            return False
        if newest == NEVER:  # the clock stays, so that an empty forecast follows, but any time will replace it
            entity["support"] = 0
        else:
            entity["clock"], entity["support"] = newest, max(entity["support"] - 1, 1)
            entity["arrived"] = entity["arrived_before"]
        return True

    def forget(self, slots: Ints) -> Verdict:
        for slot in slots.tolist():
            self._reject_held(slot)
            self._close(slot, FOREVER, NEVER)
        self.older = self._in_runs(self.older[:0])
        return self._conclude(np.empty(0, CHANGE))

    def hold(self, row: Row) -> None:
        self.held.setdefault(row.slot, []).append(row)
        self.held_count += 1

    def variables_in_use(self) -> list[int]:
        return [*(row.variable for rows in self.held.values() for row in rows), *self.older["variable"].tolist()]

    def renumber(self, numbers: Ints) -> None:
        for rows in self.held.values():
            rows[:] = [row._replace(variable=int(numbers[row.variable])) for row in rows]
        self.older = renumbered(self.older, numbers)
        early = self._entities.table["early"]
        early[early != 0] = -1  # any variable may now have one of the bits that were set

    def renumber_sources(self, numbers: Ints) -> None:
        """`numbers` ends with -1, for rows that have no source."""
        for rows in self.held.values():
            rows[:] = [row._replace(source=int(numbers[row.source])) for row in rows]
        self.older["source"] = numbers[self.older["source"]]

    def _conclude(self, ordinary: Records) -> Verdict:
        verdict, self._verdict = self._verdict, Verdict()
        verdict.changes = joined([ordinary, *self._changes], CHANGE) if self._changes else ordinary
        verdict.accepted += len(ordinary)
        self._changes = []
        if self._newly_held:
            verdict.held = self._as_changes(np.array(list(self._newly_held), ROW))
            self._newly_held = {}
        return verdict

    def _as_changes(self, rows: Records) -> Records:
        """Returns CHANGE records that set these readings and move no clock."""
        changes = as_changes(rows, rows["slot"], self._entities.table["clock"][rows["slot"]])
        for column in ("arrival", "source", "record"):
            changes[column] = rows[column]
        return changes

    def _moved_back(self, row: Row) -> Records:
        """Returns the changes that date its variable's readings again, if this one shows that they were fast."""
        entity = self._entities.table[row.slot]
        cells = self._store.cells_of(row.slot)
        cells = cells.compress(~self._variables.derived[cells["variable"]])
        series = np.flatnonzero(cells["variable"] == row.variable)
        times = true_times(cells.take(series), entity, row.time, row.value, row.arrival)
        moved = series[times != cells["time"][series]]
        before = cells.take(moved[::-1])
        cells["time"][series] = times
        entity["early"] = 0
        for variable in np.unique(cells["variable"][cells["time"] - row.arrival > rules.SLIGHTLY_FAST]).tolist():
            entity["early"] |= rules.early_bit(variable)
        clock = int(cells["time"].max(initial=NEVER))
        retracted = as_changes(before, row.slot, clock)
        retracted["action"] = RETRACT
        again = as_changes(cells.take(moved), row.slot, clock)
        if self._variables.kind[row.variable] != STATIC:
            again["past"] = again["remembered"] = again["time"] <= clock - self._lookback
        return joined([retracted, again], CHANGE)

    def _standing(self, row: Row) -> int:
        static = self._variables.kind[row.variable] == STATIC
        return rules.standing_of(
            self._entities.table[row.slot], row.time, row.action, row.arrival, static, self._lookback
        )

    def _judge(self, row: Row) -> bool:
        """Says whether it was a retraction dated at the clock."""
        standing, clock = self._standing(row), int(self._entities.table["clock"][row.slot])
        held = self.held.get(row.slot, [row])[0].time
        if standing == BARRED:
            self._verdict.rejected.append((row, "closed"))
        elif standing == HISTORY:
            self._enter(row, past=True)
        elif row.action == RETRACT:
            for waiting in self._take_held(row.slot):
                if (waiting.time, waiting.variable) == (row.time, row.variable):
                    self._verdict.accepted += 1
                    self._newly_held.pop(waiting, None)
                else:
                    self.hold(waiting)
            self._enter(row)
            return row.time == clock
        elif standing == AHEAD and held == row.time:
            self._hold_if_room(row)
        elif row.slot in self.held and row.time > clock:
            # It bears the held time out if it is nearer to that than to the clock.
            if clock < held <= row.time + min(self._lookback, row.time - clock):
                for waiting in self._take_held(row.slot):
                    self._enter(waiting)
            self._reject_held(row.slot)
            self._judge(row)
        else:
            self._enter(row)
        return False

    def _judge_close(self, row: Row) -> None:
        """A close that is dated implausibly late must not bar the readings that follow it."""
        entity, time = self._entities.table[row.slot], row.time
        clock, closed = int(entity["clock"]), NEVER if entity["unfounded"] else int(entity["closed"])
        if clock != NEVER and rules.unexplained(entity, time, row.arrival, self._lookback):
            time = clock
        elif (
            clock == NEVER != closed
            and time - closed > self._lookback
            and not rules.current(time, row.arrival, self._lookback)
        ):
            time = closed
        if time > clock - self._lookback:
            self._reject_held(row.slot)
            entity["idle"] = 0
        self._close(row.slot, time, row.arrival)
        entity["closed"], entity["unfounded"] = max(closed, time), clock == NEVER == closed
        self._verdict.accepted += 1

    def _start_again(self, slot: int, recent: Records) -> None:
        run, entity = self._in_runs(recent.compress(recent["slot"] == slot)), self._entities.table[slot]
        self._reject_held(slot)
        self._close(slot, FOREVER, int(recent["arrival"][-1]))
        entity["closed"] = NEVER
        for row in run.compress(run["slot"] == slot).tolist():
            self._enter(Row(*row))
            self._verdict.accepted -= 1  # it was counted as history
        self._verdict.resets += 1

    def _in_runs(self, recent: Records) -> Records:
        """Those of the rows kept, and of these, that are part of their entity's present run of older times."""
        rows, table = joined([self.older, recent], ROW), self._entities.table
        return rows.compress(rules.in_runs(rows, table))

    def _hold_if_room(self, row: Row) -> None:
        self._newly_held[row] = None
        if self.held_count < MAX_HELD:
            self.hold(row)
            self._entities.table[row.slot]["idle"] = 0
        else:
            self._verdict.rejected.append((row, "clock_jump"))

    def _take_held(self, slot: int) -> list[Row]:
        rows = self.held.pop(slot, [])
        self.held_count -= len(rows)
        return rows

    def _reject_held(self, slot: int) -> None:
        for row in self._take_held(slot):
            if self._standing(row) == HISTORY:
                self._enter(row, past=True)
            else:
                self._verdict.rejected.append((row, "clock_jump"))

    def _enter(self, row: Row, *, past: bool = False) -> None:
        self._newly_held.pop(row, None)
        self._changes.append(change := np.empty(1, CHANGE))
        rules.enter(self._entities.table[row.slot], np.array([row], ROW)[0], past, self._lookback, change[0])
        self._verdict.accepted += 1

    def _close(self, slot: int, time: int, arrival: int) -> None:
        entity = self._entities.table[slot]
        before = entity["clock"]
        if before <= time:
            entity["clock"], entity["waiting"] = NEVER, NEVER
            entity["support"] = entity["gap"] = entity["lull"] = entity["older_times"] = 0
        elif entity["waiting"] == NEVER:
            entity["waiting"] = entity["arrived"]
        self._changes.append(
            np.array([(time, 0.0, before, entity["clock"], arrival, slot, 0, CLOSE, False, False, -1, -1)], CHANGE)
        )
