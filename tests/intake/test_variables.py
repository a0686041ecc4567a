"""Aliases, units, presets, and values that are wild or implausible."""

import numpy as np
import polars as pl
import pytest

from helpers import checked, frame, make_settings, messages, micros, record, window
from offbeat import Intake, Pipeline, UsageError, snapshot
from offbeat.backtest.running import run_backtest
from offbeat.base.errors import StateError
from offbeat.demo import ward
from offbeat.history import History
from offbeat.intake.units import conversion
from offbeat.settings import PRESETS
from offbeat.training import train


@pytest.mark.parametrize(
    ("value", "sent", "wanted", "expected"),
    [
        (98.6, "F", "°C", 37),
        (310.15, "K", "Cel", 37),
        (1, "Hz", "/min", 60),
        (12, "rpm", "{breaths}/min", 12),
        (10, "kPa", "mm[Hg]", 75.006),
        (1000, "mb", "Pa", 100_000),
        (10, "kt", "m/s", 5.1444),
        (40, "%", "1", 0.4),
        (220, "10*3/uL", "10*9/L", 220),
        (1, "W/m²", "mW/cm2", 0.1),
        (1, "in", "mm", 25.4),
        (212, "Deg. F", "°C", 100),
        (7, "x10E3/uL", "10*9/L", 7),
        (1, "KG", "g", 1000),
    ],
)
def test_conversions(value, sent, wanted, expected):
    factor, offset = conversion(sent, wanted)
    assert value * factor + offset == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "sent", ["kg", "deg", "9**9**9", "m" * 99, "furlongs/blink", "(", "degC*m", "nan", "_", "dB/m"]
)
def test_a_unit_that_is_unknown_or_of_another_kind_has_no_conversion(sent):
    assert conversion(sent, "%") is None


def test_sentinels_come_before_conversion_and_ranges_after():
    pipeline = Pipeline(make_settings(preset="weather"))
    pipeline.feed(
        [record(hour, value, "tempf") for hour, value in enumerate([-9999, 122, 200])]
        + [record(3, 290, "Temperature", unit="K")],
        micros(3),
    )
    assert window(pipeline.engine) == {("temperature", 1): 50, ("temperature", 3): 16.85}
    assert (pipeline.rejected, pipeline.skipped) == ({"out_of_range": 1}, {"missing_value": 1})
    pipeline.feed([record(1, variable="outTemp_C", retract=True)], micros(3))
    restored = snapshot.load(
        snapshot.dump(pipeline.engine), make_settings(preset="weather", variables={"uv": {"range": [0, 9]}})
    )
    assert window(restored) == {("temperature", 3): 16.85}  # and not converted again
    with pytest.raises(StateError, match='temperature are in "°C"'):
        snapshot.load(
            snapshot.dump(restored), make_settings(preset="weather", variables={"temperature": {"unit": "°F"}})
        )


@pytest.mark.parametrize("preset", PRESETS)
def test_every_unit_of_a_preset_is_understood(preset):
    settings = make_settings(preset=preset)
    Intake(settings).normaliser.check_units()
    assert all(
        conversion(f"10*1.{own.unit}".replace("./", "/").replace("°C", "K").replace("%", "percent"), own.unit)
        for own in settings.variables.values()
        if own.unit
    )


def test_the_users_tables_come_before_a_presets():
    own = {
        "hr": {"range": [20, 200], "aliases": ["ecg"]},
        "pulse": {},
        "Temp": {"unit": "°F"},
        "arm": {"aliases": ["MAP"]},
    }
    settings = make_settings(preset="icu", variables=own)
    assert [settings.variable(name) for name in ("ecg", "8867-4", "HR", "Pulse", "MAP")] == [
        "hr",
        "hr",
        "hr",
        "pulse",
        "arm",
    ]
    assert (settings.variables["hr"].range, settings.variables["hr"].unit) == ((20, 200), "/min")
    assert settings.variables["Temp"].range is None  # the preset's is in degrees Celsius


def test_mistakes_in_variables_are_named():
    with pytest.raises(UsageError, match=r"both variables\.a and variables\.b"):
        make_settings(variables={"a": {"aliases": ["x"]}, "b": {"aliases": ["x"]}})
    with pytest.raises(UsageError, match=r'variables\.a\.sent_in: cannot convert from "kg"'):
        Pipeline(make_settings(variables={"a": {"unit": "m", "sent_in": {"x": "kg"}}}))


def test_queries_may_use_an_alias():
    settings, readings = make_settings(preset="icu"), frame([("a", 0, "pulse", 70)])
    asked = readings.select("entity", "variable", "time", origin="time")
    (answer,) = run_backtest(Pipeline(settings), checked(readings, settings), asked)
    assert answer.select("variable", "value").rows() == [("pulse", 70)]


def test_an_implausible_value_is_rejected_and_a_possible_extreme_is_kept():
    pipeline = Pipeline(make_settings(preset="icu"))
    pipeline.feed([record(hour, value) for hour, value in enumerate([84, 86101, 85, 190])], micros(3))
    assert (list(window(pipeline.engine).values()), pipeline.rejected) == ([84, 85, 190], {"out_of_range": 1})


@pytest.mark.parametrize("wild", [86101, -32767, 1e25])
@pytest.mark.parametrize("count", [1, 2, 30])
def test_one_wild_value_does_not_wreck_a_forecast_with_no_range(wild, count):
    readings = [record(place / 2, 84 + place % 3) for place in range(count)]
    (clean,), (found,) = (
        messages(Pipeline(make_settings().without_learning()).feed(sent, micros(20)))
        for sent in (readings, [*readings, record(count / 2, wild)])
    )
    assert found["variables"]["HR"]["value"] == pytest.approx(clean["variables"]["HR"]["value"], abs=2)
    assert max(found["variables"]["HR"]["upper"]) < 120


def test_a_real_leap_is_believed_at_once_from_zero_and_otherwise_when_it_is_repeated():
    def forecast(values):
        (found,) = messages(
            Pipeline(make_settings().without_learning()).feed([record(*pair) for pair in enumerate(values)], micros(9))
        )
        return found["variables"]["HR"]["value"][0]

    assert forecast([0, 0, 0, 300]) == pytest.approx(300, rel=0.1)
    assert forecast([1, 2, 1, 300]) == pytest.approx(1, abs=1)
    assert forecast([1, 2, 1, 300, 310]) == pytest.approx(310, rel=0.25)


def test_one_wild_value_wrecks_no_scaler_and_no_model():
    settings, readings = make_settings(training={"max_steps": 30}), ward.readings(beds=3, hours=100)
    wild = readings.with_columns(value=pl.when(pl.int_range(pl.len()) == 900).then(1e12).otherwise("value"))
    clean, found = (train(History.of(checked(rows, settings), settings), settings) for rows in (readings, wild))
    for one, other in zip(clean.encoder.scalers, found.encoder.scalers, strict=True):
        assert (other.centre, other.scale, other.step) == pytest.approx((one.centre, one.scale, one.step), rel=0.05)
    (expected,), (served,) = (Pipeline(settings, model).feed(readings[:300], micros(0)) for model in (clean, found))
    np.testing.assert_allclose(served.answers.value, expected.answers.value, rtol=0.02)


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        *((name, 0, "no_signal") for name in ("MAP", "NIMAP", "SpO2", "SysBP", "DiasABP", "Temp")),
        *((name, code, "missing_value") for name in ("HR", "SaO2", "GCS", "K") for code in (-100, -999, -99.9)),
        *((name, 0, None) for name in ("HR", "RespRate", "Urine")),
    ],
)
def test_a_probe_that_has_come_off_is_no_signal_and_a_heart_that_has_stopped_is_a_reading(variable, value, reason):
    pipeline = Pipeline(
        make_settings(preset="icu", alerts={"low": {"variable": variable, "below": 20, "within": "1h"}})
    )
    pipeline.feed([record(0, value, variable)], micros(0))
    assert (pipeline.skipped, pipeline.rejected) == ({reason: 1} if reason else {}, {})
    assert len(pipeline.news) == (reason is None)


def test_twelve_dry_hours_forecast_as_rain_score_badly():
    pipeline = Pipeline(
        make_settings(
            horizons=["1h"], variables={"rain": {"kind": "amount"}}, model={"start": "scratch"}
        ).without_learning()
    )
    pipeline.feed([record(hour, 20 * (hour < 24), "rain") for hour in range(24)], micros(24))
    wet = pipeline.scoreboard.overall("rain").error
    pipeline.feed([record(hour, 0, "rain") for hour in range(24, 36)], micros(36))
    tally = pipeline.scoreboard.overall("rain")
    assert tally.error - wet > 50
    assert tally.naive_error == 20 * 23  # of always saying none
