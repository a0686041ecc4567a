"""Files and folders of readings, compressed or not, a bounded number of rows at a time; and files of queries."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import polars as pl

from offbeat_connectors.columns import NAMES, as_names, tidy_names
from offbeat_connectors.decoding import decode
from offbeat_connectors.dialect import Dialect, folded
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files.alike import decode_together, runs_of
from offbeat_connectors.files.opening import (
    RECORDS,
    explained,
    files_in,
    kind_of,
    name_of,
    not_text,
    open_text,
    read_lines,
)
from offbeat_connectors.files.sheets import REASON, ROW, read_sheets
from offbeat_connectors.files.tables import Table, find_place
from offbeat_connectors.formats.documents import FORM
from offbeat_connectors.formats.rows import Message
from offbeat_connectors.readings import ADVICE, Fault
from offbeat_connectors.repeated_hour import RepeatedHour
from offbeat_connectors.times import read_times

QUERY_COLUMNS = ("entity", "origin", "variable", "time")
BATCH_RECORDS, BATCH_BYTES = 20_000, 2**25
MAX_DOCUMENT_BYTES = 2**26  # of a .json file, which must be read whole
_FAULTS = list(map(str, Fault))


def read_readings(path: Path, dialect: Dialect, *, strict: bool = True) -> Iterator[pl.DataFrame]:
    """DECODED frames, with `file` and `row`: the line of a text file, or the row of a Parquet file, counted from 1.

    A bad row costs only itself. If `strict`, a fault of a file's whole form, which would cost most rows, is refused.
    """
    total, spellings = 0, dict[str, str]()
    repeated_hour = RepeatedHour()
    decoded = None
    for file, frames in _by_file(path, dialect):
        rows, bad, names = 0, Counter[str](), set[str]()
        with explained(file, dialect):
            for frame in frames:
                decoded = repeated_hour.settle(frame, before=decoded)
                rows, faults = rows + len(decoded), decoded.filter(pl.col("reason").is_in(_FAULTS))
                bad.update(faults["reason"])
                if strict and len(faults):
                    _judge(file, faults, bad, rows)
                names.update(decoded["variable"].drop_nulls().unique())
                # A column that is HR in one file and hr in the next is one variable, unless some file has both.
                twins = {name: first for name in names if (first := spellings.get(folded(name), name)) not in names}
                renamed = {name: first for name, first in twins.items() if not dialect.knows(name)}
                yield decoded.with_columns(pl.col("variable").replace(renamed))
        alike = Counter(map(folded, names))
        spellings = {folded(name): name for name in names if alike[folded(name)] == 1} | spellings
        total += rows
    if not total:
        raise ConnectorError(f"{path} holds no readings")


def _by_file(path: Path, dialect: Dialect) -> Iterator[tuple[Path, Iterable[pl.DataFrame]]]:
    """A run of files that are alike counts as its first."""
    for run in runs_of(files_in(path)):
        with explained(run[0], dialect):
            tables = len(run) > 1 and not holds_records(run[0], dialect)
        if tables and (together := decode_together(run, path, dialect)) is not None:
            yield run[0], [together]
            continue
        for file in run:
            named, frames = pl.lit(str(file)), _decode_file(file, name_of(file, path), dialect)
            yield file, (frame.with_columns(file=named) for frame in frames)


def _judge(file: Path, faults: pl.DataFrame, bad: Counter[str], rows: int) -> None:
    """A stray byte is one bad row. More than that is another encoding, which would cost whole entities."""
    foreign = bad[Fault.BAD_TEXT] > max(1, rows / 1000) and Fault.BAD_TEXT in faults["reason"]
    reason = Fault.NO_TIMEZONE if bad[Fault.NO_TIMEZONE] else Fault.BAD_TEXT if foreign else None
    if reason or 2 * bad.total() > rows:
        _refuse(file, faults.filter(reason=str(reason or faults["reason"].mode().sort()[0])))


def read_queries(path: Path, dialect: Dialect) -> pl.DataFrame:
    """entity, origin, variable and time. Every query must be sound, since every one must be answered."""
    dialect = Dialect(
        timezone=dialect.timezone,
        time_format=dialect.time_format,
        epoch=dialect.epoch,
        encoding=dialect.encoding,
        pad_rows=True,
    )
    with explained(path, dialect):
        table = pl.concat(
            sheet.cells.select(ROW, REASON, **{name: str(find_place(path, sheet, name, "")) for name in QUERY_COLUMNS})
            for sheet in read_sheets(path, dialect, QUERY_COLUMNS)
        )
        for name in ("origin", "time"):
            times = read_times(table[name], dialect)
            table = table.with_columns(times["time"].alias(name), reason=pl.col("reason").fill_null(times["reason"]))
        table = table.with_columns(tidy_names(as_names(table[name])).str.strip_chars() for name in NAMES)
    nameless = pl.any_horizontal(pl.col(NAMES).fill_null("") == "") & ~pl.col("reason").is_in(_FAULTS).fill_null(False)
    faults = table.with_columns(reason=pl.when(nameless).then(pl.lit(str(Fault.MISSING_FIELD))).otherwise("reason"))
    if faults["reason"].is_not_null().any():
        _refuse(path, faults.drop_nulls("reason"))
    if len(backwards := table.filter(pl.col("time") < pl.col("origin"))):
        raise ConnectorError(f"{path}: row {backwards['row'][0]} asks for a time before its origin")
    return table.select(QUERY_COLUMNS)


def holds_records(path: Path, dialect: Dialect) -> bool:
    """Whether it is read as messages, and not as a table."""
    if kind_of(path) != ".txt":
        return kind_of(path) in RECORDS
    first = "".join(islice(read_lines(path, dialect, dialect.max_bytes), 1))
    return dialect.format != "json" or bool(FORM.fullmatch(first.encode(errors="replace")))


def read_records(path: Path, dialect: Dialect) -> Iterator[tuple[int, bytes]]:
    """Each with the line on which it starts."""
    if kind_of(path) == ".json":
        with open_text(path, dialect) as text:
            document = text.read(MAX_DOCUMENT_BYTES + 1)
        if len(document) > MAX_DOCUMENT_BYTES:
            raise ConnectorError(f"{path} is too large for one document; with a record to a line, name it .jsonl")
        yield 1, document.encode()
        return
    numbered = enumerate(read_lines(path, dialect, dialect.max_bytes), 1)
    lines = ((row, line.encode(errors="surrogateescape")) for row, line in numbered if line.strip())
    for row, record in _messages(lines, dialect.max_bytes) if dialect.format == "hl7" else lines:
        if row == 1 and record.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise not_text(path, dialect)
        yield row, record


def _messages(lines: Iterable[tuple[int, bytes]], max_bytes: int) -> Iterator[tuple[int, bytes]]:
    first, message = 0, bytearray()
    for row, line in lines:
        if line.lstrip(b"\x0b\x1c\xef\xbb\xbf").startswith(b"MSH") and (
            b"MSH" in message[:1000] or len(message) > max_bytes
        ):
            yield first, bytes(message)
            message.clear()
        first = first if message else row
        message += line if len(message) <= max_bytes else b""
    if message:
        yield first, bytes(message)


def _decode_file(path: Path, name: str, dialect: Dialect) -> Iterator[pl.DataFrame]:
    if not holds_records(path, dialect):
        table = Table(path, name, dialect)
        yield from map(table.decode, read_sheets(path, dialect, table.wanted))
        return
    dialect = replace(dialect, format=RECORDS.get(kind := kind_of(path)) or dialect.format)
    records, envelope = read_records(path, dialect), Message(None, name)
    dialect = replace(
        dialect, encoding="utf-8", max_bytes=4 * MAX_DOCUMENT_BYTES if kind == ".json" else dialect.max_bytes
    )
    for batch in _batches(records):
        rows, values = zip(*batch, strict=True)
        decoded = decode(values, dialect, [envelope] * len(batch))
        yield decoded.with_columns(row=pl.Series(rows, dtype=pl.Int64).gather(decoded["place"])).drop("place")


def _batches(records: Iterable[tuple[int, bytes]]) -> Iterator[list[tuple[int, bytes]]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        if (size := size + len(record[1])) >= BATCH_BYTES or len(batch) >= BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _refuse(path: Path, faults: pl.DataFrame) -> None:
    others = f" ({len(faults) - 1:,} more rows have a fault too)" if len(faults) > 1 else ""
    raise ConnectorError(f"{path}: row {faults['row'][0]} {ADVICE[faults['reason'][0]]}{others}")
