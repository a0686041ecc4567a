"""Which files there are, and their lines, compressed or not."""

import bz2
import csv
import gzip
import io
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import polars as pl
from python_calamine import CalamineError

from offbeat_connectors.dialect import Dialect, Format
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files.writing import is_result

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PARQUET, WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
DELIMITED = (".csv", ".tsv", ".txt", ".dat")
# Files of records, and the format that each implies. With none, it is the dialect's.
RECORDS: dict[str, Format | None] = {".jsonl": None, ".ndjson": None, ".json": None, ".lp": "influx", ".hl7": "hl7"}
KINDS = ".csv, .tsv, .dat, .xlsx, .jsonl or .parquet"  # for messages
MAX_LINE = 2**26  # characters. Past that, a file has no line ends, or is not text.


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


def name_of(file: Path, given: Path) -> str:
    """Its path within the folder given, less its suffixes."""
    name = Path(file.name) if file == given else file.relative_to(given)
    return (name.with_suffix("") if name.suffix.lower() in _OPENERS else name).with_suffix("").as_posix()


def files_in(path: Path) -> list[Path]:
    """The file itself; or a folder's files of known kinds, at any depth, by name, less hidden ones and results."""
    if not path.is_dir():
        return [path]
    visible = (one for one in path.rglob("*") if not any(part[0] in "._~" for part in one.relative_to(path).parts))
    known = (one for one in visible if kind_of(one) in (*PARQUET, *WORKBOOKS, *DELIMITED, *RECORDS))
    if not (found := sorted(one for one in known if one.is_file() and not is_result(one))):
        raise ConnectorError(f"the folder {path} has no {KINDS} file")
    return found


def open_text(path: Path, dialect: Dialect) -> IO[str]:
    """A byte that cannot be decoded becomes a lone surrogate, so that it costs only its own line."""
    opened = _OPENERS[suffix](path) if (suffix := path.suffix.lower()) in _OPENERS else path.open("rb")
    return io.TextIOWrapper(opened, "utf-8-sig" if dialect.encoding == "utf-8" else dialect.encoding, "surrogateescape")


def read_lines(path: Path, dialect: Dialect, longest: int) -> Iterator[str]:
    """One of over `longest` characters is cut to one more than that."""
    with open_text(path, dialect) as text:
        for number, line in enumerate(iter(partial(text.readline, max(MAX_LINE, longest + 1)), ""), 1):
            if len(line) >= MAX_LINE and len(line) > longest:
                raise ConnectorError(
                    f"{path}: line {number} has over {len(line) - 1:,} characters; is it a file of lines?"
                )
            yield line if len(line) <= longest else line[: longest + 1]


def not_text(path: Path, dialect: Dialect) -> ConnectorError:
    return ConnectorError(
        f"{path} is not {dialect.encoding.upper()} text; save it as UTF-8, "
        'or set input.encoding, such as to "cp1252" or "utf-16"'
    )


@contextmanager
def explained(path: Path, dialect: Dialect) -> Iterator[None]:
    """Turns what can go wrong with a file into a ConnectorError."""
    try:
        path.open("rb").close()
        yield
    except UnicodeError:
        raise not_text(path, dialect) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile) as error:
        raise ConnectorError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except (pl.exceptions.PolarsError, csv.Error, CalamineError) as error:
        raise ConnectorError(f"cannot read {path}: {str(error).splitlines()[0]}") from None
