import bz2
import gzip
import lzma
import zipfile

import polars as pl
import pytest

from helpers import at, checked, make_settings, record
from offbeat import Pipeline
from offbeat.backtest import replay
from offbeat.demo import ward
from offbeat.history import sample
from offbeat_connectors import files, sheets, spool
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.files import read_queries, read_readings
from offbeat_connectors.readings import READINGS, ConnectorError, Skip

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


@pytest.mark.parametrize("module", [gzip, bz2, lzma, files.zstd])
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
    expected = pl.concat(replay(Pipeline(settings), checked(readings, settings), asked))
    monkeypatch.setattr(sheets, "SHEET_CELLS", 600)
    monkeypatch.setattr(spool, "BLOCK_ROWS", 100)
    monkeypatch.setattr(spool, "_MARK_EVERY", 10)
    pieces = spool.Spool(tmp_path, (part.select(*READINGS) for part in read_readings(tmp_path / "r.csv", Dialect())))
    assert max(map(len, pieces.in_time_order())) < len(readings) / 4
    assert pl.concat(replay(Pipeline(settings), pieces, asked)).equals(expected)


def test_training_samples_whole_runs_of_a_file_that_is_too_large(tmp_path):
    settings = make_settings(training={"max_readings": 3000})
    readings = checked(ward.readings(beds=12, hours=60), settings)
    kept = sample(spool.Spool(tmp_path, [readings]), settings)
    assert 3000 <= len(kept) < 4000 < len(readings)
    assert kept.select(*READINGS).equals(
        readings.filter(pl.col("entity").is_in(kept["entity"].implode())).select(*READINGS)
    )
