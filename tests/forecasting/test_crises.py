"""Levels that step, wild values, old readings and first readings, through the whole engine."""

import numpy as np
import polars as pl
import pytest

from helpers import checked, frame, make_settings, messages, micros, record
from offbeat import Pipeline
from offbeat.backtest.running import run_backtest
from offbeat.demo import ward

MODELLED = pytest.mark.parametrize("modelled", [False, True], ids=["no model", "model"])


def last_message(rows, model=None, **tables):
    pipeline = Pipeline(make_settings(**tables).without_learning(), model)
    return messages(pipeline.feed(frame(rows), micros(max(row[1] for row in rows))))[-1], pipeline


@MODELLED
@pytest.mark.parametrize("seed", range(25))
def test_a_level_that_steps_and_stays_is_inside_the_interval_and_its_rule_is_open(ward_model, modelled, seed):
    rng = np.random.default_rng(seed)
    name = rng.choice([*ward.SIGNS, "unknown"])
    sign, gap = ward.SIGNS.get(name, ward.SIGNS["HR"]), rng.choice([1 / 60, 0.25, 1])
    step, noise = rng.choice([-1, 1]) * sign.noise * 10 ** rng.uniform(-0.5, 7), rng.choice([0, 0.5]) * sign.noise
    noise *= abs(step) > 10 * noise  # so that all eight readings are past the rule
    rule = {"variable": name, "above" if step > 0 else "below": sign.typical + step / 2, "within": "1h"}
    pipeline = Pipeline(
        make_settings(alerts={"rule": rule}, learning={"fine_tune": False}), ward_model if modelled else None
    )
    # Others go first, and teach the blend that the last value is mere noise about the window's median.
    others = [
        (str(e), place * gap, name, rng.normal(sign.typical, sign.noise)) for e in range(10) for place in range(200)
    ]
    before = [("a", place * gap, name, rng.normal(sign.typical, sign.noise)) for place in range(rng.integers(199), 200)]
    pipeline.feed(frame(others + before).sort("time"), micros(199 * gap))
    for place in range(200, 208):
        sent = [record(place * gap, rng.normal(sign.typical + step, noise), name)]
        (message,) = messages(pipeline.feed(sent, micros(place * gap)))
        assert [alert["cause"] for alert in message["alerts"]] == ["reading"]
    assert message["variables"][name]["lower"][0] <= sign.typical + step <= message["variables"][name]["upper"][0]
    (alert,) = pipeline.engine.alerts.episodes("a")
    assert alert.start <= micros(200 * gap)


def test_an_hour_of_low_oxygen_is_forecast_as_low_oxygen(ward_model):
    rng = np.random.default_rng(0)
    rows = [("a", minute / 60, "SpO2", (97 if minute < 540 else 80) + rng.integers(-1, 2)) for minute in range(600)]
    found = last_message(rows, ward_model)[0]["variables"]["SpO2"]
    assert found["value"] == pytest.approx([80, 80], abs=2)
    assert max(found["lower"]) < 78


@MODELLED
def test_a_reading_inside_its_declared_range_is_never_doubted(ward_model, modelled):
    rows, model = [("a", hour, "SpO2", 97) for hour in range(9)], ward_model if modelled else None
    for low in ([60], [60, 58]):
        sent = rows + [("a", 9 + hour, "SpO2", value) for hour, value in enumerate(low)]
        message, pipeline = last_message(sent, model, variables={"SpO2": {"range": [50, 100]}})
        found = message["variables"]["SpO2"]
        assert (found["last_seen"], pipeline.engine.doubted) == (message["origin"], 0)
        assert found["lower"][0] <= low[-1]
    assert found["value"][0] == pytest.approx(58, abs=3)


def test_a_wild_reading_is_counted_shown_and_alerted_on_and_then_believed():
    pipeline = Pipeline(make_settings(alerts={"high": {"variable": "troponin", "above": 0.4, "within": "4h"}}))
    for hour, value in enumerate([0.01, 0.02, 0.01, 0.02, 1.5]):
        (message,) = messages(pipeline.feed([record(hour, value, "troponin")], micros(hour)))
    found = message["variables"]["troponin"]
    assert (found["value"][0] < 0.03, found["doubted"]) == (True, {"time": message["origin"], "value": 1.5})
    assert [(alert["cause"], alert["value"]) for alert in message["alerts"]] == [("reading", 1.5)]
    (message,) = messages(pipeline.feed([record(5, 1.7, "troponin")], micros(5)))
    assert message["variables"]["troponin"]["value"][0] > 1
    assert ("doubted" in message["variables"]["troponin"], pipeline.engine.doubted) == (False, 1)


def width(message, name):
    return message["variables"][name]["upper"][0] - message["variables"][name]["lower"][0]


@MODELLED
def test_a_probe_that_has_gone_quiet_is_stale_and_its_interval_widens(ward_model, modelled):
    rng, found = np.random.default_rng(0), []
    oxygen = [("a", minute / 60, "SpO2", 97 + rng.integers(-1, 2)) for minute in range(300)]
    for quiet in (0, 30, 200):
        pulse = [("a", minute / 60, "HR", 80 + minute % 3) for minute in range(300 + quiet)]
        found.append(last_message(sorted(oxygen + pulse, key=lambda row: row[1]), ward_model if modelled else None)[0])
    assert [[one["variables"][name]["stale"] for one in found] for name in ("SpO2", "HR")] == [
        [False, True, True],
        [False] * 3,
    ]
    fresh, late, gone = (width(one, "SpO2") for one in found)
    assert fresh < late < gone > 1.4 * fresh


def test_a_variable_goes_stale_when_nothing_at_all_arrives():
    _, pipeline = last_message([("a", minute / 60, "SpO2", 97) for minute in range(60)])
    now, later = (next(pipeline.engine.peek("a", [1], micros(hours)).messages()) for hours in (1, 4))
    assert (now["variables"]["SpO2"]["stale"], later["variables"]["SpO2"]["stale"]) == (False, True)


def test_at_a_cadence_that_the_model_never_saw_it_leans_on_the_readings(ward_model):
    """A laboratory value, six-hourly in training, from a probe that reads each minute and wanders far more."""
    rng = np.random.default_rng(0)
    walks = 2.2 + rng.normal(0, 0.1, (20, 600)).cumsum(axis=1)
    rows = [(str(e), minute / 60, "Lactate", walks[e, minute]) for minute in range(600) for e in range(20)]
    pipeline = Pipeline(make_settings(horizons=["1h"]).without_learning(), ward_model)
    pipeline.feed(frame(rows), micros(10))
    tally = pipeline.scoreboard.overall("Lactate")
    assert (tally.coverage > 0.85, tally.relative_mae < 1.1) == (True, True)


@pytest.mark.parametrize("mean", [0, 4, 25])
def test_intervals_are_honest_from_the_first_reading(mean):
    rng, rows = np.random.default_rng(mean), []
    for station in range(40):
        cycle = 4 * np.sin(2 * np.pi * (np.arange(72) / 24 + rng.random()))
        rows += [
            (str(station), *pair[:1], "t", pair[1])
            for pair in enumerate(mean + cycle + rng.normal(0, 0.4, 72).cumsum())
        ]
    settings, readings = make_settings("48h", ["1h", "6h", "48h"]).without_learning(), frame(rows)
    told = pl.concat(run_backtest(Pipeline(settings), checked(readings, settings)))
    told = told.join(readings.rename({"value": "actual"}), ["entity", "variable", "time"]).with_columns(
        inside=pl.col("actual").is_between("lower", "upper"), hour=(pl.col("origin").dt.epoch("us") - micros(0)) / 3.6e9
    )
    assert told.filter(hour=0)["inside"].mean() > 0.85
    assert 0.85 < told.filter(pl.col("hour") < 24)["inside"].mean() < 0.97
