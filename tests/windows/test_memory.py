"""Long memory: what leaves a window is kept once, in a bounded size, whichever way it came."""

import numpy as np
import polars as pl
import pytest

from helpers import assert_same_forecasts, checked, frame, make_settings, micros, record, window
from offbeat import Pipeline, snapshot
from offbeat.history import History
from offbeat.training import train
from offbeat.windows.bins import MAX_BINS
from offbeat.windows.memory_rows import FORMAT_4_MEMORY, bins_of, upgraded_memory
from offbeat.windows.summary import advance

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


def dumped(pipeline, entity="a"):
    return pipeline.engine.store.memory.dump(np.array([pipeline.engine.entities.slots[entity]]))[0]


def assert_same_summaries(found, expected, tolerance=1e-4):
    """Compares means, since sums are measured from a reference that may differ."""
    np.testing.assert_allclose(found["weight"], expected["weight"], rtol=tolerance)
    np.testing.assert_allclose(
        *(one["reference"] + one["total"] / one["weight"] for one in (found, expected)), tolerance
    )
    day = (one["reference"][:, None] + one["day"][:, 0] / one["day"][:, 1] for one in (found, expected))
    np.testing.assert_allclose(*day, rtol=10 * tolerance)


def with_value(readings, hour, value):
    return readings.with_columns(value=pl.when(pl.int_range(pl.len()) == hour).then(value).otherwise("value"))


def test_an_archive_that_is_sent_twice_is_remembered_once():
    once, twice = fed(LIVE, PAST), fed(LIVE, PAST, *PAST.iter_slices(50))
    assert dumped(twice).tobytes() == dumped(once).tobytes()
    assert bins_of(dumped(twice))["count"].sum() == len(PAST)
    assert_same_forecasts(forecast(twice.engine), forecast(once.engine))


@pytest.mark.parametrize("seed", range(8))
def test_sending_any_reading_again_changes_nothing(seed):
    """Bursts and lulls of every kind of variable, in order and behind a live feed, with wild values and restarts."""
    rng = np.random.default_rng(seed)
    kinds = ("level", "angle", "amount", "counter")
    gaps = rng.choice([0.1, 2, 40, 900, 5000], 120).repeat(rng.choice([3, 10, 150], 120, p=[0.4, 0.5, 0.1]))
    hours = np.cumsum(gaps * rng.uniform(0.5, 1.5, len(gaps))) / 3600
    rows = []
    for kind in kinds:
        values = rng.choice([0, 1, 2.5, 7], len(hours))
        values = values.cumsum() if kind == "counter" else values
        values[rng.random(len(hours)) < 0.005] = 359
        rows += [("a", hour, kind, value) for hour, value in zip(hours, values, strict=True)]
    readings = frame(sorted(rows))
    pipeline = fed(variables={kind: {"kind": kind} for kind in kinds})
    now = micros(hours[-1])
    split = rng.integers(len(readings) // 2) * (seed % 2)
    archive = readings[:split].sample(fraction=1, shuffle=seed % 4 == 3, seed=seed)
    for part in (readings[split:], archive):
        pipeline.apply(checked(part, pipeline.settings), now)

    def state():
        return dumped(pipeline).tobytes(), window(pipeline.engine), memory(pipeline.engine).tobytes()

    expected = state()
    assert bins_of(dumped(pipeline))["level"].any()
    for again in (readings.sample(fraction=0.2, shuffle=True, seed=seed), readings.reverse(), readings):
        for part in again.iter_slices(int(rng.integers(1000, 9000))):
            pipeline.apply(checked(part, pipeline.settings), now)
        assert state() == expected
        pipeline.engine = snapshot.load(snapshot.dump(pipeline.engine), pipeline.settings)


@pytest.mark.parametrize("lookback", ["24h", "48h", "7d"])
def test_half_an_hour_of_a_fast_amount_keeps_its_total_when_it_is_sent_again(lookback):
    pipeline = Pipeline(make_settings(lookback, variables={"rain": {"kind": "amount"}}, learning=FROZEN))
    readings = frame(("a", second / 3600, "rain", 1.0) for second in range(1800))
    for part in (readings.reverse(), readings, readings[900:], readings.sample(fraction=1, shuffle=True, seed=0)):
        pipeline.feed(part, micros(1))
        assert sum(window(pipeline.engine).values()) == 1800


def test_a_counters_glitch_is_never_rain_in_the_window_at_its_edge_or_after():
    totals = frame(("a", hour, "load", 850 + 0.2 * (hour // 9)) for hour in range(40))
    tables = {"variables": {"load": {"kind": "counter"}}}
    sound, faulty = fed(totals[:20], **tables), fed(with_value(totals, 15, 0)[:20], **tables)
    for hour in range(20, 40):
        for pipeline in (sound, faulty):
            pipeline.feed(totals[hour : hour + 1], micros(24 * DAYS + 6))
        assert_same_forecasts(forecast(faulty.engine), forecast(sound.engine))
    assert memory(faulty.engine)["total"] == pytest.approx(0.6, abs=0.1)


@pytest.mark.parametrize("hour", [0, 2, 60])
@pytest.mark.parametrize("archived", [False, True])
def test_a_fault_code_is_left_out_however_early_it_comes(hour, archived):
    first = [ALL[200:]] if archived else []
    faulty, without = fed(*first, with_value(ALL, hour, 65535)), fed(*first, pl.concat([ALL[:hour], ALL[hour + 1 :]]))
    assert_same_forecasts(forecast(faulty.engine), forecast(without.engine))


def test_a_wild_level_that_is_read_twice_is_remembered():
    twice = with_value(with_value(ALL, 2, 5000), 3, 5000)
    assert bins_of(dumped(fed(twice)))["count"].sum() == bins_of(dumped(fed(ALL)))["count"].sum()


def test_an_amount_that_a_model_doubts_is_left_out_in_serving_and_in_training():
    showers = frame(("a", hour, "rain", (hour % 11 < 2) * (1 + hour % 3)) for hour in range(200))
    tables = {"variables": {"rain": {"kind": "amount"}}, "training": {"max_steps": 2}, "learning": FROZEN}
    settings = make_settings("6h", ["1h", "3h"], **tables)
    model = train(History.of(checked(showers, settings), settings), settings)
    faulty, without = Pipeline(settings, model), Pipeline(settings, model)
    faulty.feed(with_value(showers, 150, 9999), micros(200))
    without.feed(pl.concat([showers[:150], showers[151:]]), micros(200))
    assert_same_forecasts(forecast(faulty.engine), forecast(without.engine))
    history = History.of(checked(with_value(showers, 150, 9999), settings), settings)
    history.doubt_by(model.encoder.fence(history.variables))
    trained_on = history.windows(np.array([0]), np.array([micros(199)])).memory
    assert trained_on["total"] == pytest.approx(memory(without.engine)["total"])


@pytest.mark.parametrize("hour", [100, 142, 143])
def test_a_correction_and_a_retraction_reach_a_reading_that_has_left_the_window(hour):
    wrong = with_value(ALL, hour, 300)[:150]
    assert_same_summaries(memory(fed(wrong, ALL[hour : hour + 1]).engine), memory(fed(ALL[:150]).engine))
    retracted = fed(wrong, [record(hour, variable="load", retract=True)])
    without = fed(pl.concat([ALL[:hour], ALL[hour + 1 : 150]]))
    assert_same_summaries(memory(retracted.engine), memory(without.engine))
    assert memory(retracted.engine)["spread"] == pytest.approx(memory(without.engine)["spread"], rel=1e-3)


@pytest.mark.parametrize(
    ("survivor", "other", "tolerance"),
    [(ALL[126:], ALL[:132], 1e-4), (ALL[::2], ALL[1::2], 0.01), (ALL, ALL, 0.01)],
    ids=["earlier", "interleaved", "the same"],
)
def test_a_merge_keeps_both_histories_and_counts_what_they_share_once(survivor, other, tolerance):
    merged = fed(survivor, ALL[-7:])
    rows = dumped(fed(other, other[-1:]))
    for part in (rows[:2], rows[2:]):
        merged.engine.store.memory.put(0, part)
    merged.feed(other[-8:], micros(24 * DAYS + 6))
    assert_same_summaries(memory(merged.engine), memory(fed(ALL).engine), tolerance)


def test_a_history_is_converted_to_another_unit():
    celsius, fahrenheit = fed(ALL), fed(ALL.with_columns(value=1.8 * pl.col("value") + 32))
    celsius.engine.store.memory.convert(0, 0, 1.8, 32)
    assert bins_of(dumped(celsius))["value"] == pytest.approx(bins_of(dumped(fahrenheit))["value"], rel=1e-5)
    found, expected = (one.engine.store.memory.summaries[1:2] for one in (celsius, fahrenheit))
    assert_same_summaries(found, expected)
    for name in ("spread", "moves", "waiting", "last"):
        assert found[name] == pytest.approx(expected[name], rel=1e-4)


def test_a_value_that_is_refused_later_is_taken_out():
    pipeline = fed(with_value(ALL, 100, 99.9)[:150])
    pipeline.engine.store.memory.recheck(np.array([0]), lambda cells: cells["value"] != 99.9)
    assert_same_summaries(memory(pipeline.engine), memory(fed(pl.concat([ALL[:100], ALL[101:150]])).engine))


def in_format_4(pipeline):
    """Its summary with every reading that has left the window in the sums, as that format had it."""
    store = pipeline.engine.store.memory
    summaries = store.summaries[1:2].copy()
    waiting_time = int(summaries["waiting_time"][0])
    advance(summaries[0], waiting_time + 1, summaries["waiting"][0], store.rules()[0], store.fading)
    rows = np.zeros(1, FORMAT_4_MEMORY)
    for name in set(FORMAT_4_MEMORY.names) - {"archived"}:
        rows[name] = summaries[name]
    return rows


def test_a_summary_from_before_there_were_bins_is_carried_over_and_its_archive_is_not_counted_again():
    upgraded, unchanged = fed(ALL), fed(ALL)
    upgraded.engine.store.memory.load(upgraded_memory(in_format_4(upgraded)), np.array([1]))
    assert not len(bins_of(dumped(upgraded)))
    assert_same_forecasts(forecast(upgraded.engine), forecast(unchanged.engine))
    upgraded.feed(ALL, micros(len(ALL)))
    for hour in range(len(ALL), len(ALL) + 4):
        for pipeline in (upgraded, unchanged):
            pipeline.feed(daily([hour]), micros(hour + 1))
    assert memory(upgraded.engine)["weight"] > 100
    assert_same_summaries(memory(upgraded.engine), memory(unchanged.engine), 1e-6)


def test_it_grows_with_the_readings_to_at_most_4_kb_a_series_and_closed_entities_give_theirs_back():
    pipeline = fed()
    store = pipeline.engine.store.memory
    sizes = []
    for stay in range(4):
        beds = [f"{stay}-{number}" for number in range(5)]
        for hours in (range(12), range(12, 400)):
            pipeline.apply(checked(pl.concat(daily(hours, bed) for bed in beds), pipeline.settings), micros(400))
            sizes.append(store.nbytes / len(beds))
        assert dumped(pipeline, beds[0]).nbytes <= 4096
        assert MAX_BINS / 2 < len(bins_of(dumped(pipeline, beds[0]))) <= MAX_BINS
        pipeline.feed([record(400, entity=bed, close=True) for bed in beds], micros(400))
    assert sizes[0] < 1000
    assert max(sizes) < 1.5 * 4096
    assert not store.dump(np.arange(20))[1].any()
