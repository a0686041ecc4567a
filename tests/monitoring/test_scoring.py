import numpy as np
import polars as pl
import pytest

from helpers import checked, frame, make_settings, micros, record
from offbeat import Pipeline, snapshot
from offbeat.backtest.outcomes import Outcomes
from offbeat.backtest.running import run_backtest
from offbeat.base.durations import HOUR, parse_duration
from offbeat.history import History
from offbeat.monitoring.scoring import ORIGINS_PER_HORIZON
from offbeat.training import train


def tallies(records, one_by_one=False, **tables):
    pipeline = Pipeline(make_settings(horizons=["4h"], **tables))
    for batch in [[one] for one in records] if one_by_one else [records]:
        pipeline.feed(batch, micros(1000))
        pipeline.engine = snapshot.load(snapshot.dump(pipeline.engine), pipeline.settings)
    return {variable: tally for variable, _, tally in pipeline.scoreboard.tallies()}


LATER = record(20, 0, "other")  # moves the clock past every tolerance


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize(
    ("following", "error"),
    [
        pytest.param([record(4, 13)], 3, id="on time"),
        pytest.param([record(3.2, 11), record(3.9, 12), record(4.5, 15)], 2, id="the nearest of several"),
        pytest.param([record(3.5, 11), record(4.5, 15)], 5, id="the later of two as near"),
        pytest.param([record(3.5, 11), record(3.7, close=True), record(4, 13)], 1, id="its own, and not a nearer one"),
        pytest.param([record(5, 14)], 4, id="at the edge of the tolerance"),
        pytest.param([record(5.01, 14)], None, id="past it"),
        pytest.param([record(4, 13), record(4, 13), record(4, 17)], 7, id="repeated, then corrected"),
        pytest.param([record(4, 13), record(4, retract=True)], None, id="retracted"),
        pytest.param([record(4.6, 0, "other"), record(4, 13)], 3, id="late"),
        pytest.param([record(4, 13), record(4.1, close=True)], 3, id="settled by a close"),
        pytest.param([record(2, close=True), record(4, 13)], None, id="the next patient's"),
        pytest.param([record(4, 13), record(2, close=True)], None, id="the next patient's, ahead of the close"),
    ],
)
def test_the_matching_rule(following, error, one_by_one):
    found = tallies([record(0, 10), *following, LATER], one_by_one).get("HR")
    assert (found and (found.count, found.error, found.naive_error)) == (error and (1, error, error))

    pipeline = Pipeline(make_settings(horizons=["4h"]))
    with Outcomes(pipeline.engine, pipeline.intake.normaliser.variable, None) as outcomes:
        (forecasts,) = pipeline.feed([record(0, 10)], micros(1000))
        pipeline.feed([*following, LATER], micros(1000))
        assert outcomes.added_to(forecasts.table())["actual"].to_list() == [error and 10 + error]  # as in a backtest


def test_one_origin_is_scored_per_stride_however_fast_the_feed():
    assert tallies([record(minute / 60, minute) for minute in range(601)])["HR"].count == 5


def test_bearings_miss_by_the_shortest_arc():
    found = tallies([record(0, 358), record(4, 2), LATER], variables={"HR": {"kind": "angle"}})["HR"]
    assert (found.error, found.coverage) == (pytest.approx(4, abs=0.5), 1)


def test_a_ratio_with_no_persistence_error_is_undefined_not_perfect():
    assert tallies([record(0, 5), record(4, 5), LATER])["HR"].relative_mae is None


def test_a_quiet_entitys_scores_are_settled_by_time_passing():
    pipeline = Pipeline(make_settings(horizons=["4h"]))
    pipeline.feed([record(0, 10), record(4, 13)], micros(4))
    assert pipeline.scoreboard.overall("HR") is None
    pipeline.feed([], micros(100))
    assert pipeline.scoreboard.overall("HR").error == 3


def daily(stations, days, seed=0):
    """Hourly temperatures: a daily cycle that is steepest at dawn and dusk, and weather that wanders."""
    rng, rows = np.random.default_rng(seed), []
    for station in range(stations):
        wander = 0.0
        for hour in range(24 * days):
            wander = 0.98 * wander + rng.normal(0, 0.5)
            rows.append((str(station), hour, "t", 10 + 6 * np.tanh(2 * np.sin(2 * np.pi * hour / 24)) + wander))
    return frame(rows)


def true_errors(forecasts, readings):
    rows = forecasts.join(readings.rename({"value": "actual"}), ["entity", "variable", "time"])
    lead = (pl.col("time") - pl.col("origin")).dt.total_microseconds()
    return dict(rows.group_by(lead).agg((pl.col("value") - pl.col("actual")).abs().mean()).rows())


@pytest.mark.parametrize(("lookback", "horizons"), [("48h", ["1h", "6h", "24h", "48h"]), ("12d", ["12h", "48h"])])
def test_a_backtests_errors_are_those_of_the_forecasts_that_it_wrote(lookback, horizons):
    settings, readings = make_settings(lookback, horizons, learning={"fine_tune": False}), daily(3, 30)
    forecasts = pl.concat(run_backtest(pipeline := Pipeline(settings), checked(readings, settings)))
    stated = {parse_duration(horizon): tally.mae for _, horizon, tally in pipeline.scoreboard.tallies()}
    assert stated == pytest.approx(true_errors(forecasts, readings), rel=0.05)
    assert forecasts["origin"].dt.hour().n_unique() == 24


def test_a_long_horizon_does_not_harm_a_short_one():
    errors, past, later = [], daily(6, 60), daily(6, 20, seed=1)
    for horizons in (["6h"], ["1h", "6h", "24h", "48h"]):
        settings = make_settings("48h", horizons, model={"device": "cpu"}).without_learning()
        pipeline = Pipeline(settings, train(History.of(checked(past, settings), settings), settings))
        errors.append(true_errors(pl.concat(run_backtest(pipeline, checked(later, settings))), later)[6 * HOUR])
    assert errors[1] < 1.05 * errors[0]


def test_what_is_scored_is_what_was_published_at_every_phase_whichever_model_serves_later(ward_model):
    rng, pipeline, published, scored = np.random.default_rng(0), Pipeline(make_settings(horizons=["1h"])), {}, []
    for step in range(6 * 40):
        if step % 7 == 0:
            pipeline.learner.give(ward_model)
            pipeline.learner.pin(rng.choice(["baseline", ward_model.version]))
        pipeline.learn()
        rows = checked(frame([("a", step / 6, "HR", rng.normal(80, 5))]), pipeline.settings)
        scored += [scores.rows for scores in pipeline.apply(rows, micros(step / 6)).scores]
        (forecasts,) = pipeline.forecasts(micros(step / 6))
        published[micros(step / 6) + HOUR] = forecasts.answers.value[0], forecasts.answers.upper[0]
        pipeline.engine = snapshot.load(snapshot.dump(pipeline.engine), pipeline.settings, pipeline.engine.forecaster)
    rows = np.concatenate(scored)
    assert [published[time] for time in rows["time"]] == rows[["value", "upper"]].tolist()
    assert np.bincount(np.round(rows["time"] % HOUR / HOUR * 6).astype(int)).min() >= 4


def test_a_far_horizon_keeps_few_forecasts_waiting():
    pipeline = Pipeline(make_settings(horizons=["1m", "24h"]).without_learning())
    pipeline.feed([record(minute / 60, minute % 7) for minute in range(2500)], micros(50))
    waiting = pipeline.engine.scorer.pending.of(np.array([0]))[0]
    assert ORIGINS_PER_HORIZON < len(waiting) < 1.5 * ORIGINS_PER_HORIZON


def test_thin_variables_and_amounts_do_not_move_the_headline_and_unusual_origins_have_their_own_figure():
    rng, settings = (
        np.random.default_rng(0),
        make_settings(variables={"rain": {"kind": "amount"}}, model={"start": "scratch"}),
    )
    rows = [("a", hour, "HR", rng.normal()) for hour in range(1500)]
    extra = [("b", hour, "lab", hour**2) for hour in range(25)]
    extra += [("b", hour, "rain", rng.random() < 0.1) for hour in range(1500)]
    boards = []
    for own in (rows, rows + extra):
        pipeline = Pipeline(settings.without_learning())
        for batch in frame(own).sort("time").iter_slices(50):
            pipeline.feed(batch, micros(2000))
        boards.append(pipeline.scoreboard)
    assert boards[1].relative_mae() == pytest.approx(boards[0].relative_mae(), rel=1e-5)
    assert list(boards[1].headline()) == ["HR"]
    assert pipeline.scoreboard.overall("rain").relative_mae == pytest.approx(1, abs=0.02)  # no better than saying none
    everything, unusual = (next(boards[0].tallies(unusual=tail))[2] for tail in (False, True))
    assert unusual.count == pytest.approx(0.04 * everything.count, rel=0.4)
    assert unusual.mae > 1.7 * everything.mae  # repeating an extreme of pure noise
