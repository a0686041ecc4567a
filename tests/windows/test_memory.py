"""Long memory: what leaves a window is summed up in a fixed size, whichever way it came."""

import numpy as np
import polars as pl
import pytest

from helpers import assert_same_forecasts, checked, frame, make_settings, micros, record, window
from offbeat import Pipeline, snapshot
from offbeat.history import History

FROZEN = {"enabled": False}
DAYS = 10


def daily(hours, entity="a"):
    """A sharp peak each morning, which a look-back of six hours cannot show the evening before."""
    noise = np.random.default_rng(0).normal(0, 0.3, 24 * 100)
    return frame((entity, hour, "load", 20 + 30 * (hour % 24 in (7, 8, 9)) + noise[hour]) for hour in hours)


def fed(*parts, memory="14d", **tables):
    pipeline = Pipeline(make_settings("6h", ["1h", "3h"], {"memory": memory}, learning=FROZEN, **tables))
    for part in parts:
        pipeline.feed(part, micros(24 * DAYS + 6))
    return pipeline


def forecast(engine):
    return engine.peek("a", engine.settings.forecast.horizons, 0).table()


def memory(engine):
    return engine.windows(np.array([engine.entities.slots["a"]])).memory


ALL, LIVE, PAST = daily(range(24 * DAYS + 6)), daily(range(24 * DAYS, 24 * DAYS + 6)), daily(range(24 * DAYS))


def test_a_peak_that_is_older_than_the_lookback_is_foreseen():
    remembering, forgetful = (forecast(fed(ALL, memory=span).engine)["value"][1] for span in ("14d", "0s"))
    assert remembering > 33
    assert forgetful < 22


def test_history_sent_to_a_running_engine_fills_it_and_leaves_the_window_alone():
    live, late, in_order = fed(LIVE), fed(LIVE, PAST.sample(fraction=1, shuffle=True, seed=0)), fed(ALL)
    assert window(late.engine) == window(live.engine)
    assert forecast(late.engine)["value"][1] > 33 > 22 > forecast(live.engine)["value"][1]
    for name in ("weight", "day"):
        found, expected = (memory(one.engine)[name] for one in (late, in_order))
        np.testing.assert_allclose(
            found[:, 1] if name == "day" else found, expected[:, 1] if name == "day" else expected, rtol=1e-4
        )


@pytest.mark.parametrize("kind", ["level", "angle", "amount", "counter"])
def test_training_and_serving_remember_alike_however_readings_are_batched(kind):
    tables = {"variables": {"load": {"kind": kind}}}
    whole, pieces = fed(ALL, **tables), fed(*ALL.iter_slices(7), **tables)
    history = History.of(checked(ALL, whole.settings), whole.settings)
    trained_on = history.windows(np.array([0]), np.array([micros(24 * DAYS + 5)])).memory
    assert memory(whole.engine).tobytes() == memory(pieces.engine).tobytes()
    assert trained_on["weight"][0] > 100
    for name in ("weight", "total", "spread", "moves", "recent", "day", "week"):
        np.testing.assert_allclose(trained_on[name], memory(whole.engine)[name], rtol=1e-4, atol=1e-3)


def test_it_is_kept_in_snapshots_unless_the_settings_outdate_it():
    pipeline = fed(ALL)
    stored = snapshot.dump(pipeline.engine)
    assert_same_forecasts(forecast(snapshot.load(stored, pipeline.settings)), forecast(pipeline.engine))
    for settings in (fed(memory="0s").settings, fed(variables={"load": {"kind": "amount"}}).settings):
        assert memory(snapshot.load(stored, settings))["weight"].sum() < 2


def test_a_close_ends_it_and_the_last_occupants_archive_does_not_bring_it_back():
    closing = [record(24 * DAYS - 0.5, close=True)]
    pipeline = fed(PAST, closing, LIVE, PAST.head(100))
    assert pipeline.archived == 100
    assert_same_forecasts(forecast(pipeline.engine), forecast(fed(LIVE).engine))


def test_readings_far_older_than_it_reaches_change_nothing():
    junk = frame(("a", -9000 + hour, "load", 1e9) for hour in range(50))
    for parts in ((ALL, junk), (ALL.head(6), junk, ALL.slice(6))):
        assert_same_forecasts(forecast(fed(*parts).engine), forecast(fed(ALL).engine))


def test_a_correction_counts_and_a_fault_code_is_soon_forgotten():
    mended = fed(ALL.head(100), [record(99, 900, "load")], ALL.slice(99))
    assert_same_forecasts(forecast(mended.engine), forecast(fed(ALL).engine))
    faulty = ALL.with_columns(value=pl.when(pl.int_range(pl.len()) == 60).then(65535).otherwise("value"))
    assert forecast(fed(faulty).engine)["value"].to_list() == pytest.approx(forecast(mended.engine)["value"], abs=8)


def test_it_takes_at_most_500_bytes_a_series_however_long_the_feed_and_closed_entities_give_theirs_back():
    beds = [f"bed{number}" for number in range(200)]
    first = pl.concat(daily(range(30), bed) for bed in beds)
    second = pl.concat(daily(range(24 * DAYS), f"next {bed}") for bed in beds)
    pipeline = fed(first)
    held = pipeline.engine.store.memory.nbytes
    assert 400 < held / len(beds) <= 500
    pipeline.feed([record(30, entity=bed, close=True) for bed in beds], micros(24 * DAYS + 6))
    pipeline.feed(second, micros(24 * DAYS + 6))
    assert pipeline.engine.store.memory.nbytes - held <= 8 * 2 * len(beds)
