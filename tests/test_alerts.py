from dataclasses import replace

import msgspec
import numpy as np
import polars as pl
import pytest

from helpers import checked, frame, make_settings, messages, micros, record
from offbeat import Engine, Intake, Pipeline, UsageError, snapshot
from offbeat.rules import chances
from offbeat.baseline import NORMAL_SCORES
from offbeat.demo import ward
from offbeat.durations import HOUR
from offbeat.episodes import Episode
from offbeat.features import Queries
from offbeat.forecaster import Forecaster
from offbeat.issuing import issue
from offbeat.report.alerts import judge_rule

LOW = {"variable": "MAP", "below": 65, "within": "2h"}
SETTINGS = make_settings(alerts={"low": LOW})


def told(pipeline):
    news, pipeline.news[:] = (
        [(item.entity, item.end is None) for item in pipeline.news if getattr(item, "rule", None)],
        [],
    )
    return news


def test_the_probability_is_the_largest_within_the_horizon():
    quantiles, asked = (
        np.array([80, 65 + 0.6745 * 5, 72, 90])[:, None] + 5 * NORMAL_SCORES,
        Queries(*np.zeros((3, 4), int)),
    )
    assert chances(SETTINGS.alerts["low"], asked, quantiles)[1] == pytest.approx([0.25], abs=1e-3)
    high = make_settings(alerts={"high": {"variable": "MAP", "above": 90, "within": "1h"}}).alerts["high"]
    assert chances(high, asked, quantiles)[1] == pytest.approx([0.5])


def test_an_alert_stands_until_its_probability_has_halved():
    alarms = Alarms(SETTINGS)
    states = [
        alarms.update("low", ["a"], np.array([n]), np.array([p]))[0]
        for n, p in enumerate([0.49, 0.5, 0.3, 0.6, 0.24, 0.49])
    ]
    assert states == [False, True, True, True, False, False]
    opened, ended = alarms.news
    assert (opened.id, opened.start, opened.probability, ended.end) == (ended.id, 1, 0.5, 4)
    assert Episode.from_message(msgspec.json.encode(ended.message())) == ended
    assert [
        Episode.from_message(junk) for junk in (None, b"[]", b"{}", b'{"start": "2026-03-01T00:00:00", "end": null}')
    ] == [None] * 4


@pytest.mark.parametrize(
    "ending", [record(9, 90, "MAP"), record(9, close=True), None], ids=["recovery", "close", "silence"]
)
def test_an_alert_outlives_a_restart_and_ends_once(ending):
    pipeline = Pipeline(SETTINGS)
    pipeline.feed([record(0, value, "MAP", entity) for entity, value in (("a", 55), ("b", 90))], micros(0))
    assert told(pipeline) == [("a", True)]
    pipeline.engine = snapshot.load(snapshot.dump(pipeline.engine), SETTINGS)
    pipeline.engine.peek("a", [HOUR], 0)
    pipeline.feed([record(1, 56, "MAP")], micros(1))
    assert told(pipeline) == []
    pipeline.feed([ending] if ending else [], micros(9 if ending else 60))
    pipeline.feed([record(hour, 90, "MAP") for hour in range(10, 30)] if ending else [], micros(30 if ending else 61))
    assert told(pipeline) == [("a", False)]


def test_what_was_published_after_the_snapshot_is_taken_on_and_a_removed_rule_ends():
    pipeline = Pipeline(SETTINGS)
    saved = snapshot.dump(pipeline.engine)
    pipeline.feed([record(0, 55, "MAP")], micros(0))
    restored = snapshot.load(saved, SETTINGS)
    over = replace(pipeline.news[0], start=micros(50), end=micros(51))  # before its entity's clock was reset
    restored.alarms.recall([replace(over, end=None), *pipeline.news, over], lambda entity: True)
    assert (restored.alarms.episodes(), restored.alarms.news) == (pipeline.news, [])
    (ended,) = snapshot.load(snapshot.dump(pipeline.engine), make_settings()).alarms.news
    assert (ended.id, ended.end) == (pipeline.news[0].id, micros(0))


def test_engines_that_share_a_pass_give_what_they_would_alone(ward_model):
    settings = make_settings(alerts={"low": LOW | {"below": 80}, "unseen": LOW | {"variable": "none"}})
    readings, forecaster = checked(ward.readings(beds=12, hours=10), settings), Forecaster(settings, ward_model)
    outcomes = []
    for together in (True, False):
        engines = [Engine(settings, forecaster) for _ in range(3)]
        for place, batch in Intake(settings, 3).route(readings, 0).items():
            engines[place].apply([batch] * (place + 1))
        assert engines[0].variables.names != engines[1].variables.names
        found = messages([issue(engines, 0)] if together else [engine.forecast(0) for engine in engines])
        outcomes.append((found, [engine.alarms.news for engine in engines]))
    assert outcomes[0] == outcomes[1]
    assert 0 < sum(map(len, outcomes[0][1])) < 12


def test_precision_recall_and_lead_on_a_known_stay():
    values = [80, 75, 70, 60, 62, 80, 80, 80]
    readings = checked(frame([("a", hour, "MAP", value) for hour, value in enumerate(values)]), SETTINGS)
    assessed = readings.select(
        "entity", origin=pl.col("time").dt.epoch("us"), last="value", open=pl.int_range(8).is_in([1, 2, 3, 5])
    )
    found = judge_rule(SETTINGS.alerts["low"], assessed, readings.with_row_index("arrived").lazy())
    assert (found["forecasts"], found["followed_by_a_crossing"], found["onsets"]) == (7, 3, 1)
    assert found["rule"] == {
        "alerts": 2,
        "precision": 0.75,
        "recall": 1,
        "onsets_warned": 1,
        "median_lead_minutes": 120,
    }
    assert found["threshold"] == {
        "alerts": 1,
        "precision": 0.5,
        "recall": 1 / 3,
        "onsets_warned": 0,
        "median_lead_minutes": None,
    }
    assert found["matched_threshold"]["at"] == 75


@pytest.mark.parametrize(
    ("change", "message"),
    [({"above": 1}, "either below or above"), ({"within": "5h"}, "longest horizon"), ({"clear": 0.9}, "clear")],
)
def test_mistakes_in_a_rule_are_named(change, message):
    with pytest.raises(UsageError, match=f"alerts.low.*{message}"):
        make_settings(alerts={"low": LOW | change})
