"""Closes that are undone, merges, moves and erasure, in Engines that share nothing but journals."""

import json
import random

import numpy as np
import polars as pl
import pytest

from helpers import at, make_settings, messages, micros, record, to_rounding, window
from offbeat import Engine, Intake, Pipeline, UsageError, snapshot
from offbeat.base.arrays import key_of
from offbeat.base.errors import StateError
from offbeat.intake.journal import ENTRIES, JournalBatch, partitions_of
from offbeat.learning import state
from offbeat_connectors.formats import json as json_format
from offbeat_connectors.readings import CLOSE

LOW = {"low": {"variable": "MAP", "below": 65, "within": "1h", "severity": "critical"}}
VARIABLES = {"rain": {"kind": "amount"}, "day": {"derive": "sum(rain)", "over": "24h"}, "height": {"kind": "static"}}


def event(hours, entity="a", **fields):
    return json.dumps({"entity": entity, "time": at(hours).isoformat(), **fields}).encode()


def stay(entity="a", hours=range(60)):
    readings = [("HR", 80 + 9 * np.sin(hour / 4), hour) for hour in hours] + [
        ("rain", hour % 3, hour) for hour in hours
    ]
    return [record(hour, value, name, entity) for name, value, hour in sorted(readings, key=lambda one: one[2])]


def pipeline(**tables):
    return Pipeline(make_settings(**tables).without_learning())


def numbers(engine, entity="a"):
    return next(engine.peek(entity, engine.settings.forecast.horizons, 0).messages())["variables"]


def restarted(engine):
    return snapshot.load(snapshot.dump(engine), engine.settings)


@pytest.mark.parametrize("meanwhile", [[], [record(61, 99)]])
def test_a_cancelled_discharge_gives_the_stay_back_whole(meanwhile):
    undone, never = pipeline(variables=VARIABLES), pipeline(variables=VARIABLES)
    for own in (undone, never):
        own.feed([record(0, 170, "height"), *stay()], micros(59))
    undone.feed([event(60, close=True)], micros(60))
    assert not undone.engine.entities.has_window("a")
    undone.engine = restarted(undone.engine)
    undone.feed(meanwhile, micros(61)), never.feed(meanwhile, micros(61))
    assert len(messages(undone.feed([event(62, reopen=True)] * 2, micros(62)))) == 1
    assert window(undone.engine) == window(never.engine)
    assert len(undone.engine.store.memory.series_of(np.array([0]))[1]) == 3
    assert numbers(undone.engine)["HR"] == to_rounding(numbers(never.engine)["HR"])
    undone.feed([record(59.5, 70)], micros(62))
    assert not undone.rejected


def test_a_close_cannot_be_undone_for_ever_and_a_retracted_reading_stays_away():
    own = pipeline(entities={"reopen_within": "2h"})
    own.feed([*stay(hours=range(5)), *stay("b", range(5)), event(5, close=True), event(5, "b", close=True)], micros(5))
    own.feed([record(4, retract=True), event(5, close=True), event(6, reopen=True)], micros(6))
    assert ("HR", 4) not in window(own.engine)
    assert ("HR", 3) in window(own.engine)
    own.feed([event(8, "b", reopen=True), event(8, "stranger", reopen=True)], micros(8))
    assert own.rejected == {"nothing_to_reopen": 2}
    assert not own.engine.stays.closes
    with pytest.raises(UsageError, match="reopen_within"):
        make_settings(entities={"reopen_within": "3d"})


def test_the_replay_store_follows_reopenings_merges_and_erasure():
    own = Pipeline(make_settings())
    own.feed([*stay("a", range(5)), *stay("b", range(5, 8)), *stay("c", range(8))], micros(8))
    own.feed([event(8, "b", close=True), event(8, "b", reopen=True), event(8, merge_into="b")], micros(8))
    rows = own.learner.replay.rows()
    assert [(rows["entity"] == key_of(name)).sum() for name in "abc"] == [0, 16, 16]
    assert not (rows["action"] >= CLOSE).any()
    own.erase("a")
    assert set(own.learner.replay.rows()["entity"]) == {key_of("c")}
    assert list(own.engine.entities.slots) == ["c"]


class Cluster:
    """Engines with journals of their own. Transfers may be late, and may be sent twice."""

    def __init__(self, settings, count=3):
        self.intake, self.engines = Intake(settings, count), [Engine(settings) for _ in range(count)]
        self.journals, self.on_their_way, self.accepted = [[] for _ in range(count)], [], 0

    def home(self, entity):
        return self.engines[partitions_of([entity], len(self.engines))[0]]

    def send(self, records, hours, *, settle=True):
        self.write(self.intake.check(self.intake.decode(records)).readings, hours)
        while settle and self.on_their_way:
            rows = self.on_their_way.pop(0)
            self.write(rows, hours), self.write(rows, hours)

    def write(self, rows, hours):
        for number, batch in self.intake.route(rows, micros(hours)).items():
            for data in batch.encode(900_000):
                assert len(data) <= 900_000
                self.journals[number].append(JournalBatch.decode(data, len(self.journals[number])))
                applied = self.engines[number].apply(self.journals[number][-1:])
                self.accepted += applied.accepted
                self.on_their_way += [one.with_columns(source=pl.lit(f"j/{number}/0")) for one in applied.transfers]


@pytest.mark.parametrize("hour", [3, 4])
def test_a_retraction_under_the_survivors_name_counts_though_it_overtakes_the_merged_window(hour):
    cluster, whole = Cluster(make_settings(variables=VARIABLES)), pipeline(variables=VARIABLES)
    retractions = [record(hour, None, name, "b", retract=True) for name in ("HR", "rain")]
    cluster.send([*stay("a", range(5)), event(5, merge_into="b"), *retractions], 5, settle=False)
    cluster.engines = list(map(restarted, cluster.engines))
    cluster.send([], 5)
    whole.feed(stay("b", [other for other in range(5) if other != hour]), micros(5))
    assert window(cluster.home("b"), "b") == window(whole.engine, "b")
    assert cluster.home("b").windows(np.array([0])).origin == whole.engine.windows(np.array([0])).origin
    cluster.send([record(7, 80, "HR", "b")], 7)
    assert not cluster.home("b").stays.retractions


def test_a_merge_across_partitions_brings_the_window_and_later_readings_once():
    cluster, whole = Cluster(make_settings(variables=VARIABLES)), pipeline(variables=VARIABLES)
    assert cluster.home("a") is not cluster.home("b")
    cluster.send([*stay("a", range(50)), event(0, move_to={"ward": "ICU", "bed": 3}), *stay("b", range(50, 55))], 55)
    cluster.send([record(50, 1, "HR")], 55)  # the survivor's own stands
    cluster.send([event(55, merge_into="b")] * 2 + stay("a", range(55, 60)), 59)
    whole.feed(stay("b"), micros(59))
    assert window(cluster.home("b"), "b") == window(whole.engine, "b")
    assert numbers(cluster.home("b"), "b")["HR"]["value"] == pytest.approx(numbers(whole.engine, "b")["HR"]["value"])
    assert not cluster.home("a").entities.has_window("a")
    assert cluster.accepted == 120 + 4
    (message,) = messages([cluster.home("b").forecast(micros(59))])
    assert (message["ward"], message["bed"]) == ("ICU", "3")

    cluster.send([event(60, close=True), record(61, 5)], 61)  # the old name is given up, and used again
    assert window(cluster.home("a")) == {("HR", 61): 5}
    assert window(cluster.home("b"), "b") == window(whole.engine, "b")


@pytest.mark.parametrize("closed", ["a", "b", "ab"])
def test_a_merge_loses_no_window_that_could_be_reopened_and_brings_no_closed_one_to_life(closed):
    cluster, whole = Cluster(make_settings()), pipeline()
    cluster.send([*stay("a", range(3)), *stay("b", range(3, 5)), *(event(5, name, close=True) for name in closed)], 5)
    cluster.send([event(6, merge_into="b"), record(0, None, "HR", "b", retract=True)], 6)
    assert cluster.home("b").entities.has_window("b") == ("b" not in closed)
    cluster.engines = list(map(restarted, cluster.engines))
    cluster.send([event(7, "b", reopen=True)], 7)
    whole.feed(stay("b", range(5))[1:], micros(7))
    assert window(cluster.home("b"), "b") == window(whole.engine, "b")


@pytest.mark.parametrize(("erased", "left"), [("a", "b"), ("b", "a")])
def test_erasure_does_not_follow_a_merged_name_that_another_has_used_since(erased, left):
    own = pipeline()
    for hour, sent in enumerate([record(0, 1), event(1, merge_into="b"), event(2, close=True), record(3, 2)]):
        own.feed([sent], micros(hour))
    own.feed([event(4, close=True)], micros(4))
    own.erase(erased)
    assert list(own.engine.entities.slots) == [left]


def test_a_move_that_is_dated_at_a_cancelled_discharge_stands():
    own, cancelled = pipeline(), event(4, reopen=True, move_to={"ward": "ICU"})
    own.feed([record(0, 1), event(2, close=True), cancelled], micros(4))
    assert own.engine.description("a").ward == "ICU"
    own.feed([event(2, move_to={"ward": "HDU"}), cancelled], micros(5))
    assert own.engine.description("a").ward == "HDU"


def test_a_window_too_large_for_one_record_is_merged_whole():
    cluster, rng = Cluster(make_settings()), random.Random(0)
    cluster.send([record(n / 6, rng.random(), f"v{v}") for n in range(140) for v in range(400)], 24)
    before = window(cluster.home("a"))
    cluster.send([event(24, merge_into="b")], 24)
    assert window(cluster.home("b"), "b") == before
    assert len(before) == 56_000


@pytest.mark.parametrize("seed", range(12))
def test_any_merges_even_in_a_loop_lose_no_reading_and_replay_alike(seed):
    rng, cluster, names, sent = random.Random(seed), Cluster(make_settings()), "abcde", set()
    for step in range(1, 25):
        old, new = rng.sample(names, 2)
        records = [record(step / 10, step, f"from {old}", old)] + [event(step / 10, old, merge_into=new)] * (
            step % 3 == 0
        )
        sent.add((f"from {old}", step))
        cluster.send(records, step / 10, settle=rng.random() < 0.3)
    cluster.send([], 3)
    held = {name: window(cluster.home(name), name) for name in names if cluster.home(name).entities.has_window(name)}
    assert sorted((name, value) for own in held.values() for (name, _), value in own.items()) == sorted(sent)
    for engine, journal in zip(cluster.engines, cluster.journals, strict=True):
        (again := Engine(engine.settings)).apply(journal[: (cut := rng.randrange(len(journal) + 1))])
        (again := restarted(again)).apply(journal[cut:])
        assert {name: window(again, name) for name in held if cluster.home(name) is engine}.items() <= held.items()
        assert (again.stays.merges.by_name, again.stays.began) == (engine.stays.merges.by_name, engine.stays.began)
        assert again.stays.former_names == engine.stays.former_names


def test_alerts_explain_themselves_and_follow_the_patient(tmp_path):
    (tmp_path / "beds.csv").write_text("entity,Alerts.Low,label,ward\nb,50,Bed B,HDU\nc,,,\n")
    own = pipeline(alerts=LOW, entities={"table": tmp_path / "beds.csv"}, variables={"MAP": {"unit": "mmHg"}})
    own.feed([event(0, move_to={"ward": "ICU", "bed": "3"})], micros(0))
    for hour in range(3):
        own.feed([record(hour, 60, "MAP", name) for name in "abc"], micros(hour))
    first, other = (one.message() for one in own.news if one.notice == "opened")
    assert (first["entity"], other["entity"]) == ("a", "c")
    expected = {"severity": "critical", "ward": "ICU", "bed": "3", "below": 65, "unit": "mmHg", "model": "pretrained"}
    assert first.items() >= (expected | {"value": 60, "crossing_at": at(0), "update": False}).items()
    assert first["forecast"] < 65

    own.news.clear()
    own.feed([event(3, move_to={"ward": "HDU", "bed": "1"}), event(1, move_to={"ward": "late"})], micros(3))
    told = [(one.id, one.ward, one.notice, one.update) for one in own.news if one.entity == "a"]
    assert told == [(first["id"], "HDU", "moved", True)]
    own.news.clear()
    own.feed([record(3.5, 49, "MAP", "b")], micros(3.5))
    told = [(one.entity, one.below, one.label, one.ward) for one in own.news if one.notice != "reminder"]
    assert told == [("b", 50, "Bed B", "HDU")]

    (tmp_path / "beds.csv").write_text("entity,alerts.lwo\nb,50\n")
    with pytest.raises(Exception, match="no such rule"):
        pipeline(alerts=LOW, entities={"table": tmp_path / "beds.csv"})


def test_a_forecast_alert_says_when_and_a_merged_past_raises_none():
    own = pipeline(alerts={"low": LOW["low"] | {"within": "4h"}})
    for step in range(40):
        own.feed([record(step / 4, 86 - step / 2 + step % 2 / 4, "MAP")], micros(step / 4))
    (alert,) = own.news
    assert alert.cause == "forecast"
    assert alert.start < alert.crossing_at < alert.start + micros(4) - micros(0)
    assert alert.forecast < 65.5 < alert.value

    own = pipeline(alerts=LOW)
    for step in range(40):
        own.feed([record(step / 4, 50 if step == 2 else 90 + step % 2, "MAP")], micros(step / 4))
    own.news.clear()
    own.feed([event(10, merge_into="b")], micros(10))
    assert own.news == []


@pytest.mark.parametrize(
    "fields",
    [{"merge_into": "a"}, {"merge_into": " "}, {"merge_into": ["b"]}, {"reopen": 1}, {"reopen": True, "close": True},
     {"move_to": "ICU"}, {"move_to": {"room": 1}}, {"merge_into": "b" * 300}],
)  # fmt: skip
def test_a_malformed_event_costs_only_itself(fields):
    (own := pipeline()).feed([record(0, 1), event(1, **fields), record(2, 2)], micros(2))
    assert (own.rejected.total(), window(own.engine)) == (1, {("HR", 0): 1, ("HR", 2): 2})


def test_events_are_the_same_from_a_table_and_survive_publishing():
    intake, place = Intake(make_settings()), {"ward": "ICU", "bed": ""}
    records = [record(0, 1, move_to=place), event(1, reopen=True), event(2, merge_into="b"), event(3, move_to=place)]
    decoded = intake.check(intake.decode([*records, record(4, 1)])).readings
    assert intake.check(intake.decode(json_format.encode(decoded))).readings.equals(decoded)
    table = {"entity": "a", "time": [at(0), at(1), at(1)], "variable": ["HR", None, None], "value": [1.0, None, None]}
    (own := pipeline()).feed(pl.DataFrame(table | {"merge_into": [None, 7, None], "reopen": [False] * 3}), micros(1))
    assert (window(own.engine, "7"), own.rejected) == ({("HR", 0): 1}, {"missing_field": 1})


def test_an_erased_entity_is_in_no_part_of_a_snapshot():
    settings = make_settings(alerts=LOW, neighbours={}, variables=VARIABLES | {"plan": {"ahead": True}})
    cluster, name = Cluster(settings), "Rumpelstiltskin"
    readings = [*stay(name, range(30)), record(29, 50, "MAP", name, unit="mmHg"), record(40, 1, "plan", name)]
    cluster.send([*readings, *stay("other", range(30)), event(1, name, move_to={"ward": "Tower"})], 29)
    cluster.send([event(29, "alias", merge_into=name), record(300, 1, "HR", name)], 29)
    assert all(name.encode() in snapshot.dump(engine) for engine in cluster.engines)
    before, linked = window(cluster.home("other"), "other"), set()
    for engine in cluster.engines:
        applied = engine.apply([JournalBatch(micros(29), ENTRIES.to_frame(), erase=[name])])
        linked |= set(applied.linked)
        # A snapshot keeps the notices that are still to be published, such as the end of the erased entity's alert.
        assert all(one.value is None and one.ward is None for one in engine.alerts.take_news() if one.entity == name)
        data = snapshot.dump(engine)
        assert not any(
            own in data for own in (name.encode(), b"Tower", key_of(name).to_bytes(8, "little", signed=True))
        )
        assert applied.rejected.is_empty()
    assert linked == {(name, name), ("alias", name)}
    assert window(cluster.home("other"), "other") == before


def test_the_stored_replay_store_cannot_be_searched_by_a_names_hash():
    (own := Pipeline(make_settings())).feed(stay(), micros(60))
    key = key_of("a")
    spellings = key.to_bytes(8, "little", signed=True), str(key).encode()
    assert all(one in state.dump(own.learner, 0) for one in spellings)
    sealed = state.dump(own.learner, 0, secret=b"old")
    assert not any(one in sealed for one in spellings)
    assert (
        state.load(sealed, own.settings, [b"new", b"old"]).replay.rows().tobytes()
        == own.learner.replay.rows().tobytes()
    )
    with pytest.raises(StateError, match="secret"):
        state.load(sealed, own.settings, [b"new"])
