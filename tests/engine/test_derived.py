"""Derived variables: their values, their corrections, and what an expression may not do."""

import numpy as np
import polars as pl
import pytest

from helpers import at, checked, frame, make_settings, messages, micros, record, window
from offbeat import Engine, Intake, Pipeline, UsageError, snapshot
from offbeat.base.durations import HOUR
from offbeat.base.episodes import Episode
from offbeat.history import History
from offbeat.settings.expressions import Derivation
from offbeat.windows.clocks import ROW

SHOCK = {"shock": {"derive": "HR / SysBP", "max_age": "30m"}}
MANY = SHOCK | {
    "either": {"derive": 'coalesce("SysBP", HR)'},
    "total": {"derive": "sum(HR) + count(SysBP)", "over": "20h"},
    "rise": {"derive": "last(shock) - min(shock)", "over": "3h"},
}


def fed(variables, *batches, **tables):
    pipeline = Pipeline(make_settings(variables=variables, learning={"enabled": False}, **tables))
    published = [messages(pipeline.feed(batch, micros(1000))) for batch in batches]
    return pipeline, published


def values(pipeline, name):
    return {hour: value for (variable, hour), value in window(pipeline.engine).items() if variable == name}


def test_it_takes_the_newest_values_that_are_young_enough_and_is_published():
    batch = [record(0, 100, "SysBP"), record(0.25, 80), record(0.5, 90), record(0.75, 95), record(1, 50, "SysBP")]
    pipeline, [[forecast]] = fed(SHOCK, batch)
    assert values(pipeline, "shock") == {0.25: 0.8, 0.5: 0.9, 1: 1.9}
    assert forecast["variables"].keys() == {"HR", "SysBP", "shock"}
    assert pipeline.accepted == 5


def test_it_follows_corrections_retractions_and_late_readings():
    first = [record(0, 100, "SysBP"), record(0.25, 80), record(0.5, 90)]
    assert values(fed(SHOCK, first, [record(0, 200, "SysBP")])[0], "shock") == {0.25: 0.4, 0.5: 0.45}
    assert values(fed(SHOCK, first, [record(0, variable="SysBP", retract=True)])[0], "shock") == {}
    assert values(fed(SHOCK, first, [record(0.4, 50, "SysBP")])[0], "shock") == {0.25: 0.8, 0.4: 1.6, 0.5: 1.8}
    pipeline, [_, [forecast]] = fed(SHOCK, first, [record(0.5, retract=True)])
    assert (values(pipeline, "shock"), forecast["origin"]) == ({0.25: 0.8}, at(0.25))


def test_what_is_not_a_number_in_range_has_no_value_and_the_name_cannot_be_sent():
    variables = {"shock": SHOCK["shock"] | {"range": [0, 10]}}
    batch = [record(0, 0, "SysBP"), record(0, 80), record(1, 1, "SysBP"), record(1, 80), record(1, 1, "shock")]
    pipeline, _ = fed(variables, batch)
    assert (values(pipeline, "shock"), pipeline.rejected) == ({}, {"derived_variable": 1})


def test_a_span_sums_a_counters_rises_and_a_static_input_never_ages():
    variables = {"gauge": {"kind": "counter"}, "Weight": {"kind": "static"}}
    variables |= {"rain": {"derive": "sum(gauge)", "over": "2h"}, "dose": {"derive": "HR / Weight"}}
    totals = [[record(hour, total, "gauge")] for hour, total in enumerate([5, 6, 0, 6.5, 1])]
    assert values(fed(variables, *totals)[0], "rain") == {1: 1, 2: 1, 3: 0.5, 4: 1.5}
    days = [[record(hour, 100)] for hour in range(1, 80, 3)]
    assert values(fed(variables, [record(0, 50, "Weight")], *days)[0], "dose")[79] == 2


def test_the_icu_presets_map_falls_back_from_line_to_cuff_and_alerts():
    rule = {"low": {"variable": "any_map", "below": 65, "within": "1h"}}
    line = [record(0, 80, "MAP"), record(0, 60, "NIMAP"), record(0, 120, "HR"), record(0, 100, "SysBP")]
    pipeline, _ = fed({}, line, [record(0.25, 58, "NIMAP"), record(0.3, 81, "MAP")], preset="icu", alerts=rule)
    assert values(pipeline, "any_map") == {0: 80, 0.25: 58, 0.3: 81}
    assert values(pipeline, "shock_index") == {0: 1.2}
    opened = [one for one in pipeline.news if isinstance(one, Episode) and one.cause == "reading"]
    assert [(one.start, one.value) for one in opened] == [(micros(0.25), 58)]


def shuffled_feed(seed):
    """Two entities, with late readings, corrections, retractions and a close."""
    rng, records = np.random.default_rng(seed), []
    for step in range(500):
        hour = step / 8 - (rng.random() < 0.2) * rng.integers(1, 100) / 8 * (step > 100)
        extra = {"retract": True} if rng.random() < 0.1 and hour < step / 8 else {}
        records.append(record(hour, int(rng.integers(50, 150)), rng.choice(["HR", "SysBP"]), "ab"[step % 2], **extra))
    return [*records[:420], record(419 / 8, entity="b", close=True), *records[420:]]


@pytest.mark.parametrize("seed", range(3))
def test_batching_and_restarts_change_nothing_and_training_sees_the_same(seed):
    settings, records = make_settings(variables=MANY), shuffled_feed(seed)
    intake, found = Intake(settings), []
    readings = intake.check(intake.decode(records)).readings
    for size in (len(records), 7):
        engine = Engine(settings)
        for first in range(0, len(records), size):
            engine.apply([intake.route(readings[first : first + size], 0)[0]])
            engine = snapshot.load(snapshot.dump(engine), settings) if first % 91 == 0 else engine
        found.append([window(engine, entity) for entity in "ab"])
    assert found[0] == [pytest.approx(own) for own in found[1]]
    assert {name for name, _ in found[0][0]} == {"HR", "SysBP", *MANY}

    history = History.of(readings.filter(entity="a"), settings)
    clock = engine.entities.table["clock"][[engine.entities.slots["a"]]]
    cells = history.windows(np.array([0]), clock).cells.tolist()
    trained = {(history.variables.names[v], (time - micros(0)) / 3.6e9): value for time, value, v in cells}
    assert trained == pytest.approx(found[0][0])


def test_a_new_or_changed_expression_is_worked_out_from_the_stored_window():
    pipeline, _ = fed(SHOCK, [record(0, 100, "SysBP"), record(0, 80), record(1, 90)])
    changed = make_settings(variables={"shock": {"derive": "SysBP / HR"}, "twice": {"derive": "2 * HR"}})
    found = window(snapshot.load(snapshot.dump(pipeline.engine), changed))
    derived = {("shock", 0): 1.25, ("shock", 1): 100 / 90, ("twice", 0): 160, ("twice", 1): 180}
    assert found == {("SysBP", 0): 100, ("HR", 0): 80, ("HR", 1): 90} | derived


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"derive": "HR /"}, "not well-formed"),
        ({"derive": "HR SysBP"}, "not well-formed"),
        ({"derive": "(HR"}, "parenthesis open"),
        ({"derive": "HR) + (1"}, "not open"),
        ({"derive": "HR ^ 2"}, r"pow\(x, 2\)"),
        ({"derive": "HR / SysPB"}, "nearest name is SysBP"),
        ({"derive": "sqr(HR)"}, "nearest is sqrt"),
        ({"derive": "sqrt(HR, 2)"}, "not well-formed"),
        ({"derive": "3"}, "names no variable"),
        ({"derive": "x + 1"}, "depends on itself"),
        ({"derive": "planned"}, "known ahead"),
        ({"derive": "HR - avg(HR)"}, "needs a span"),
        ({"derive": "HR - avg(HR)", "over": "1h"}, "inside a function"),
        ({"derive": "sum(HR) OVER ()", "over": "1h"}, "only its entity's window"),
        ({"derive": "HR IN (SELECT * FROM read_csv('other.csv'))"}, "only its entity's window"),
        ({"derive": "read_csv(HR)"}, "no function read_csv"),
        ({"derive": "lag(HR)"}, "no function lag"),
        ({"derive": "HR; DROP"}, "not understood"),
    ],
)
def test_a_mistake_stops_start_up_with_its_cause(table, cause):
    with pytest.raises(UsageError, match=f"variables.x.derive: .*{cause}"):
        make_settings(variables={"SysBP": {}, "planned": {"ahead": True}, "x": table})


def test_an_input_that_is_not_forecast_informs_and_is_neither_published_nor_scored():
    settings = make_settings(variables={"dose": {"forecast": False}})
    rows = [("a", hour, name, 80 + 5 * np.sin(hour * k)) for hour in range(12) for k, name in ((1, "HR"), (2, "dose"))]
    pipeline, alone = Pipeline(settings), Pipeline(settings)
    (forecasts,), (plain,) = pipeline.feed(frame(rows), micros(12)), alone.feed(frame(rows[::2]), micros(12))
    assert set(forecasts.table()["variable"]) == next(forecasts.messages())["variables"].keys() == {"HR"}
    assert not np.allclose(forecasts.table()["value"], plain.table()["value"], rtol=1e-5)
    assert {name for name, _, _ in pipeline.scoreboard.tallies()} == {"HR"}
    history = History.of(checked(frame(rows), settings), settings)
    asked = history.draw(np.random.default_rng(0), 20, history.chances()).queries.variable
    assert {history.variables.names[number] for number in asked} == {"HR"}


def test_the_windows_features_are_a_frame():
    pipeline, _ = fed(SHOCK, [record(0, 100, "SysBP"), record(0, 70), record(0.25, 90), record(1, 5, entity="b")])
    found = pipeline.features("a").filter(pl.col("variable") != "SysBP")
    assert found["variable"].to_list() == ["HR", "shock"]
    np.testing.assert_allclose(found.select("count", "last", "mean", "lowest"), [[2, 90, 80, 70], [2, 0.9, 0.8, 0.7]])
    assert (len(pipeline.features()), len(pipeline.features("nobody"))) == (4, 0)


def test_readings_that_do_not_enter_the_window_are_previewed_with_their_derived_values():
    pipeline, _ = fed(SHOCK, [record(hour, 100, "SysBP") for hour in range(10)])
    engine, before = pipeline.engine, window(pipeline.engine)
    pressure, rate = engine.variables.admit(pl.Series(["SysBP", "HR"]))
    sent = [(-100, pressure, 50), (-100, rate, 75), (9.25, rate, 120), (500, rate, 60)]
    rows = np.zeros(len(sent), ROW)
    rows[["time", "variable", "value"]] = [(micros(hour), variable, value) for hour, variable, value in sent]
    rows["arrival"] = micros(1000) + np.arange(len(sent))
    verdict = engine.clocks.judge(rows)

    def previewed(changes):
        found = engine.deriver.preview(changes)[["variable", "time", "value", "arrival"]].tolist()
        return [(engine.variables.names[v], time, value, came - micros(1000)) for v, time, value, came in found]

    assert previewed(verdict.held) == [("HR", micros(500), 60, 3)]
    assert previewed(verdict.changes) == [
        ("SysBP", micros(-100), 50, 0),
        ("HR", micros(-100), 75, 1),
        ("shock", micros(-100), 1.5, 1),
        ("HR", micros(9.25), 120, 2),
        ("shock", micros(9.25), 1.2, 2),
    ]
    assert (window(engine), len(engine.deriver.store)) == (before, 10)


LAPSED = 10 / 60 + 1 / HOUR  # when a reading at hour 0 is older than the preset's ten minutes
LINE_FAILS = [(0, 84, "MAP"), (4 / 60, 45, "NIMAP")]


def live_icu(readings, late=0.0, variables=None):
    """Each reading comes by itself, `late` hours after its time."""
    pipeline = Pipeline(make_settings(preset="icu", variables=variables or {}, learning={"enabled": False}))
    for reading in readings:
        pipeline.feed([record(*reading)], micros(reading[0] + late))
    return pipeline


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    ("then", "expected"),
    [
        pytest.param([(0.15, 37, "Temp")], {}, id="the clock has not passed the lapse"),
        pytest.param([(0.2, 37, "Temp")], {LAPSED: 45}, id="any reading moves the clock"),
        pytest.param([(1, 50, "NIMAP")], {LAPSED: 45, 1: 50}, id="the next cuff"),
        pytest.param([(0.2, 37, "Temp"), (0.1, 83, "MAP")], {0.1: 83}, id="the line was only late"),
    ],
)
def test_a_value_is_worked_out_again_when_an_input_lapses(then, expected, size):
    settings, records = make_settings(preset="icu"), [record(*one) for one in LINE_FAILS + then]
    intake, engine = Intake(settings), Engine(settings)
    readings = intake.check(intake.decode(records)).readings
    for part in readings.iter_slices(size):
        engine.apply([intake.route(part, micros(1))[0]])
        engine = snapshot.load(snapshot.dump(engine), settings)
    expected = {micros(hour): value for hour, value in ({0: 84, 4 / 60: 84} | expected).items()}
    assert {micros(hour): value for (name, hour), value in window(engine).items() if name == "any_map"} == expected
    history = History.of(readings, settings)
    trained = history.cells[history.cells["variable"] == history.variables.find(["any_map"])]
    assert dict(trained[["time", "value"]].tolist()) == expected


@pytest.mark.parametrize("late", [0, 0.5])
@pytest.mark.parametrize("restart", [False, True])
def test_a_lapse_comes_due_by_the_wall_clock_when_nothing_else_arrives(late, restart):
    pipeline = live_icu(LINE_FAILS, late, {"twice": {"derive": "2 * any_map"}})
    engine = snapshot.load(snapshot.dump(pipeline.engine), pipeline.settings) if restart else pipeline.engine
    due, before = micros(LAPSED + late), window(engine)
    assert engine.deriver.next_lapse() == due
    assert len(engine.deriver.take_lapsed(due - 1)) == 0
    found = engine.deriver.take_lapsed(due)[["variable", "time", "value", "arrival"]].tolist()
    any_map, twice = engine.variables.find(["any_map", "twice"])
    assert found == [(any_map, micros(LAPSED), 45, due), (twice, micros(LAPSED), 90, due)]
    assert (engine.deriver.next_lapse(), len(engine.deriver.take_lapsed(due)), window(engine)) == (None, 0, before)


@pytest.mark.parametrize("then", [record(0.1, 83, "MAP"), record(0.1, close=True)])
def test_no_lapse_is_due_once_the_line_is_read_again_or_the_stay_ends(then):
    pipeline = live_icu(LINE_FAILS)
    pipeline.feed([then], micros(0.1))
    assert pipeline.engine.deriver.next_lapse() is None


def test_an_input_that_was_never_read_is_null():
    pipeline, _ = fed({"x": {"derive": "coalesce(first_choice, 2 * fallback)"}}, [record(0, 5, "first_choice")])
    assert values(pipeline, "x") == {0: 5}


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"derive": "pow(2, count(b) - 2) * max(a)", "over": "1h"}, 20),
        ({"derive": "sum(a > 50) - sum(b > 50)", "over": "1h"}, -1),
        ({"derive": "count(a) FILTER (WHERE a > 50) - count(*)", "over": "1h"}, -1),
        ({"derive": "quantile_cont(a, .5) + 1. + 1E1", "over": "1h"}, 51),
        ({"derive": "1.0 / 3600000 * a"}, 40 / 3_600_000),
        ({"derive": "((a > 50) + (a > 60)) - ((b > 50) + (b > 55))"}, -2),
        ({"derive": "round(a / 3, 1) * -(1) - +2"}, -15.3),
        ({"derive": "if(a > 0, 9000000000, 0) * if(b > 0, 9000000000, 0) / 1e15"}, 81_000),
    ],
)
def test_arithmetic_is_in_floats(table, expected):
    pipeline, _ = fed({"x": table}, [record(0, 40, "a"), record(0, 60, "b")])
    assert values(pipeline, "x") == {0: pytest.approx(expected)}


def test_a_query_that_fails_costs_only_the_value_of_the_entity_that_it_fails_on(monkeypatch):
    # No expression that the settings allow is known to fail, so this one is put in their place.
    monkeypatch.setattr(Derivation, "expression", pl.col("c0").cast(pl.UInt8))
    sent = [record(0, value, entity=entity) for entity, value in zip("abc", (80, 300, 90), strict=True)]
    pipeline, _ = fed({"x": {"derive": "HR"}}, sent)
    assert [window(pipeline.engine, entity) for entity in "abc"] == [
        {("HR", 0): 80, ("x", 0): 80},
        {("HR", 0): 300},
        {("HR", 0): 90, ("x", 0): 90},
    ]
