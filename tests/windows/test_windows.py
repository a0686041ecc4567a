from itertools import pairwise

import numpy as np
import polars as pl
import pytest

from helpers import MINUTE, T0, checked, frame, make_settings, micros, record, window
from offbeat import Pipeline, snapshot
from offbeat.base.archive import unpack
from offbeat.base.durations import HOUR, SECOND
from offbeat_connectors.columns import from_frame
from offbeat_connectors.readings import TIME

KINDS = {"rain": {"kind": "amount"}, "height": {"kind": "static"}}
NAMES = ["HR", "MAP", "rain", "height"]
NOW = micros(10_000)
COLUMNS = {"entity": pl.String, "time": TIME, "variable": pl.String, "value": pl.Float64}
COLUMNS |= {"retract": pl.Boolean, "close": pl.Boolean}


def naive_windows(rows, lookback=24 * HOUR):
    """Keeps everything in dictionaries, with no cleverness, and takes each entity's window at the end."""
    kept, closed, windows = {}, {}, {}
    for entity, time, variable, value, retract, close in rows:
        cells = kept.setdefault(entity, {})
        if close:
            closed[entity] = max(closed.get(entity, time), time)
            kept[entity] = {key: own for key, own in cells.items() if key[1] > time}
        elif retract:
            cells.pop((variable, time), None)
        elif time > closed.get(entity, 0):
            cells[variable, time] = value
            newest = {(name, when // MINUTE): when for name, when in sorted(cells)}
            kept[entity] = {
                (name, when): own
                for (name, when), own in cells.items()
                if newest[name, when // MINUTE] == when or (name == "rain" and own)
            }
    for entity, cells in kept.items():
        old = {key for key in cells if key[1] <= max(when for _, when in cells) - lookback}
        old -= {max((key for key in old if key[0] == "height"), default=None)}
        windows[entity] = {(key[0], (key[1] - T0) / HOUR): own for key, own in cells.items() if key not in old}
    return windows


def random_stream(rng, size):
    """Late readings, replacements, retractions, closes and bursts, over several look-backs."""
    rows, now = [], T0
    for _ in range(size):
        now += int(rng.choice([0, 7, 20, 600, 2400])) * SECOND
        entity, variable, value = str(rng.integers(3)), str(rng.choice(NAMES)), float(rng.integers(3))
        time, roll = now - int(rng.choice([0, 0, 0, 30, 3600, 40_000])) * SECOND, rng.random()
        if roll < 0.2 and rows:
            entity, time, variable, *_ = rows[-int(rng.integers(1, min(len(rows), 20) + 1))]
        rows.append((entity, time, variable, value, roll < 0.1, roll > 0.997))
    return rows


def fed_in_batches(rows, rng, restarts=False):
    pipeline = Pipeline(make_settings(variables=KINDS))
    table = pl.DataFrame(rows, COLUMNS, orient="row")
    edges = [0, *sorted(rng.integers(len(rows), size=rng.integers(12))), len(rows)]
    for start, stop in pairwise(edges):
        pipeline.apply(pipeline.check(from_frame(table[start:stop], None)).readings, NOW)
        if restarts:
            pipeline.engine = snapshot.load(snapshot.dump(pipeline.engine), pipeline.settings)
    assert pipeline.accepted + pipeline.rejected.total() == len(rows)
    return {entity: window(pipeline.engine, entity) for entity in pipeline.engine.entities.slots}


@pytest.mark.parametrize("seed", range(15))
def test_windows_match_a_naive_rebuild_under_any_batching(seed):
    rng = np.random.default_rng(seed)
    rows = random_stream(rng, 700)
    assert fed_in_batches(rows, rng, restarts=seed % 2) == naive_windows(rows)


@pytest.mark.parametrize("seed", range(10))
def test_distinct_readings_within_the_lookback_commute(seed):
    rng = np.random.default_rng(seed)
    times = T0 + rng.choice(np.r_[0:400, 50_000:50_200, 86_000:86_400], 600) * SECOND
    keys = sorted({(str(rng.integers(2)), int(time), str(rng.choice(NAMES))) for time in times})
    rows = [(*key, float(rng.integers(3)), False, False) for key in keys]
    assert fed_in_batches([rows[i] for i in rng.permutation(len(rows))], rng) == naive_windows(rows)


def test_the_window_is_open_at_its_old_end():
    pipeline = Pipeline(make_settings())
    pipeline.feed([record(0, 1), record(0.5, 2), record(24, 3)], NOW)
    assert window(pipeline.engine) == {("HR", 0.5): 2, ("HR", 24): 3}


def test_a_fast_feed_is_bounded_and_keeps_its_rain():
    pipeline, size = Pipeline(make_settings(variables=KINDS)), 150_000
    times = pl.Series(T0 + np.arange(size) * SECOND // 2).cast(TIME)
    rain = np.random.default_rng(0).choice([0, 0.25], size, p=[0.2, 0.8])
    for name, values in (("HR", np.arange(size)), ("rain", rain)):
        pipeline.feed(pl.DataFrame({"entity": "a", "time": times, "variable": name, "value": values}), NOW)
    cells = window(pipeline.engine)
    assert [value for (name, _), value in cells.items() if name == "HR"] == list(range(119, size, 120))
    assert sum(value for (name, _), value in cells.items() if name == "rain") == rain.sum()
    assert len(cells) + pipeline.thinned == 2 * size
    assert len(cells) <= 65 * size / 120


def test_memory_levels_off_as_entities_come_and_go():
    pipeline, sizes = Pipeline(make_settings("4h", ["1h"])), []
    for hour in range(120):
        rows = [record(hour + part / 4, 1, entity=f"{hour // 6}-{bed}") for bed in range(40) for part in range(4)]
        pipeline.feed(rows, micros(hour + 1))
        engine = pipeline.engine
        sizes.append((engine.store.nbytes, len(engine.entities.names), len(engine.scorer.pending)))
    assert (np.max(sizes[60:], axis=0) <= np.max(sizes[:60], axis=0)).all()


def test_a_snapshot_is_of_the_moment_that_it_was_frozen_whatever_follows():
    pipeline, rng = Pipeline(make_settings().without_learning()), np.random.default_rng(0)

    def feed(hour):
        rows = [(f"e{n}", hour - 20 * rng.random() ** 4, "HR", rng.random()) for n in rng.integers(300, size=2000)]
        pipeline.apply(checked(frame(rows), pipeline.settings), micros(hour))

    feed(0)
    expected, frozen = snapshot.dump(pipeline.engine), snapshot.freeze(pipeline.engine)
    for hour in range(1, 30, 4):  # late readings move cells, old ones leave, and the arena is repacked
        feed(hour)
    then, now = (unpack(data, "snapshot")[1] for data in (expected, b"".join(frozen())))
    assert len(then["cells"]) > 1000
    assert all(then[name].tobytes() == now[name].tobytes() for name in then)
