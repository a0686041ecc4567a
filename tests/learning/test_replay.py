"""What training is given of stays that are closed, merged and reopened."""

import numpy as np
import pytest

from helpers import make_settings, micros, record
from offbeat import Intake, Pipeline
from offbeat.base.arrays import key_of
from offbeat.base.durations import DAY
from offbeat.history import History
from offbeat.history.log import LOGGED
from offbeat.learning import state
from offbeat.learning.replay import ReplayStore
from offbeat.windows.variables import Variables
from offbeat_connectors.readings import CLOSE

NO_RUNS = {"every": "3000d"}


def stay(entity, hours, level=80):
    return [(hour, record(hour, level + hour % 7, entity=entity)) for hour in hours]


def event(hour, entity, **kind):
    return [(hour, record(hour, None, None, entity, **kind))]


def play(pipeline, timed):
    for hour, data in sorted(timed, key=lambda pair: pair[0]):
        pipeline.apply(pipeline.check(pipeline.intake.decode([data])).readings, micros(hour))
    return pipeline


def stored(learner, entity):
    rows = learner.replay.rows()
    return int(((rows["entity"] == key_of(entity)) & (rows["action"] != CLOSE)).sum())


def test_a_stay_leaves_the_replay_store_within_ninety_days_of_its_close_by_default():
    pipeline = Pipeline(make_settings(learning=NO_RUNS))
    closed = stay("closed", range(9)) + event(9, "closed", close=True)
    play(pipeline, closed + stay("bed", range(7)) + event(7, "bed", close=True) + stay("silent", range(5)))
    counts = []
    for day in range(1, 95):
        pipeline.feed([record(24 * day, 80, entity=name) for name in ("bed", "station")], micros(24 * day))
        pipeline.learner = state.load(state.dump(pipeline.learner, 0), pipeline.settings)
        counts.append([stored(pipeline.learner, name) for name in ("closed", "silent", "bed", "station")])
    assert counts[85] == [9, 5, 7 + 86, 86]
    assert counts[89][::2] == [0, 90]  # the bed's first stay has gone, and its second goes on
    assert counts[93] == [0, 0, 94, 94]
    assert key_of("closed") not in pipeline.learner.replay.rows()["entity"]


def test_an_open_stay_is_kept_between_its_readings_however_briefly_closed_ones_are():
    pipeline = Pipeline(make_settings(learning=NO_RUNS | {"keep_closed": "1m"}))
    play(pipeline, stay("open", range(5)) + stay("closed", range(5)) + event(5, "closed", close=True))
    pipeline.feed([], micros(7))
    assert (stored(pipeline.learner, "open"), stored(pipeline.learner, "closed")) == (5, 0)


def test_a_full_store_keeps_the_closes_by_which_stays_under_one_name_lapse():
    settings = make_settings("1h", ["1h"], learning={"replay_readings": 1000, "keep_closed": "30d"})
    store = ReplayStore(settings, Variables({}, 1, ["x"]))
    for day in range(1, 100):
        rows = np.zeros(288, LOGGED)
        rows["time"] = day * DAY + np.arange(288) * (DAY // 288)
        rows["arrival"] = day * DAY
        rows["cycle"] = day
        rows["action"][-1] = CLOSE
        store.add(rows)
        store.expire(day * DAY)
        assert store.size <= 1000
        assert store.rows()["cycle"].min() > day - 30
    assert store.rows()["cycle"].min() < 95


def test_an_erasure_finds_readings_under_a_name_that_was_merged_long_ago():
    pipeline = Pipeline(make_settings(learning=NO_RUNS))
    merged = stay("old", range(5)) + event(5, "old", merge_into="new") + event(6, "new", close=True)
    play(pipeline, merged + stay("other", range(0, 480, 24)))
    learner = state.load(state.dump(pipeline.learner, 0), pipeline.settings)
    assert stored(learner, "new") == 5
    assert learner.erase(["old", "stranger"]) == ["old"]
    assert (stored(learner, "new"), stored(learner, "other"), len(learner.replay.merges)) == (0, 20, 0)


MERGE = stay("a", range(6), 60) + stay("b", range(4, 8)) + event(8, "a", merge_into="b")
CLOSED = stay("b", range(6)) + event(6, "b", close=True)
STORIES = {
    "merged, with stragglers": MERGE + stay("a", range(9, 11), 60) + stay("b", range(11, 13)),
    "merged twice": MERGE + event(9, "b", merge_into="c") + stay("a", [10], 60) + stay("c", [11]),
    "merged back": MERGE + event(9, "b", merge_into="a") + stay("b", [10]) + stay("a", [11]),
    "old name closed and used again": MERGE + event(9, "a", close=True) + stay("a", [10, 11]) + stay("b", [11]),
    "an earlier stay is not merged": CLOSED + stay("b", [8, 9]) + event(10, "b", merge_into="c") + stay("c", [11]),
    "closed, then merged": CLOSED + stay("c", [7]) + event(8, "b", merge_into="c") + stay("c", [9]),
    "reopened": CLOSED + event(7, "b", reopen=True) + stay("b", [8, 9]),
    "reopened too late": CLOSED + event(10, "b", reopen=True) + stay("b", [11, 12]),
    "close sent again": [*CLOSED, *event(7, "b", reopen=True), (7.5, CLOSED[-1][1]), *stay("b", [8])],
}


def readings_in(windows, variables):
    cells = windows.cells[["time", "variable", "value"]].tolist()
    return sorted((time, variables.names[number], value) for time, number, value in cells)


@pytest.mark.parametrize("story", STORIES)
def test_serving_the_replay_store_and_a_file_give_the_same_windows(story):
    settings = make_settings(learning=NO_RUNS, entities={"reopen_within": "3h"})
    timed = sorted(STORIES[story], key=lambda pair: pair[0])
    pipeline = play(Pipeline(settings), timed)
    engine = pipeline.engine
    intake = Intake(settings)
    from_file = History.of(intake.check(intake.decode([data for _, data in timed])).readings, settings)
    from_stream = History(pipeline.learner.replay.rows(), pipeline.learner.variables, settings)
    live = [name for name in "abc" if engine.entities.has_window(name)]
    assert live
    for name in live:
        served = engine.windows(np.array([engine.entities.slots[name]]))
        for history in (from_file, from_stream):
            life = history.surroundings.lives.at(np.array([key_of(name)]), served.origin)
            trained = history.windows(life, served.origin)
            assert readings_in(trained, history.variables) == readings_in(served, engine.variables)
