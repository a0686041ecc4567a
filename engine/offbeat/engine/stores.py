"""Everything that one Engine keeps, wired together. `parts` lists what of it is kept per entity."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from offbeat.alerts.tracker import AlertTracker
from offbeat.base.arrays import FOREVER, NEVER, Floats, Ints, Records
from offbeat.engine.agenda import Agenda
from offbeat.engine.deriving import Deriver
from offbeat.engine.descriptions import describe
from offbeat.engine.locations import Location
from offbeat.engine.outside import Outside
from offbeat.engine.repeats import Repeats
from offbeat.engine.stays import Stays
from offbeat.forecasting.forecaster import Forecaster
from offbeat.forecasting.forecasts import Description
from offbeat.intake.reconcile import Reconciler
from offbeat.monitoring.evidence import EvidenceCollector
from offbeat.monitoring.recent import RecentForecasts
from offbeat.monitoring.scoring import Scorer
from offbeat.settings import Settings
from offbeat.windows.clocks import Clocks
from offbeat.windows.entities import Entities
from offbeat.windows.grid import Windows
from offbeat.windows.store import WindowStore, as_changes
from offbeat.windows.ticks import Ticker, tick_period
from offbeat.windows.variables import Variables


class Stores:
    def __init__(self, settings: Settings, forecaster: Forecaster | None = None, variables: Sequence[str] = ()) -> None:
        forecast = settings.forecast
        limits = settings.limits
        self.settings = settings
        self._forecaster = forecaster or Forecaster(settings)
        self.variables = Variables(settings.variables, limits.variables, variables)
        self.entities = Entities(limits.entities)
        self.store = WindowStore(forecast.lookback, self.variables, limits.entity_readings, forecast.remembered)
        self.store.memory.doubt_by(self._forecaster.model.encoder.fence if self._forecaster.model else None)
        self.clocks = Clocks(forecast.lookback, self.entities, self.variables, self.store)
        self.outside = Outside(settings, self.entities, self.store, self.variables)
        self.deriver = Deriver(settings, self.variables, self.entities)
        self.agenda = Agenda(self.entities, self.store, forecast.min_interval)
        self.scorer = Scorer(forecast, self.entities, self.variables)
        self.collector = EvidenceCollector(settings, self.entities, self.variables, self.outside.lots)
        self.recent = RecentForecasts()
        self.repeats = Repeats()
        self.reconciler = Reconciler(limits.entities, limits.variables)
        locations: dict[str, Location] = {}
        self.describe = partial(describe, self.outside, locations, self.reconciler)
        self.alerts = AlertTracker(settings, self.entities, self.variables, self.describe)
        self.alerts.model = self._forecaster.name
        self.stays = Stays(settings, self.entities, locations, self.alerts.review)
        self.ticker = Ticker(tick_period(settings))
        self.idle_ticks = -(-forecast.idle_limit // self.ticker.period)  # after which what is unheard of is forgotten
        self.offset = -1  # of the last batch applied
        self.asleep_until = NEVER  # the wall time before which `wake` does nothing
        self.heard_until = FOREVER  # and the wall time up to which it has had all that arrived, if a caller knows that
        self.doubted = 0  # readings, since this Engine was made
        self.variables_read: set[str] = set()  # of which a reading has come; kept only for rules and expressions
        self.on_changes: Callable[[Records], None] = lambda changes: None  # is given every CHANGE that is written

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

    def windows(self, slots: Ints) -> Windows:
        return self.store.cut(slots, self.entities.table["clock"][slots])

    def last_arrival(self) -> int:
        """Returns the latest wall time that the state knows of."""
        return int(self.entities.table["arrived"].max(initial=self.ticker.last))

    def description(self, entity: str) -> Description:
        return self.describe([entity]).get(entity, Description())

    def note_read(self, numbers: Ints) -> None:
        self.variables_read.update(self.variables.names[number] for number in np.flatnonzero(np.bincount(numbers)))

    # Alert rules

    def thresholds(self, rule: str, slots: Ints) -> Floats:
        keys = self.entities.table["key"][slots]
        return self.outside.table.thresholds(rule, keys, self.alerts.rules[rule].threshold)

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

    def wake(self, now: int) -> None:
        """Does for alert rules what the wall clock has made due. `forecast` calls it."""
        now = min(now, self.heard_until)
        if not self.alerts.rules or now < self.asleep_until:
            return
        if len(lapsed := self.deriver.take_lapsed(now)):
            self.alerts.read(lapsed, rules=self.settings.threshold_rules)
        self.alerts.wake(now)
