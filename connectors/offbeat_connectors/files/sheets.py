"""Delimited text, workbooks and Parquet as columns, a bounded number of cells at a time."""

import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import chain, islice, takewhile
from pathlib import Path
from urllib.parse import unquote

import polars as pl
from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from offbeat_connectors.dialect import Dialect, folded
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files import delimited
from offbeat_connectors.files.header import SEARCH_ROWS, Header, find_header
from offbeat_connectors.files.opening import DELIMITED, KINDS, PARQUET, WORKBOOKS, kind_of, not_text, read_lines
from offbeat_connectors.readings import Fault

SHEET_CELLS, SHEET_CHARACTERS = 1_000_000, 2**26
MAX_WORKBOOK_BYTES = 2**30  # unpacked; each of its sheets is read whole
ROW, REASON = "row", "reason"
NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Sheet:
    names: list[str]  # which may repeat, or be empty
    cells: pl.DataFrame  # one column per name, then ROW (counted from 1) and REASON
    units: Sequence[str] = ()  # of the first so many columns
    title: str = ""  # in a workbook
    from_folders: int = 0  # how many of the last names are not in the file itself


def read_sheets(path: Path, dialect: Dialect, wanted: Sequence[str] = ()) -> Iterator[Sheet]:
    if path.suffix.lower() in PARQUET:
        sheets = from_parquet(path)
    elif path.suffix.lower() in WORKBOOKS:
        sheets = from_workbook(path, dialect, wanted)
    elif kind_of(path) in DELIMITED:
        sheets = from_lines(path, read_lines(path, dialect, delimited.LONGEST_LINE), dialect, wanted)
    elif kind_of(path) in (*PARQUET, *WORKBOOKS):
        raise ConnectorError(f"a {kind_of(path)} file does its own compression; unpack {path}")
    else:
        raise ConnectorError(f"cannot tell the format of {path}; name it {KINDS}, before any .gz or the like")
    return (with_folders(sheet, path) for sheet in sheets)


def with_folders(sheet: Sheet, path: Path) -> Sheet:
    """Spark and pandas take a column that they partition by out of the files, and name folders such as station=007."""
    pairs = (folder.name.split("=", 1) for folder in takewhile(lambda folder: "=" in folder.name, path.parents))
    own = set(map(folded, sheet.names))
    extra = {unquote(name): unquote(text) for name, text in pairs if folded(unquote(name)) not in own}
    columns = [
        pl.lit(None if text == NULL_FOLDER else text, pl.String).alias(str(place))
        for place, text in enumerate(extra.values(), len(sheet.names))
    ]
    cells = sheet.cells.select(pl.exclude(ROW, REASON), *columns, ROW, REASON)
    return replace(sheet, names=[*sheet.names, *extra], cells=cells, from_folders=len(extra))


def from_parquet(path: Path) -> Iterator[Sheet]:
    source = pl.scan_parquet(path, glob=False).cast({pl.Categorical: pl.String, pl.Enum: pl.String})
    source = source.with_columns(pl.col(pl.Float32).cast(pl.String).cast(pl.Float64))  # 36.6, not 36.599998
    names = source.collect_schema().names()
    source, length = (
        source.rename({name: str(place) for place, name in enumerate(names)}),
        2 * SHEET_CELLS // max(len(names), 1) + 1,
    )
    for first in range(0, source.select(pl.len()).collect().item(), length):
        notes = (pl.int_range(pl.len()) + first + 1).alias(ROW), pl.lit(None, pl.String).alias(REASON)
        yield Sheet(names, source.slice(first, length).collect().with_columns(notes))


def from_lines(path: Path, lines: Iterator[str], dialect: Dialect, wanted: Sequence[str]) -> Iterator[Sheet]:
    header, rows = delimited.split(lines, wanted, dialect)
    if delimited.NOT_TEXT.search("".join([*header.names, *header.units])):
        raise not_text(path, dialect)
    return _from_rows(header, rows, pad=dialect.pad_rows)


def from_workbook(path: Path, dialect: Dialect, wanted: Sequence[str]) -> Iterator[Sheet]:
    """The sheet that the dialect names, or else each visible one that has any of the `wanted` columns."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise ConnectorError(f"{path} unpacks to over 1 GiB; save it as CSV")
    with CalamineWorkbook.from_path(path) as book:
        shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        titles = [one.name for one in book.sheets_metadata if (one.typ, one.visible) == shown]
        if dialect.sheet and dialect.sheet not in book.sheet_names:
            raise ConnectorError(f"{path} has no sheet named {dialect.sheet}, only {', '.join(book.sheet_names)}")
        found = []
        for title in [dialect.sheet] if dialect.sheet else titles:
            cells = book.get_sheet_by_name(title, load_merged_cells=False).to_python(skip_empty_area=False)
            rows = ([*map(_as_text, row)] for row in cells)
            top = list(islice(rows, SEARCH_ROWS + (dialect.header_line or 0)))
            header = find_header(top, wanted, dialect)
            numbered = ((number, row, None) for number, row in enumerate(chain(top, rows), 1) if number > header.end)
            found.append((title, header, numbered))
        chosen = [one for one in found if one[1].fit[0]] or sorted(found, key=lambda one: one[1].fit)[-1:]
        for title, header, numbered in chosen:
            yield from (replace(sheet, title=title) for sheet in _from_rows(header, numbered, pad=True))


def _as_text(cell: object) -> str:
    """As the sheet shows it: a whole number has no point, so that an id stays the same."""
    if isinstance(cell, timedelta):  # which is how 24:00 is kept
        return "{}:{:02}:{:02}".format(*divmod(round(cell.total_seconds()) // 60, 60), round(cell.total_seconds()) % 60)
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _from_rows(header: Header, numbered: Iterable[delimited.Numbered], *, pad: bool) -> Iterator[Sheet]:
    names, width, size = header.names, len(header.names), 0
    needed = 0 if pad else max((place + 1 for place, name in enumerate(names) if name), default=0)
    layout = dict.fromkeys(map(str, range(width)), pl.String()) | {ROW: pl.Int64(), REASON: pl.String()}
    copies, ends = [list(map(folded, row)) for row in header.rows], {row[-1] for row in header.rows if row}
    rows: list[list[str | int | None]] = []
    for number, cells, reason in numbered:
        # Blank rows, and the header again where files were joined, are not data.
        text = "".join(cells)
        if not reason and (
            not text.strip() or (cells[-1].strip() in ends and [folded(c.lstrip("\ufeff")) for c in cells] in copies)
        ):
            continue
        if len(rows) * width >= SHEET_CELLS or size >= SHEET_CHARACTERS:
            yield Sheet(names, pl.DataFrame(rows, layout, orient="row"), header.units)
            rows, size = [], 0
        if len(cells) != width and not reason:
            reason = (
                Fault.SHORT_ROW if len(cells) < needed else Fault.BAD_FIELD if "".join(cells[width:]).strip() else None
            )
        rows.append(
            [*(cell or None for cell in cells[:width]), *[None] * (width - len(cells)), number, reason and str(reason)]
        )
        size += len(text)
    yield Sheet(names, pl.DataFrame(rows, layout, orient="row"), header.units)
