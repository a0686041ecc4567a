"""Runs of small tables with the same first line, decoded as one, since a table's cost is mostly fixed.

The result must be that of reading each alone. So a run is given up if it has anything that is judged by a whole file.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
import polars as pl

from offbeat_connectors.dialect import Dialect, folded
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files.opening import DELIMITED, explained, name_of, read_lines
from offbeat_connectors.files.sheets import REASON, ROW, from_lines, with_folders
from offbeat_connectors.files.tables import Table
from offbeat_connectors.readings import Fault, Skip
from offbeat_connectors.times import HOURS

RUN_FILES, FILE_BYTES = 128, 2**15
_IRREGULAR = [*map(str, Fault), str(Skip.NO_READING)]


def runs_of(files: Sequence[Path]) -> Iterator[list[Path]]:
    def folder(file: Path) -> Path:
        small = file.suffix.lower() in DELIMITED and file.is_file() and file.stat().st_size <= FILE_BYTES
        return file.parent if small else file

    for _, alike in groupby(files, folder):
        while run := list(islice(alike, RUN_FILES)):
            yield run


def decode_together(files: Sequence[Path], given: Path, dialect: Dialect) -> pl.DataFrame | None:
    """DECODED, with `row` and `file`. None if they must be read one by one."""
    try:
        with explained(files[0], dialect):
            return _decode(files, given, dialect)
    except ConnectorError:
        return None


def _decode(files: Sequence[Path], given: Path, dialect: Dialect) -> pl.DataFrame | None:
    texts = [list(read_lines(file, dialect, FILE_BYTES)) for file in files]
    if any(len(lines) < 2 or lines[0] != texts[0][0] for lines in texts):
        return None
    body, counts = [line for lines in texts for line in lines[1:]], np.array([len(lines) - 1 for lines in texts])
    if not (dialect.time_format or dialect.epoch) and re.search(rf"\b{HOURS}\b", "\n".join(body)):
        return None
    owner = np.arange(len(files)).repeat(counts)
    table = Table(files[0], pl.Series([name_of(file, given) for file in files]).gather(owner), dialect)
    sheet, *more = from_lines(files[0], chain(texts[0][:1], body), dialect, table.wanted)
    commas = pl.any_horizontal(pl.exclude(ROW, REASON).str.contains(",", literal=True).any())
    if more or len(sheet.cells) != len(body) or (not dialect.decimal and sheet.cells.select(commas).item()):
        return None
    decoded = table.decode(with_folders(sheet, files[0]))
    names, line = decoded["variable"].drop_nulls().unique(), decoded[ROW].to_numpy() - 2
    decoded = decoded.with_columns(
        row=line - (counts.cumsum() - counts)[owner[line]] + 2, file=pl.Series(map(str, files)).gather(owner[line])
    )
    repeats = decoded.group_by("file").agg(share=pl.struct("entity", "time", "variable").is_duplicated().mean())
    irregular = decoded[REASON].is_in(_IRREGULAR).any() or (repeats["share"] > 0.25).any()
    return None if irregular or len(set(map(folded, names))) < len(names) else decoded
