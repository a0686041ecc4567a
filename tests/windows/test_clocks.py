import numpy as np
import pytest

from helpers import at, make_settings, messages, micros, record, to_rounding, window
from offbeat import Engine, Intake, Pipeline, snapshot
from offbeat.history import History

YEAR = 24 * 365
NOW = micros(10 * YEAR)  # a replay: no time below is in the future


def fed(records, one_by_one):
    pipeline = Pipeline(make_settings())
    for batch in [[one] for one in records] if one_by_one else [records]:
        pipeline.feed(batch, NOW)
        pipeline.engine = snapshot.load(snapshot.dump(pipeline.engine), pipeline.settings)
    assert pipeline.accepted + pipeline.rejected.total() + pipeline.engine.clocks.held_count == len(records)
    return pipeline


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize(
    ("sent", "kept", "rejected"),
    [
        pytest.param([0, 1, YEAR, 2, 3], [0, 1, 2, 3], {"clock_jump": 1}, id="one time far ahead"),
        pytest.param([0, 1, YEAR, YEAR, 2], [0, 1, 2], {"clock_jump": 2}, id="a repeat confirms nothing"),
        pytest.param([0, 1, -YEAR, 2], [0, 1, 2], {}, id="one time far behind"),
        pytest.param([0, 1, 100], [0, 1], {}, id="a jump waits"),
        pytest.param([0, 1, 100, 101], [100, 101], {}, id="a second time confirms it"),
        pytest.param([0, 1, 100, 0.5, 99], [99, 100], {}, id="a straggler does not cancel it"),
        pytest.param([0, 1, YEAR, 100, 101], [100, 101], {"clock_jump": 1}, id="a wrong time, then a real jump"),
        pytest.param([0, 1, 100, YEAR, 101], [100, 101], {"clock_jump": 1}, id="a real jump, then a wrong time"),
        pytest.param([YEAR, 0, 1, 2], [0, 1, 2], {}, id="the first time was wrong"),
        pytest.param([0, 1, 2, YEAR, YEAR + 1, 3, 4, 5], [3, 4, 5], {}, id="two times were wrong"),
        pytest.param([*range(100, 120), *range(50)], [*range(100, 120)], {}, id="a backlog, however long"),
        pytest.param([*range(24), 46.9, 24], [*range(1, 25)], {"clock_jump": 1}, id="wrong by under a look-back"),
        pytest.param([*range(24), 40, 41], [*range(18, 24), 40, 41], {}, id="a real gap of under a look-back"),
        pytest.param([*range(24), 40, -50, 41], [*range(18, 24), 40, 41], {}, id="history does not cancel a jump"),
    ],
)
def test_no_single_timestamp_empties_or_blocks_a_window(sent, kept, rejected, one_by_one):
    pipeline = fed([record(hours, 80) for hours in sent], one_by_one)
    assert [hours for _, hours in window(pipeline.engine)] == kept
    assert pipeline.rejected == rejected


def test_a_sensor_that_was_really_silent_is_believed_at_once():
    pipeline = Pipeline(make_settings())
    pipeline.feed([record(0, 1)], micros(0))
    assert messages(pipeline.feed([record(30, 2)], micros(30)))[0]["origin"] == at(30)


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_reused_bed_starts_empty(one_by_one):
    pipeline = fed([record(0, 1), record(1, 2), record(2, close=True), record(2, 3), record(3, 4)], one_by_one)
    assert window(pipeline.engine) == {("HR", 3): 4}
    assert pipeline.rejected == {"closed": 1}


def test_a_closed_entity_is_neither_published_nor_shown():
    pipeline = Pipeline(make_settings())
    assert pipeline.feed([record(0, 1), record(1, close=True)], NOW) == []
    assert pipeline.engine.peek("a", [1], NOW) is None


def test_a_close_with_a_wrong_date_does_not_bar_the_next_patient():
    assert window(fed([record(0, 1), record(YEAR, close=True), record(1, 2)], False).engine) == {("HR", 1): 2}


def test_a_misdated_close_bars_no_new_entity_and_a_true_one_bars_its_stragglers():
    pipeline = fed([record(YEAR, close=True), record(0, 1), record(1, close=True), record(YEAR, close=True)], True)
    pipeline.feed([record(0.5, 2), record(2, 3), record(5, close=True, entity="b"), record(4, 1, entity="b")], NOW)
    assert (window(pipeline.engine), pipeline.rejected) == ({("HR", 2): 3}, {"closed": 2})


def trained_on(pipeline):
    history = History(pipeline.learner.replay.rows(), pipeline.learner.variables, pipeline.settings)
    return history.cells["value"].tolist()


def test_a_retraction_and_an_archive_reach_training_after_a_close():
    sent = [record(0, 1), record(1, 2), record(2, close=True), record(1, retract=True), record(-100, 3)]
    pipeline = fed(sent, False)
    assert (trained_on(pipeline), pipeline.rejected, pipeline.engine.peek("a", [1], NOW)) == ([3, 1], {}, None)


def live(pipeline, hours, dated=0.0, restarts=False):
    """Each reading comes by itself, when it is taken. Its device's clock is out by `dated`."""
    published = []
    for hour in hours:
        published += messages(pipeline.feed([record(hour + dated, hour)], micros(hour)))
        if restarts:
            pipeline.engine = snapshot.load(snapshot.dump(pipeline.engine), pipeline.settings)
    return published


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("gap", [1, 1 / 64])
def test_a_device_whose_clock_is_set_back_starts_again_and_comes_back_with_it(gap, restarts):
    pipeline, hours = Pipeline(make_settings()), [gap * n for n in range(40)]
    live(pipeline, hours[:20])
    assert live(pipeline, hours[20:27], -YEAR, restarts) == []
    live(pipeline, hours[27:30], -YEAR, restarts)
    assert list(window(pipeline.engine).values()) == hours[20:30]
    assert live(pipeline, hours[30:31])[0]["origin"] == at(hours[30])
    assert (pipeline.accepted, pipeline.rejected) == (31, {})


def test_live_data_is_believed_at_once_in_the_middle_of_an_archive():
    pipeline = Pipeline(make_settings())
    pipeline.feed([record(hour, 1) for hour in [*range(-500, -400), 0, *range(-400, -300)]], micros(0))
    assert (window(pipeline.engine), pipeline.rejected, len(trained_on(pipeline))) == ({("HR", 0): 1}, {}, 201)


def test_a_live_reading_that_is_dated_ahead_of_the_wall_clock_moves_no_origin():
    pipeline = Pipeline(make_settings())
    live(pipeline, np.arange(20) / 64)
    assert pipeline.feed([record(1.25, 0)], micros(20 / 64)) == []
    assert live(pipeline, [21 / 64])[0]["origin"] == at(21 / 64)
    assert pipeline.rejected == {"clock_jump": 1}


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("count", [1, 5, 30])
@pytest.mark.parametrize("ahead", [1, 5, 23.9])
def test_a_retraction_undoes_all_that_a_wrong_time_did(ahead, count, one_by_one):
    sent, wrong = [record(hour, 80 + hour % 3) for hour in range(count)], count - 1 + ahead
    clean, undone = fed(sent, False), fed([*sent, record(wrong, 9), record(wrong, retract=True)], one_by_one)
    assert window(undone.engine) == window(clean.engine)
    found, expected = (own.engine.peek("a", [1], NOW).table() for own in (undone, clean))
    assert found.equals(expected)


def test_a_first_time_that_is_retracted_leaves_no_clock():
    (*_, last) = messages(fed([record(20, 1), record(20, retract=True)], False).feed([record(0, 2)], NOW))
    assert last["origin"] == at(0)


@pytest.mark.parametrize("seed", range(12))
def test_older_readings_mixed_into_a_live_feed_change_neither_windows_nor_origins(ward_model, seed):
    rng = np.random.default_rng(seed)
    rule = {"low": {"variable": "MAP", "below": 65, "within": "2h"}}
    tables = {"variables": {"Height": {"kind": "static"}}, "alerts": rule, "learning": {"fine_tune": False}}
    remembers = seed % 4 < 2  # if it does not, the forecasts and alerts are the same too
    settings = make_settings(forecast={} if remembers else {"memory": "0s"}, **tables)
    ignored = dict.fromkeys(["offset", "variables", "alerts"] if remembers else ["offset"])
    alone, mixed = (Pipeline(settings, ward_model if seed % 2 else None) for _ in range(2))
    hours = np.cumsum(rng.exponential(rng.choice([0.02, 0.3, 1.5]), 60))

    def old(entity, now):
        """A few strays, a backlog in or out of order, or one that is played in step with the wall clock."""
        size, begin = rng.choice([1, 8, 200]), now - rng.choice([30, 700, YEAR])
        style = rng.choice(["forwards", "backwards", "shuffled", "in step"])
        times = [now - 2000] if style == "in step" else begin - np.arange(size) * rng.choice([0.01, 1, 30])
        times = rng.permutation(times) if style == "shuffled" else sorted(times, reverse=style == "backwards")
        sent = [record(time, rng.normal(60, 30), rng.choice(["HR", "MAP", "Height"]), entity) for time in times]
        return [*sent, record(times[0], variable="HR", entity=entity, retract=True)]

    for pipeline in (alone, mixed):
        pipeline.feed([record(0, 170, "Height", entity) for entity in "ab"], micros(0))
    for hour in hours:
        entity, between = rng.choice(["a", "b"]), micros(hour) - 1
        fresh = [record(hour, rng.normal(70, 8), name, entity) for name in ("HR", "MAP")]
        before, among, after = (old(rng.choice(["a", "b"]), min(hour, 0)) * (rng.random() < 0.4) for _ in range(3))
        assert mixed.feed(before, between) == alone.feed([], between) == []
        found, expected = (
            messages(pipeline.feed(sent, micros(hour)))
            for pipeline, sent in ((mixed, [fresh[0], *among, fresh[1], *after]), (alone, fresh))
        )
        assert [one | ignored for one in found] == to_rounding([one | ignored for one in expected])
        assert window(mixed.engine, entity) == window(alone.engine, entity)
    live = [one for one in map(vars, mixed.news) if not one.get("historic")]  # old readings raise only historic alerts
    assert remembers or live == to_rounding(list(map(vars, alone.news)))
    assert not mixed.rejected
    assert mixed.archived > 500


def test_a_static_reading_from_before_the_look_back_is_taken_if_it_is_the_newest():
    pipeline = Pipeline(make_settings(variables={"Height": {"kind": "static"}}))
    pipeline.feed([record(0, 80)], micros(0))
    (told,) = messages(pipeline.feed([record(-50, 170, "Height")], micros(0)))
    assert told["variables"]["Height"]["value"] == [170, 170]
    assert pipeline.feed([record(-60, 150, "Height")], micros(0)) == []


def test_a_held_reading_can_be_retracted():
    pipeline = fed([record(0, 1), record(100, 2), record(100, retract=True), record(101, 3), record(102, 4)], False)
    assert window(pipeline.engine) == {("HR", 101): 3, ("HR", 102): 4}


def test_idle_entities_go_no_sooner_than_their_limit():
    pipeline = Pipeline(make_settings(forecast={"forget_after": "24h"}))
    pipeline.feed([record(0, 1), record(-100, 1)], micros(5.9))
    pipeline.feed([], micros(29.8))
    assert len(pipeline.engine.entities) == 1
    pipeline.feed([], micros(36))
    assert (len(pipeline.engine.entities), len(pipeline.engine.store)) == (0, 0)
    assert (pipeline.accepted, pipeline.archived) == (2, 1)


def test_windows_outlive_an_outage_of_the_service():
    intake, engine = Intake(make_settings()), Engine(make_settings())
    for hours, arrival in ((0, 0), (1, 500)):
        engine.apply([intake.route(intake.check(intake.decode([record(hours, 1)])).readings, micros(arrival))[0]])
    assert len(window(engine)) == 2


def ward(**forecast):
    return make_settings(preset="icu", forecast=forecast, learning={"enabled": False})


def received(arrivals, grouped):
    """An Engine that was given {minute of arrival: [(minute on the device's clock, value, variable)]}."""
    intake, engine = Intake(ward()), Engine(ward())
    batches = []
    for minute, sent in arrivals.items():
        decoded = intake.decode([record(dated / 60, value, name) for dated, value, name in sent])
        batches.append(intake.route(intake.check(decoded, micros(minute / 60)).readings, micros(minute / 60))[0])
    for part in [batches] if grouped else [batches[:30], *([batch] for batch in batches[30:])]:
        assert engine.apply(part).rejected.is_empty()
        engine = snapshot.load(snapshot.dump(engine), engine.settings)
    assert engine.accepted == sum(map(len, arrivals.values()))
    return engine


def series(engine, variable):
    return {round(hours * 60, 3): value for (name, hours), value in window(engine).items() if name == variable}


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("fast_from", [0, 15])
@pytest.mark.parametrize("fast", [3, 20])
def test_a_fast_monitor_that_is_corrected_loses_no_reading_and_blinds_no_forecast(fast, fast_from, grouped):
    def dated(minute):
        return minute + fast * (fast_from <= minute < 30)

    arrivals = {at: [(dated(at), 60 + at, "HR"), (dated(at), 100 - at, "MAP")] for at in range(33)}
    engine = received(arrivals, grouped)
    assert series(engine, "HR") == {minute: 60 + minute for minute in range(33)}
    assert series(engine, "MAP") == series(engine, "any_map") == {minute: 100 - minute for minute in range(33)}
    (told,) = engine.forecast(micros(32 / 60)).messages()
    assert (told["origin"], told["variables"]["MAP"]["last_seen"]) == (at(32 / 60), at(32 / 60))


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("fast", [7, 25])
def test_a_cuff_that_is_steadily_fast_is_read_beside_a_monitor_that_is_on_time(fast, grouped):
    arrivals = {minute: [(minute, 60 + minute, "HR")] for minute in range(33)}
    for minute in (10, 15, 20, 25, 30):
        arrivals[minute].append((minute + fast, minute + 50, "NIMAP"))
    engine = received(arrivals, grouped)
    assert series(engine, "HR") == {minute: 60 + minute for minute in range(33)}
    assert series(engine, "NIMAP") == {minute + fast: minute + 50 for minute in (10, 15, 20, 25, 30)}
    (told,) = engine.forecast(micros(32 / 60)).messages()
    assert not told["variables"]["HR"]["stale"]


def test_readings_that_are_dated_again_are_trained_on_once_and_page_no_one_again():
    rule = {"low": {"variable": "HR", "below": 40, "within": "1h", "probability": 0.98}}
    pipeline = Pipeline(make_settings(alerts=rule, learning={"fine_tune": True}))
    rates = [30 if minute == 5 else 80 + minute for minute in range(33)]
    for minute, rate in enumerate(rates):
        pipeline.feed([record((minute + 20 * (minute < 30)) / 60, rate)], micros(minute / 60))
    assert trained_on(pipeline) == rates
    assert [one.notice for one in pipeline.news if one.rule and one.end is None] == ["opened"]
    pipeline.feed([record(33 / 60, 20)], micros(33 / 60))
    assert (pipeline.news[-1].end, pipeline.news[-1].value) == (None, 20)


@pytest.mark.parametrize("cuff_first", [False, True])
def test_a_fast_cuffs_pulse_moves_none_of_the_monitors_readings(cuff_first):
    arrivals = {minute: [(minute, 60 + minute, "HR")] for minute in range(0, 66, 2)}
    for minute in (20, 40, 60):
        arrivals[minute].insert(0 if cuff_first else 1, (minute + 7, 200, "HR"))
    found = [(hours * 60, value) for (_, hours), value in window(received(arrivals, False)).items()]
    monitors = [(minute, value) for minute, value in found if value != 200]
    assert monitors == [(pytest.approx(minute), 60 + minute) for minute in range(0, 66, 2)]
    assert [minute for minute, value in found if value == 200] == pytest.approx([20, 40, 60], abs=1)


@pytest.mark.parametrize("again", [range(30), range(29, -1, -1)])
def test_a_fast_monitor_that_sends_its_readings_again_changes_nothing(again):
    arrivals = {minute: [(minute + 20, 60 + minute, "HR")] for minute in range(30)}
    arrivals[30] = [(minute + 20, 60 + minute, "HR") for minute in again]
    arrivals[60] = [(minute + 20, 60 + minute, "HR") for minute in range(60, 29, -1)]
    assert series(received(arrivals, False), "HR") == {minute + 20: 60 + minute for minute in range(61)}
