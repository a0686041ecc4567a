"""Spans, and the chance of crossing a threshold at any time."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from helpers import checked, frame, make_settings, messages, micros
from offbeat import Pipeline, UsageError
from offbeat.backtest.recorder import BacktestRecorder
from offbeat.backtest.running import run_backtest
from offbeat.forecasting.calibration import RULE_LOG_ODDS
from offbeat.history import History
from offbeat.learning import state
from offbeat.learning.release import dump_release, load_release
from offbeat.learning.spans import accumulated, solved
from offbeat.training import train

VARIABLES = {"t": {"spans": ["min", "max"]}, "rain": {"kind": "amount", "range": [0, 5]}}
FROST = {"frost": {"variable": "t", "below": 0, "within": "24h"}}
NUMBERS = ("value", "lower", "upper")


def weather(hours, entity="a", seed=0):
    """It is 8 degrees at hour 0, and -2 twelve hours later. It rains 2 an hour."""
    rng, hours = np.random.default_rng(seed), np.arange(hours + 1)
    columns = {"t": 3 + 5 * np.cos(2 * np.pi * hours / 24), "rain": np.full(len(hours), 2.0), "other": hours * 0.0}
    rows = [
        (entity, hour, name, own[hour] + rng.normal(0, 0.2)) for hour in hours.tolist() for name, own in columns.items()
    ]
    return frame(rows)


def settings_of(**tables):
    return make_settings("48h", ["3h", "12h", "24h"], variables=VARIABLES, **tables)


@pytest.mark.parametrize("name", ["pretrained", "reimts"])
def test_tonights_minimum_and_tomorrows_rain(name):
    settings, model = settings_of(alerts=FROST, learning={"enabled": False}), None
    if name == "reimts":
        own = settings_of(model={"name": name}, training={"max_steps": 150, "epochs": 100})
        model = train(History.of(checked(weather(24 * 20, seed=1), own), own), own)
        assert model.encoder.relative
    (message,) = messages(Pipeline(settings, model).feed(weather(24 * 5), micros(24 * 5)))
    found = message["variables"]
    assert found["t"]["value"][-1] == pytest.approx(8, abs=1.5)
    assert found["t"]["min"]["value"][1:] == pytest.approx([-2, -2], abs=1.2)
    assert found["t"]["max"]["value"][-1] == pytest.approx(8, abs=1.2)
    assert found["rain"]["total"]["value"] == pytest.approx([6, 24, 48], rel=0.35)  # past the range of one reading
    assert not {"min", "max", "total"} & {*found["other"], *(set(found["t"]) - {"min", "max"})}
    assert (message["alerts"][0]["cause"], message["alerts"][0]["chance"] > 0.6) == ("forecast", True)


@pytest.mark.parametrize("start", ["pretrained", "scratch"])
def test_spans_agree_with_each_other_and_with_the_table(start):
    rng = np.random.default_rng(0)
    rows = [
        (f"e{entity}", hour, name, value)
        for entity in range(30)
        for hour in np.sort(rng.uniform(0, 40, 1 + entity))
        for name, value in (("t", rng.standard_t(2)), ("rain", min(rng.exponential() * (rng.random() < 0.3), 5)))
    ]
    (forecasts,) = Pipeline(settings_of(model={"start": start})).feed(frame(rows), micros(40))
    told = messages([forecasts])
    for t, rain in ((one["variables"]["t"], one["variables"]["rain"]) for one in told):
        point, low, high, total = (
            np.array([own[key] for key in NUMBERS]) for own in (t, t["min"], t["max"], rain["total"])
        )
        assert (low <= point).all()
        assert (point <= high).all()
        for rising in (-low, high, total):
            assert (np.diff(rising) >= 0).all()
        for value, lower, upper in (low, high, total):
            assert ((lower <= value) & (value <= upper)).all()
        assert total.min() >= 0
    table = forecasts.table().filter(entity=told[7]["entity"])
    assert table.filter(variable="t")["min_upper"].to_list() == told[7]["variables"]["t"]["min"]["upper"]
    assert table.filter(variable="t")["total"].null_count() == 3


@pytest.mark.parametrize("table", [{"spans": ["total"]}, {"spans": ["min"], "kind": "angle"}, {"spans": ["mean"]}])
def test_a_span_that_means_nothing_is_refused(table):
    with pytest.raises(UsageError, match=r"variables\.x"):
        make_settings(variables={"x": table})


def test_the_stream_calibrates_spans_and_chances_and_the_learner_keeps_that():
    """Readings dip for a moment now and then. The baseline's normal tails know nothing of that."""
    rng, rule = np.random.default_rng(0), {"variable": "x", "below": -4, "within": "2h"}
    times = np.arange(0, 60, 1 / 6).tolist()
    rows = [(f"e{n}", hour, "x", rng.normal() - 8 * (rng.random() < 0.02)) for hour in times for n in range(12)]
    tables = {"variables": {"x": {"spans": ["min"]}}, "alerts": {"dip": rule}, "model": {"start": "scratch"}}
    settings = make_settings("3h", ["1h", "2h"], **tables, learning={"every": "6h"}, training={"max_steps": 1})
    pipeline, readings = Pipeline(settings), frame(rows)
    recorder = BacktestRecorder(pipeline.engine)
    pipeline.learner._judge = lambda *_: None  # so that only calibration can help
    forecasts = pl.concat(run_backtest(pipeline, checked(readings, settings), recorder=recorder))
    later = pl.col("origin") > readings["time"][len(readings) // 2]
    pairs = forecasts.filter(later, pl.col("time") - pl.col("origin") == pl.duration(hours=2)).join(readings, "entity")
    followed = pairs.filter(pl.col("time_right").is_between("origin", "time", closed="right"))
    spans = followed.group_by("entity", "origin", "min_lower", "min_upper").agg(actual=pl.col("value_right").min())
    assert spans.select(pl.col("actual").is_between("min_lower", "min_upper").mean()).item() > 0.84
    chance = recorder.finish().chances().filter(later)["chance"]
    assert chance.quantile(0.1) > 0.08  # uncalibrated, it is under 0.01
    assert chance.median() == pytest.approx(1 - 0.98**12, abs=0.08)

    learned = pipeline.learner.release().calibration
    assert learned.stretches
    assert learned.log_odds
    for release in (
        state.load(state.dump(pipeline.learner, 0), settings).release(),
        load_release(dump_release(pipeline.learner.release(), with_model=True), None),
    ):
        assert (release.calibration.stretches, release.calibration.log_odds) == (learned.stretches, learned.log_odds)


def test_a_calm_year_does_not_talk_down_a_high_chance():
    count, tallies = np.where(RULE_LOG_ODDS < -1, 1000.0, 0), {}
    for _ in range(365):
        tallies = accumulated(
            tallies, {"rule": [count.tolist(), (count * expit(RULE_LOG_ODDS)).tolist(), [0] * len(count)]}
        )
    found = np.array(solved(tallies, 0.9)[1]["rule"])
    assert (found < RULE_LOG_ODDS - 1)[RULE_LOG_ODDS < -1].all()
    assert found[RULE_LOG_ODDS >= 0] == pytest.approx(RULE_LOG_ODDS[RULE_LOG_ODDS >= 0])
    assert (np.diff(found) > 0).all()
