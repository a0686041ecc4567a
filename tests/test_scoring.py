import pytest

from helpers import make_settings, micros, record
from offbeat import Pipeline, snapshot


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


def test_one_origin_is_scored_per_stride_however_fast_the_feed():
    assert tallies([record(minute / 60, minute) for minute in range(601)])["HR"].count == 5


def test_bearings_miss_by_the_shortest_arc():
    found = tallies([record(0, 358), record(4, 2), LATER], variables={"HR": {"kind": "angle"}})["HR"]
    assert (found.error, found.coverage) == (4, 1)


def test_a_ratio_with_no_persistence_error_is_undefined_not_perfect():
    assert tallies([record(0, 5), record(4, 5), LATER])["HR"].relative_mae is None


def test_a_quiet_entitys_scores_are_settled_by_time_passing():
    pipeline = Pipeline(make_settings(horizons=["4h"]))
    pipeline.feed([record(0, 10), record(4, 13)], micros(4))
    assert pipeline.scoreboard.overall("HR") is None
    pipeline.feed([], micros(100))
    assert pipeline.scoreboard.overall("HR").error == 3
