"""Prometheus metrics. Labels are reasons, variables, horizons and topics: never an entity or a value."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from offbeat.base.durations import SECOND
from offbeat.base.episodes import Episode, Notice
from offbeat.base.terminal import printable
from offbeat.engine.engine import Applied, Engine
from offbeat.forecasting.forecasts import Forecasts
from offbeat.intake.intake import REASONS, SKIPS, Checked, count_reasons
from offbeat.learning.learner import Learner
from offbeat.learning.versions import Action, Event
from offbeat.monitoring.rules import unable_to_fire, unread_inputs
from offbeat.monitoring.scoreboard import Scoreboard
from offbeat.settings import Settings

log = logging.getLogger(__name__)

LATENCY_BUCKETS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10, 30, 120)
# Metric, the Tally's attribute, and help.
_RECENT = (
    ("offbeat_forecast_mae", "mae", "Recent mean absolute error, in the variable's unit."),
    ("offbeat_forecast_relative_mae", "relative_mae", "Recent mean absolute error over that of persistence."),
    ("offbeat_interval_coverage", "coverage", "Recent share of readings inside the published interval."),
    ("offbeat_chance_skill", "brier_skill", "Recent Brier skill, against climatology, of an amount's chance."),
)
_TOTALS = (
    ("offbeat_scored", "count", "Forecasts scored."),
    ("offbeat_absolute_error", "error", "Sum of absolute errors."),
    ("offbeat_persistence_absolute_error", "naive_error", "Sum of persistence's absolute errors."),
    ("offbeat_covered", "covered", "Scored readings inside the published interval."),
    ("offbeat_above_zero", "wet", "Scored readings of an amount that were above zero."),
    ("offbeat_chance_squared_error", "brier", "Sum of squared errors of an amount's chance."),
)
_UNUSUAL = tuple(
    (name.replace("offbeat", "offbeat_unusual"), attribute, f"{meaning[:-1]}, where the last value was unusual.")
    for name, attribute, meaning in _TOTALS[:4]
)
RULE_PATIENCE = 10 * SECOND  # from the first reading, before the log says that a rule's variable has not come
DRIFT_KINDS = ("noise", "rate", "level", "error")


class Metrics(Collector):
    def __init__(self, settings: Settings) -> None:
        self.registry = registry = CollectorRegistry()
        self._settings, self._idle_limit = settings, settings.forecast.idle_limit
        self._scoreboard = Scoreboard(settings.forecast.horizons)
        self._lock = threading.Lock()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"offbeat_{name}_total", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"offbeat_{name}", meaning, labels, registry=registry)

        self.readings = counter("readings", "Readings, retractions and events such as closes applied.")
        self.rejected = counter("rejected", "Readings rejected, and their records dead-lettered.", "reason")
        self.skipped = counter("skipped", "Missing values, and other rows that are no fault of their sender.", "reason")
        self.repeated = counter("repeated", "Readings dropped because a crash had them journalled twice.")
        self.archived = counter(
            "archived", "Applied readings that were too old for their window, and went to training."
        )
        self.doubted = counter("doubted", "Applied readings so wild that forecasts waited for a second to agree.")
        self.thinned = counter("thinned", "Applied readings later thinned from their window.")
        self.resets = counter("entity_resets", "Entities that started again, since their own clock was wrong.")
        self.evicted = counter("entities_evicted", "Barely seen entities forgotten early, to make room at a limit.")
        self.ambiguous = counter("ambiguous_times", "Readings whose local time came twice, as clocks went back.")
        self.host_clock = gauge("host_clock_suspect", "1 if this host's clock is probably wrong.")
        self.table_faulty = gauge("entity_table_faulty", "1 if the entity table's file has become unusable.")
        self.rules_faulty = gauge("alert_rules_faulty", "1 if the settings file is faulty, and older rules stand.")
        self.mqtt_down = gauge("mqtt_disconnected", "1 if this worker should be connected to MQTT, and is not.")
        self.mqtt_refused = counter("mqtt_refused", "Forecasts and alerts that the MQTT broker would not take.")
        self.webhook_sent = counter("webhook_delivered", "Alerts that a rule's webhook has taken.", "rule")
        self.webhook_failures = counter("webhook_failures", "Attempts to deliver an alert that failed.", "rule")
        self.webhook_refused = counter("webhook_refused", "Messages for a webhook that were given up.", "rule")
        self.webhook_delay = gauge(
            "webhook_delay_seconds", "The age of the oldest message that a webhook is owed.", "rule"
        )
        self.registry_down = gauge("registry_unavailable", "1 while records wait for the schema registry.")
        self.mllp_open = gauge("mllp_connections", "Open MLLP connections.")
        self.mllp_dropped = counter("mllp_dropped", "MLLP connections that this worker refused or ended.", "reason")
        self.erasures = gauge("erasures_pending", "Erasures that this worker is carrying out.")
        self.leaderless = gauge("partitions_leaderless", "This worker's partitions that wait for a Kafka broker.")
        self.ready = gauge("ready", "1 if /readyz says so.")
        self.restoring = gauge("restoring_partitions", "Journal partitions whose windows are not yet whole.")
        self.restore_left = gauge("restoring_batches", "Journal batches left to apply after the snapshots loaded.")
        self.restored_bytes = counter("restored_bytes", "Bytes of snapshots read.")
        self.gaps = counter("gap_records", "Records deleted from a topic before they were read.", "topic")
        self.forecasts = counter("forecasts", "Forecast messages acknowledged.")
        self.latency = Histogram(
            "offbeat_forecast_latency_seconds",
            "From fetching the oldest input record that a forecast newly reflects to the forecast's acknowledgement.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self.lag = gauge("consumer_lag", "Input records not yet read, in this worker's partitions.")
        self.journal_lag = gauge("journal_lag", "Journal batches not yet applied, in this worker's partitions.")
        self.entities = gauge("entities", "Entities remembered.")
        self.window_readings = gauge("window_readings", "Readings in windows.")
        self.window_bytes = gauge("window_bytes", "Bytes taken by windows and long memory, spare room included.")
        self.held = gauge("held_readings", "Readings far ahead of their entity's clock, awaiting a decision.")
        self.model = gauge("model_info", "1 for the model being served.", "model")
        self.episodes = counter("drift_episodes", "Drift episodes opened.", "variable", "kind")
        self.decisions = counter("model_decisions", "Models promoted, refused, rolled back and so on.", "action")
        self.training_runs = counter("training_runs", "Training runs ended, well or badly.")
        self.training_failures = counter("training_failures", "Training runs that crashed, hung or diverged.")
        self.learner = gauge("learner_active", "1 if this worker hosts the Learner.")
        self.replay = gauge("replay_readings", "Readings in the Learner's replay store.")
        self.drifting = gauge("drift_episodes_open", "Variables with an open drift episode.", "kind")
        self.faults = gauge("sensor_faults_open", "Sensors that are stuck, silent or sending a fault code.")
        self.silent = gauge("entities_silent", "Entities that have stopped reporting, and may just have ended.")
        self.alerts = counter("alerts", "Alerts opened, but for historic ones.", "rule")
        self.notices = counter("alert_notices", "Messages about alerts, but for historic ones.", "rule", "notice")
        self.alerts_open = gauge("alerts_open", "Alerts that are open, but for historic ones.", "rule")
        self.unable = gauge("alert_rule_unable", "1 if a rule cannot fire on this worker. Its log says why.", "rule")
        self.widened = gauge("alert_rule_where_faulty", "1 if a rule covers everyone, as its `where` fails.", "rule")
        gauge("interval_level", "The coverage that intervals aim for.").set(settings.forecast.interval)
        self.gaps.labels(settings.topics.input)
        self._rules: list[str] = []
        self._unable: set[str] = set()  # rules of which the log has said so
        self._faulty_conditions: dict[str, str] = {}  # likewise
        self.use_rules(settings)
        self._reading_since: int | None = None
        self._inputs_judged = False
        self._show_rules(set(), 0)
        self.show_learner(None)
        self._serving: str | None = None
        self._episode_times: dict[tuple[str, str], int] = {}
        for action in get_args(Action):
            self.decisions.labels(action)
        self.count_set_aside(dict.fromkeys(REASONS, 0), dict.fromkeys(SKIPS, 0))
        registry.register(self)
        ProcessCollector(registry=registry)

    def use_rules(self, settings: Settings) -> None:
        """Gives each of these rules its series, and drops those of rules that have gone."""
        webhooks = (self.webhook_sent, self.webhook_failures, self.webhook_refused, self.webhook_delay)
        by_rule = (self.alerts, self.alerts_open, self.unable, self.widened, *webhooks)
        with self._lock:
            self._settings = settings
            self._rules = list(settings.alerts)
            self._unable &= settings.alerts.keys()
            for metric in (*by_rule, self.notices):
                for sample in _samples(metric, "_total"):
                    if sample.labels["rule"] not in settings.alerts:
                        metric.remove(*sample.labels.values())
            for rule in self._rules:
                for metric in by_rule:
                    metric.labels(rule)
                for notice in get_args(Notice):
                    self.notices.labels(rule, notice)

    def count_set_aside(self, rejected: Mapping[str, int], skipped: Mapping[str, int]) -> None:
        for counter, counts in ((self.rejected, rejected), (self.skipped, skipped)):
            for reason, count in counts.items():
                counter.labels(reason).inc(count)

    def count_checked(self, checked: Checked) -> None:
        self.count_set_aside(count_reasons(checked.rejected), checked.skipped)
        self.ambiguous.inc(checked.ambiguous)

    def count_applied(self, applied: Applied, now: int) -> None:
        self.readings.inc(applied.accepted)
        self.repeated.inc(applied.repeated)
        self.archived.inc(applied.archived)
        self.doubted.inc(applied.doubted)
        self.thinned.inc(applied.thinned)
        self.resets.inc(applied.resets)
        self.evicted.inc(applied.evicted)
        self.count_set_aside(count_reasons(applied.rejected), {})
        with self._lock:
            for scores in applied.scores:
                self._scoreboard.add(scores, now)

    def count_published(self, forecasts: Forecasts, now: int) -> None:
        self.forecasts.inc(len(forecasts))
        for seconds in ((now - forecasts.waiting_since).clip(0) / SECOND).tolist():
            self.latency.observe(seconds)

    def count_news(self, news: Sequence[Episode | Event], now: int) -> None:
        for item in news:
            if isinstance(item, Event):
                self.decisions.labels(item.action).inc()
                self.training_failures.inc(item.action == "failed")
            elif item.rule:
                self._count_alert(item)
            elif item.end is None:
                self.episodes.labels(item.variable or "", item.kind).inc()
                with self._lock:
                    self._episode_times[item.variable or "", item.kind] = now

    def _count_alert(self, alert: Episode) -> None:
        with self._lock:
            if alert.rule in self._rules and alert.notice and not alert.historic:
                self.alerts.labels(alert.rule).inc(alert.notice == "opened")
                self.notices.labels(alert.rule, alert.notice).inc()

    def show_learner(self, learner: Learner | None) -> None:
        self.learner.set(learner is not None)
        self.replay.set(learner.replay.size if learner else 0)
        failed, silent = learner.drift.open_faults() if learner else (0, 0)
        self.faults.set(failed)
        self.silent.set(silent)
        kinds = [watch.open[2].kind for watch in learner.drift.watches.values() if watch.open] if learner else []
        for kind in DRIFT_KINDS:
            self.drifting.labels(kind).set(kinds.count(kind))

    def show_engines(self, engines: Sequence[Engine], model: str, now: int) -> None:
        self.entities.set(sum(len(engine.entities) for engine in engines))
        self.window_readings.set(sum(len(engine.store) for engine in engines))
        self.window_bytes.set(sum(engine.store.nbytes for engine in engines))
        self.held.set(sum(engine.clocks.held_count for engine in engines))
        with self._lock:
            for rule in self._rules:
                self.alerts_open.labels(rule).set(sum(engine.alerts.open_count(rule) for engine in engines))
            self._show_rules(set().union(*(engine.variables_read for engine in engines)), now)
            self._show_conditions(engines[0].alerts.faulty_conditions() if engines else {})
        if model != self._serving:
            self._serving = model
            self.model.clear()
            self.model.labels(model).set(1)
        with self._lock:
            self._scoreboard.forget_before(now - self._idle_limit)
            for labels in [labels for labels, time in self._episode_times.items() if time < now - self._idle_limit]:
                self.episodes.remove(*labels)
                del self._episode_times[labels]

    def _show_conditions(self, faults: dict[str, str]) -> None:
        for rule in self._rules:
            self.widened.labels(rule).set(rule in faults)
        for rule, fault in faults.items() - self._faulty_conditions.items():
            log.warning("alert %s covers every entity, since its `where` fails: %s", rule, printable(fault))
        self._faulty_conditions = faults

    def _show_rules(self, read: set[str], now: int) -> None:
        self._reading_since = (self._reading_since or now) if read else None
        if not self._inputs_judged and now - (self._reading_since or now) >= RULE_PATIENCE:
            self._inputs_judged = True
            for doubt in unread_inputs(self._settings, read):
                log.warning("%s", printable(doubt, 1000))
        unable = unable_to_fire(self._settings, read or None) if self._rules else {}
        for rule in self._rules:
            self.unable.labels(rule).set(rule in unable)
            if (
                rule in unable
                and rule not in self._unable
                and (not read or now - (self._reading_since or now) >= RULE_PATIENCE)
            ):
                log.warning("alert %s cannot fire: %s", rule, printable(unable[rule]))
                self._unable.add(rule)
            elif read and rule not in unable and rule in self._unable:
                self._unable.remove(rule)
                log.info("alert %s can now fire", rule)

    def rates(self) -> tuple[float, list[float]]:
        """The lag; and totals of readings, of forecasts, and of forecasts up to each bound of latency."""
        return _values(self.lag)[0], [
            *_values(self.readings),
            *_values(self.forecasts),
            *_values(self.latency, "_bucket"),
        ]

    def summary(self) -> dict[str, Any]:
        """Sums, which can be added to other workers'."""
        with self._lock:
            tallies = [(name, astuple(tally)) for name, _, tally in self._scoreboard.tallies(recent=True)]
        counts = {
            kind: {one.labels["reason"]: one.value for one in _samples(counter, "_total") if one.value}
            for kind, counter in (("rejected", self.rejected), ("skipped", self.skipped))
        }
        return counts | {"readings": _values(self.readings)[0], "model": self._serving, "tallies": tallies}

    def collect(self) -> Iterator[Metric]:
        for described in (_RECENT, _TOTALS, _UNUSUAL):
            kind = GaugeMetricFamily if described is _RECENT else CounterMetricFamily
            with self._lock:
                tallies = list(self._scoreboard.tallies(recent=described is _RECENT, unusual=described is _UNUSUAL))
            for name, attribute, meaning in described:
                family = kind(name, meaning, labels=("variable", "horizon"))
                for variable, horizon, tally in tallies:
                    if (value := getattr(tally, attribute)) is not None:
                        family.add_metric((variable, horizon), value)
                yield family


def _samples(metric: Collector, suffix: str) -> list[Sample]:
    return [
        one for family in metric.collect() for one in family.samples if one.name in (family.name, family.name + suffix)
    ]


def _values(metric: Collector, suffix: str = "_total") -> list[float]:
    return [one.value for one in _samples(metric, suffix)]
