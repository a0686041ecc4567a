"""Applies one journal partition's batches, and forecasts from them. No I/O and no clock.

The windows are a pure function of the batches applied, however they are grouped into calls. Only `forecast` takes the
wall time. It changes which entities are still owed a forecast, which alerts are open, and which forecasts are scored.
"""

import weakref
from collections.abc import Sequence
from functools import reduce

import numpy as np
import polars as pl

from offbeat.base.arrays import NEVER, Flags, Ints, Records
from offbeat.base.durations import DAY
from offbeat.engine import asking
from offbeat.engine.events import Events
from offbeat.engine.issuing import forecasts_of, issue
from offbeat.engine.sharing import shared_readings
from offbeat.engine.state import EntityState
from offbeat.engine.stores import Stores
from offbeat.engine.writing import Applied, Writer
from offbeat.forecasting.forecaster import Forecaster
from offbeat.forecasting.forecasts import Forecasts
from offbeat.intake.journal import COPY, ENTRIES, WINDOW, JournalBatch
from offbeat.monitoring.sensors import MIN_READINGS, WHOLE_ENTITY
from offbeat.settings import Settings
from offbeat.windows.clock_rules import ESTABLISHED
from offbeat.windows.clocks import ROW
from offbeat.windows.grid import Grid
from offbeat_connectors.readings import CLOSE, MERGE

__all__ = ["Applied", "Engine"]

RECONCILED = frozenset({"unit", "revision", "channel", "authority", "visit"})


class Engine(Stores):
    def __init__(self, settings: Settings, forecaster: Forecaster | None = None, variables: Sequence[str] = ()) -> None:
        super().__init__(settings, forecaster, variables)
        stores = weakref.proxy(self)  # with no cycle, an Engine that is given up is freed at once
        self._writer = Writer(stores)
        self.state = EntityState(stores, self._writer)
        self._events = Events(stores, self._writer, self.state)
        self.began = NEVER  # arrival time of the first batch
        self.accepted = 0  # ever, from this journal partition
        self._doubted_told = 0
        self._untold: int | None = None  # the first offset whose evidence is still to be given

    def apply(self, batches: Sequence[JournalBatch], *, collect: bool = True) -> Applied:
        """Applies batches in order. Without `collect`, scores and evidence wait for a later call, to cost less."""
        applied = self._writer.applied
        if self._untold is None:
            self._untold = self.offset + 1
        if batches and self.began == NEVER:
            self.began = batches[0].arrival
        waiting: list[tuple[JournalBatch, int]] = []  # with their offsets. Their rows are taken together.
        for batch in batches:
            # An acknowledgement may be dated by a person's own computer, whose clock must not age any entity.
            ticks = not batch.acknowledgement and self.ticker.ticks(batch.arrival)
            commands = batch.table or batch.erase or batch.acknowledgement or batch.shares
            if ticks or commands or self.alerts.awaits(self.offset) or (waiting and _merges(waiting[-1][0])):
                self._take(waiting)
                self.alerts.reach(self.offset, batch.arrival)
                waiting = []
            if ticks:
                self._tick(batch.arrival)
            if commands:
                self._obey(batch)
            self.offset = self.offset + 1 if batch.offset is None else batch.offset
            waiting.append((batch, self.offset))
        self._take(waiting)
        if batches:
            self.alerts.reach(self.offset, batches[-1].arrival)
        self.accepted += applied.accepted
        if collect:
            applied.scores = self._writer.take_scores()
            applied.doubted = self.doubted - self._doubted_told
            applied.evidence = self.collector.collect(self.began, self._untold, self.offset, self.ticker.last)
            self._doubted_told = self.doubted
            self._untold = None
        self._writer.applied = Applied()
        return applied

    def next_due(self, now: int) -> int | None:
        """Returns the wall time at which `forecast` next has something to do."""
        alarm = self.next_alarm()
        return _earliest(self.agenda.next_due(now), alarm if alarm is not None and alarm <= self.heard_until else None)

    def next_alarm(self) -> int | None:
        """Returns the wall time at which `wake` may next have something to do."""
        alarm = _earliest(self.alerts.next_due(), self.deriver.next_lapse() if self.alerts.rules else None)
        return None if alarm is None else max(alarm, self.asleep_until)

    def forecast(self, now: int, *, throttle: bool = True) -> Forecasts | None:
        """Returns forecasts for changed entities, longest waiting first. Call it until it gives None."""
        while (forecasts := issue([self], now, throttle=throttle)) is None and len(self.agenda.unjudged):
            pass
        return forecasts

    def peek(self, entity: str, horizons: Sequence[int], now: int) -> Forecasts | None:
        """Returns one entity's forecast at any horizons, with no effect on what is published. None if it is unknown."""
        if not self.entities.has_window(entity):
            return None
        return forecasts_of([(self, np.array([self.entities.slots[entity]]))], tuple(horizons), now)

    def answer(self, queries: pl.DataFrame, *, beside: bool = False) -> pl.DataFrame:
        """Adds a forecast's numbers to (entity, origin, variable, time). No origin may precede its entity's clock."""
        return asking.answer(self, queries, beside=beside)

    def features(self, entity: str | None = None) -> pl.DataFrame:
        """Returns a row for each variable in each entity's window, or in one's."""
        return asking.features(self, entity)

    def grid(self, entity: str) -> Grid:
        """Returns the entity's window, densely. Its columns are `variables.names`."""
        return self.windows(np.array([self.entities.slots[entity]])).grid(0, len(self.variables))

    # Rows

    def _take(self, waiting: Sequence[tuple[JournalBatch, int]]) -> None:
        """Numbers the batches' rows, sets aside those that are not for a window, and has `Events` take the rest."""
        lengths = [len(batch.rows) for batch, _ in waiting]
        if not any(lengths):
            return
        frames = [batch.rows for batch, _ in waiting]
        noted = any(frame.width > len(ENTRIES) for frame in frames)
        frame = pl.concat(frames, how="diagonal") if noted else reduce(pl.DataFrame.vstack, frames)
        offsets = np.repeat([offset for _, offset in waiting], lengths)
        rows = np.empty(len(frame), ROW)
        rows["arrival"] = np.repeat([batch.arrival for batch, _ in waiting], lengths)
        rows["record"] = _records(frame["record"])
        rows["source"], fresh = self.repeats.first_sightings(frame["source"], rows["record"].copy())
        if not fresh.all():
            self._writer.applied.repeated += int((~fresh).sum())
            frame, rows, offsets = _only(fresh, frame, rows, offsets)
        if (noted and not RECONCILED.isdisjoint(frame.columns)) or self.reconciler:
            frame, rows, offsets = self._reconcile(frame, rows, offsets)
        rows["variable"] = self.variables.admit(frame["variable"])
        rows["value"] = frame["value"].to_numpy()
        rows["time"] = frame["time"].to_numpy().view(np.int64)
        rows["action"] = frame["action"].to_numpy()
        if (self.outside.in_use or noted) and not (left := self._writer.take_outside(frame, rows)).all():
            frame, rows, offsets = _only(left, frame, rows, offsets)
        rows["slot"] = self.entities.admit(frame["entity"])
        crowded = (rows["slot"] < 0) | ((rows["variable"] < 0) & (rows["action"] < CLOSE))
        if crowded.any():
            self._writer.refuse(frame, rows["slot"] < 0, "too_many_entities")
            self._writer.refuse(frame, crowded & (rows["slot"] >= 0), "too_many_variables")
            frame, rows, offsets = _only(~crowded, frame, rows, offsets)
        self._events.take(frame, rows, offsets)
        self.agenda.note(rows["slot"].astype(np.int64))

    def _reconcile(self, frame: pl.DataFrame, rows: Records, offsets: Ints) -> tuple[pl.DataFrame, Records, Ints]:
        frame, refused = self.reconciler.reconcile(frame.with_row_index("place"))
        if COPY in frame.columns:  # their owners say why they are rejected
            refused = refused.filter(pl.col(COPY).ne_missing(True))
        self._writer.add_rejected(refused)
        kept = frame["place"].to_numpy()
        return frame, rows.take(kept), offsets[kept]

    # Commands

    def _obey(self, batch: JournalBatch) -> None:
        if batch.table and self.outside.take_table(batch.table):
            self.alerts.use_table(self.outside.table, batch.arrival)
            self.judge_again()
        if batch.shares and len(shared := shared_readings(batch.shares, self.entities, self.store, self.variables)):
            self._writer.applied.transfers.append(shared)
        if batch.erase:
            self._erase(sorted(set(batch.erase)), batch.arrival)
        if batch.acknowledgement:
            self.alerts.acknowledge(batch.acknowledgement, batch.arrival)

    def _erase(self, names: list[str], now: int) -> None:
        linked = self._writer.applied.linked
        linked += self.stays.merges.links(set(names))
        linked += [(name, plain) for name in names if (plain := self.reconciler.first_holder(name))]
        linked += [(name, name) for name in names if name in self.entities.slots]
        self.state.drop(names, "erased", now)

    # Ticks

    def _tick(self, now: int) -> None:
        self._writer.score()
        self.entities.table["idle"][self.entities.used()] += 1
        if len(expired := self._expired()):
            self.state.drop([self.entities.names[slot] for slot in expired.tolist()], "silent", now)
        self.state.age(now)
        # A repeat follows its original within a restart. A day outlasts that, however short the look-back.
        limit = max(self.settings.forecast.idle_limit, DAY) + 2 * self.ticker.period
        if (numbers := self.repeats.age(self.ticker.period, limit)) is not None:
            self.clocks.renumber_sources(numbers)
        if 2 * len(self.variables) > self.settings.limits.variables:
            self.collector.renumber(self.state.forget_unused_variables())
            self.variables_read &= {*self.variables.names, *(rule.variable for rule in self.alerts.rules.values())}
        self._inspect_quiet(now)

    def _expired(self) -> Ints:
        """Returns the slots that have been idle too long, and when there is no room, those that were barely seen."""
        used = self.entities.used()
        table = self.entities.table
        # The first tick may come just after a reading, so it does not count. An owed forecast does not delay expiry,
        # since whether one is owed is not in the journal.
        silence = table["idle"][used] - 1
        expiring = silence * self.ticker.period >= self.settings.forecast.idle_limit
        if self.entities.full:
            barely_seen = (table["support"][used] < ESTABLISHED) & (table["closed"][used] == NEVER)
            evicted = barely_seen & (silence > 0) & ~expiring
            self._writer.applied.evicted += int(evicted.sum())
            expiring |= evicted
        return used.compress(expiring)

    def _inspect_quiet(self, now: int) -> None:
        table = self.entities.table
        sensors = self.collector.sensors
        quiet = np.flatnonzero((table["idle"] > 1) & (table["support"] >= MIN_READINGS))
        quiet = quiet[[WHOLE_ENTITY not in sensors.open.get(slot, ()) for slot in quiet.tolist()]]
        for part in self.agenda.passes(quiet):
            sensors.inspect_quiet(quiet[part], self.windows(quiet[part]), now)


def _merges(batch: JournalBatch) -> bool:
    """Whether a batch takes or puts a parcel. Later batches must then wait, since a parcel bears on their units."""
    if batch.rows.width <= len(ENTRIES):
        return False
    columns = batch.rows.columns
    return WINDOW in columns or ("detail" in columns and bool((batch.rows["action"] == MERGE).any()))


def _records(column: pl.Series) -> Ints | int:
    """Returns rows' positions in their sources, with -1 for none."""
    missing = column.null_count()
    if missing == len(column):
        return -1
    return (column.fill_null(-1) if missing else column).to_numpy()


def _only(kept: Flags, frame: pl.DataFrame, rows: Records, offsets: Ints) -> tuple[pl.DataFrame, Records, Ints]:
    return frame.filter(kept), rows.compress(kept), offsets[kept]


def _earliest(*times: int | None) -> int | None:
    return min((time for time in times if time is not None), default=None)
