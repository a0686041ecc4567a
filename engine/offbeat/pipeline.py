"""Intake, one Engine and the Learner, connected directly: for the backtest, the demo and users' own Python."""

from collections import Counter
from collections.abc import Sequence

import polars as pl

from offbeat.engine.engine import Applied, Engine
from offbeat.forecasting.forecaster import Forecaster
from offbeat.forecasting.forecasts import Forecasts
from offbeat.forecasting.trained import TrainedModel
from offbeat.intake.entity_table import EntityTable, entity_file
from offbeat.intake.intake import Checked, Intake, count_reasons, table_batches
from offbeat.intake.journal import ENTRIES, JournalBatch
from offbeat.learning import jobs
from offbeat.learning.learner import Learner, forecaster_for
from offbeat.monitoring.scoreboard import Scoreboard
from offbeat.settings import Settings
from offbeat.training import check_model
from offbeat.windows.ticks import tick_period
from offbeat_connectors.columns import from_table


class Pipeline:
    """Times are microseconds since 1970, and `now` is the caller's clock: the wall's, or a backtest's."""

    def __init__(self, settings: Settings, model: TrainedModel | None = None) -> None:
        check_model(settings)
        self.settings = settings
        self.intake = Intake(settings)
        self.intake.normaliser.check_units()
        self.engine = Engine(settings, Forecaster(settings, model))
        self.learner = Learner(settings)
        if model:
            self.learner.give(model)
        self.news = self.learner.news  # episodes and decisions about models, for the caller to take and clear
        self.scoreboard = Scoreboard(settings.forecast.horizons)
        self.accepted = 0
        self.archived = 0
        self.thinned = 0
        self.ambiguous = 0
        self.rejected: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        self._now: int | None = None
        self._file = entity_file(settings)
        self._new_table = EntityTable(self._file.rows) if self._file else None  # until the Engine has been given it

    def feed(self, readings: pl.DataFrame | Sequence[bytes], now: int) -> list[Forecasts]:
        """Takes records, or a frame of entity, time, variable and value. Gives the forecasts now due."""
        if self._file and self._file.refresh():
            self._new_table = EntityTable(self._file.rows)
        if isinstance(readings, pl.DataFrame):
            decoded = from_table(readings, self.settings.dialect())
        else:
            decoded = self.intake.decode(readings)
        self.apply(self.check(decoded, now).readings, now)
        self.learn()
        return self.forecasts(now)

    def check(self, decoded: pl.DataFrame, now: int | None = None) -> Checked:
        checked = self.intake.check(decoded, now)
        self.rejected += count_reasons(checked.rejected)
        self.skipped += checked.skipped
        self.ambiguous += checked.ambiguous
        return checked

    def apply(self, checked: pl.DataFrame, now: int) -> Applied:
        # The service journals an empty batch in every tick period. A gap is ticked through as far as it can matter.
        period, since = tick_period(self.settings), now if self._now is None else self._now
        missed = range(since + period, min(now, since + self.settings.forecast.idle_limit + 3 * period), period)
        ticks = [JournalBatch(arrival, ENTRIES.to_frame()) for arrival in missed]
        tables, self._new_table = [] if self._new_table is None else table_batches(self._new_table, now), None
        applied, *merged = self._with_transfers([*ticks, *tables, self.intake.route(checked, now)[0]], now)
        self._now = now
        for own in (applied, *merged):
            self._count(own, now)
        applied.scores = [scores for own in (applied, *merged) for scores in own.scores]
        return applied

    def prime(self, checked: pl.DataFrame, now: int) -> None:
        """Fills windows with readings that the model has trained on. They are not counted, scored or learned from."""
        tables = [] if self._new_table is None else table_batches(self._new_table, now)
        self._with_transfers([*tables, self.intake.route(checked, now)[0]], now)
        while self.engine.forecast(now, throttle=False):
            pass
        alerts = {one.id: one for one in self.engine.alerts.take_news()}
        self.news += [one for one in alerts.values() if one.end is None]

    def erase(self, entity: str) -> None:
        """From the Engine and the Learner, under every name that it was merged from or into."""
        names, new, now = set[str](), {entity}, self._now or 0
        while new:
            names |= new
            applied = self.engine.apply([JournalBatch(now, ENTRIES.to_frame(), erase=sorted(names))])
            self._count(applied, now)
            new = {name for pair in applied.linked for name in pair if name} - names
        self.learner.erase(sorted(names))

    def _with_transfers(self, batches: list[JournalBatch], now: int) -> list[Applied]:
        """Applies them, and then whatever merged entities send on to their survivors."""
        done = [self.engine.apply(batches)]
        while transfers := done[-1].transfers:
            done.append(self.engine.apply([self.intake.route(rows, now)[0] for rows in transfers]))
        return done

    def _count(self, applied: Applied, now: int) -> None:
        self.accepted += applied.accepted
        self.archived += applied.archived
        self.thinned += applied.thinned
        self.rejected += count_reasons(applied.rejected)
        for scores in applied.scores:
            self.scoreboard.add(scores, now)
        if applied.evidence:
            self.learner.observe(applied.evidence)

    def learn(self) -> None:
        """Trains if that is due, which takes seconds, and has the Engine serve what has been learned so far."""
        if self._now is not None:
            self.learner.expire(self._now)
        if job := self.learner.next_job(self.engine.outside.table):
            self.learner.finish(job, jobs.run(job))
        self.engine.forecaster = forecaster_for(self.learner.release(), self.settings, self.engine.forecaster)

    def features(self, entity: str | None = None) -> pl.DataFrame:
        return self.engine.features(entity)

    def forecasts(self, now: int, *, throttle: bool = True) -> list[Forecasts]:
        batches = []
        while forecasts := self.engine.forecast(now, throttle=throttle):
            batches.append(forecasts)
        self.news += self.engine.alerts.take_news()
        return batches
