"""One journal partition's windows, forecasts and scores. No I/O and no clock.

The windows are a pure function of the batches applied, however they are grouped into calls. Only `forecast` takes the
wall time. It changes which entities are still owed a forecast, which alerts are open, and which forecasts are scored.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import chain

import numpy as np
import polars as pl

from offbeat.alerts.tracker import AlertTracker
from offbeat.base.arrays import FOREVER, NEVER, Flags, Floats, Ints, Records, joined, owners
from offbeat.base.durations import DAY
from offbeat.engine.agenda import PASS_CELLS, PASS_WINDOWS, Agenda
from offbeat.engine.deriving import Deriver
from offbeat.engine.descriptions import describe
from offbeat.engine.issuing import forecasts_of, issue
from offbeat.engine.outside import Outside
from offbeat.engine.repeats import Repeats
from offbeat.engine.rounds import in_rounds
from offbeat.engine.sharing import shared_readings
from offbeat.engine.stays import Effects, Stays
from offbeat.features.frame import FEATURE_TABLE, feature_frame
from offbeat.features.series import Queries
from offbeat.forecasting.forecaster import BESIDE, Forecaster
from offbeat.forecasting.forecasts import Description, Forecasts, number_columns, table_schema
from offbeat.intake.journal import COPY, ENTRIES, JournalBatch
from offbeat.intake.reconcile import Reconciler
from offbeat.monitoring.evidence import Evidence, EvidenceCollector
from offbeat.monitoring.recent import RecentForecasts
from offbeat.monitoring.scoring import Scorer, Scores
from offbeat.monitoring.sensors import MIN_READINGS, WHOLE_ENTITY
from offbeat.settings import Settings
from offbeat.windows.clock_rules import ESTABLISHED
from offbeat.windows.clocks import ROW, Clocks, Verdict
from offbeat.windows.entities import Entities
from offbeat.windows.grid import Grid, Windows
from offbeat.windows.store import CHANGE, WindowStore, as_changes
from offbeat.windows.ticks import Ticker, tick_period
from offbeat.windows.variables import Variables, number_names
from offbeat_connectors.readings import CLOSE, SET

RECONCILED = frozenset({"unit", "revision", "channel", "authority", "visit"})
REJECTED = pl.Schema({**ENTRIES, "reason": pl.String()})
_NONE_REJECTED = REJECTED.to_frame()


@dataclass
class Applied:
    """What some batches did. A held reading is in none of these until it is decided."""

    accepted: int = 0
    repeated: int = 0  # rows that Intake journalled twice
    archived: int = 0  # of those accepted: too old for their window, and for training alone
    doubted: int = 0
    thinned: int = 0
    resets: int = 0
    evicted: int = 0
    rejected: pl.DataFrame = field(default_factory=lambda: _NONE_REJECTED)
    scores: list[Scores] = field(default_factory=list)
    evidence: Evidence | None = None
    transfers: list[pl.DataFrame] = field(default_factory=list)  # rows for the journals of entities that others became
    linked: list[tuple[str, str]] = field(
        default_factory=list
    )  # erased names, with themselves and with any that they merged with


class Engine:
    def __init__(self, settings: Settings, forecaster: Forecaster | None = None, variables: Sequence[str] = ()) -> None:
        self.settings = settings
        self._forecaster = forecaster or Forecaster(settings)
        self.variables = Variables(settings.variables, settings.limits.variables, variables)
        self.entities = Entities(settings.limits.entities)
        self.store = WindowStore(
            settings.forecast.lookback, self.variables, settings.limits.entity_readings, settings.forecast.remembered
        )
        self.store.memory.doubt_by(self._forecaster.model.encoder.fence if self._forecaster.model else None)
        self.clocks = Clocks(settings.forecast.lookback, self.entities, self.variables, self.store)
        self.outside = Outside(settings, self.entities, self.store, self.variables)
        self.deriver = Deriver(settings, self.variables, self.entities)
        self.agenda = Agenda(self.entities, self.store, settings.forecast.min_interval)
        self.scorer = Scorer(settings.forecast, self.entities, self.variables)
        self.collector = EvidenceCollector(settings, self.entities, self.variables, self.outside.lots)
        self.stays = Stays(settings, self.entities, self.variables, self.clocks, (self.store, self.deriver.store))
        self.recent = RecentForecasts()
        self.offset = -1  # of the last batch applied
        self.asleep_until = NEVER  # the wall time before which `wake` does nothing
        self.heard_until = FOREVER  # and the wall time up to which it has had all that arrived, if a caller knows that
        self.began = NEVER  # arrival time of the first batch
        self.ticker = Ticker(tick_period(settings))
        self.accepted = 0  # ever, from this journal partition
        self.doubted = self._doubted_told = 0  # readings, since this Engine was made
        self.repeats = Repeats()
        self.reconciler = Reconciler(settings.limits.entities, settings.limits.variables)
        self.describe = partial(describe, self.outside, self.stays, self.reconciler)
        self.alerts = AlertTracker(settings, self.entities, self.variables, self.describe)
        self.alerts.model = self._forecaster.name
        self.variables_read: set[str] = set()  # of which a reading has come; kept only for rules and expressions
        self.on_changes: Callable[[Records], None] = lambda changes: None  # is given every CHANGE that is written
        self._untold: int | None = None  # the first offset whose evidence is still to be given
        self._unscored: list[tuple[Records, Windows, list[bytes]]] = []  # paused changes, and what stood then
        self._scores: list[Scores] = []

    @property
    def forecaster(self) -> Forecaster:
        return self._forecaster

    @forecaster.setter
    def forecaster(self, forecaster: Forecaster) -> None:
        if forecaster.name != self._forecaster.name:
            self.judge_again()
        self._forecaster = forecaster
        self.store.memory.doubt_by(forecaster.model.encoder.fence if forecaster.model else None)
        self.alerts.model = forecaster.name

    def use_rules(self, settings: Settings, now: int) -> None:
        """Takes on settings that differ only in their alert rules."""
        self.settings = settings
        self.start_rules(self.alerts.use_rules(settings, now), now)

    def start_rules(self, names: Sequence[str], now: int) -> None:
        """Shows these new rules the readings that are in windows, and has every rule judge the next forecasts."""
        slots = self.entities.used() if names else np.empty(0, np.int64)
        for part in self.agenda.passes(slots):
            windows = self.windows(slots[part])
            changes = as_changes(windows.cells, slots[part].repeat(np.diff(windows.start)))
            changes["arrival"] = now
            self.alerts.read(changes, judged=True, rules=names)
        self.note_read(self.store.variables_in_use())
        self.judge_again()

    def judge_again(self) -> None:
        """Has `forecast` judge the alert rules of every entity, changed or not."""
        if self.settings.threshold_rules:
            self.agenda.unjudged = self.entities.used()

    def apply(self, batches: Sequence[JournalBatch], *, collect: bool = True) -> Applied:
        """Without `collect`, scores and evidence wait for a later call, since they cost less in bulk."""
        applied, first, offsets = Applied(), 0, list[int]()
        if self._untold is None:
            self._untold = self.offset + 1
        if batches and self.began == NEVER:
            self.began = batches[0].arrival
        for index, batch in enumerate(batches):
            # An acknowledgement may be dated by a person's own computer, whose clock must not age any entity.
            ticks = not batch.acknowledgement and self.ticker.ticks(batch.arrival)
            adopts = self.alerts.awaits(self.offset)
            if ticks or adopts or batch.table or batch.erase or batch.acknowledgement or batch.shares:
                self._take(batches[first:index], offsets[first:], applied)
                self.alerts.reach(self.offset, batch.arrival)
                first = index
            if ticks:
                self._tick(batch.arrival, applied)
            if batch.table and self.outside.take_table(batch.table):
                self.alerts.use_table(self.outside.table, batch.arrival)
                self.judge_again()
            if batch.shares and len(shared := shared_readings(batch.shares, self.entities, self.store, self.variables)):
                applied.transfers.append(shared)
            if batch.erase:
                self._erase(frozenset(batch.erase), batch.arrival, applied)
            if batch.acknowledgement:
                self.alerts.acknowledge(batch.acknowledgement, batch.arrival)
            self.offset = self.offset + 1 if batch.offset is None else batch.offset
            offsets.append(self.offset)
        self._take(batches[first:], offsets[first:], applied)
        if batches:
            self.alerts.reach(self.offset, batches[-1].arrival)
        self.accepted += applied.accepted
        if collect:
            self._score()
            applied.doubted, self._doubted_told = self.doubted - self._doubted_told, self.doubted
            applied.scores, self._scores = self._scores, []
            applied.evidence = self.collector.collect(self.began, self._untold, self.offset, self.ticker.last)
            self._untold = None
        return applied

    def next_due(self, now: int) -> int | None:
        """The wall time at which `forecast` next has something to do."""
        alarm = self.next_alarm()
        return _earliest(self.agenda.next_due(now), alarm if alarm is not None and alarm <= self.heard_until else None)

    def next_alarm(self) -> int | None:
        """Returns the wall time at which `wake` may next have something to do."""
        alarm = _earliest(self.alerts.next_due(), self.deriver.next_lapse() if self.alerts.rules else None)
        return None if alarm is None else max(alarm, self.asleep_until)

    def wake(self, now: int) -> None:
        """Does for alert rules what the wall clock has made due. `forecast` calls it."""
        now = min(now, self.heard_until)
        if not self.alerts.rules or now < self.asleep_until:
            return
        if len(lapsed := self.deriver.take_lapsed(now)):
            self.alerts.read(lapsed, rules=self.settings.threshold_rules)
        self.alerts.wake(now)

    def forecast(self, now: int, *, throttle: bool = True) -> Forecasts | None:
        """Forecasts for changed entities, longest waiting first. Call it until it gives None."""
        while (forecasts := issue([self], now, throttle=throttle)) is None and len(self.agenda.unjudged):
            pass
        return forecasts

    def description(self, entity: str) -> Description:
        return self.describe([entity]).get(entity, Description())

    def thresholds(self, rule: str, slots: Ints) -> Floats:
        table, default = self.outside.table, self.alerts.rules[rule].threshold
        return table.thresholds(rule, self.entities.table["key"][slots], default)

    def note_read(self, numbers: Ints) -> None:
        self.variables_read.update(self.variables.names[number] for number in np.flatnonzero(np.bincount(numbers)))

    def peek(self, entity: str, horizons: Sequence[int], now: int) -> Forecasts | None:
        """One entity's forecast at any horizons, with no effect on what is published. None if it is unknown."""
        if not self.entities.has_window(entity):
            return None
        return forecasts_of([(self, np.array([self.entities.slots[entity]]))], tuple(horizons), now)

    def answer(self, queries: pl.DataFrame, *, beside: bool = False) -> pl.DataFrame:
        """Adds a forecast's numbers to (entity, origin, variable, time). No origin may precede its entity's clock."""
        asked = queries.select("entity", "origin").unique(maintain_order=True).with_row_index("window")
        window = queries.join(asked, ["entity", "origin"], maintain_order="left")["window"].to_numpy().astype(np.int64)
        slots, origins = number_names(asked["entity"], self.entities.slots), asked["origin"].dt.epoch("us").to_numpy()
        if (origins[slots >= 0] < self.entities.table["clock"][slots[slots >= 0]]).any():
            raise ValueError("a query's origin is before its entity's newest reading, which it must not see")
        slots[slots < 0] = len(self.entities.names)  # an unused slot, whose window is empty
        # The model may know variables that this engine has not met. Numbering them in a copy leaves the state alone.
        variables = self.variables.renamed([*self.variables.names, *queries["variable"].unique(maintain_order=True)])
        everything = Queries(window, variables.find(queries["variable"]), queries["time"].dt.epoch("us").to_numpy())
        schema = table_schema(self.forecaster.spans, BESIDE if beside else ())
        columns = {name: np.empty(len(queries)) for name in schema.names()[4:]}
        for part in self.agenda.passes(slots):
            inside = (part.start <= window) & (window < part.stop)
            chosen = everything.keep(inside)
            windows = self.outside.around(self.store.cut(slots[part], origins[part]), slots[part])
            series = self.forecaster.describe(windows, variables)
            own = Queries(chosen.window - part.start, chosen.variable, chosen.time)
            answers = self.forecaster.answer(series, own, spanned=len(own.time))
            more = self.forecaster.beside(series, own, answers) if beside else {}
            for name, column in (number_columns(answers, self.forecaster.spans) | more).items():
                columns[name][inside] = np.where(variables.published[own.variable], column, np.nan)
        return queries.with_columns(**columns).fill_nan(None).select(schema.names())

    def features(self, entity: str | None = None) -> pl.DataFrame:
        """A row for each variable in each entity's window, or in one's."""
        slots = self.entities.used() if entity is None else number_names([entity], self.entities.slots)
        slots, frames = slots[slots >= 0], [FEATURE_TABLE.to_frame()]
        slots = slots[self.entities.table["clock"][slots] != NEVER]
        for own in (slots[part] for part in self.agenda.passes(slots)):
            windows, names = self.outside.around(self.windows(own), own), [self.entities.names[slot] for slot in own]
            series = self.forecaster.describe(windows, self.variables)
            frames.append(feature_frame(names, windows.origin, series, self.forecaster.timescale))
        return pl.concat(frames).sort("entity", "variable")

    def grid(self, entity: str) -> Grid:
        """The entity's window, densely. Its columns are `variables.names`."""
        return self.windows(np.array([self.entities.slots[entity]])).grid(0, len(self.variables))

    def windows(self, slots: Ints) -> Windows:
        return self.store.cut(slots, self.entities.table["clock"][slots])

    def _take(self, batches: Sequence[JournalBatch], offsets: list[int], applied: Applied) -> None:
        lengths = np.array([len(batch.rows) for batch in batches], np.int64)
        if not lengths.sum():
            return
        noted = any(batch.rows.width > len(ENTRIES) for batch in batches)
        frames = [batch.rows for batch in batches]
        frame = pl.concat(frames, how="diagonal") if noted else reduce(pl.DataFrame.vstack, frames)
        rows = np.empty(len(frame), ROW)
        rows["arrival"] = np.array([batch.arrival for batch in batches])[owners(lengths)]
        record, offset = frame["record"], np.repeat(offsets, lengths)
        missing = record.null_count()
        rows["record"] = -1 if missing == len(rows) else (record.fill_null(-1) if missing else record).to_numpy()
        rows["source"], fresh = self.repeats.first_sightings(frame["source"], rows["record"].copy())
        if not fresh.all():
            applied.repeated += int((~fresh).sum())
            frame, rows, offset = frame.filter(fresh), rows[fresh], offset[fresh]
        if (noted and not RECONCILED.isdisjoint(frame.columns)) or self.reconciler:
            frame, refused = self.reconciler.reconcile(frame.with_row_index("place"))
            rows, offset = rows.take(kept := frame["place"].to_numpy()), offset[kept]
            refused = refused.filter(pl.col(COPY).ne_missing(True)) if COPY in frame.columns else refused
            if len(refused):
                applied.rejected = pl.concat([applied.rejected, refused.select(REJECTED.names())])
        rows["variable"], rows["value"] = self.variables.admit(frame["variable"]), frame["value"].to_numpy()
        rows["time"], rows["action"] = frame["time"].to_numpy().view(np.int64), frame["action"].to_numpy()
        if self.outside.in_use or noted:
            taken = self.outside.take(frame, rows)
            self._refuse(frame, taken.refused, "too_many_entities", applied)
            self.agenda.note(taken.owed)
            if len(taken.keys):
                self.collector.see_ahead(taken.keys, taken.issued, rows["arrival"][taken.accepted])
            applied.accepted, applied.thinned = applied.accepted + len(taken.keys), applied.thinned + taken.thinned
            if not taken.left.all():
                frame, rows, offset = frame.filter(taken.left), rows.compress(taken.left), offset[taken.left]
        rows["slot"] = self.entities.admit(frame["entity"])
        crowded = (rows["slot"] < 0) | ((rows["variable"] < 0) & (rows["action"] < CLOSE))
        if crowded.any():
            self._refuse(frame, rows["slot"] < 0, "too_many_entities", applied)
            self._refuse(frame, crowded & (rows["slot"] >= 0), "too_many_variables", applied)
            frame, rows, offset = frame.filter(~crowded), rows[~crowded], offset[~crowded]
        effects = Effects(
            partial(self.clocks.judge_all, enact=partial(self._enact, applied=applied)),
            partial(self._enact, applied=applied, moved_at=batches[-1].arrival),
            self.collector.see_event,
            partial(self.alerts.review, batches[-1].arrival),
        )
        if (transfers := self.stays.take(frame, rows, offset, effects)) is not None:
            applied.transfers.append(transfers)
        self.agenda.note(rows["slot"].astype(np.int64))

    def _refuse(self, frame: pl.DataFrame, chosen: Flags, reason: str, applied: Applied) -> None:
        if chosen.any():
            refused = frame.filter(chosen).select(*ENTRIES, reason=pl.lit(reason))
            applied.rejected = pl.concat([applied.rejected, refused])

    def _tick(self, arrival: int, applied: Applied) -> None:
        self._score()
        used, table = self.entities.used(), self.entities.table
        table["idle"][used] += 1
        # The first tick may come just after a reading, so it does not count. An owed forecast does not delay expiry,
        # since whether one is owed is not in the journal.
        silence = table["idle"][used] - 1
        expiring = silence * self.ticker.period >= self.settings.forecast.idle_limit
        if self.entities.full:  # those barely seen make way, once they have been silent for a tick
            barely_seen = (table["support"][used] < ESTABLISHED) & (table["closed"][used] == NEVER)
            evicted = barely_seen & (silence > 0) & ~expiring
            applied.evicted += int(evicted.sum())
            expiring |= evicted
        if len(expired := used[expiring]):
            self._enact(self.clocks.forget(expired), applied)
            self._release(expired, arrival)
        self.stays.age(arrival)
        self.outside.age(-(-self.settings.forecast.idle_limit // self.ticker.period))
        self.reconciler.keep(ChainMap(self.entities.slots, self.outside.copies.entities.slots))
        # A repeat follows its original within a restart. A day outlasts that, however short the look-back.
        limit = max(self.settings.forecast.idle_limit, DAY) + 2 * self.ticker.period
        if (numbers := self.repeats.age(self.ticker.period, limit)) is not None:
            self.clocks.renumber_sources(numbers)
        if 2 * len(self.variables) > self.settings.limits.variables:
            self._forget_unused_variables()
        quiet = np.flatnonzero((table["idle"] > 1) & (table["support"] >= MIN_READINGS))
        quiet = quiet[[WHOLE_ENTITY not in self.collector.sensors.open.get(slot, ()) for slot in quiet.tolist()]]
        for part in self.agenda.passes(quiet):
            self.collector.sensors.inspect_quiet(quiet[part], self.windows(quiet[part]), arrival)

    def _release(self, slots: Ints, arrival: int) -> None:
        for slot in slots.tolist():
            self.alerts.drop(self.entities.names[slot], "silent", arrival)
        self._score()
        self.store.clear(slots)
        self.deriver.store.clear(slots)
        self.entities.release(slots)

    def _erase(self, names: Collection[str], arrival: int, applied: Applied) -> None:
        self.alerts.erase(sorted(names), arrival)
        applied.linked += [
            *self.stays.erase(names),
            *((name, plain) for name in sorted(names) if (plain := self.reconciler.first_holder(name))),
            *((name, name) for name in sorted(names) if name in self.entities.slots),
        ]
        slots = np.array([self.entities.slots[name] for name in sorted(names) if name in self.entities.slots], np.int64)
        verdict = self.clocks.forget(slots)
        verdict.accepted, verdict.rejected = len(verdict.rejected), []  # a dead letter would name it again
        self._enact(verdict, applied, moved_at=arrival)
        self._release(slots, arrival)
        self.outside.erase(names)
        self.reconciler.keep(ChainMap(self.entities.slots, self.outside.copies.entities.slots))

    def _forget_unused_variables(self) -> None:
        holders = self.store, self.clocks, self.deriver.store, self.outside.copies.store, self.outside.copies.clocks
        used = np.unique(np.concatenate([holder.variables_in_use() for holder in holders])).astype(np.int64)
        used = np.union1d(used, self.collector.biases.rows["variable"][self.collector.biases.rows["start"] != NEVER])
        self.collector.sensors.end_all_but(used)
        numbers = self.variables.keep(used)
        for part in (self.store, self.clocks, self.scorer, self.collector, self.deriver.store, self.outside):
            part.renumber(numbers)
        self.recent = RecentForecasts()
        self.variables_read &= {*self.variables.names, *(rule.variable for rule in self.alerts.rules.values())}

    def _enact(self, verdict: Verdict, applied: Applied, *, moved_at: int | None = None) -> None:
        """With the wall time `moved_at`, the changes only move readings, which were judged and learned from before."""
        news = moved_at is None
        applied.accepted += verdict.accepted
        applied.resets += verdict.resets
        if verdict.rejected:
            rows, reasons = zip(*verdict.rejected, strict=True)
            self._reject(np.array(list(rows), ROW), reasons, applied)
        changes = self.deriver.expand(verdict.changes)
        if self.alerts.rules and not verdict.redated:
            self._show_rules(changes, verdict.held, moved_at)
        if not len(changes):
            return
        if news:
            self.collector.see_changes(changes)
        self.on_changes(changes)
        self._write(changes, applied)
        if (past := changes["past"]).any():
            applied.archived += news * int((past & (changes["action"] == SET)).sum())
            changes = changes.compress(~past)
        self._owe_for_statics(changes.compress(changes["time"] <= changes["clock"] - self.settings.forecast.lookback))
        for slot in verdict.shaken:
            if self.clocks.rewind(slot, self.store.newest(slot)):
                self.scorer.withdraw(np.array([slot]))
        if self.alerts.rules or self.deriver.derivations:
            self.note_read(changes["variable"][changes["action"] == SET])
        if (changes["action"] == CLOSE).any():
            self.agenda.drop_closed()

    def _show_rules(self, changes: Records, held: Records, moved_at: int | None) -> None:
        """Gives alert rules every reading, whether it enters the window, is held, or is too old for it."""
        for slot, time, arrival in changes.compress(changes["action"] == CLOSE)[["slot", "time", "arrival"]].tolist():
            if time != FOREVER:  # which only says that the window is forgotten
                self.alerts.close(self.entities.names[slot], time, arrival)
            elif moved_at is not None:
                self.alerts.drop(self.entities.names[slot], "merged", moved_at)
        past = changes["past"]
        if moved_at is not None:
            moved = changes.compress(~past)
            moved["arrival"] = moved_at
            self.alerts.read(moved, judged=True)
        elif past.any() or len(held):
            aside = self.deriver.preview(joined([changes.compress(past), held], CHANGE))
            self.alerts.read(joined([changes.compress(~past), aside], CHANGE))
        else:
            self.alerts.read(changes)

    def _owe_for_statics(self, old: Records) -> None:
        """Of changes dated before the look-back, those that the window has taken are owed a forecast."""
        table = self.entities.table
        for slot in np.unique(old["slot"]).tolist() if len(old) else ():
            sent = set(old.compress(old["slot"] == slot)[["time", "variable"]].tolist())
            taken = not sent.isdisjoint(self.windows(np.array([slot])).cells[["time", "variable"]].tolist())
            if taken and table["waiting"][slot] == NEVER:
                table["waiting"][slot] = self.ticker.last

    def _write(self, everything: Records, applied: Applied) -> None:
        for pausing, changes in in_rounds(everything, self.scorer.pauses(everything)):
            slots = pausing["slot"].astype(np.int64)
            for part in self.agenda.passes(slots):
                windows = self.outside.around(
                    self.store.cut(slots[part], pausing["before"][part]), slots[part], live=False
                )
                stood = windows, self.scorer.withdraw(slots[part])
                self._unscored.append((pausing[part], *stood))
                waiting = [windows for _, windows, _ in self._unscored]
                if (
                    sum(len(windows.cells) for windows in waiting) >= PASS_CELLS
                    or sum(map(len, waiting)) >= PASS_WINDOWS
                ):
                    self._score()
            thinned, refused = self.store.write(changes)
            applied.thinned += thinned
            if len(refused) and len(refused := refused.compress(~self.variables.derived[refused["variable"]])):
                applied.accepted -= len(refused)
                self._reject(refused, ["too_many_readings"] * len(refused), applied)

    def _score(self) -> None:
        if self._unscored:
            (paused, parts, published), self._unscored = zip(*self._unscored, strict=True), []
            changes, windows, forecaster = joined(paused, CHANGE), Windows.concat(parts), self.forecaster
            series = forecaster.describe(windows, self.variables, whole=bool(windows.outside))
            keys, told = self.entities.table["key"][changes["slot"]], list(chain(*published))
            scores, settling = self.scorer.observe(
                changes, windows, series, told, self.collector.sampled(keys), forecaster
            )
            self.doubted += series.count_doubted(changes["slot"].astype(np.int64), self.entities.table["doubted"])
            self._scores.append(scores)
            self.recent.add(keys[settling], scores.rows)
            self.recent.forget(keys[changes["action"] == CLOSE])
            guided = self.forecaster.guidance.departures(series) if self.forecaster.guidance else None
            self.collector.see_strides(changes, series, scores, settling, self.ticker.last, guided)

    def _reject(self, rows: Records, reasons: Sequence[str], applied: Applied) -> None:
        """`rows` are ROW or CHANGE records."""
        sources, names = [*self.repeats.next_record, None], [*self.variables.names, None]
        described = pl.DataFrame(
            {
                "entity": [self.entities.names[slot] for slot in rows["slot"].tolist()],
                "variable": [names[variable] for variable in rows["variable"].tolist()],
                "source": [sources[source] for source in rows["source"].tolist()],
                "reason": reasons,
                **{name: rows[name].copy() for name in ("time", "value", "action", "record")},
            }
        ).with_columns(value=pl.when(pl.col("action") == SET).then("value"))
        applied.rejected = pl.concat([applied.rejected, described.select(REJECTED.names()).cast(REJECTED)])


def _earliest(*times: int | None) -> int | None:
    return min((time for time in times if time is not None), default=None)
