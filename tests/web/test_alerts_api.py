"""What the API and the metrics make of alerts, over the demo's in-process engine."""

import pytest
from fastapi.testclient import TestClient

from helpers import frame, make_settings, micros
from offbeat import Pipeline
from offbeat.demo import feed
from offbeat.demo.run import _Playback
from offbeat.intake.journal import ENTRIES, Acknowledgement, JournalBatch
from offbeat.metrics import Metrics
from offbeat.web.api import create_app
from offbeat.web.backend import Backend
from offbeat_connectors.columns import from_frame

LOW = {"variable": "MAP", "below": 65, "within": "1h"}
RULES = {"low": LOW | {"where": "entity <> 'spared'"}, "quiet": {"silent_for": "2h"}}


def served(rules=RULES, **tables):
    """Has a live alert on a reading, one on silence, and a historic one."""
    settings = make_settings(model={"start": "scratch"}, alerts=rules, **tables).without_learning()
    backend = Backend(settings, Metrics(settings))
    playback = _Playback(backend, Pipeline(settings), "")
    playback._step(from_frame(frame([("gone", 0, "MAP", 80)]), None), micros(0))
    rows = [("a", 3, "MAP", 40), ("spared", 3, "MAP", 40), ("archived", -100, "MAP", 40)]
    playback._step(from_frame(frame(rows), None), micros(3))
    return TestClient(create_app(backend), "http://127.0.0.1"), backend


@pytest.fixture(scope="module")
def client():
    return served()[0]


def alert_of(client, entity, **request):
    return next(one for one in client.get("/api/alerts", **request).json()["open"] if one["entity"] == entity)


def test_a_historic_alert_is_shown_as_past_and_is_never_counted(client):
    alerts = client.get("/api/alerts").json()
    assert sorted((one["entity"], one["rule"]) for one in alerts["open"]) == [("a", "low"), ("gone", "quiet")]
    assert [one["entity"] for one in alerts["historic"]] == ["archived"]
    assert client.get("/api/overview").json()["open_alerts"] == 2
    rows = client.get("/api/entities").json()["attention"]
    assert {row["entity"]: len(row["alerts"]) for row in rows} == {"a": 1, "gone": 1}
    shown = client.get("/api/entity", params={"entity": "archived"}).json()
    assert (shown["alerts"], len(shown["historic"])) == ([], 1)
    metrics = client.get("/metrics").text
    for series in ('alerts_total{rule="low"}', 'alerts_open{rule="low"}', 'total{notice="opened",rule="low"}'):
        assert f"{series} 1.0" in metrics


def test_a_forecast_carries_an_alert_on_silence_and_a_line_is_drawn_only_where_its_rule_applies(client):
    (alert,) = client.get("/api/forecast", params={"entity": "gone"}).json()["alerts"]
    assert (alert["rule"], alert["cause"]) == ("quiet", "silence")
    for entity, thresholds in (("a", [65]), ("spared", [])):
        assert client.get("/api/entity", params={"entity": entity}).json()["variables"][0]["thresholds"] == thresholds


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "by: say who"),
        ({"json": {"by": "  "}}, "by: say who"),
        ({"json": {"by": "x" * 101}}, "at most 100 characters"),
        ({"json": {"by": 7}}, "the body must be JSON"),
        ({"json": {"by": "Sam", "until": "1h"}}, "unknown field `until`"),
        ({"content": b'{"by": "\\ud800"}'}, "the body must be JSON"),
        ({"content": b"by=Sam"}, "the body must be JSON"),
        ({"params": {"by": "Sam", "for": "soon"}}, "for: expected a duration"),
        ({"params": {"by": "Sam", "for": "0s"}}, "longer than 0"),
        ({"params": {"by": "Sam", "for": "24h1s"}}, "at most 24h"),
        ({"params": {"by": "Sam", "fro": "1h"}}, "there is no parameter fro"),
        ({"params": {"by": "Sam"}, "json": {"by": "Ana"}}, "give by only once"),
    ],
)
def test_a_bad_acknowledgement_says_what_is_wrong_and_changes_nothing(client, given, cause):
    reply = client.post(f"/api/alerts/{alert_of(client, 'a')['id']}/acknowledge", **given)
    assert reply.status_code == 422
    assert cause in reply.json()["detail"]
    assert alert_of(client, "a")["acknowledged_by"] is None


def test_acknowledging_needs_the_token_or_the_services_own_page(client):
    path = f"/api/alerts/{alert_of(client, 'a')['id']}/acknowledge?by=Sam"
    assert client.post(path, headers={"origin": "https://elsewhere.example"}).status_code == 403
    assert client.post("/api/alerts/unheard-of/acknowledge?by=Sam").status_code == 404

    guarded = served(http={"token": "secret"})[0]
    token = {"authorization": "Bearer secret"}
    path = f"/api/alerts/{alert_of(guarded, 'a', headers=token)['id']}/acknowledge?by=Sam&for=24h"
    assert guarded.post(path).status_code == 401
    assert guarded.post(path, headers=token).json()["silenced_until"] == "2026-03-02T03:00:00Z"


def test_an_acknowledgement_from_a_host_whose_clock_is_ahead_ages_nothing():
    pipeline = Pipeline(make_settings(model={"start": "scratch"}).without_learning())
    pipeline.feed(frame([("a", 0, "MAP", 80)]), micros(0))
    acknowledgement = Acknowledgement("0123", "Sam")
    days = range(1, 200)
    pipeline.engine.apply(
        [JournalBatch(micros(24 * day), ENTRIES.to_frame(), acknowledgement=acknowledgement) for day in days]
    )
    assert pipeline.engine.entities.has_window("a")


def test_a_where_that_cannot_be_worked_out_is_on_the_page_in_a_metric_and_in_the_log(tmp_path, caplog):
    (tmp_path / "beds.csv").write_text("entity,age\na,70\n")
    client, _ = served({"low": LOW | {"where": "aeg > 65"}}, entities={"table": tmp_path / "beds.csv"})
    assert "aeg" in client.get("/api/health").json()["faulty_conditions"]["low"]
    assert 'offbeat_alert_rule_where_faulty{rule="low"} 1.0' in client.get("/metrics").text
    assert "alert low covers every entity" in caplog.text


def test_a_rules_series_come_and_go_with_it():
    client, backend = served()
    backend.metrics.use_rules(make_settings(alerts={"lower": LOW}))
    metrics = client.get("/metrics").text
    assert ('rule="low"' in metrics, 'offbeat_alerts_total{rule="lower"} 0.0' in metrics) == (False, True)


@pytest.mark.parametrize(("lookback", "speed"), [("24h", 600), ("24h", 1), ("10m", 600)])
def test_the_simulated_feed_is_neither_historic_nor_early(lookback, speed):
    settings = make_settings(lookback, ["1m"])
    readings, pace = feed.one_round(settings, 4, speed, micros(0))
    times = readings["time"].dt.epoch("us")
    ages = micros(0) + (times - times.min()) / pace - times
    assert 0 <= ages.min() <= ages.max() < settings.forecast.lookback
