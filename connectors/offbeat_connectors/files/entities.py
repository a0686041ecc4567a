"""The entity table: one row for each entity, with its place, its label and other constants."""

from collections.abc import Collection
from pathlib import Path

import polars as pl

from offbeat_connectors.cells import looks_numeric, read_cells
from offbeat_connectors.columns import as_names, tidy_names
from offbeat_connectors.dialect import Dialect, folded
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files.numbers import Numbers
from offbeat_connectors.files.opening import explained
from offbeat_connectors.files.sheets import REASON, ROW, Sheet, read_sheets
from offbeat_connectors.files.tables import PANDAS_INDEX
from offbeat_connectors.readings import ADVICE

MAX_COLUMNS, MAX_TEXT_BYTES = 64, 256
TEXTS, COORDINATES = ("entity", "label", "ward", "bed", "ahead_from"), {"latitude": (-90, 90), "longitude": (-180, 360)}
_SPELLINGS = {folded(name): name for name in (*TEXTS, *COORDINATES, "elevation")}
_SPELLINGS |= {"lat": "latitude", "lon": "longitude", "long": "longitude", "lng": "longitude", "name": "label"}
THRESHOLD = "alerts."  # and a rule's name, for a column of its thresholds


def read_entities(path: Path, dialect: Dialect, most: int, rules: Collection[str] = ()) -> pl.DataFrame:
    """`entity`, then columns of text or of numbers. A fault refuses it whole, since a row left out would go unseen."""
    dialect, parts = (
        Dialect(encoding=dialect.encoding, decimal=dialect.decimal, header_lines=1, wordy=True),
        list[pl.DataFrame](),
    )
    numbers = Numbers(path, dialect)
    with explained(path, dialect):
        for sheet in read_sheets(path, dialect, ("entity",)):
            parts.append(_named(path, sheet, rules))
            if sum(map(len, parts)) > most:
                raise ConnectorError(f"{path} has more rows than limits.entities, which is {most:,}")
        table = pl.concat(parts, how="diagonal") if parts else pl.DataFrame(schema={"entity": pl.String, ROW: pl.Int64})
        rows, columns = table[ROW], table.drop(ROW)
        table = pl.DataFrame([_typed(path, column, rows, numbers, dialect) for column in columns])
    _refuse_where(path, rows, table["entity"].is_null(), "has no entity")
    _refuse_where(
        path,
        rows,
        table.select(pl.struct(pl.all()).is_first_distinct() & ~pl.col("entity").is_first_distinct()).to_series(),
        "lists an entity again, with other values",
    )
    for name in (name for name in table.columns if name.startswith(THRESHOLD)):
        if name.removeprefix(THRESHOLD) not in rules:
            raise ConnectorError(f"{path} has a column {name}, and the settings have no such rule")
    if len(COORDINATES.keys() & table.columns) == 1:
        raise ConnectorError(f"{path} needs both latitude and longitude, or neither")
    if "latitude" in table.columns:
        halved = table["latitude"].is_null() != table["longitude"].is_null()
        _refuse_where(path, rows, halved, "has only one of latitude and longitude")
        for name, (low, high) in COORDINATES.items():
            _refuse_where(
                path, rows, ~table[name].is_between(low, high), f"has a {name} outside {low} to {high} degrees"
            )
    return table.unique("entity", keep="first", maintain_order=True)


def _named(path: Path, sheet: Sheet, rules: Collection[str]) -> pl.DataFrame:
    cells, columns = sheet.cells, dict[str, pl.Series]()
    if len(bad := cells.drop_nulls(REASON)):
        raise ConnectorError(f"{path}: row {bad[ROW][0]} {ADVICE[bad[REASON][0]].partition(';')[0]}")
    given = set(map(folded, sheet.names))
    for name, column in zip(map(str.strip, sheet.names), cells, strict=False):
        usual = _SPELLINGS.get(folded(name), name)
        if name.lower().startswith(THRESHOLD):
            rule = name[len(THRESHOLD) :]
            name = usual = THRESHOLD + next((own for own in rules if folded(own) == folded(rule)), rule)
        name = name if folded(usual) != folded(name) and folded(usual) in given else usual
        if name in columns or column.dtype.is_nested():
            raise ConnectorError(f"{path} has two columns named {name}, or one that holds lists")
        if name and name != ROW and not name.startswith(PANDAS_INDEX):
            columns[name] = as_names(column)
    if "entity" not in columns:
        raise ConnectorError(f"{path} has no column named entity, which an entity table needs")
    if len(columns) > MAX_COLUMNS:
        raise ConnectorError(f"{path} has more than {MAX_COLUMNS} columns")
    return pl.DataFrame({"entity": columns["entity"]} | columns | {ROW: cells[ROW]})


def _typed(path: Path, column: pl.Series, rows: pl.Series, numbers: Numbers, dialect: Dialect) -> pl.Series:
    name, text = column.name, tidy_names(column).str.strip_chars().replace("", None)
    _refuse_where(path, rows, text.str.len_bytes() > MAX_TEXT_BYTES, f"has a {name} of over {MAX_TEXT_BYTES} bytes")
    if name in TEXTS:
        return text
    cells = read_cells(text, pl.repeat(name, len(text), eager=True), dialect)["text"]
    if (
        name not in _SPELLINGS.values()
        and not name.startswith(THRESHOLD)
        and 2 * looks_numeric(cells).sum() <= cells.count()
    ):
        return text
    # A degree has no thousands, so "52,465" can only be a decimal comma.
    plain = cells.str.replace(",", ".") if name in COORDINATES else numbers.plain(cells, rows, name)
    value = plain.cast(pl.Float64, strict=False).alias(name)
    wrong = (value.is_null() & cells.is_not_null()) | (value.abs() > 1e30) & value.is_not_nan()
    if name in COORDINATES:  # which "4.5 W" would give the wrong sign
        wrong |= value.is_not_null() & text.str.replace(r"\dE[+-]?\d", "").str.contains(r"[NSEW]")
    _refuse_where(path, rows, wrong, f"has something other than a plain number under {name}")
    return value.fill_nan(None)


def _refuse_where(path: Path, rows: pl.Series, wrong: pl.Series, fault: str) -> None:
    if wrong.any():
        raise ConnectorError(f"{path}: row {rows.filter(wrong)[0]} {fault}")
