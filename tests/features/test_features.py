import numpy as np
import polars as pl
import pytest

from helpers import checked, frame, make_settings, micros
from offbeat import Pipeline
from offbeat.base.durations import HOUR
from offbeat.demo import ward
from offbeat.features.series import describe
from offbeat.history import History


def described(rows, fence=None, **tables):
    pipeline = Pipeline(make_settings(**tables))
    pipeline.feed(frame(rows), micros(100))
    engine = pipeline.engine
    return describe(engine.windows(engine.entities.used()), engine.variables, 4 * HOUR, fence)


def test_features_of_a_known_series():
    rows = [("a", 0, "HR", 1e9 + 2), ("a", 4, "HR", 1e9 + 2), ("a", 8, "HR", 1e9 + 8), ("a", 9, "MAP", 5)]
    features = described(rows).features
    heart, pressure = ({name: features[name][index] for name in features.dtype.names} for index in (0, 1))
    weights = np.exp([-2, -1, 0])
    expected = {
        "last": 1e9 + 8,
        "age": HOUR,
        "count": 3,
        "mean": -4,
        "median": -6,
        "spread": np.std([2, 2, 8]),
        "roughness": 3,
        "moving": 0.5,
        "decayed_medium": np.average([-6, -6, 0], weights=weights),
        "slope": (weights[0] * 2 * 6 + weights[1] * 6) / (weights[0] * 4 + weights[1] + 1 / 16),
    }
    assert {name: heart[name] for name in expected} == pytest.approx(expected, rel=1e-12)
    assert {name: value for name, value in pressure.items() if value} == {"last": 5, "count": 1, "positive": 1}


def test_medians_of_any_length_with_ties():
    rng = np.random.default_rng(0)
    values = [rng.integers(rng.choice([2, 5, 1000]), size=count % 60 + 1) for count in range(300)]
    rows = [
        (str(entity), place / 3, "HR", value) for entity, own in enumerate(values) for place, value in enumerate(own)
    ]
    features = described(rows).features
    assert (features["median"] + features["last"]).tolist() == list(map(np.median, values))


def test_angles_are_unwrapped_around_the_last_one():
    series = described([("a", h, "dir", v) for h, v in enumerate([350, 10, 358])], variables={"dir": {"kind": "angle"}})
    assert series.value.tolist() == [350, 370, 358]


def test_a_wild_value_is_left_out_until_a_neighbour_bears_it_out():
    values = [7.3, 733, 7.4, 99, 98, 7.2, 733, -99, 7.3, 12, 1e9, 7.1, 8.9, 9.5]
    rows = [("a", h, "pH", v) for h, v in enumerate(values)] + [("b", 0, "pH", 733), ("b", 0, "HR", 1)]
    series = described(rows, fence=np.array([[5.0, 9.0], [0, 2]]))
    assert series.value.tolist() == [7.3, 7.4, 99, 98, 7.2, 7.3, 12, 7.1, 8.9, 9.5, 733, 1]
    assert series.doubted["value"].tolist() == [733, 733, -99, 1e9]


def test_training_windows_are_the_windows_that_the_engine_serves():
    settings = make_settings(variables={"Temp": {"kind": "static"}, "Lactate": {"kind": "static"}})
    readings = (
        ward.readings(beds=1, hours=70, seed=3)
        .with_columns(entity=0)
        .filter((pl.col("variable") != "Temp") | (pl.col("time").dt.day() == 1))
    )
    history = History.of(checked(readings, settings), settings)
    examples = history.draw(np.random.default_rng(0), 12, history.chances())
    for index, origin in enumerate(examples.windows.origin):
        pipeline = Pipeline(settings)
        pipeline.feed(readings.filter(pl.col("time").dt.epoch("us") <= origin), origin)
        served = pipeline.engine.store.cut(np.array([0]), np.array([origin]))
        assert served.cells.tolist() == examples.windows.take(np.array([index])).cells.tolist()
    lead = examples.queries.time - examples.windows.origin[examples.queries.window]
    assert lead.min() > 0
    assert lead.max() <= 4 * HOUR


def test_training_honours_replacement_retraction_and_closes():
    settings = make_settings()
    rows = frame([("a", h, "HR", v) for h, v in [(0, 1), (1, 99), (1, 2), (2, 3), (2, 0), (2.5, 0), (3, 4), (4, 5)]])
    rows = rows.with_columns(retract=pl.int_range(8) == 4, close=pl.int_range(8) == 5)
    history = History.of(checked(rows, settings), settings)
    assert history.cells["value"].tolist() == [1, 2, 4, 5]
    assert history.start.tolist() == [0, 2, 4]
