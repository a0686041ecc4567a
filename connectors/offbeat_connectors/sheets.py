"""Delimited text and Parquet, a bounded number of cells at a time."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from offbeat_connectors.dialect import folded
from offbeat_connectors.readings import ConnectorError, Fault

HEADER_SEARCH_LINES = 20
SHEET_CELLS = 1_000_000
ROW, REASON = "row", "reason"
NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Sheet:
    names: list[str]  # which may repeat, or be empty
    cells: pl.DataFrame  # one column per name, then ROW (counted from 1) and REASON
    from_folders: int = 0  # how many of the last names are not in the file itself


def with_folders(sheet: Sheet, path: Path) -> Sheet:
    """Spark and pandas take a column that they partition by out of the files, and name folders such as station=007."""
    pairs = (folder.name.split("=", 1) for folder in takewhile(lambda folder: "=" in folder.name, path.parents))
    own = set(map(folded, sheet.names))
    extra = {unquote(name): unquote(text) for name, text in pairs if folded(unquote(name)) not in own}
    columns = [
        pl.lit(None if text == NULL_FOLDER else text, pl.String).alias(str(place))
        for place, text in enumerate(extra.values(), len(sheet.names))
    ]
    return Sheet([*sheet.names, *extra], sheet.cells.select(pl.exclude(ROW, REASON), *columns, ROW, REASON), len(extra))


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


def from_text(path: Path, lines: Iterable[str], wanted: Sequence[str]) -> Iterator[Sheet]:
    """The header is the line, near the top, with the most `wanted` names, or words; it also shows the separator."""
    top, keys = list(islice(lines, HEADER_SEARCH_LINES)) or [""], set(map(folded, wanted))
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(top)
        for separator in ",;\t|"
    ]

    def likeness(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
        words = {folded(name) for name in candidate[2] if name.strip()[:1].isalpha()}
        return len(words & keys), len(words)

    header, separator, names = max(candidates, key=likeness)
    reader = csv.reader(chain(top[header + 1 :], lines), delimiter=separator, skipinitialspace=True, strict=True)
    width, number, again = len(names), header + 1, list(map(folded, names))
    layout = dict.fromkeys(map(str, range(width)), pl.String()) | {ROW: pl.Int64(), REASON: pl.String()}
    rows: list[list[str | int | None]] = []
    try:
        for cells in reader:
            number = header + 1 + reader.line_num
            # Blank rows, and the header again where files were joined, are not data.
            if not "".join(cells).strip() or (
                cells[-1] == names[-1] and [folded(c.lstrip("\ufeff")) for c in cells] == again
            ):
                continue
            if len(rows) * width >= SHEET_CELLS:
                yield Sheet(names, pl.DataFrame(rows, layout, orient="row"))
                rows = []
            reason = str(Fault.BAD_FIELD) if len(cells) > width and "".join(cells[width:]).strip() else None
            rows.append([*(cell or None for cell in cells[:width]), *[None] * (width - len(cells)), number, reason])
    except csv.Error:
        raise ConnectorError(f"{path} has a misplaced quotation mark after row {number}") from None
    yield Sheet(names, pl.DataFrame(rows, layout, orient="row"))
