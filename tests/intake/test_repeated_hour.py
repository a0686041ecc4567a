"""The night on which clocks go back. A reading's value is its true time, in minutes from the first midnight."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from helpers import MINUTE, make_settings
from offbeat import Intake
from offbeat_connectors.decoding import decode
from offbeat_connectors.files import reading
from offbeat_connectors.formats.rows import Message

ZONE = "America/Chicago"
MIDNIGHT = datetime(2026, 11, 1, 5, tzinfo=UTC)  # minutes 60 to 120 and 120 to 180 have the same local times
NIGHT = range(30, 210, 5)


def local(minute, form="%Y-%m-%d %H:%M:%S"):
    return (MIDNIGHT + timedelta(minutes=minute)).astimezone(ZoneInfo(ZONE)).strftime(form)


def wall(minute):
    return round(MIDNIGHT.timestamp() * 10**6 + minute * MINUTE)


def as_json(minute, entity="a", variable="HR", **more):
    return json.dumps({"entity": entity, "time": local(minute), "variable": variable, "value": minute, **more}).encode()


def as_hl7(minute):
    time = local(minute, "%Y%m%d%H%M%S")
    return f"MSH|^~\\&|M||||{time}||ORU^R01|1|P|2.6\rPID|||a\rOBR|1||||||{time}\rOBX|1|NM|HR||{minute}||||||F".encode()


def intake_for(**fields):
    return Intake(make_settings(input={"timezone": ZONE, **fields}))


def assert_true_times(frames, count):
    found = pl.concat(frames)
    assert len(found) == count
    assert [(time - MIDNIGHT).total_seconds() / 60 for time in found["time"]] == found["value"].to_list()


@pytest.mark.parametrize(
    ("minutes", "late"), [(NIGHT, 0), (NIGHT, 20), (NIGHT, -20), ([0, 60, 120, 180], 1), ([70, 175], 0)]
)
@pytest.mark.parametrize(("form", "fields"), [(as_json, {}), (as_hl7, {"format": "hl7", "entity": "PID-3"})])
def test_a_live_reading_is_settled_by_its_arrival_even_if_it_is_sent_twice(minutes, late, form, fields):
    intake = intake_for(**fields)
    found = [intake.check(intake.decode([form(minute)] * 2), wall(minute + late)).readings for minute in minutes]
    assert_true_times(found, 2 * len(minutes))


@pytest.mark.parametrize("size", [1, 100])
def test_a_backlog_on_kafka_is_settled_by_its_records_timestamps(size):
    minutes, intake = [130, 70, 175, 110], intake_for()
    sent = [Message(as_json(minute, entity=str(minute)), "in", wall(minute) // 1000) for minute in minutes]
    decoded = decode([one.value for one in sent], make_settings(input={"timezone": ZONE}).dialect(), sent)
    assert_true_times([intake.check(part, wall(600)).readings for part in decoded.iter_slices(size)], len(minutes))


@pytest.mark.parametrize(
    ("minutes", "now", "size"),
    [
        pytest.param(NIGHT, 600, 100, id="long after"),
        pytest.param(NIGHT, 600, 1, id="long after, one message at a time"),
        pytest.param(range(70, 190, 5), 190, 1, id="just after, one message at a time"),
        pytest.param(range(110, 160, 5), 160, 100, id="during the second hour"),
        pytest.param(range(155, 105, -5), 160, 100, id="newest first"),
    ],
)
def test_a_gateways_backlog_is_settled_by_its_order(minutes, now, size):
    intake = intake_for()
    decoded = intake.decode([as_json(minute) for minute in minutes])
    assert_true_times([intake.check(part, wall(now)).readings for part in decoded.iter_slices(size)], len(minutes))


def test_a_late_result_does_not_make_the_live_reading_after_it_an_hour_old():
    intake = intake_for()
    checked = intake.check(intake.decode([as_json(20, variable="Lactate"), as_json(130)]), wall(138))
    assert_true_times([checked.readings], 2)


ORDERS = {
    "oldest first": lambda row: row[0],
    "newest first": lambda row: -row[0],
    "by series": lambda row: (row[1:], row[0]),
    "by local time": lambda row: (local(row[0]), row[0]),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("step", [10, 30, 60])
@pytest.mark.parametrize(("suffix", "block"), [("csv", 1000), ("jsonl", 13)])
def test_a_files_order_settles_the_repeated_hour(tmp_path, monkeypatch, order, step, suffix, block):
    monkeypatch.setattr(reading, "BATCH_RECORDS", block)
    rows = [(minute, entity, name) for minute in range(0, 241, step) for entity in "ab" for name in ("HR", "MAP")]
    rows.sort(key=ORDERS[order])
    table = pl.DataFrame([json.loads(as_json(*row)) for row in rows])
    path = tmp_path / f"night.{suffix}"
    (table.write_csv if suffix == "csv" else table.write_ndjson)(path)
    intake = intake_for()
    frames = reading.read_readings(path, make_settings(input={"timezone": ZONE}).dialect())
    assert_true_times([intake.check(frame, wall(10_000)).readings for frame in frames], len(rows))


@pytest.mark.parametrize("minutes", [range(130, 200, 10), range(170, 30, -10), range(60, 180, 10)])
def test_a_file_may_begin_within_the_repeated_hour(tmp_path, minutes):
    (path := tmp_path / "night.jsonl").write_bytes(b"\n".join(map(as_json, minutes)))
    assert_true_times(reading.read_readings(path, make_settings(input={"timezone": ZONE}).dialect()), len(minutes))


def test_known_at_settles_a_reading_or_follows_it():
    intake = intake_for()
    stated = as_json(130, known_at=(MIDNIGHT + timedelta(minutes=132)).isoformat())
    sent = [stated, *(as_json(minute, "b", known_at=local(minute + 2)) for minute in NIGHT)]
    found = intake.check(intake.decode(sent)).readings
    assert_true_times([found], len(sent))
    assert (found["known_at"] - found["time"]).unique().to_list() == [timedelta(minutes=2)]
