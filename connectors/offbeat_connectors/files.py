"""Files and folders of readings, compressed or not, a bounded number of rows at a time; and files of queries."""

import bz2
import csv
import gzip
import io
import lzma
import os
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import polars as pl

from offbeat_connectors import sheets
from offbeat_connectors.columns import as_names
from offbeat_connectors.decoding import decode
from offbeat_connectors.dialect import Dialect, Format
from offbeat_connectors.formats.rows import Message
from offbeat_connectors.readings import ADVICE, ConnectorError, Fault
from offbeat_connectors.sheets import REASON, ROW, Sheet
from offbeat_connectors.tables import Table, find_column
from offbeat_connectors.times import read_times

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

QUERY_COLUMNS = ("entity", "origin", "variable", "time")
PARQUET, DELIMITED = (".parquet", ".pq"), (".csv", ".tsv", ".txt")
# Files of records, and the format that each implies. With none, it is the dialect's.
RECORDS: dict[str, Format | None] = {".jsonl": None, ".ndjson": None, ".json": None, ".lp": "influx", ".hl7": "hl7"}
BATCH_RECORDS = 20_000
MAX_DOCUMENT_BYTES = 2**26  # of a .json file, which must be read whole


def _unzip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        members = [one for one in archive.namelist() if not one.endswith("/") and not one.startswith("__MACOSX")]
        if len(members) != 1:
            raise ConnectorError(f"{path} holds {len(members)} files; unpack it, and give the folder")
        return archive.open(members[0])


_OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_OPENERS |= {".zst": zstd.open, ".zip": _unzip}


def kind_of(path: Path) -> str:
    """Its suffix, less that of any compression."""
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


def files_in(path: Path) -> list[Path]:
    """The file itself; or a folder's files of known kinds, at any depth, by name, less hidden ones."""
    if not path.is_dir():
        return [path]
    visible = (one for one in path.rglob("*") if not any(part[0] in "._~" for part in one.relative_to(path).parts))
    found = sorted(one for one in visible if kind_of(one) in (*PARQUET, *DELIMITED, *RECORDS) and one.is_file())
    if not found:
        raise ConnectorError(f"the folder {path} has no .csv, .tsv, .jsonl or .parquet file")
    return found


def read_readings(path: Path, dialect: Dialect, *, strict: bool = True) -> Iterator[pl.DataFrame]:
    """DECODED frames, with `file` and `row`: the line of a text file, or the row of a Parquet file, counted from 1.

    A bad row costs only itself. If `strict`, a fault of a file's whole form, which would cost most rows, is refused.
    """
    total = 0
    for file in files_in(path):
        rows = bad = 0
        with reading(file, dialect):
            for decoded in _decode_file(file, _name_of(file, path), dialect):
                faults = decoded.filter(pl.col("reason").is_in(list(map(str, Fault))))
                rows, bad, zoneless = rows + len(decoded), bad + len(faults), faults.filter(reason=Fault.NO_TIMEZONE)
                if strict and len(faults) and (2 * bad > rows or len(zoneless)):
                    _refuse(
                        file, zoneless if len(zoneless) else faults.filter(reason=faults["reason"].mode().sort()[0])
                    )
                yield decoded.with_columns(file=pl.lit(str(file)))
        total += rows
    if not total:
        raise ConnectorError(f"{path} holds no readings")


def read_queries(path: Path, dialect: Dialect) -> pl.DataFrame:
    """entity, origin, variable and time. Every query must be sound, since every one must be answered."""
    with reading(path, dialect):
        table = pl.concat(
            sheet.cells.select(ROW, REASON, **{name: find_column(path, sheet, name, "") for name in QUERY_COLUMNS})
            for sheet in read_sheets(path, dialect, QUERY_COLUMNS)
        )
        for name in ("origin", "time"):
            times = read_times(table[name], dialect)
            table = table.with_columns(times["time"].alias(name), reason=pl.col("reason").fill_null(times["reason"]))
        table = table.with_columns(as_names(table[name]).str.strip_chars() for name in ("entity", "variable"))
    nameless = pl.any_horizontal(pl.col("entity", "variable").fill_null("") == "")
    faults = table.with_columns(reason=pl.when(nameless).then(pl.lit(str(Fault.MISSING_FIELD))).otherwise("reason"))
    if faults["reason"].is_not_null().any():
        _refuse(path, faults.drop_nulls("reason"))
    if len(backwards := table.filter(pl.col("time") < pl.col("origin"))):
        raise ConnectorError(f"{path}: row {backwards['row'][0]} asks for a time before its origin")
    return table.select(QUERY_COLUMNS)


def read_sheets(path: Path, dialect: Dialect, wanted: Sequence[str] = ()) -> Iterator[Sheet]:
    if path.suffix.lower() in PARQUET:
        yield from (sheets.with_folders(sheet, path) for sheet in sheets.from_parquet(path))
    elif kind_of(path) in DELIMITED:
        with _text(path, dialect) as lines:
            yield from (sheets.with_folders(sheet, path) for sheet in sheets.from_text(path, lines, wanted))
    elif kind_of(path) in PARQUET:
        raise ConnectorError(f"Parquet does its own compression; unpack {path} if need be, and name it .parquet")
    else:
        raise ConnectorError(
            f"cannot tell the format of {path}; name it .csv, .tsv, .jsonl or .parquet, before any .gz or the like"
        )


def read_records(path: Path, dialect: Dialect) -> Iterator[tuple[int, bytes]]:
    """Each with the line on which it starts."""
    if kind_of(path) == ".json":
        with _text(path, dialect) as text:
            document = text.read(MAX_DOCUMENT_BYTES + 1)
        if len(document) > MAX_DOCUMENT_BYTES:
            raise ConnectorError(f"{path} is too large for one document; with a record to a line, name it .jsonl")
        yield 1, document.encode()
        return
    with _text(path, dialect, "surrogateescape") as text:  # so that a stray byte costs only its own record
        lines = ((row, line.encode(errors="surrogateescape")) for row, line in enumerate(text, 1) if line.strip())
        yield from _messages(lines) if dialect.format == "hl7" else lines


def _messages(lines: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    first, message = 0, bytearray()
    for row, line in lines:
        if line.lstrip(b"\x0b\x1c\xef\xbb\xbf").startswith(b"MSH") and b"MSH" in message[:1000]:
            yield first, bytes(message)
            message.clear()
        first = first if message else row
        message += line
    if message:
        yield first, bytes(message)


def _name_of(file: Path, given: Path) -> str:
    """Its path within the folder given, less its suffixes."""
    name = Path(file.name) if file == given else file.relative_to(given)
    return (name.with_suffix("") if name.suffix.lower() in _OPENERS else name).with_suffix("").as_posix()


def _decode_file(path: Path, name: str, dialect: Dialect) -> Iterator[pl.DataFrame]:
    kind = kind_of(path)
    if kind not in RECORDS and not (kind == ".txt" and dialect.format != "json"):
        table = Table(path, name, dialect)
        yield from map(table.decode, read_sheets(path, dialect, table.wanted))
        return
    dialect = replace(dialect, format=RECORDS.get(kind) or dialect.format)
    records, envelope = read_records(path, dialect), Message(None, name)
    dialect = replace(
        dialect, encoding="utf-8", max_bytes=4 * MAX_DOCUMENT_BYTES if kind == ".json" else dialect.max_bytes
    )
    while batch := list(islice(records, BATCH_RECORDS)):
        rows, values = zip(*batch, strict=True)
        decoded = decode(values, dialect, [envelope] * len(batch))
        yield decoded.with_columns(row=pl.Series(rows, dtype=pl.Int64).gather(decoded["place"])).drop("place")


def _text(path: Path, dialect: Dialect, errors: str = "strict") -> IO[str]:
    opened = _OPENERS[suffix](path) if (suffix := path.suffix.lower()) in _OPENERS else path.open("rb")
    return io.TextIOWrapper(opened, "utf-8-sig" if dialect.encoding == "utf-8" else dialect.encoding, errors)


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
def reading(path: Path, dialect: Dialect) -> Iterator[None]:
    """Turns what can go wrong with a file into a ConnectorError."""
    try:
        path.open("rb").close()
        yield
    except UnicodeError:
        raise ConnectorError(
            f"{path} is not {dialect.encoding.upper()} text; save it as UTF-8, "
            'or set input.encoding, such as to "cp1252" or "utf-16"'
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile) as error:
        raise ConnectorError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except (pl.exceptions.PolarsError, csv.Error) as error:
        raise ConnectorError(f"cannot read {path}: {str(error).splitlines()[0]}") from None
