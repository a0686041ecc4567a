"""Wrong clocks, quiet sources and private data, where no broker is needed. test_faults.py has those that need one."""

import pytest

from helpers import checked, frame, make_settings, messages, micros, record, window
from offbeat import Engine, Intake, Pipeline, snapshot
from offbeat.base.durations import HOUR, SECOND
from offbeat.base.episodes import Episode
from offbeat.base.logs import without_text
from offbeat.intake.journal import JournalBatch
from offbeat.metrics import Metrics
from offbeat.service.context import Context
from offbeat.service.ingest import journal_writer
from offbeat_connectors.formats.rows import Message

YEAR = 24 * 365


class Host:
    """The service's way into the journal, and an Engine, on a host whose clock the test sets."""

    def __init__(self, monkeypatch, now, **tables):
        self.settings, self.now = make_settings(kafka={}, **tables), now
        monkeypatch.setattr(journal_writer, "wall_clock", lambda: self.now)
        self.metrics, self.engine = Metrics(self.settings), Engine(self.settings)
        self._journal_writer = journal_writer.JournalWriter(
            Context(self.settings, self.settings.kafka, None, self.metrics, 1)
        )

    def receive(self, records):
        delivery = journal_writer.Delivery("http", self.settings.dialect(), list(map(Message, records)))
        outgoing, *_ = self._journal_writer.prepare([delivery], self.now)
        batches = [JournalBatch.decode(one.value, 0) for one in outgoing if one.partition is not None]
        self.metrics.count_applied(self.engine.apply(batches), self.now)

    def restart(self):
        self.engine = snapshot.load(snapshot.dump(self.engine), self.settings)

    def metric(self, name, **labels):
        return self.metrics.registry.get_sample_value(f"offbeat_{name}", labels)


def test_future_clock(monkeypatch):
    host = Host(monkeypatch, micros(10))
    host.receive([record(34, 1)])
    host.receive([record(hour, 1, entity="abc"[hour % 3]) for hour in range(10)])
    assert (host.metric("rejected_total", reason="future"), host.metric("readings_total")) == (1, 10)
    assert max(window(host.engine)) == ("HR", 9)
    assert host.metric("host_clock_suspect") == 0


@pytest.mark.parametrize("host_hour", [2, 2 * YEAR], ids=["seen to be in the future", "accepted, in a replay"])
def test_a_stations_wrong_clock_does_not_outlive_a_restart(monkeypatch, host_hour):
    host = Host(monkeypatch, micros(host_hour))
    host.receive([record(YEAR, 1)])
    host.restart()
    host.receive([record(0, 2), record(1, 3)])
    assert window(host.engine) == {("HR", 0): 2, ("HR", 1): 3}


def test_a_host_that_boots_in_1970_says_so_and_loses_nothing(monkeypatch, caplog):
    host = Host(monkeypatch, micros(0))
    for hour, now in enumerate([micros(0), 5 * SECOND, HOUR + 5 * SECOND, micros(3)]):
        host.now = now
        host.restart()
        host.receive([record(hour, hour)])
        assert host.metric("host_clock_suspect") == (now < micros(0))
    assert len(window(host.engine)) == 4
    assert caplog.text.count("this host's clock is before 2025") == 1


def test_skew_on_every_source_at_once_is_reported_as_the_hosts_fault(monkeypatch, caplog):
    host = Host(monkeypatch, micros(-30))
    for entity, suspect in zip("aabc", [0, 0, 0, 1], strict=True):
        host.receive([record(0, 1, entity=entity)])
        assert host.metric("host_clock_suspect") == suspect
    assert "every source is ahead of this host's clock" in caplog.text
    host.now = micros(0)
    host.receive([record(0, 1)])
    assert (host.metric("host_clock_suspect"), host.metric("readings_total")) == (0, 1)


def test_two_hosts_whose_clocks_disagree_do_not_age_entities_faster():
    settings = make_settings()
    engine, route = Engine(settings), Intake(settings).route
    engine.apply([route(checked(frame([("quiet", 0, "HR", 1)]), settings), micros(0))[0]])
    busy = checked(frame([("busy", 0, "HR", 1)]), settings)
    engine.apply([route(busy, micros(turn / 60 - turn % 2 * YEAR))[0] for turn in range(600)])
    assert "quiet" in engine.entities.slots
    engine.apply([route(busy, micros(hour - YEAR))[0] for hour in range(10, 60)])  # only the slow host is left
    assert "quiet" not in engine.entities.slots


def test_readings_added_during_a_long_backfill_are_not_in_the_future(monkeypatch):
    host = Host(monkeypatch, micros(0), lookback="20m", horizons=["5m"])
    for minute in range(11):
        host.now = micros(minute / 60)
        host.receive([record((2 * minute - 10) / 60, minute)])
    assert (host.metric("readings_total"), host.metric("rejected_total", reason="future")) == (11, 0)


def test_daylight_saving(monkeypatch):
    host = Host(monkeypatch, micros(YEAR), input={"timezone": "America/Chicago"})
    for day in ("2026-03-08", "2026-11-01"):
        host.receive([record(0, hour, entity=day, time=f"{day} 0{hour}:30") for hour in range(4)])
    hours = [sorted(hour % 24 for _, hour in window(host.engine, day)) for day in ("2026-03-08", "2026-11-01")]
    assert hours == [[6.5, 7.5, 8.5], [5.5, 6.5, 8.5, 9.5]]
    assert (host.metric("rejected_total", reason="bad_time"), host.metric("ambiguous_times_total")) == (1, 1)


def test_assumed_timezone(monkeypatch, caplog):
    local = record(0, 1, time="20260105080000")
    intake = Intake(make_settings(input={"timezone": "America/Chicago"}))
    assert intake.check(intake.decode([local])).readings["time"][0].isoformat() == "2026-01-05T14:00:00+00:00"
    host = Host(monkeypatch, micros(0))
    host.receive([local])
    host.receive([local])
    assert host.metric("rejected_total", reason="no_timezone") == 2
    assert caplog.text.count("set input.timezone") == 1


def test_an_idle_source_gets_its_last_forecast_by_the_timer_and_is_then_freed():
    pipeline = Pipeline(make_settings(forecast={"min_interval": "1m"}))
    published = [pipeline.feed([record(0, n, f"v{n}")], micros(0) + n * SECOND) for n in range(3)]
    assert [len(batches) for batches in published] == [1, 0, 0]
    (last,) = messages(pipeline.feed([], pipeline.engine.next_due(micros(0) + 3 * SECOND)))
    assert list(last["variables"]) == ["v0", "v1", "v2"]
    pipeline.feed([], micros(51))
    assert (len(pipeline.engine.entities), len(pipeline.engine.store), pipeline.engine.scorer.pending) == (0, 0, {})


def test_a_reused_bed_is_not_scored_against_the_last_patient_even_after_a_restart():
    pipeline = Pipeline(make_settings())
    pipeline.feed([record(hour, 60) for hour in range(6)] + [record(5.5, close=True)], micros(6))
    pipeline.engine = snapshot.load(snapshot.dump(pipeline.engine), pipeline.settings)
    (forecast,) = messages(pipeline.feed([record(hour, 140) for hour in range(6, 14)] + [record(5, 60)], micros(14)))
    assert set(window(pipeline.engine).values()) == set(forecast["variables"]["HR"]["value"]) == {140}
    assert (pipeline.scoreboard.overall("HR").mae, pipeline.rejected) == (0, {"closed": 1})


def test_a_variable_that_has_gone_leaves_the_drift_metrics():
    metrics, labels = Metrics(make_settings()), {"variable": "HR", "kind": "noise"}
    metrics.count_news([Episode("noise", "HR", None, 0, None, "")], micros(0))
    for hour, count in ((47, 1), (49, None)):
        metrics.show_engines([], "baseline", micros(hour))
        assert metrics.registry.get_sample_value("offbeat_drift_episodes_total", labels) == count


def test_an_unforeseen_error_is_shown_without_what_it_quotes():
    marker = "patient-" + "zx81"
    with pytest.raises(KeyError) as raised:
        {}[marker]
    assert marker not in without_text(raised.value)
    assert "test_scenarios.py" in without_text(raised.value)
    assert "KeyError" in without_text(raised.value)
