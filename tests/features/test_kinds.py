import numpy as np
import polars as pl
import pytest

from helpers import checked, frame, make_settings, messages, micros
from offbeat import Pipeline
from offbeat.base.durations import HOUR
from offbeat.features.counters import rises
from offbeat.history import History
from offbeat.training import train

KINDS = {
    "rain": {"kind": "amount"},
    "total": {"kind": "counter"},
    "dir": {"kind": "angle"},
    "height": {"kind": "static"},
}
NOW = micros(10_000)


@pytest.mark.parametrize(
    ("totals", "max_rate", "expected"),
    [
        pytest.param([1, 3, 3, 4], np.inf, [2, 0, 1], id="ordinary"),
        pytest.param([50, 52, 1, 2], np.inf, [2, 1, 1], id="reset"),
        pytest.param([50, 52, 0, 0], np.inf, [2, 0, 0], id="reset to nothing"),
        pytest.param([52.5, 193.6, 52.5], np.inf, [0, 0], id="glitch"),
        pytest.param([52.5, 193.6], 100, [0], id="glitch past the rate limit, before it is contradicted"),
        pytest.param([52.5, 0, 52.5, 53], np.inf, [0, 0, 0.5], id="dropout"),
        pytest.param([0, 0, 5, 0], np.inf, [0, 5, 0], id="the day's only shower, then midnight"),
        pytest.param([2, 0, 3], np.inf, [0, 3], id="a reset, then more than before"),
        pytest.param([1, 8, 2], np.inf, [7, 2], id="a storm across midnight"),
        pytest.param([500, 0, 600], 200, [0, 100], id="a dropout, since a reset would break the rate limit"),
        pytest.param([5.3, 4.8, 5.0], np.inf, [0, 0.2], id="a rolling total slips"),
    ],
)
def test_a_counters_rises(totals, max_rate, expected):
    found = rises(np.arange(len(totals)) * HOUR, np.array(totals, float), float(max_rate))
    assert found[1:] == pytest.approx(expected)


def station(seed, hours=600):
    """Showers that last a few hours, their daily total, and a wind that wanders either side of north."""
    rng, rows = np.random.default_rng(seed), []
    wet, total, bearing = False, 0.0, 0.0
    for hour in range(hours):
        wet = rng.random() < (0.8 if wet else 0.04)
        rain = round(rng.exponential(2) + 0.2, 1) * wet
        total, bearing = rain + total * (hour % 24 != 0), 0.7 * bearing + rng.normal(0, 15)
        rows += [
            (str(seed), hour, name, value) for name, value in (("rain", rain), ("total", total), ("dir", bearing % 360))
        ]
    return frame([(str(seed), 0, "height", 100 + seed), *rows])


@pytest.fixture(scope="module")
def model():
    settings = make_settings(variables=KINDS, training={"max_steps": 120}, model={"device": "cpu"})
    return train(History.of(checked(pl.concat(map(station, range(4))), settings), settings), settings)


def forecast(rows, model=None):
    return messages(Pipeline(make_settings(variables=KINDS), model).feed(frame(rows), NOW))[0]["variables"]


@pytest.mark.parametrize("trained", [False, True])
def test_old_rain_is_not_carried_forward_and_a_static_value_is(model, trained):
    rows = [("a", 0, "height", 123.4), ("a", 20, "dir", 0), ("a", 23, "rain", 9), ("a", 40, "dir", 5)]
    variables = forecast(rows, model if trained else None)
    rain, height = variables["rain"], variables["height"]
    assert max(rain["value"]) < 3
    assert min(rain["lower"]) >= 0
    assert all(0 < chance < 1 for chance in rain["chance"])
    assert height["value"] == height["lower"] == height["upper"] == [123.4, 123.4]
    assert "chance" not in variables["dir"]


def test_a_counter_is_forecast_as_its_rises(model):
    variables = forecast([("a", hour, "total", 500) for hour in range(12)], model)
    assert variables["total"]["value"] == [0, 0]
    assert variables["total"]["mean"][0] < 1


def test_a_model_learns_each_kind(model):
    pipeline = Pipeline(make_settings(variables=KINDS, learning={"fine_tune": False}), model)
    for batch in pl.concat(map(station, range(10, 14))).sort("time").iter_slices(400):
        pipeline.feed(batch, NOW)
    soon = {name: tally for name, horizon, tally in pipeline.scoreboard.tallies() if horizon == "1h"}
    assert soon.keys() == {"rain", "total", "dir"}
    assert min(soon["rain"].brier_skill, soon["total"].brier_skill) > 0.3
    assert soon["dir"].mae < 15
    assert 0.84 < soon["dir"].coverage < 0.96
    assert pipeline.scoreboard.overall("dir").relative_mae < 0.95
