import pytest

from helpers import at, make_settings, messages, micros, record, window
from offbeat import Engine, Intake, Pipeline, snapshot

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
        pytest.param([0, 1, -YEAR, 2], [0, 1, 2], {"too_late": 1}, id="one time far behind"),
        pytest.param([0, 1, 100], [0, 1], {}, id="a jump waits"),
        pytest.param([0, 1, 100, 101], [100, 101], {}, id="a second time confirms it"),
        pytest.param([0, 1, 100, 0.5, 99], [99, 100], {}, id="a straggler does not cancel it"),
        pytest.param([0, 1, YEAR, 100, 101], [100, 101], {"clock_jump": 1}, id="a wrong time, then a real jump"),
        pytest.param([0, 1, 100, YEAR, 101], [100, 101], {"clock_jump": 1}, id="a real jump, then a wrong time"),
        pytest.param([YEAR, 0, 1, 2], [0, 1, 2], {}, id="the first time was wrong"),
        pytest.param([*range(100, 120), *range(7), 120], [*range(100, 121)], {"too_late": 7}, id="a short run"),
        pytest.param([*range(100, 120), *range(8)], [*range(8)], {}, id="a long run resets"),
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
    assert pipeline.rejected == {"too_late": 1}


def test_windows_outlive_an_outage_of_the_service():
    intake, engine = Intake(make_settings()), Engine(make_settings())
    for hours, arrival in ((0, 0), (1, 500)):
        engine.apply([intake.route(intake.check(intake.decode([record(hours, 1)])).readings, micros(arrival))[0]])
    assert len(window(engine)) == 2
