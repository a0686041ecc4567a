"""An amount that keeps up, such as a load, is forecast at its size. One that comes and goes is forecast from zero."""

import numpy as np
import polars as pl
import pytest

from helpers import checked, frame, make_settings, messages, micros
from offbeat import Pipeline
from offbeat.history import History
from offbeat.training import train

VARIABLES = {"load": {"kind": "amount"}, "meter": {"kind": "counter"}}
SIZES = (0.001, 100.0, 1e6)
READINGS_BY_HORIZON = np.array([2, 8])


def steady(sizes, noise, count):
    """Half-hourly readings of an amount and of a counter that rises by it. Each entity is named for its size."""
    rng = np.random.default_rng(0)
    rows = []
    for size in sizes:
        amounts = size * rng.normal(1, noise, count)
        for variable, values in (("load", amounts), ("meter", amounts.cumsum())):
            rows += [(str(size), step / 2, variable, value) for step, value in enumerate(values)]
    return frame(rows).sort("time", maintain_order=True)


def assert_forecast_at_their_sizes(found):
    assert sorted(float(message["entity"]) for message in found) == list(SIZES)
    for message in found:
        size = float(message["entity"])
        for name in VARIABLES:
            forecast = message["variables"][name]
            total = {end: np.array(values) / READINGS_BY_HORIZON for end, values in forecast["total"].items()}
            assert forecast["mean"] == pytest.approx([size, size], rel=0.03)
            assert min(forecast["chance"]) > 0.95
            for per_reading in (forecast, total):
                assert list(per_reading["value"]) == pytest.approx([size, size], rel=0.03)
                assert all(0.6 * size < lower <= 1.001 * size for lower in per_reading["lower"])
                assert all(0.999 * size <= upper < 1.4 * size for upper in per_reading["upper"])


@pytest.fixture(scope="module")
def trained_at_100():
    settings = make_settings(variables=VARIABLES, training={"max_steps": 30})
    return train(History.of(checked(steady([100.0], 0.01, 300), settings), settings), settings)


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("serving", ["baseline", "pretrained", "trained"])
def test_a_steady_amount_or_counter_is_forecast_at_its_size(serving, noise, trained_at_100):
    start = "scratch" if serving == "baseline" else "pretrained"
    settings = make_settings(variables=VARIABLES, model={"start": start}, learning={"enabled": False})
    pipeline = Pipeline(settings, trained_at_100 if serving == "trained" else None)
    assert_forecast_at_their_sizes(messages(pipeline.feed(steady(SIZES, noise, 60), micros(30))))


@pytest.mark.parametrize("noise", [0, 0.01])
def test_learning_keeps_a_steady_amount_at_its_size(noise):
    pipeline = Pipeline(make_settings(variables=VARIABLES, learning={"every": "20h"}))
    for (time,), readings in steady(SIZES, noise, 70).group_by("time", maintain_order=True):
        forecasts = pipeline.feed(readings, int(time.timestamp() * 1e6))
    assert_forecast_at_their_sizes(messages(forecasts))


def test_a_shower_after_a_dry_day_is_not_carried_forward():
    rain = frame(("a", step / 2, "load", 5.0 * (step >= 45)) for step in range(48))
    pipeline = Pipeline(make_settings(variables=VARIABLES, learning={"enabled": False}))
    (forecasts,) = pipeline.feed(rain, micros(24))
    assert forecasts.table().filter(pl.col("time") == pl.col("time").max())["value"].item() < 2.5
