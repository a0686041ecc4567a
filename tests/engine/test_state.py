"""Every part of an entity's state is held to every operation on it."""

import json
import random
import weakref
from collections.abc import Mapping
from functools import cache
from types import FunctionType, MethodType, ModuleType

import msgspec
import numpy as np
import pytest

from helpers import at, make_settings, micros, record, window
from offbeat import Engine, Intake, Settings, snapshot
from offbeat.base.arrays import FOREVER, key_of
from offbeat.engine.life import TRANSITIONS, Event, State
from offbeat.engine.parcels import has_variables
from offbeat.engine.parts import PARTS, identity, monitors, surroundings
from offbeat.engine.parts.part import Part
from offbeat.forecasting.forecaster import Forecaster
from offbeat.intake.journal import COPY, ENTRIES, JournalBatch
from offbeat.windows.store import WindowStore
from offbeat_connectors.readings import SET

NAME, SURVIVOR, COPIED, ALIAS = "Rumpelstiltskin", "Rapunzel", "Hansel", "Gretel"
HOURS = 30
SETTINGS = make_settings(
    "12h",
    ["1h", "4h"],
    forecast={"forget_after": "1d"},
    neighbours={},
    audit={"keep": "1d"},
    alerts={"low": {"variable": "MAP", "below": 65, "within": "1h"}},
    variables={"rain": {"kind": "amount"}, "day": {"derive": "sum(rain)", "over": "24h"}, "plan": {"ahead": True}},
).without_learning()
# What is said of a name rather than of a stay, and so is not taken with it.
NOT_TAKEN = {
    identity.Closes,
    identity.Reopenings,
    identity.Retractions,
    identity.FormerNames,
    identity.MergedNames,
    surroundings.Copies,
    monitors.Watches,
}
NOT_STORED = (".recent.", "._by_key.", "._panel", "._alarms.")  # the page's, and indexes that are made again
# These have no entity's name or key. A WindowStore's spare room may have any bytes, and `take` shows what it holds.
NOT_SEARCHED = type | ModuleType | FunctionType | MethodType | Settings | Forecaster | WindowStore | weakref.ProxyType


def event(hours, entity="a", **fields):
    return json.dumps({"entity": entity, "time": at(hours).isoformat(), **fields}).encode()


def send(engine, records, hours, *, copy=False):
    """Applies records, and then any transfers. Returns the reasons for which any were rejected."""
    intake = Intake(engine.settings)
    checked = intake.check(intake.decode(records))
    waiting = [checked.readings]
    reasons = checked.rejected["reason"].to_list()
    while waiting:
        rows = intake.route(waiting.pop(0), micros(hours))[0].rows
        applied = engine.apply([JournalBatch(micros(hours), rows.with_columns(**{COPY: True}) if copy else rows)])
        waiting += applied.transfers
        reasons += applied.rejected["reason"].to_list()
    return reasons


def restarted(engine, settings=None):
    return snapshot.load(snapshot.dump(engine), settings or engine.settings)


@cache
def feed(seed):
    """Returns, by hour, the records of a stay that gives every part something to keep."""
    rng = random.Random(seed)
    hours = [[] for _ in range(HOURS)]
    hours[0] += [event(0, NAME, move_to={"ward": "Tower"}), event(0, ALIAS, merge_into=NAME)]
    for hour, records in enumerate(hours):
        for time in (hour - 0.5, hour - rng.uniform(0.01, 0.4)):
            for name in (NAME, "n1", "n2", "n3"):
                records.append(record(time, round(rng.gauss(80, 5), 1), "HR", name, unit="bpm"))
            records.append(record(time, rng.choice([0, 0, 1, 2]), "rain", NAME))
            records.append(record(time, round(rng.gauss(50, 1), 1), "MAP", NAME))
            records.append(record(time, rng.gauss(96, 1) if hour < HOURS - 6 else 65535, "SpO2", NAME))  # a fault
        records.append(record(hour + 6, rng.random(), "plan", NAME))
    hours[-3] += [event(HOURS - 3, NAME, close=True), event(HOURS - 3, NAME, reopen=True)]
    hours[-1] += [record(HOURS - 2.5, 7.9, "K", NAME), record(HOURS - 2.5, None, "K", NAME, retract=True)]
    return hours


def lived(seed):
    engine = Engine(SETTINGS)
    for hour, records in enumerate(feed(seed)):
        send(engine, records, hour)
        send(engine, [record(hour, 80 + hour % 3, "HR", COPIED)], hour, copy=True)
        while engine.forecast(micros(hour)):
            pass
    engine.reconciler.join_corrections(NAME, {f"{micros(1)} K": 1})
    return engine


def taken(engine, name):
    """Returns what each part has of an entity, with its variables named and its rows in one order."""
    parcel = engine.state.take(engine.entities.slots[name], FOREVER)
    found = {"units": parcel.units, "newest": parcel.newest}
    for kind in PARTS:
        rows = parcel.rows(kind.name, kind.layout).copy()
        if has_variables(kind.layout):
            names = [parcel.variables[number] for number in rows["variable"]]
            rows["variable"] = 0
            found[kind.name] = sorted(zip(names, (row.tobytes() for row in rows), strict=True))
        else:
            found[kind.name] = rows.tobytes()
    return found


def traces(root, name):
    """Returns the paths, among all the objects that `root` holds, at which an entity's name or key is found."""
    needles = name.encode(), key_of(name).to_bytes(8, "little", signed=True)
    found, seen, waiting = [], set(), [("engine", root)]
    while waiting:
        path, item = waiting.pop()
        if id(item) in seen or isinstance(item, NOT_SEARCHED):
            continue
        if isinstance(item, str | bytes | np.ndarray):
            data = (
                item.encode() if isinstance(item, str) else bytes(item) if isinstance(item, bytes) else item.tobytes()
            )
            found += [path] * any(needle in data for needle in needles)
        elif isinstance(item, int):
            found += [path] * (item == key_of(name))
        else:
            seen.add(id(item))
            waiting += [(f"{path}.{label}", child) for label, child in children(item)]
    return found


def children(item):
    if isinstance(item, Mapping):
        return [("key", key) for key in item] + [("value", value) for value in item.values()]
    if isinstance(item, list | tuple | set | frozenset):
        return [("item", child) for child in item]
    if isinstance(item, msgspec.Struct):
        return msgspec.structs.asdict(item).items()
    return getattr(item, "__dict__", {}).items()


def assert_nothing_is_left(engine, slot):
    engine.alerts.take_news()
    assert [path for name in (NAME, ALIAS, COPIED) for path in traces(engine, name)] == []
    # Whoever is given the slot next inherits nothing.
    newcomers = [f"new {number}" for number in range(len(engine.entities.names))]
    engine.entities.add(newcomers)
    assert engine.state.take(slot, FOREVER).parts == {}
    assert slot not in engine.clocks.held
    assert engine.deriver.next_lapse() is None


def test_every_part_is_on_the_list_once():
    def kinds(base):
        return {kind for child in base.__subclasses__() for kind in {child} | kinds(child)}

    named = {kind for kind in kinds(Part) if "name" in vars(kind)}
    assert named == set(PARTS)
    assert len({kind.name for kind in PARTS}) == len(PARTS)
    assert {kind for kind in PARTS if kind.take is Part.take} == NOT_TAKEN


@pytest.mark.parametrize("seed", range(3))
def test_every_part_is_held_to_every_operation(seed):
    engine = lived(seed)
    slot = engine.entities.slots[NAME]
    before = taken(engine, NAME)
    assert [kind for kind in PARTS if not before[kind.name] and kind not in NOT_TAKEN] == []
    alerts = [alert.id for alert in engine.alerts.episodes(NAME)]
    assert alerts
    engine.alerts.take_news()
    last = HOURS - 1

    # A snapshot has all but the page's recent forecasts, and leaves the name wherever it was.
    stored = snapshot.dump(engine)
    loaded = snapshot.load(stored, SETTINGS)
    assert taken(loaded, NAME) == before | {monitors.Recent.name: []}
    assert snapshot.dump(loaded) == snapshot.dump(restarted(loaded))
    for name in (NAME, ALIAS, COPIED):
        missing = set(traces(engine, name)) - set(traces(loaded, name))
        assert [path for path in missing if not any(kept in path for kept in NOT_STORED)] == []
    assert [one.id for one in loaded.alerts.episodes(NAME)] == alerts

    # Any readings may be sent again.
    rng = random.Random(seed)
    again = [one for records in feed(seed) for one in records if b'"variable"' in one and b'"K"' not in one]
    send(engine, rng.sample([one for one in again if b'"plan"' not in one], 200), last)
    assert taken(engine, NAME) == before

    send(engine, [event(last, NAME, close=True)], last)
    assert engine.stays.state(NAME) == State.CLOSED
    left = taken(engine, NAME)
    assert [kind for kind in PARTS if left[kind.name] and "closed" not in kind.outlasts] == []
    send(engine, [event(last, NAME, reopen=True)], last)
    assert taken(engine, NAME) == before

    send(engine, [event(last, NAME, merge_into=SURVIVOR)], last)
    assert taken(engine, SURVIVOR) == before
    left = taken(engine, NAME)
    assert [kind for kind in PARTS if left[kind.name] and "merged" not in kind.outlasts] == []
    assert [one.entity for one in engine.alerts.episodes() if not one.historic] == [SURVIVOR]

    send(engine, [event(last + 0.01, SURVIVOR, merge_into=NAME)], last)
    assert taken(engine, NAME) == before
    send(engine, [record(last + 500, 1, "HR", NAME)], last)
    assert engine.clocks.held
    slot = engine.entities.slots[NAME]
    engine.apply([JournalBatch(micros(last), ENTRIES.to_frame(), erase=[NAME, ALIAS, COPIED])])
    assert_nothing_is_left(engine, slot)

    slot = loaded.entities.slots[NAME]
    loaded.apply([JournalBatch(micros(hour / 2), ENTRIES.to_frame()) for hour in range(2 * HOURS, 2 * HOURS + 110)])
    loaded.forecast(micros(HOURS + 55))
    assert_nothing_is_left(loaded, slot)


def test_an_engine_that_is_given_up_is_freed_without_the_garbage_collector():
    engine = Engine(SETTINGS)
    send(engine, feed(0)[0], 0)
    windows = weakref.ref(engine.store)
    del engine
    assert windows() is None


EVENTS = {
    Event.READING: record(3, 1),
    Event.MOVE: event(3, move_to={"ward": "ICU"}),
    Event.CLOSE: event(3, close=True),
    Event.REOPENING: event(3, reopen=True),
    Event.MERGE: event(3, merge_into="c"),
}
ROUTES = {
    State.EMPTY: [event(0, move_to={"ward": "HDU"})],
    State.OPEN: [record(0, 1)],
    State.CLOSED: [record(0, 1), event(1, close=True)],
    State.MERGED: [record(0, 1), event(1, merge_into="b")],
}


@pytest.mark.parametrize("state", ROUTES)
def test_an_entity_goes_to_the_state_that_the_table_gives(state):
    for happening, records in [*EVENTS.items(), (Event.TRANSFER, None)]:
        engine = Engine(make_settings().without_learning())
        send(engine, ROUTES[state], 1)
        assert engine.stays.state("a") == state
        send(engine, [records] if records else [record(3, 1, entity="d"), event(3, "d", merge_into="a")], 3)
        assert engine.stays.state("a") == TRANSITIONS[state][happening][0]
    assert all(set(row) == set(Event) for row in TRANSITIONS.values())


def weights(entity, hours, value, unit):
    return [record(hour, value, "weight", entity, **({"unit": unit} if unit else {})) for hour in hours]


def test_a_merge_converts_the_window_the_long_memory_and_later_readings_to_the_survivors_unit():
    settings = make_settings(variables={"twice": {"derive": "2 * weight"}}).without_learning()
    mixed, plain = Engine(settings), Engine(settings)
    for engine, value, unit in ((mixed, 80 / 0.45359237, "lb"), (plain, 80, "kg")):
        send(engine, [*weights("a", range(0, 60, 2), value, unit), *weights("b", range(51, 60, 2), 80, "kg")], 59)
        assert send(engine, [event(59, merge_into="b"), *weights("a", [60], value, None)], 60) == []
    assert window(mixed, "b") == pytest.approx(window(plain, "b"))
    assert {round(value, 6) for value in window(mixed, "b").values()} == {80, 160}
    assert mixed.description("b").units == {"weight": "kg"}
    slot = np.array([mixed.entities.slots["b"]])
    remembered = [engine.windows(slot).memory for engine in (mixed, plain)]
    (found,), (expected,) = (rows[rows["variable"] == mixed.variables.find(["weight"])] for rows in remembered)
    assert found["weight"] == pytest.approx(expected["weight"])
    assert found["reference"] + found["total"] / found["weight"] == pytest.approx(80)
    (message,) = mixed.peek("b", settings.forecast.horizons, 0).messages()
    assert message["variables"]["weight"]["value"] == pytest.approx([80, 80], rel=1e-3)


def test_a_survivor_takes_the_unit_of_a_series_that_it_lacks_and_refuses_one_that_cannot_be_converted():
    engine = Engine(make_settings().without_learning())
    send(engine, [*weights("a", [0], 176, "lb"), record(0, 5, "dose", "a", unit="mL")], 0)
    send(engine, [record(1, 2, "dose", "b", unit="mg")], 1)
    assert send(engine, [event(1, merge_into="b")], 1) == ["bad_unit"]
    send(engine, weights("b", [2], 80, "kg"), 2)
    assert window(engine, "b") == pytest.approx({("weight", 0): 176, ("dose", 1): 2, ("weight", 2): 176.3698})


def result(value, status, patient="p1"):
    head = f"MSH|^~\\&|lab||||{at(1):%Y%m%d%H%M%S}+0000||ORU^R01|1|P|2.6\rPID|||{patient}\r"
    return f"{head}OBR|1||||||{at(1):%Y%m%d%H%M%S}+0000\rOBX|1|NM|K||{value}||||||{status}\r".encode()


def adt(trigger, hours, patient="p1", more=""):
    return f"MSH|^~\\&|pas||||{at(hours):%Y%m%d%H%M%S}+0000||ADT^{trigger}|1|P|2.5.1\rPID|||{patient}\r{more}".encode()


@pytest.mark.parametrize(
    ("events", "name"), [([adt("A03", 2), adt("A13", 3)], "p1"), ([adt("A40", 2, "p2", "MRG|p1\r")], "p2")]
)
def test_a_correction_stands_through_a_reopening_or_a_merge_though_the_first_result_comes_again(events, name):
    engine = Engine(make_settings(input={"format": "hl7"}).without_learning())
    send(engine, [result(7.9, "F"), result(4.1, "C"), *events], 3)
    engine = restarted(engine)
    assert send(engine, [result(7.9, "F", name)], 4) == ["superseded"]
    assert window(engine, name) == {("K", 1): 4.1}


def test_readings_ahead_follow_a_merge_and_so_do_later_ones_under_the_old_name():
    engine = Engine(make_settings(variables={"plan": {"ahead": True}}).without_learning())
    send(engine, [record(0, 1), record(2, 10, "plan"), record(3, 11, "plan"), record(3, 12, "plan", "b")], 0)
    send(engine, [event(1, merge_into="b")], 1)
    send(engine, [record(500, 13, "plan"), record(1, 2)], 1)
    assert list(engine.outside.ahead.issues) == [key_of("b")]
    assert engine.outside.ahead.of(key_of("b"))["value"].tolist() == [10, 12, 13]
    assert window(engine, "b") == {("HR", 0): 1, ("HR", 1): 2}


def test_a_merge_joins_both_long_memories():
    settings = make_settings().without_learning()
    merged, whole = Engine(settings), Engine(settings)
    send(merged, [record(hour, 70 + hour % 7, entity="ab"[hour >= 40]) for hour in range(100)], 99)
    send(merged, [event(99, merge_into="b")], 99)
    send(whole, [record(hour, 70 + hour % 7, entity="b") for hour in range(100)], 99)
    found, expected = (engine.windows(np.array([engine.entities.slots["b"]])).memory for engine in (merged, whole))
    assert found["first"] == expected["first"] == micros(0)
    assert found["weight"] == pytest.approx(expected["weight"], rel=1e-3)


@pytest.mark.parametrize("change", [{"missing": [999]}, {"range": [0, 300]}])
def test_derived_values_closed_windows_and_alerts_follow_a_change_of_what_is_valid(change):
    def settings(table):
        variables = {"HR": table, "peak": {"derive": "max(HR)", "over": "4h"}}
        alerts = {name: {"variable": name, "above": 200, "within": "1h"} for name in variables}
        return make_settings(variables=variables, alerts=alerts).without_learning()

    engine, clean = Engine(settings({})), Engine(settings(change))
    for one in (engine, clean):
        for hour in range(6):
            send(one, [record(hour, 999 if hour == 5 else 70 + hour, entity=name) for name in "ab"], hour)
        send(one, [record(5, 1, "other", name) for name in "ab"] + [event(5, "b", close=True)], 5)
    assert sorted(alert.rule for alert in engine.alerts.episodes()) == ["HR", "peak"]
    engine.alerts.take_news()
    engine = restarted(engine, settings(change))
    send(engine, [event(5, "b", reopen=True)], 5), send(clean, [event(5, "b", reopen=True)], 5)
    engine.forecast(micros(5))
    assert engine.alerts.episodes() == []
    assert sorted((one.entity, one.rule, one.reason) for one in engine.alerts.take_news()) == [
        ("a", "HR", "corrected"),
        ("a", "peak", "corrected"),
    ]
    for name in "ab":
        assert window(engine, name) == window(clean, name)
        assert max(window(engine, name).values()) == 74


def test_long_memory_loses_only_the_readings_that_changed_settings_refuse():
    settings = make_settings(variables={"HR": {"missing": [75.5]}}).without_learning()
    engine, clean = Engine(make_settings().without_learning()), Engine(settings)
    for one in (engine, clean):
        send(one, [record(hour, 75.5 if hour == 30 else 70 + hour % 7) for hour in range(100)], 99)
    found, expected = (one.windows(np.array([0])).memory for one in (restarted(engine, settings), clean))
    assert found["first"] == micros(0)
    assert found["weight"] == pytest.approx(expected["weight"], rel=1e-3)
    assert found["total"] == pytest.approx(expected["total"], rel=1e-3)


def test_a_merge_only_appends_to_windows_so_its_cost_is_in_proportion_to_them(monkeypatch):
    def appending(store, changes):
        cells = changes.compress(changes["action"] == SET)[["slot", "time", "variable"]].tolist()
        assert cells == sorted(cells)
        assert not (cells and store.sizes(np.array([cells[0][0]]))[0])
        written.append(len(cells))
        return write(store, changes)

    engine = Engine(make_settings(variables={"total": {"derive": "v0 + v1"}}).without_learning())
    send(engine, [record(n / 6, n, f"v{v}", "ab"[n % 2]) for n in range(100) for v in range(20)], 17)
    write, written = WindowStore.write, []
    monkeypatch.setattr(WindowStore, "write", appending)
    send(engine, [event(17, merge_into="b")], 17)
    assert len(window(engine, "b")) == 2100
    assert 2100 <= sum(written) <= 2 * 2100
