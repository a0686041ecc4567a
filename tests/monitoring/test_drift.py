import numpy as np
import polars as pl
import pytest

import drift as simulation
from helpers import checked, frame, make_settings, micros
from offbeat import Pipeline, snapshot
from offbeat.backtest.running import run_backtest
from offbeat.backtest.summary import summarise
from offbeat.base.durations import HOUR
from offbeat.base.episodes import Episode
from offbeat.learning import state
from offbeat.learning.jobs import Outcome
from offbeat.monitoring.shifts import Blocks, ShiftDetector
from offbeat_connectors.columns import from_frame
from offbeat_connectors.readings import TIME


def episodes(readings, restarts=False, **tables):
    pipeline, found = Pipeline(make_settings(**tables).without_learning()), []
    for batch in readings.sort("time").iter_slices(max(len(readings) // 25, 1)):
        pipeline.feed(batch, micros(10**6))
        found += [item for item in pipeline.news if isinstance(item, Episode)]
        pipeline.news.clear()
        if restarts:
            pipeline.engine = snapshot.load(snapshot.dump(pipeline.engine), pipeline.settings)
            pipeline.learner = state.load(state.dump(pipeline.learner, 0), pipeline.settings)
            pipeline.news = pipeline.learner.news
    return found


def series(values, gaps=None):
    """Four readings an hour."""
    hours = np.cumsum(np.full(len(values), 0.25) if gaps is None else gaps)
    return pl.DataFrame(
        {"entity": "a", "time": micros(0) + (hours * HOUR).astype(int), "variable": "x", "value": values}
    ).cast({"time": TIME})


NOISE = np.random.default_rng(0).normal(size=18_000)
LATER = np.arange(len(NOISE)) >= 10_000


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("readings", "kind", "words"),
    [
        (series(NOISE * (1 + LATER) * 1e-6), "noise", "typical change between readings of x rose"),
        (series(NOISE + 1e6 - 3 * LATER), "level", "average of x fell"),
        (series(NOISE, 0.25 + 0.25 * LATER), "rate", "seconds between readings of x rose from 900 to 1800"),
        (series(NOISE + 3 * LATER * np.sin(np.arange(len(NOISE)) / 7)), "error", "error of x rose"),
    ],
    ids=["noise", "level", "rate", "error"],
)
def test_one_change_opens_one_episode_with_a_start_and_an_end(readings, kind, words, restarts):
    opened, ended = episodes(readings, restarts)
    assert (opened.kind, opened.variable, opened.end) == (kind, "x", None)
    assert words in opened.description
    assert abs(opened.start - micros(2500)) < 60 * HOUR
    assert (ended.message()["id"], ended.message()["state"]) == (opened.message()["id"], "ended")
    assert ended.end > ended.start
    assert "counts as normal" in ended.description


def test_a_passing_change_ends_when_it_goes_back():
    _, ended = episodes(series(NOISE * (1 + 2 * (LATER & (np.arange(len(NOISE)) < 11_500)))))
    assert "It has gone back" in ended.description


def test_an_angle_drifts_on_the_circle():
    kinds = {"x": {"kind": "angle"}}
    assert episodes(series((20 * NOISE + 720 * LATER) % 360), variables=kinds) == []
    assert "direction" in episodes(series((20 * NOISE + 90 * LATER) % 360), variables=kinds)[0].description


def test_correlated_noise_raises_no_alarm_and_its_doubling_is_caught():
    result = simulation.measure(range(500, 502), steady=10_000, doubled=5000)
    assert (result["false_episodes"], result["missed"], result["repeated_episodes"]) == ([], 0, 0)
    assert result["longest_delay_readings"] <= 2000


def test_a_nan_does_not_deafen_a_monitor():
    values = abs(NOISE) * (1 + LATER)
    values[5000] = np.nan
    ones = np.ones(len(values))
    shift = ShiftDetector(Blocks(), positive=True, span=0).add(
        np.arange(len(values)), ones.astype(int), ones, values, ones
    )
    assert shift.after / shift.before == pytest.approx(2, rel=0.15)


def test_drift_starts_one_early_training_run():
    pipeline, runs = Pipeline(make_settings(learning={"every": "3000d"})), []
    readings = series(NOISE * (1 + LATER))
    both = pl.concat([readings, readings.with_columns(pl.col("time").dt.offset_by("10d"), variable=pl.lit("y"))])
    for index, batch in enumerate(both.sort("time").iter_slices(500)):
        pipeline.apply(pipeline.check(from_frame(batch, None)).readings, micros(10**6))
        if job := pipeline.learner.next_job():
            runs.append(index)
            pipeline.learner.finish(job, Outcome())
    assert len([item for item in pipeline.news if item.kind == "noise" and item.end is None]) == 2
    assert len(runs) == 1
    assert runs[0] >= 38


def ward_with(fault, entities=8):
    rng = np.random.default_rng(1)
    rows = [
        (str(e), quarter / 4, name, rng.normal()) for e in range(entities) for quarter in range(200) for name in "xy"
    ]
    return frame(filter(None, (fault(*row) if 20 <= row[1] < 32 and row[2] == "x" else row for row in rows)))


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("kind", "value"), [("stuck", 0.5), ("silent", None)])
def test_a_stuck_or_silent_sensor_is_one_episode_for_its_entity(kind, value, restarts):
    readings = ward_with(
        lambda entity, hour, name, real: (
            (entity, hour, name, real) if entity != "3" else value and (entity, hour, name, value)
        )
    )
    opened, ended = episodes(readings, restarts)
    assert (opened.kind, opened.entity, opened.variable) == (kind, "3", "x")
    assert (ended.start, ended.end) == pytest.approx((micros(20), micros(32)), abs=HOUR, rel=0)


def test_what_every_entity_does_is_no_fault_of_one():
    rng = np.random.default_rng(2)
    showers = [(str(e), h / 4, "x", rng.random() * ((h + 16 * e) % 160 < 30)) for e in range(10) for h in range(800)]
    assert episodes(frame(showers)) == []


def test_an_entity_that_goes_quiet_is_found_by_time_passing():
    pipeline = Pipeline(make_settings().without_learning())
    pipeline.feed(series(NOISE[:80]), micros(20))
    pipeline.feed([], micros(21.5))
    assert pipeline.news == []
    pipeline.feed([], micros(24))
    (opened,) = pipeline.news
    assert (opened.kind, opened.entity, opened.variable, opened.start) == ("silent", "a", None, micros(20))
    pipeline.feed([], micros(100))
    _, ended = pipeline.news
    assert (ended.id, ended.cause) == (opened.id, "ended")
    assert ended.end - ended.start > 48 * HOUR


@pytest.mark.parametrize(("returns", "faults"), [(False, {}), (True, {"silent": 1})])
def test_an_entity_that_has_ended_is_no_failed_sensor_but_one_that_comes_back_was(returns, faults):
    def hours(entity):
        return [hour for hour in range(120) if entity == "stays" or hour < 20 or (returns and hour > 40)]

    rng, settings = np.random.default_rng(0), make_settings().without_learning()
    rows = [(entity, hour, "x", rng.normal()) for entity in ("stays", "goes") for hour in hours(entity)]
    list(run_backtest(pipeline := Pipeline(settings), checked(frame(rows), settings)))
    assert summarise(pipeline)["episodes"] == faults


@pytest.mark.parametrize("code", [4294967295, 65535, 9999, -9999])
def test_a_fault_code_is_an_episode_of_its_sensor_and_no_drift(code):
    opened, ended = episodes(ward_with(lambda *row: (*row[:3], code) if row[0] == "3" and row[1] < 21.5 else row))
    assert (opened.kind, opened.entity, opened.variable) == ("wild", "3", "x")
    assert (ended.start, ended.end) == (micros(20), micros(21.5))


@pytest.mark.parametrize("everyone", [False, True])
def test_one_entity_cannot_open_a_drift_episode_for_all(everyone):
    def own(entity):
        noise = np.roll(NOISE, 1000 * entity)[::6]
        return series(noise * (1 + 50 * LATER[::6] * (everyone or entity == 0))).with_columns(
            entity=pl.lit(str(entity))
        )

    found = episodes(pl.concat(map(own, range(8))))
    assert any(one.entity is None for one in found) == everyone
