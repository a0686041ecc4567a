"""Files of readings and of queries: Parquet, CSV, TSV and JSON Lines, one reading or query per row."""

import csv
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from offbeat_connectors import json_format
from offbeat_connectors.columns import from_frame
from offbeat_connectors.readings import ADVICE, ConnectorError, Fault
from offbeat_connectors.times import read_times

READING_COLUMNS = ("entity", "time", "variable", "value")
QUERY_COLUMNS = ("entity", "origin", "variable", "time")
HEADER_SEARCH_LINES = 20


def read_readings(path: Path, timezone: str | None = None, max_record_bytes: int = 2**18) -> pl.DataFrame:
    """A DECODED frame, with `row`: the line of a text file, or the row of a Parquet file, counted from 1.

    A bad row costs only itself. A fault of the whole file's form, which would cost rows silently, is refused.
    """
    with _reading(path):
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            lines = {row: line for row, line in enumerate(path.read_bytes().splitlines(), 1) if line.strip()}
            decoded = json_format.decode(list(lines.values()), timezone, max_record_bytes)
            decoded = decoded.with_columns(row=pl.Series(list(lines), dtype=pl.Int64))
        else:
            table = _read_table(path, READING_COLUMNS)
            decoded = from_frame(_with_plain_numbers(path, table), timezone).with_columns(table["row"])
    if decoded.is_empty():
        raise ConnectorError(f"{path} holds no readings")
    faults = decoded.filter(pl.col("reason").is_not_null())
    zoneless = faults.filter(reason=Fault.NO_TIMEZONE)
    if 2 * len(faults) > len(decoded) or len(zoneless):
        commonest = zoneless if len(zoneless) else faults.filter(reason=faults["reason"].mode().sort()[0])
        _refuse(path, commonest)
    return decoded


def read_queries(path: Path, timezone: str | None = None) -> pl.DataFrame:
    """entity, origin, variable and time. Every query must be sound, since every one must be answered."""
    with _reading(path):
        table = _read_table(path, QUERY_COLUMNS)
        for name in ("origin", "time"):
            times = read_times(table[name], timezone)
            table = table.with_columns(times["time"].alias(name), reason=pl.col("reason").fill_null(times["reason"]))
        table = table.with_columns(pl.col("entity", "variable").cast(pl.String).str.strip_chars())
    nameless = pl.any_horizontal(pl.col("entity", "variable").fill_null("") == "")
    faults = table.with_columns(reason=pl.when(nameless).then(pl.lit(str(Fault.MISSING_FIELD))).otherwise("reason"))
    if faults["reason"].is_not_null().any():
        _refuse(path, faults.drop_nulls("reason"))
    if len(backwards := table.filter(pl.col("time") < pl.col("origin"))):
        raise ConnectorError(f"{path}: row {backwards['row'][0]} asks for a time before its origin")
    return table.select(QUERY_COLUMNS)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a private draft to write, which then replaces `path` in one step. A failure leaves `path` as it was."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            draft.touch(0o600)
            yield draft
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ConnectorError(f"cannot write {path}: {error.strerror or error}") from None


def _refuse(path: Path, faults: pl.DataFrame) -> None:
    others = f" ({len(faults) - 1:,} more rows have a fault too)" if len(faults) > 1 else ""
    raise ConnectorError(f"{path}: row {faults['row'][0]} {ADVICE[faults['reason'][0]]}{others}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        path.open("rb").close()
        yield
    except OSError as error:
        raise ConnectorError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise ConnectorError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (pl.exceptions.PolarsError, csv.Error) as error:
        raise ConnectorError(f"cannot read {path}: {str(error).splitlines()[0]}") from None


def _read_table(path: Path, required: Sequence[str]) -> pl.DataFrame:
    """The required columns and any of `retract` and `close`, with `row` and `reason`."""
    match path.suffix.lower():
        case ".parquet" | ".pq":
            table = pl.read_parquet(path, glob=False).cast({pl.Categorical: pl.String, pl.Enum: pl.String})
            names, row = table.columns, pl.int_range(1, pl.len() + 1)
            notes = table.select(row=row, reason=pl.lit(None, pl.String))
        case ".csv" | ".tsv" | ".txt":
            names, table, notes = _read_delimited(path, required)
        case _:
            raise ConnectorError(f"cannot tell the format of {path}; use .parquet, .csv, .tsv or, for readings, .jsonl")
    names = [name.strip().lower() for name in names]
    if absent := [name for name in required if name not in names]:
        raise ConnectorError(f"{path} has no column named {', '.join(absent)}; it needs {', '.join(required)}")
    wanted = [name for name in (*required, "retract", "close") if name in names]
    if repeated := [name for name in wanted if names.count(name) > 1]:
        raise ConnectorError(f"{path} has two columns named {repeated[0]}")
    return table.select(pl.nth(names.index(name)).alias(name) for name in wanted).hstack(notes)


def _read_delimited(path: Path, required: Sequence[str]) -> tuple[list[str], pl.DataFrame, pl.DataFrame]:
    """The header is the line, near the top, that names the most required columns; it also shows the separator."""
    lines = path.read_text(encoding="utf-8-sig").split("\n", HEADER_SEARCH_LINES)
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines[:HEADER_SEARCH_LINES])
        for separator in ",;\t|"
    ]
    header, separator, names = max(candidates, key=lambda c: len({n.strip().lower() for n in c[2]} & {*required}))
    body = io.StringIO("\n".join(lines[header + 1 :]))
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    rows, numbers, reasons = [], [], []
    try:
        for cells in reader:
            # Blank rows, and the header again where files were joined, are not data.
            if "".join(cells).strip() and cells != names:
                rows.append([cell or None for cell in cells[: len(names)]] + [None] * (len(names) - len(cells)))
                numbers.append(header + 1 + reader.line_num)
                reasons.append(str(Fault.BAD_FIELD) if "".join(cells[len(names) :]).strip() else None)
    except csv.Error:
        after = numbers[-1] if numbers else header + 1
        raise ConnectorError(f"{path} has a misplaced quotation mark after row {after}") from None
    table = pl.DataFrame(rows, {str(place): pl.String for place in range(len(names))}, orient="row")
    return names, table, pl.DataFrame({"row": numbers, "reason": reasons}, {"row": pl.Int64, "reason": pl.String})


def _with_plain_numbers(path: Path, table: pl.DataFrame) -> pl.DataFrame:
    if table["value"].dtype != pl.String:
        return table
    # Spreadsheets also export a true minus sign, and several kinds of space between thousands.
    text = table["value"].str.normalize("NFKC").str.strip_chars().str.replace("\N{MINUS SIGN}", "-")
    text = text.str.replace_all(" ", "").zip_with(text.str.contains(r"^[+-]?\d{1,3}( \d{3})+([.,]\d*)?$"), text)
    commas = text.str.contains(r"^[+-]?[\d.]*\d,\d[\d,.]*([eE][+-]?\d+)?$")
    if commas.any():
        # "1,5" can only be a decimal comma. "1,234" could be either, and so could any mix of commas and points.
        decimal = text.filter(commas).str.contains(r"^[+-]?[1-9]\d{0,2}(,\d{3})+$").not_().any()
        if not decimal or text.str.contains(r"\d\.\d").any():
            raise ConnectorError(
                f"{path}: row {table['row'].filter(commas)[0]} has a comma in its value, which could mark decimals "
                "or thousands; write numbers without thousands separators, such as 1234.5"
            )
        text = text.str.replace(",", ".")
    return table.with_columns(value=text)
