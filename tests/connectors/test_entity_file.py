"""The entity table's file, caught while it is being written."""

import itertools
import os
import time
from types import SimpleNamespace

import pytest

from helpers import make_settings, micros, record
from offbeat import Pipeline
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.files import entity_file
from offbeat_connectors.files.entity_file import GRACE_SECONDS, EntityFile

TABLE = "entity,code,alerts.low\na,1,50\nb,2,\nc,x,\nd,y,75\n"
LONG_AGO = itertools.count()


def write(path, text):
    path.write_text(text)
    os.utime(path, (next(LONG_AGO),) * 2)  # so that it is read at once


def in_force(file):
    file.refresh()
    return {row.pop("entity"): {key: cell for key, cell in row.items() if cell} for row in file.rows.to_dicts()}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(entity_file, "time", SimpleNamespace(time=time.time, monotonic=lambda: clock.seconds))
    return clock


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "beds.csv", TABLE)
    return tmp_path / "beds.csv"


def test_a_table_cut_at_any_byte_changes_no_row(path, clock):
    file = EntityFile(path, Dialect(), 10, ["low"])
    whole = in_force(file)
    for length in range(len(TABLE)):
        for text in (TABLE[:length], TABLE):
            write(path, text)
            assert in_force(file) == whole, text
            clock.seconds += GRACE_SECONDS - 1
            assert in_force(file) == whole, text


def test_a_table_that_is_briefly_cut_short_neither_ends_nor_opens_an_alert(path, clock):
    rule = {"variable": "MAP", "below": 65, "within": "1h"}
    settings = make_settings(model={"start": "scratch"}, alerts={"low": rule}, entities={"table": path})
    pipeline = Pipeline(settings.without_learning())
    for minute, text in enumerate([TABLE, "entity,code,alerts.low\n", "", TABLE[:-2], TABLE[:-14], TABLE]):
        write(path, text)
        pipeline.feed([record(minute / 60, 60, "MAP", "a"), record(minute / 60, 70, "MAP", "d")], micros(minute / 60))
    assert [(one.entity, one.below, one.end) for one in pipeline.news] == [("d", 75, None)]


def test_rows_go_once_they_have_stayed_away_however_often_the_others_change(path, clock):
    file = EntityFile(path, Dialect(), 10, ["low"])
    for step in range(4):
        clock.seconds = step * GRACE_SECONDS / 3
        write(path, f"entity,alerts.low\na,{40 + step}\n")
        rows = in_force(file)
        assert rows["a"] == {"alerts.low": 40 + step}
        assert sorted(rows) == (["a"] if step == 3 else ["a", "b", "c", "d"])

    write(path, "entity,alerts.low\n")
    assert list(in_force(file)) == ["a"]
    clock.seconds += GRACE_SECONDS
    assert in_force(file) == {}


def test_a_last_line_with_no_end_counts_once_it_has_stayed(path, clock):
    file = EntityFile(path, Dialect(), 10, ["low"])
    write(path, TABLE + "e,z,55")
    assert "e" not in in_force(file)
    clock.seconds += GRACE_SECONDS
    assert in_force(file)["e"] == {"code": "z", "alerts.low": 55}


def test_a_header_that_gives_way_to_a_faulty_file_removes_nothing(path, clock):
    file = EntityFile(path, Dialect(), 10, ["low"])
    for text in ("entity\n", "station\n1\n"):
        write(path, text)
        file.refresh()
    clock.seconds += GRACE_SECONDS
    assert (sorted(in_force(file)), file.faulty) == (["a", "b", "c", "d"], True)


def test_a_rule_and_its_column_may_come_and_go_in_either_order(path):
    file = EntityFile(path, Dialect(), 10, ["low"])
    rows = "b,,\nc,,\nd,,\n"
    write(path, "entity,alerts.low,Alerts.High\na,50,120\n" + rows)
    assert (in_force(file)["a"], file.faulty) == ({"code": "1", "alerts.low": 50}, True)
    file.use_rules(["low", "high"])
    assert (in_force(file)["a"], file.faulty) == ({"alerts.low": 50, "alerts.high": 120}, False)

    file.use_rules(["high", "fast"])
    write(path, "entity,alerts.low,alerts.fast\na,50,130\n" + rows)
    assert (in_force(file)["a"], file.faulty) == ({"alerts.low": 50, "alerts.fast": 130}, False)
