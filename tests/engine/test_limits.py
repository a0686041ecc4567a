"""Limits, and floods of junk names against them."""

import json

import numpy as np
import polars as pl
import pytest

from helpers import assert_same_forecasts, checked, frame, make_settings, micros, record, window
from offbeat import Engine, Intake, Pipeline, snapshot
from offbeat.history import History
from offbeat.training import train


def test_a_full_window_refuses_new_readings_until_old_ones_leave():
    pipeline = Pipeline(make_settings(limits={"entity_readings": 3}))
    sent = [record(hour, hour) for hour in range(5)] + [record(1, 10), record(0, 1, entity="b")]
    applied = pipeline.apply(pipeline.check(pipeline.intake.decode(sent)).readings, micros(5))
    assert applied.rejected.select("entity", "value", "reason").rows() == [
        ("a", n, "too_many_readings") for n in (3, 4)
    ]
    assert (applied.accepted, window(pipeline.engine)) == (5, {("HR", 0): 0, ("HR", 1): 10, ("HR", 2): 2})
    pipeline.feed([record(24, 24)], micros(24))
    assert window(pipeline.engine) == {("HR", 1): 10, ("HR", 2): 2, ("HR", 24): 24}


def test_brackets_in_strings_and_long_flat_lists_are_not_nesting():
    intake = Intake(make_settings())
    shallow = [
        record(0, 1, note='"[' * 500),
        record(0, 1, note=[[]] * 500),
        record(0, 1, note=json.loads("[" * 63 + "]" * 63)),
    ]
    assert intake.decode(shallow)["reason"].to_list() == [None] * 3


def test_a_flood_of_junk_entities_gives_way_and_evicts_no_established_one():
    pipeline = Pipeline(make_settings(limits={"entities": 50}))
    pipeline.feed([record(hour, 1, entity="old") for hour in (-2, -1, 0)], micros(0))
    pipeline.feed([record(0, 1, entity=f"junk{n}") for n in range(200)] + [record(0, 1, entity="new")], micros(0))
    assert pipeline.rejected == {"too_many_entities": 152}
    pipeline.feed([record(2, 1, entity="new")], micros(2))
    assert set(pipeline.engine.entities.slots) == {"old", "new"}


@pytest.mark.parametrize("junk_on", ["a", "its own entity"])
def test_a_flood_of_junk_variables_passes_and_leaves_real_ones_whole(junk_on):
    """The junk comes first, so that everything about the real variables has to be renumbered."""
    settings = make_settings(
        forecast={"forget_after": "24h"},
        limits={"variables": 20},
        learning={"fine_tune": True, "every": "100w"},
        model={"start": "scratch" if junk_on == "a" else "pretrained"},  # a model reads an entity's other variables
    )
    flooded, clean = Pipeline(settings), Pipeline(settings)
    flooded.feed([record(0, 1, f"junk{n}", junk_on) for n in range(18)], micros(0))
    for hour in range(40):
        real = [record(hour, np.sin(hour) + len(name), name) for name in ("HR", "Temp")]
        late = [record(hour, hour, "Lactate")] if hour >= 30 else []
        found = flooded.feed([*real, *late, *([record(0, 1, f"more{hour}", junk_on)] * (hour < 2))], micros(hour))
        expected = clean.feed(real + late, micros(hour))
    assert flooded.rejected == {"too_many_variables": 2}
    assert flooded.engine.variables.names == ["HR", "Temp", "Lactate"]
    assert_same_forecasts(found[0].table().filter(entity="a"), expected[0].table())
    assert list(flooded.scoreboard.tallies()) == list(clean.scoreboard.tallies())
    learned = [History(p.learner.replay.rows(), p.learner.variables, settings) for p in (flooded, clean)]
    for name in ("HR", "Temp", "Lactate"):
        first, second = (h.quantity[h.cells["variable"] == h.variables.names.index(name)] for h in learned)
        assert first.tolist() == second.tolist()


@pytest.mark.parametrize("seed", range(3))
def test_what_the_limits_do_does_not_depend_on_batching_or_restarts(seed):
    rng, settings = (
        np.random.default_rng(seed),
        make_settings("6h", limits={"entities": 6, "variables": 8, "entity_readings": 9}),
    )
    batches = []
    for hour in np.arange(0, 30, 0.5):
        rows = [
            (f"e{rng.geometric(0.25)}", hour, f"v{hour // 10 + rng.geometric(0.3)}", rng.random()) for _ in range(5)
        ]
        batches.append(Intake(settings).route(checked(frame(rows), settings), micros(hour))[0])
    whole, stepwise, rejected = Engine(settings), Engine(settings), []
    expected = whole.apply(batches).rejected
    for batch in batches:
        rejected.append(stepwise.apply([batch]).rejected)
        stepwise = snapshot.load(snapshot.dump(stepwise), settings)
    assert expected["reason"].n_unique() == 3
    assert pl.concat(rejected).sort(pl.all()).equals(expected.sort(pl.all()))
    assert (stepwise.accepted, stepwise.entities.slots.keys()) == (whole.accepted, whole.entities.slots.keys())
    assert all(window(stepwise, name) == window(whole, name) for name in whole.entities.slots)


def test_junk_cannot_take_every_place_in_a_model():
    settings = make_settings(model={"max_variables": 10, "device": "cpu"}, training={"max_steps": 1})
    rows = [("a", hour, name, hour % 7) for hour in range(60) for name in ("HR", f"junk{hour}")]
    known = [
        scaler.variable
        for scaler in train(History.of(checked(frame(rows), settings), settings), settings).encoder.scalers
    ]
    assert "HR" in known
    assert len(known) == 5


def test_a_forecast_too_large_for_kafka_keeps_its_best_observed_variables():
    sent = [record(0, 1, f"junk{n}") for n in range(200)] + [record(hour, 80) for hour in (0, 1)]
    (forecasts,) = Pipeline(make_settings()).feed(sent, micros(1))
    ((_, data),) = forecasts.encode(max_bytes=5000)
    message = json.loads(data)
    assert 4800 < len(data) <= 5000
    assert "HR" in message["variables"]
    assert len(message["variables"]) + message["omitted"] == 201


def test_junk_variables_cost_no_entity_its_place():
    pipeline = Pipeline(make_settings(limits={"variables": 5}))
    pipeline.feed([record(0, 1, entity="new")] + [record(0, 1, f"junk{n}") for n in range(9)], micros(0))
    pipeline.feed([], micros(5))
    assert window(pipeline.engine, "new") == {("HR", 0): 1}
