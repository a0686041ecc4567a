"""The model that comes with Offbeat: it serves any feed at once, and training goes on from it."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from helpers import assert_same_forecasts, biased, checked, frame, make_settings, messages, micros, record
from offbeat import Engine, Pipeline, TrainedModel, training
from offbeat.forecasting.forecaster import Forecaster
from offbeat.forecasting.pretrained import WEIGHTS, shipped
from offbeat.history import History
from offbeat.learning import state
from offbeat.learning.learner import Learner
from offbeat_models.checks import CHECKS, roughen
from offbeat_models.training import Schedule

FROZEN = {"enabled": False}


def table(readings, model=None, lookback="24h", horizons=("1h", "4h"), **tables):
    pipeline = Pipeline(make_settings(lookback, horizons, learning=FROZEN, **tables), model)
    (forecasts,) = pipeline.feed(readings, readings["time"].dt.epoch("us").max())
    return forecasts.table().sort("entity", "variable", "time")


def wave(hours, name="x", period=24.0, size=1.0, level=0.0):
    noise = np.random.default_rng(0).normal(0, 0.03, len(hours))
    values = level + size * (np.sin(2 * np.pi * hours / period) + noise)
    return frame(("a", hour, name, value) for hour, value in zip(hours.tolist(), values, strict=True))


def test_it_is_small_and_answers_the_first_reading():
    assert len(WEIGHTS.read_bytes()) < 10**7
    (message,) = messages(Pipeline(make_settings()).feed([record(0, 80)], micros(0)))
    own = message["variables"]["HR"]
    assert message["model"] == "pretrained"
    assert 20 < own["lower"][0] < 78 < own["value"][0] < 82 < own["upper"][0] < 200


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_it_passes_the_check_suite(check):
    check(roughen(shipped().network))


@pytest.mark.parametrize(
    ("gap", "period", "lookback", "horizon"),
    [(1, 24, "48h", 6), (1 / 60, 0.5, "2h", 0.125), (1 / 3600, 1 / 60, "4m", 1 / 240), (24, 480, "80d", 120)],
)
def test_it_follows_a_cycle_at_any_cadence(gap, period, lookback, horizon):
    found = table(
        wave(np.arange(0, 4 * period + gap / 2, gap), period=period), None, lookback, [f"{round(horizon * 3600)}s"]
    )
    assert found["value"].item() == pytest.approx(1, abs=0.3)  # persistence says 0


def test_an_interval_reaches_out_to_a_value_that_keeps_being_repeated(ward_model):
    readings = frame(("a", step / 2, "HR", 80 - 10 * (step == 20)) for step in range(48))
    ends = [table(readings, biased(ward_model, bias)).row(-1, named=True) for bias in np.linspace(-8, 0, 60).tolist()]
    misses = np.array([(80 - own["upper"]) / (own["upper"] - own["lower"]) for own in ends])
    assert misses.max() > 0.3
    assert (abs(misses) < 1e-9).any()


def test_units_and_the_order_of_variables_do_not_matter():
    hours = np.arange(60.0)
    one = table(pl.concat([wave(hours, "x", level=9), wave(hours, "y", period=9)]))
    other = table(pl.concat([wave(hours, "y", period=9), wave(hours, "x", size=1e6, level=9e6)]))
    scale = pl.when(variable="x").then(1e6).otherwise(1)
    assert_same_forecasts(other.with_columns(pl.col("value", "lower", "upper") / scale), one)


def test_a_prior_needs_its_name_its_companions_and_a_likely_value():
    def rate(*rows):
        return table(frame(("a", 0, *row) for row in rows)).filter(variable=rows[0][0])["value"][1]

    others = [("MAP", 80), ("Temp", 37)]
    assert rate(("HR", 150), *others) < rate(("pace", 150), *others) - 5
    assert rate(("HR", 150)) == rate(("pace", 150))
    assert rate(("HR", 9000), *others) == pytest.approx(rate(("pace", 9000), *others))


def test_training_starts_at_its_answers_unless_told_not_to(monkeypatch):
    readings = pl.concat([wave(np.arange(60.0), "x", level=9), wave(np.arange(60.0), "y", period=9)])
    monkeypatch.setattr(training, "Schedule", lambda *_, **__: Schedule(0, 0, 0))
    answers = {}
    for start in ("pretrained", "scratch"):
        settings = make_settings(model={"start": start})
        history = History.of(checked(readings, settings), settings)
        windows = history.windows(np.zeros(3, int), np.array([micros(hour) for hour in (5, 30, 59)]))
        for name, model in (("shipped", Forecaster(make_settings()).model), (start, training.train(history, settings))):
            series = model.encoder.describe(windows, history.variables)
            queries = series.at_horizons(windows.origin, settings.forecast.horizons)
            encoded = model.encoder.encode(series, queries)
            with torch.no_grad():
                answers[name] = model.network(encoded.batch).numpy()
    np.testing.assert_allclose(answers["pretrained"], answers["shipped"], atol=1e-5)
    assert abs(answers["scratch"] - answers["shipped"]).max() > 1


@pytest.mark.parametrize("stored", [False, True], ids=["new", "of the first release"])
def test_it_forecasts_the_variables_and_spans_that_a_trained_model_cannot(stored, ward_model):
    model = TrainedModel.load(Path(__file__).parents[1] / "formats/1/kafnet") if stored else ward_model
    hours, forecast = np.arange(0, 48.01, 0.125), {"lookback": "6h", "horizons": ["1h"]} if stored else {}
    readings = pl.concat([wave(hours, "HR", 2, 10, 80), wave(hours, "unheard of", 4 if stored else 16)])
    spans = {"variables": {"HR": {"spans": ["min"]}}}
    found = table(readings, model, **forecast, **spans)
    assert found.filter(variable="unheard of")["value"][-1] > 0.6
    assert found.filter(variable="HR")["min"][-1] < 80


def test_from_scratch_the_baseline_serves_and_a_stored_baseline_gives_way_unless_pinned():
    scratch = make_settings(model={"start": "scratch"})
    assert Engine(scratch).forecaster.name == "baseline"
    learner = Learner(scratch)
    assert state.load(state.dump(learner, 0), make_settings()).catalogue.line == ["pretrained"]
    learner.pin("baseline")
    assert state.load(state.dump(learner, 0), make_settings()).catalogue.line == ["baseline"]
