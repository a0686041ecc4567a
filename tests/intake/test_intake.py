import json

import numpy as np
import polars as pl
import pytest

from helpers import at, checked, frame, make_settings, record
from offbeat import Intake
from offbeat.base.errors import StateError
from offbeat.intake.intake import count_reasons
from offbeat.intake.journal import JournalBatch
from offbeat_connectors.formats import json as json_format
from offbeat_connectors.log import chunks

VARIABLES = {"HR": {"range": [0, 300], "missing": [-999]}, "rain": {"kind": "amount"}}
HEAD = b'{"entity": "a", "time": "2026-03-01T00:00:00Z", "variable": "HR"'


def timed(text):
    return json.dumps({"entity": "a", "time": text, "variable": "HR", "value": 1}).encode()


def check(records, **tables):
    intake = Intake(make_settings(variables=VARIABLES, **tables))
    return intake.check(intake.decode(records))


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (b'{"entity": "a", "ti', "bad_json"),
        (b"", "bad_json"),
        (None, "bad_json"),
        (b"[1, 2]", "bad_json"),
        (b'{"entity": "\xff"}', "bad_json"),
        (b'{"entity": "\\ud800", "value": NaN}', "bad_json"),
        (HEAD + b', "value": 1, "x": ' + b"[" * 50_000, "too_deep"),
        (record(0, 1, note=json.loads("[" * 64 + "]" * 64)), "too_deep"),
        (b'"' + b'\\"' * 100_000, "bad_json"),
        (HEAD + b"}", "missing_field"),
        (b'{"entity": "a", "variable": "HR", "value": 1}', "missing_field"),
        (record(0, 1, entity=" "), "missing_field"),
        (record(0, 1, variable=None), "missing_field"),
        (record(0, 1, entity=["a"]), "bad_field"),
        (record(0, close=True, retract=True), "bad_field"),
        (timed("yesterday"), "bad_time"),
        (timed("01/02/2026 10:00"), "bad_time"),
        (timed("26-03-01T10:00:00Z"), "bad_time"),
        (timed("2026-02-30T10:00:00Z"), "bad_time"),
        (timed("9999-12-31T23:59:59Z"), "bad_time"),
        (timed(17723232), "bad_time"),
        (b"\0\0\0\0\7" + record(0, 1), "schema_registry"),
        (timed("2026-03-01T10:00:00"), "no_timezone"),
        (record(0, "high"), "bad_value"),
        (record(0, True), "bad_value"),
        (record(0, 86101), "out_of_range"),
        (record(0, -1, "rain"), "out_of_range"),
        (record(0, 1e300, "other"), "out_of_range"),
        (record(0, 1, entity="x" * 257), "name_too_long"),
        (record(0, 1, note="x" * 300_000), "too_large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_costs_only_itself(bad, reason):
    result = check([record(0, 84), bad, record(1, 190)])
    assert result.readings["value"].to_list() == [84, 190]
    assert (count_reasons(result.rejected), result.skipped) == ({reason: 1}, {})


@pytest.mark.parametrize("value", [b"NaN", b"-Infinity", b"null", b'"NaN"', b'""', b'"NA"', b"-999"])
def test_missing_values_are_counted_and_not_rejected(value):
    result = check([record(0, 84), HEAD + b', "value": ' + value + b"}"])
    assert (len(result.readings), len(result.rejected), result.skipped) == (1, 0, {"missing_value": 1})


def test_only_declared_ignores_other_variables_but_not_closes():
    result = check([record(0, 1, "junk"), record(0, 1), record(1, close=True)], input={"only_declared": True})
    assert (len(result.readings), result.skipped) == (2, {"ignored_variable": 1})


def test_harmless_variations_are_accepted():
    records = [record(0, "84.5", entity=7), b"\xef\xbb\xbf" + record(0, 2, entity="NaN", extra=float("nan"))]
    assert check(records).readings.select("entity", "value").rows() == [("7", 84.5), ("NaN", 2)]


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-01T14:00:00Z",
        "2026-03-01T14:00:00.000000000Z",
        "2026-03-01t14:00:00z",
        "2026-03-01 14:00 UTC",
        "2026-03-01T19:30:00+05:30",
        "2026-03-01T08:00:00-0600",
        "2026-03-01 15:00:00+01",
        "2026-03-01 8:00",
    ],
)
def test_spellings_of_one_instant(text):
    assert check([timed(text)], input={"timezone": "America/Chicago"}).readings["time"].to_list() == [at(14)]


def test_clock_changes_follow_the_stated_rule():
    result = check([timed("2026-03-08T02:30:00"), timed("2026-11-01T01:30:00")], input={"timezone": "America/Chicago"})
    assert count_reasons(result.rejected) == {"bad_time": 1}
    assert result.readings["time"][0].isoformat() == "2026-11-01T06:30:00+00:00"


@pytest.mark.parametrize("seed", range(5))
def test_no_bytes_crash_the_decoder_or_cost_a_neighbour(seed):
    rng, records = np.random.default_rng(seed), []
    for index in range(1000):
        mangled = bytearray(record(0, 1.5, entity="x"))
        for place in rng.integers(len(mangled), size=rng.integers(1, 4)):
            mangled[place] = rng.choice([*b'0123456789-+:".eTZ\\{[ \x00\xff'])
        records += [bytes(mangled), record(index, index % 300, entity="good")]
    result = check(records)
    assert result.readings.filter(entity="good")["time"].to_list() == [at(index) for index in range(1000)]
    assert len(result.readings) + len(result.rejected) + result.skipped.total() == len(records)


def test_encoding_round_trips():
    readings = check(
        [record(0.0001, 0.1 + 0.2, entity='q"é\n.'), record(1, retract=True), record(2, close=True)]
    ).readings
    assert len(readings) == 3
    assert check(json_format.encode(readings)).readings.equals(readings)


def test_an_entity_keeps_its_partition():
    settings = make_settings()
    routed = Intake(settings, 12).route(checked(frame([(e, 0, "HR", 1) for e in ("a", "stay-17", "a")]), settings), 0)
    assert {owner: batch.rows["entity"].to_list() for owner, batch in routed.items()} == {
        3: ["a", "a"],
        10: ["stay-17"],
    }


def test_a_large_batch_is_journalled_in_order_in_several_records():
    settings = make_settings()
    batch = Intake(settings).route(checked(frame([(f"e{i}", i / 7, "HR", i) for i in range(5000)]), settings), 42)[0]
    records = batch.encode(max_bytes=20_000)
    assert len(records) > 1
    assert max(map(len, records)) <= 20_000
    parts = [JournalBatch.decode(data, 0) for data in records]
    assert {part.arrival for part in parts} == {42}
    assert pl.concat(part.rows for part in parts).equals(batch.rows)
    with pytest.raises(StateError, match="not written by Offbeat"):
        JournalBatch.decode(record(0, 1), 7)


def test_chunks_survive_interleaving_and_refuse_damage():
    one, other = (np.random.default_rng(seed).bytes(1_200_000) for seed in (1, 2))
    a, b = list(chunks.split(one[:9], b"", one[9:600_000], one[600_000:])), list(chunks.split(other))
    joiner, damaged = chunks.Joiner(), b[2][:-1] + b"?"
    found = [joiner.add(offset, chunk) for offset, chunk in enumerate([b[0], a[0], b[1], a[1], b"x", damaged, a[2]])]
    assert found == [None] * 6 + [(1, one)]
