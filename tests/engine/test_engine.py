import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from helpers import assert_same_forecasts, at, checked, frame, make_settings, messages, micros, record, window
from offbeat import Engine, Intake, Pipeline, UsageError, snapshot
from offbeat.backtest.running import run_backtest
from offbeat.base.durations import SECOND
from offbeat.demo import ward
from offbeat.forecasting.forecaster import Forecaster
from offbeat.history import History
from offbeat.training import train
from offbeat_connectors.columns import from_frame
from offbeat_models.checks import roughen

NOW = micros(1000)
STREAM = ward.readings(beds=5, hours=60, seed=2)


def last_forecasts(batches):
    table = pl.concat(forecasts.table() for forecasts in batches)
    return table.filter(pl.col("origin") == pl.col("origin").max().over("entity"))


def test_the_message():
    pipeline = Pipeline(make_settings())
    (forecasts,) = pipeline.feed([record(10.25, 84, entity="stay-17"), record(9, 37, "Temp", "stay-17")], micros(11))
    ((key, value),) = forecasts.encode(10**6)
    message = json.loads(value)
    variables = message.pop("variables")
    assert key == b"stay-17"
    assert message == {
        "entity": "stay-17",
        "origin": "2026-03-01T10:15:00Z",
        "issued_at": "2026-03-01T11:00:00Z",
        "model": "pretrained",
        "offset": 0,
        "times": ["2026-03-01T11:15:00Z", "2026-03-01T14:15:00Z"],
    }
    assert variables["Temp"]["last_seen"] == "2026-03-01T09:00:00Z"
    assert variables["Temp"]["value"] == pytest.approx([37, 37], abs=0.2)
    assert variables["HR"]["lower"][0] < 84 < variables["HR"]["upper"][0]


def test_forecasts_are_throttled_and_the_last_change_is_never_left_out():
    pipeline = Pipeline(make_settings(forecast={"min_interval": "1s"}))
    assert len(pipeline.feed([record(0, 1)], NOW)) == 1
    assert pipeline.feed([record(1, 2)], NOW + 10) == pipeline.feed([record(2, 3)], NOW + 20) == []
    assert pipeline.engine.next_due(NOW + 20) == NOW + SECOND
    restored = snapshot.load(snapshot.dump(pipeline.engine), pipeline.settings)
    for engine in (pipeline.engine, restored):
        forecasts = engine.forecast(NOW + SECOND)
        assert (messages([forecasts])[0]["origin"], forecasts.waiting_since.tolist()) == (at(2), [NOW + 10])
        assert engine.next_due(NOW + SECOND) is None


def test_retracting_everything_is_followed_by_an_empty_forecast(ward_model):
    pipeline = Pipeline(make_settings(), ward_model)
    assert messages(pipeline.feed([record(0, 1), record(0, retract=True)], NOW))[0]["variables"] == {}


@pytest.mark.parametrize("seed", range(3))
def test_scores_of_a_backlog_ignore_batching_and_restarts(ward_model, seed):
    settings, rng = make_settings().without_learning(), np.random.default_rng(seed)
    whole, pieces, readings = Pipeline(settings, ward_model), Pipeline(settings, ward_model), checked(STREAM, settings)
    whole.apply(readings, NOW)
    for piece in np.split(np.arange(len(STREAM)), np.sort(rng.integers(len(STREAM), size=15))):
        pieces.apply(readings[piece], NOW)
        pieces.engine = snapshot.load(snapshot.dump(pieces.engine), settings, pieces.engine.forecaster)
    for found, wanted in zip(pieces.scoreboard.tallies(), whole.scoreboard.tallies(), strict=True):
        assert (found[2].count, found[2].error) == pytest.approx((wanted[2].count, wanted[2].error), rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_forecasts_ignore_batching_restarts_and_other_entities(ward_model, seed):
    settings, rng = make_settings().without_learning(), np.random.default_rng(seed)
    whole, pieces = Pipeline(settings, ward_model), Pipeline(settings, ward_model)
    expected, batches = last_forecasts(whole.feed(STREAM, NOW)), []
    for piece in np.split(np.arange(len(STREAM)), np.sort(rng.integers(len(STREAM), size=15))):
        batches += pieces.feed(STREAM[piece], NOW)
        pieces.engine = snapshot.load(snapshot.dump(pieces.engine), settings, pieces.engine.forecaster)
    assert_same_forecasts(last_forecasts(batches).unique(["entity", "variable", "time"], keep="last"), expected)

    entity = expected["entity"].unique().sort()[seed]
    alone = Pipeline(settings, ward_model).feed(STREAM.filter(entity=entity).reverse().sort("time"), NOW)
    assert_same_forecasts(last_forecasts(alone), expected.filter(entity=entity))


def test_a_trained_model_beats_persistence_on_new_patients(ward_model):
    pipeline = Pipeline(make_settings(), ward_model)
    pipeline.feed(ward.readings(beds=10, hours=100, seed=9), NOW)
    assert pipeline.scoreboard.relative_mae() < 0.92
    assert 0.85 < pipeline.scoreboard.overall("HR").coverage < 0.95


def test_repeated_journal_rows_take_effect_once():
    settings = make_settings()
    rows = checked(frame([("a", 0, "HR", 1), ("a", 0, "HR", 2), ("a", 1, "HR", 3)]), settings)
    rows = rows.with_columns(source=pl.lit("readings/0/x"), record=pl.int_range(3))
    route, engine = Intake(settings).route, Engine(settings)
    engine.apply([route(rows[:2], NOW)[0]])
    engine = snapshot.load(snapshot.dump(engine), settings)
    applied = engine.apply([route(rows[:1], NOW)[0], route(rows[2:], NOW)[0], route(rows, NOW)[0]])
    assert (applied.accepted, applied.repeated) == (1, 4)
    assert window(engine) == {("HR", 0): 2, ("HR", 1): 3}


def test_sources_that_have_gone_are_forgotten_and_the_rest_still_catch_repeats():
    settings = make_settings()
    route, engine = Intake(settings).route, Engine(settings)

    def sent(source, hour, dated=None):
        rows = checked(frame([("a", dated or hour, "HR", 1)]), settings)
        return route(rows.with_columns(source=pl.lit(source), record=pl.lit(hour, pl.Int64)), micros(hour))[0]

    engine.apply([sent("gone", 0), *(sent("kept", hour) for hour in range(1, 50))])
    assert list(engine.repeats.next_record) == ["gone", "kept"]
    engine = snapshot.load(snapshot.dump(engine), settings)
    engine.apply([sent("kept", 50, dated=500)])  # held, under its source's number
    applied = engine.apply([sent("kept", 52), sent("kept", 52)])
    assert (list(engine.repeats.next_record), applied.repeated) == (["kept"], 1)
    assert applied.rejected.select("source", "record").rows() == [("kept", 50)]


def test_no_reading_goes_to_evidence_with_learning_off():
    for settings, told in ((make_settings(), len(STREAM)), (make_settings().without_learning(), 0)):
        assert len(Pipeline(settings).apply(checked(STREAM, settings), NOW).evidence.readings) == told


def test_limits_refuse_newcomers_only():
    pipeline = Pipeline(make_settings(limits={"entities": 2, "variables": 1}))
    pipeline.feed([record(0, 1, entity=e) for e in "abca"] + [record(0, 1, "MAP"), record(1, close=True)], NOW)
    assert (pipeline.accepted, pipeline.rejected) == (4, {"too_many_entities": 1, "too_many_variables": 1})


@pytest.mark.parametrize("broken", [False, True])
def test_published_numbers_are_finite_ordered_and_in_range(ward_model, broken):
    network = roughen(ward_model.network)
    if broken:
        network.embed.weight.data.fill_(float("nan"))
    settings = make_settings(variables={"SpO2": {"range": [50, 100]}, "dir": {"kind": "angle"}})
    values = {"SpO2": [100, 60, 100], "HR": [1e30, -1e30, 1e30], "new": [0, 0, 0], "dir": [359, 3, 720 + 1]}
    rows = [("a", hour, name, value) for name, own in values.items() for hour, value in enumerate(own)]
    table = last_forecasts(Pipeline(settings, replace(ward_model, network=network)).feed(frame(rows), NOW))
    assert np.isfinite(table.select("value", "lower", "upper").to_numpy()).all()
    assert table.filter(pl.col("variable") != "dir").select(pl.col("value").is_between("lower", "upper").all()).item()
    assert table.filter(variable="SpO2")["upper"].max() == 100
    value, lower, upper = table.filter(variable="dir").select("value", "lower", "upper").row(0)
    assert (value, 300 < lower < 360, 1 < upper < 60) == (pytest.approx(1, abs=2), True, True)


def test_one_wild_value_does_not_move_a_forecast(ward_model):
    rows = [("a", hour, "HR", 80 + hour) for hour in range(6)] + [("a", 6, "MAP", 70)]
    clean, wild = (
        last_forecasts(Pipeline(make_settings().without_learning(), ward_model).feed(frame(own), NOW))
        for own in (rows, [*rows, ("a", 6, "HR", 86101)])
    )
    assert_same_forecasts(wild, clean)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (make_settings("12h"), 'lookback = "24h"'),
        (make_settings(horizons=["5h"]), 'up to "4h"'),
        (make_settings(variables={"HR": {"kind": "angle"}}), 'HR.kind = "level"'),
    ],
)
def test_a_model_is_refused_under_settings_it_was_not_trained_for(ward_model, settings, cause):
    with pytest.raises(UsageError, match=cause):
        Forecaster(settings, ward_model)


@pytest.mark.parametrize("name", ["kafnet", "kafnet-published"])
def test_training_is_repeatable_and_both_forms_serve(name):
    settings = make_settings(training={"max_steps": 3}, model={"name": name, "max_variables": 4, "device": "cpu"})
    first, again = (train(History.of(checked(STREAM, settings), settings), settings) for _ in range(2))
    assert first.version == again.version
    table = last_forecasts(Pipeline(settings, first).feed(STREAM, NOW))
    assert table["variable"].n_unique() == 6
    assert table.select((pl.col("lower") < pl.col("upper")).all()).item()


def random_queries(rng, count):
    rows = STREAM[rng.integers(len(STREAM), size=count)]
    origin = pl.col("time") + pl.duration(minutes=pl.Series(rng.choice([0, 0, 7, 200], count)))
    return rows.select("entity", "variable", origin=origin, time=origin + pl.duration(minutes=95)).unique()


def test_queries_are_answered_from_exactly_the_readings_up_to_their_origin(ward_model):
    settings, queries = make_settings().without_learning(), random_queries(np.random.default_rng(0), 25)
    found = pl.concat(run_backtest(Pipeline(settings, ward_model), from_frame(STREAM.reverse(), None), queries))
    expected = []
    for query in queries.iter_slices(1):
        pipeline = Pipeline(settings, ward_model)
        pipeline.feed(STREAM.filter(pl.col("time") <= query["origin"], entity=query["entity"]), NOW)
        expected.append(pipeline.engine.answer(query))
    assert_same_forecasts(found, pl.concat(expected))


def test_queries_about_what_was_never_read(ward_model):
    asked = pl.DataFrame({"entity": "nobody", "origin": at(0), "variable": ["HR", "unheard of"], "time": at(1)})
    known, unknown = Pipeline(make_settings(), ward_model).engine.answer(asked)["value"]
    assert 60 < known < 110
    assert unknown is None
