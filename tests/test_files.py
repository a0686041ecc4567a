import polars as pl
import pytest

from helpers import at, record
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.files import read_queries, read_readings
from offbeat_connectors.readings import ConnectorError

CLEAN = "entity,time,variable,value\n007,2026-03-01T00:00:00Z,HR,84\n007,2026-03-01T01:00:00Z,Temp,37.5\n"
EXPECTED = [("007", at(0), "HR", 84, None), ("007", at(1), "Temp", 37.5, None)]


@pytest.fixture
def read(tmp_path):
    def read(text, name="readings[1].csv", **spelling):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        rows = pl.concat(read_readings(tmp_path / name, Dialect(**spelling)))
        return rows.select("entity", "time", "variable", "value", "reason").rows()

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("entity,time", 'Entity ,"TIME"'),
        "Ward 5, March\n\n" + CLEAN.replace("\n", ",,\n,,,,,\n"),
        CLEAN.replace("84\n", "84\nentity,time,variable,value\n"),
    ],
)
def test_a_file_as_people_save_it(read, text):
    assert read(text) == EXPECTED


def test_numbers_as_spreadsheets_write_them(read):
    cells = ["\N{MINUS SIGN}2,25", "1\N{NARROW NO-BREAK SPACE}234,5", "12 34", ""]
    rows = read("entity;time;variable;value\n" + "".join(f"a;2026-03-01T00:00Z;x;{cell}\n" for cell in cells))
    assert [row[3:] for row in rows] == [(-2.25, None), (1234.5, None), (None, "bad_value"), (None, None)]


def test_other_formats_agree(read, tmp_path):
    assert read(record(0, 84, "HR", "007") + b"\r\n\n" + record(1, 37.5, "Temp", "007"), "r.jsonl") == EXPECTED
    table = pl.DataFrame([row[:4] for row in EXPECTED], ["entity", "time", "variable", "value"], orient="row")
    local = pl.col("time").dt.convert_time_zone("Asia/Tokyo").dt.cast_time_unit("ns")
    for time in (local, local.dt.replace_time_zone(None)):
        table.with_columns(time, pl.col("variable").cast(pl.Categorical)).write_parquet(tmp_path / "source")
        assert read((tmp_path / "source").read_bytes(), "r[1].parquet", timezone="Asia/Tokyo") == EXPECTED


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("a,noon,HR,1", "bad_time"),
        ("a,2026-03-01T02:00Z,HR,37,5", "bad_field"),
        ("a,2026-03-01T02:00Z", "missing_field"),
    ],
)
def test_a_bad_row_costs_only_itself(read, row, reason):
    *good, bad = read(CLEAN + row)
    assert (good, bad[-1]) == (EXPECTED, reason)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("Z", ""), "row 2 .* input.timezone"),
        (CLEAN.replace("2026-03-01T", "01/03/2026 "), "row 2 .* ISO 8601"),
        (CLEAN.replace("84", '"1,234"'), "row 2 .* decimals or thousands"),
        (CLEAN.replace("variable", "name"), "no column named variable"),
        (CLEAN.replace("value", "value,Value"), "two columns named value"),
        (CLEAN.replace("HR", '"HR'), "quotation mark"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("entity,time,variable,value\n", "no readings"),
        ("", "no column named entity"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(read, text, message):
    with pytest.raises(ConnectorError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("row", "message"),
    [("a,noon,HR,2026-03-01T00:00Z", "ISO 8601"), ("a,2026-03-02T00:00Z,HR,2026-03-01T00:00Z", "before its origin")],
)
def test_every_query_must_be_sound(tmp_path, row, message):
    (tmp_path / "q.csv").write_text(f"entity,origin,variable,time\n{row}\n")
    with pytest.raises(ConnectorError, match=f"row 2 .*{message}"):
        read_queries(tmp_path / "q.csv", Dialect())
