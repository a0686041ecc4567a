import bz2
import datetime
import gzip
import lzma
import resource
import subprocess
import sys
import zipfile

import polars as pl
import pytest
import xlsxwriter

from helpers import WARD_TOML, at, checked, make_settings, record
from offbeat import Pipeline
from offbeat.backtest.running import run_backtest
from offbeat.demo import ward
from offbeat.history.log import sample
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files import opening, sheets, spool
from offbeat_connectors.files.reading import read_queries, read_readings
from offbeat_connectors.readings import READINGS, Skip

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


@pytest.mark.parametrize("kind", [pl.Int32, pl.Float64, pl.Decimal(38, 10)])
def test_parquet_ids_and_codes_stored_as_numbers_are_the_same_names(read, tmp_path, kind):
    columns = {"entity": [170, None, 170], "origin": at(0), "time": at(0), "variable": [220045, 1, 9], "value": 36.6}
    table = pl.DataFrame(columns).cast({"entity": kind, "variable": kind, "value": pl.Float32})
    table.write_parquet(path := tmp_path / "source.parquet")
    first, nameless, ignored = read(path.read_bytes(), "r.parquet", ignore=("9",))
    assert (first, nameless[4], ignored[4]) == (("170", at(0), "220045", 36.6, None), "missing_field", Skip.IGNORED)
    table[0].write_parquet(path)
    assert read_queries(path, Dialect()).rows() == [("170", at(0), "220045", at(0))]


def test_folders_that_spark_or_pandas_partitioned(tmp_path):
    table = pl.DataFrame({"time": [at(0)], "HR": [84], "__index_level_0__": [5]})
    for name in ("007", "bed%201", sheets.NULL_FOLDER):
        (folder := tmp_path / f"entity={name}" / "year=2026").mkdir(parents=True)
        table.write_parquet(folder / "part-0.snappy.parquet")
    (tmp_path / "entity=007" / "more.csv").write_text("time,HR\n2026-03-01T00:00Z,85\n")
    rows = pl.concat(read_readings(tmp_path, Dialect(), strict=False)).select("entity", "variable", "value", "reason")
    assert set(rows.rows()) == {
        *(("007", "HR", 84, None), ("007", "HR", 85, None), ("bed 1", "HR", 84, None)),
        (None, "HR", 84, "missing_field"),
    }


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (b"a,noon,HR,1", "bad_time"),
        (b"a,2026-03-01T02:00Z,HR,37,5", "bad_field"),
        (b"a,2026-03-01T02:00Z", "missing_field"),
        (b'a,2026-03-01T02:00Z,"v1"x,1', "bad_quote"),
        (b'a,2026-03-01T02:00Z,"HR,1', "bad_quote"),
        (b"a,2026-03-01T02:00Z,H\xffR,1", "bad_text"),
        (b"a,2026-03-01T02:00Z,HR,1" + b"\0" * 4096, "bad_text"),
        (b"a,2026-03-01T02:00Z,HR," + b"9" * 200_000, "too_large"),
        (b"a,2026-03-01T02:00Z,HR," + b"9," * 2**20, "too_large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_costs_only_itself(read, row, reason):
    head, *lines = CLEAN.encode().splitlines(keepends=True)
    for place in range(3):
        found = read(b"".join([head, *lines[:place], row + b"\n", *lines[place:]]))
        assert (found.pop(place)[-1], found) == (reason, EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("Z", ""), "row 2 .* input.timezone"),
        (CLEAN.replace("2026-03-01T", "01/03/2026 "), "row 2 .* ISO 8601"),
        (CLEAN.replace("84", '"1,234"'), "row 2 .* decimals or thousands"),
        (CLEAN.replace("variable", "name"), "no column named variable"),
        (CLEAN.replace("value", "value,Value"), "two columns named value"),
        (CLEAN.replace("HR", '"HR').replace("Temp", '"Temp"x'), "quotation mark"),
        (CLEAN.replace("007", "Zürich").encode("cp1252"), "row 2 .* input.encoding"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("entity,time,HR\n" + "".join(f"a,202603010{n},1\n" for n in range(3)), "hours or epochs"),
        ("entity,time,variable,value\n", "no readings"),
        ("entity,time,HR,MAP\n", "no readings"),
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


@pytest.mark.parametrize("module", [gzip, bz2, lzma, opening.zstd])
def test_compressed_files(read, module):
    suffix = {gzip: "gz", bz2: "bz2", lzma: "xz"}.get(module, "zst")
    assert read(module.compress(CLEAN.encode()), f"r.CSV.{suffix}") == EXPECTED
    with pytest.raises(ConnectorError, match="cannot read"):
        read(module.compress(CLEAN.encode())[:-9], f"r.csv.{suffix}")


def test_a_folder_of_mixed_files_named_for_their_entities(tmp_path):
    (tmp_path / "2026").mkdir()
    (tmp_path / "007.jsonl").write_text('{"time": 1772323200, "HR": 84}\n')
    with zipfile.ZipFile(tmp_path / "2026" / "007.csv.zip", "w") as archive:
        archive.writestr("any.csv", "time,Temp\n2026-03-01T01:00Z,37.5\n")
    for name in (".hidden.csv", "~$open.csv", "README.md"):
        (tmp_path / name).write_text("not readings")
    rows = pl.concat(read_readings(tmp_path, Dialect(entity="$file[-1]")))
    assert rows.select("entity", "time", "variable", "value", "reason").rows() == EXPECTED


@pytest.mark.parametrize(
    ("text", "spelling"),
    [
        ("entity,time,HR,Temp\n007,2026-03-01T00:00Z,84,\n007,2026-03-01T01:00Z,,37.5\n", {}),
        (",entity,time,HR,Temp\n0,007,2026-03-01T00:00Z,84,\n1,007,2026-03-01T01:00Z,,37.5\n", {}),
        (
            "sep=;\nStay ID;Day;Clock;HR;Temp\n007;01.03.2026;01:00;84;\n007;01.03.2026;02:00;;37,5\n",
            {
                "entity": "stay_id",
                "time": ("day", "clock"),
                "time_format": "%d.%m.%Y %H:%M",
                "timezone": "Europe/Paris",
            },
        ),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (
            CLEAN.replace("entity,time,variable,value", "id,at,item,num"),
            {"entity": "id", "time": ("at",), "variable": "item", "value": "num"},
        ),
    ],
)
def test_wide_files_and_other_columns(read, text, spelling):
    assert read(text, **spelling) == EXPECTED


@pytest.mark.parametrize("item", ["HR", "211"])
def test_a_long_file_under_other_names_is_not_taken_for_a_wide_one(read, item):
    with pytest.raises(ConnectorError, match=r"set input\.variable and input\.value"):
        read("entity,time,item,num\n" + f"a,2026-03-01T00:00Z,{item},1\n" * 2)


WIDE = {"entity": "$file", "fields": ".", "timezone": "UTC"}


@pytest.mark.parametrize(
    ("text", "spelling"),
    [
        ("# a comment, with commas, in it\n" * 150 + "time,a x,a y\n2026-03-01 00:00,1,2\n", {}),
        ("time,a,a\n,x,y\n2026-03-01 00:00,1,2\n", {}),
        (",a,a\ntime,x,y\n2026-03-01 00:00,1,2\n", {"header_lines": 2}),
        (
            ",a,\ntime,x,y\n2026-03-01 00:00,1,2\n",
            {"header_line": 1, "header_lines": 2, "columns": ("time", "a x", "a y")},
        ),
        ("time,a x,a y\n,W/m2,10^9/L\n,avg,avg\n2026-03-01 00:00,1,2\n", {}),
        ("2026-03-01 00:00,1,2\n", {"columns": ("time", "a x", "a y")}),
        ('# time   "a x"\t"a y"\n  2026-03-01T00:00   1\t 2  \n', {}),
        ("time:a x:a y\n2026-03-01:1:2\n", {"separator": ":"}),
        ("time,a x,a y,z\n2026-03-01 00:00,1,2\n", {"pad_rows": True}),
        ('time,a x,a y,note\n2026-03-01 00:00,1,2,"two\nlines"\n', {"ignore": {"note"}}),
        ("time,a x,a y\n2026-02-28T24:00,1 hPa,2%\n", {}),
        ("time,a x,a y\n2026-03-01 00:00,1E,2 (est.)\n", {"cell": {"": r"(\d+)\D*"}}),
        ("time (GMT+05:30),a x,a y\n2026-03-01 05:30,1,2\n", {"time": ("time (GMT+04:30)",)}),
        ("d,h,a x,a y\n28.02.2026,2400,1,2\n", {"time": ("d", "h"), "time_format": "%d.%m.%Y %H%M"}),
        ("time,a x,a y\n3/1/26 12:00\N{NARROW NO-BREAK SPACE}a.m.,1,2\n", {"time_format": "%m/%d/%y %I:%M %p"}),
        (f"time,a x,a y\n{at(0).timestamp() / 86400},1,2\n", {"epoch": "d"}),
        ("time,a x,a y\n46082.0416666667,1,2\n", {"epoch": "excel", "timezone": "Europe/Paris"}),
    ],
)
def test_layouts_of_a_wide_file(read, text, spelling):
    assert read(text, "s.dat", **WIDE | spelling) == [("s", at(0), "a x", 1, None), ("s", at(0), "a y", 2, None)]


def test_words_for_no_value_are_missing_and_other_words_are_not(read):
    cells = ["M", "T", "--.-", "#DIV/0!", "offline", "-77", "1.2 K", "high"]
    rows = read(
        "entity,time,variable,value\n" + "".join(f"a,2026-03-01T00:00Z,x,{cell}\n" for cell in cells),
        missing=("Offline", -77.0),
    )
    assert [row[3:] for row in rows] == [(None, None)] * 6 + [(None, "bad_value")] * 2


def test_negatives_in_an_accountants_form_are_not_passed_over_as_words(read):
    rows = read(
        "time,t\n" + "".join(f"2026-03-01 0{n}:00,{cell}\n" for n, cell in enumerate(["(2)", "1-", *"345"])), **WIDE
    )
    assert [row[4] for row in rows] == ["bad_value", "bad_value", None, None, None]


def test_a_short_row_is_rejected_wherever_a_number_could_have_slid(read):
    head, whole = "entity,time,variable,value,", "a,2026-03-01T00:00Z,x,84,"
    assert [row[4] for row in read(f"{head}quality\n{whole}1\n{whole[:-3]}1\n")] == [None, "short_row"]
    assert [row[4] for row in read(f"{head}note\n{whole}fine\n{whole[:-1]}\n")] == [None, None]


def test_a_column_spelt_in_another_case_in_the_next_file_is_the_same_variable(tmp_path):
    for name, column in (("1", "Heart Rate"), ("2", "heart_rate")):
        (tmp_path / f"{name}.csv").write_text(f"entity,time,{column}\na,2026-03-0{name}T00:00Z,84\n")
    assert pl.concat(read_readings(tmp_path, Dialect()))["variable"].to_list() == ["Heart Rate"] * 2


def test_a_workbook_with_a_title_typed_cells_and_a_sheet_of_notes(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "r.xlsx") as book:
        book.add_worksheet("Notes").write_row(0, 0, ["Taken by", "the night shift"])
        for name, value in (("north", 36.6), ("south", 1 / 3)):
            sheet = book.add_worksheet(name)
            sheet.write(0, 0, "Ward 5")
            sheet.write_row(2, 1, ["bed", "date", "clock", "Temp"])
            sheet.write(3, 1, 7)
            sheet.write_datetime(3, 2, datetime.date(2026, 3, 1), book.add_format({"num_format": "dd/mm/yy"}))
            sheet.write_datetime(3, 3, datetime.time(1), book.add_format({"num_format": "hh:mm"}))
            sheet.write(3, 4, value)
    spelling = {"entity": ("$sheet", "bed"), "time": ("date", "clock"), "timezone": "UTC"}
    rows = pl.concat(read_readings(path, Dialect(**spelling))).select("entity", "time", "value", "row").rows()
    assert rows == [("north/7", at(1), 36.6, 4), ("south/7", at(1), pytest.approx(1 / 3, rel=1e-15), 4)]
    assert len(pl.concat(read_readings(path, Dialect(**spelling, sheet="south")))) == 1
    with pytest.raises(ConnectorError, match="no sheet named east, only Notes, north, south"):
        list(read_readings(path, Dialect(sheet="east")))


@pytest.mark.parametrize("name", ["r.jsonl.zst", "r.csv.zst", "r.hl7.zst", "r.json.zst"])
def test_a_line_of_three_gigabytes_is_refused_in_little_memory(tmp_path, name):
    (tmp_path / name).write_bytes(opening.zstd.compress(b"x" * 2**26) * 48)
    (tmp_path / "o.toml").write_text(WARD_TOML)
    done = subprocess.run(
        [sys.executable, "-m", "offbeat", "check", tmp_path / name, "-c", tmp_path / "o.toml"],
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)),
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "line 1 has over" in done.stderr or "too large for one document" in done.stderr


def test_a_stated_decimal_mark_settles_thousands(read):
    text = "entity;time;variable;value\na;2026-03-01T00:00Z;x;1,234\na;2026-03-01T00:00Z;y;1.234\n"
    assert [[row[3] for row in read(text, decimal=mark)] for mark in ".,"] == [[1234, 1.234], [1.234, 1234]]


def test_a_change_of_decimal_mark_far_down_a_file_is_refused(read, monkeypatch):
    monkeypatch.setattr(sheets, "SHEET_CELLS", 4)
    with pytest.raises(ConnectorError, match=r"row 3 .*input\.decimal"):
        read("entity;time;variable;value\na;2026-03-01T00:00Z;x;1,5\na;2026-03-01T00:00Z;y;1.234\n")


@pytest.mark.parametrize("asking", [False, True])
def test_a_file_read_and_sorted_in_small_pieces_replays_as_it_does_whole(tmp_path, monkeypatch, asking):
    readings, settings = ward.readings(beds=2, hours=40).sample(fraction=1, shuffle=True, seed=0), make_settings()
    readings.write_csv(tmp_path / "r.csv")
    late = pl.col("time") + pl.duration(hours=pl.int_range(pl.len()) % 50)
    asked = readings[:40].select("entity", "variable", origin=late, time=late) if asking else None
    expected = pl.concat(run_backtest(Pipeline(settings), checked(readings, settings), asked))
    monkeypatch.setattr(sheets, "SHEET_CELLS", 600)
    monkeypatch.setattr(spool, "BLOCK_ROWS", 100)
    monkeypatch.setattr(spool, "_MARK_EVERY", 10)
    pieces = spool.Spool(tmp_path, (part.select(*READINGS) for part in read_readings(tmp_path / "r.csv", Dialect())))
    assert max(map(len, pieces.in_order_of_arrival())) < len(readings) / 4
    assert pl.concat(run_backtest(Pipeline(settings), pieces, asked)).equals(expected)


def test_training_samples_whole_runs_of_a_file_that_is_too_large(tmp_path):
    settings = make_settings(training={"max_readings": 3000})
    readings = checked(ward.readings(beds=12, hours=60), settings)
    kept = sample(spool.Spool(tmp_path, [readings]), settings)
    assert 3000 <= len(kept) < 4000 < len(readings)
    assert kept.select(*READINGS).equals(
        readings.filter(pl.col("entity").is_in(kept["entity"].implode())).select(*READINGS)
    )
