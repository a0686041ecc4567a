"""Tables of readings, long or wide, as decoded frames."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from offbeat_connectors.columns import as_names, from_table
from offbeat_connectors.dialect import STAMP, Dialect, folded
from offbeat_connectors.formats.rows import Message, outside
from offbeat_connectors.formats.weewx import units_of
from offbeat_connectors.readings import ABSENT_TEXTS, ConnectorError, Skip
from offbeat_connectors.sheets import REASON, ROW, Sheet
from offbeat_connectors.times import could_be_hours

_PANDAS_INDEX = "Unnamed: ", "__index_level_"  # in CSV, and in Parquet
_THOUSANDS = r"^[+-]?[1-9]\d{{0,2}}({}\d{{3}})+({}\d*)?$"


def find_column(path: Path, sheet: Sheet, name: str, setting: str | None = None) -> pl.Expr | None:
    """It must be there if a `setting` is named."""
    places = [place for place, own in enumerate(sheet.names) if folded(own) == folded(name)] if name else []
    if len(places) > 1:
        raise ConnectorError(f"{path} has two columns named {name}")
    if setting is not None and not places:
        advice = f"; set {setting}, or let `offbeat init` find it" if setting else ""
        raise ConnectorError(f"{path} has no column named {name}{advice}")
    return pl.nth(places[0]) if places else None


class Table:
    """One file's sheets, in order."""

    def __init__(self, path: Path, name: str, dialect: Dialect) -> None:
        """`name` is what "$file" stands for."""
        self._name = name
        self._path, self._dialect, self._decimal = path, dialect, dialect.decimal

    @property
    def wanted(self) -> Sequence[str]:
        dialect = self._dialect
        return dialect.entity or "entity", *(dialect.time or ("time",)), dialect.variable, dialect.value

    def decode(self, sheet: Sheet) -> pl.DataFrame:
        """DECODED, with `row`."""
        path, dialect, (source, *times, _, _) = self._path, self._dialect, self.wanted
        if STAMP in times:
            raise ConnectorError(f"{path} has no arrival times; set input.time to its column of times")
        named = outside(source, Message(None, self._name))
        entity = (
            pl.lit(named, pl.String) if source.startswith("$") else find_column(path, sheet, source, "input.entity")
        )
        parts = [part for name in times if (part := find_column(path, sheet, name, "input.time")) is not None]
        keys = {"entity": entity, "time": parts[0] if len(parts) == 1 else pl.concat_str(parts, separator=" ")}
        keys |= {"row": pl.col(ROW), "reason": pl.col(REASON)}
        variable, value = (find_column(path, sheet, name) for name in (dialect.variable, dialect.value))
        long = not dialect.fields and (variable is not None or value is not None)
        table = self._long(sheet, keys) if long else self._wide(sheet, keys)
        if not (dialect.time_format or dialect.epoch) and could_be_hours(table["time"]):
            raise ConnectorError(
                f'{path} has times that could be hours or epochs; set input.time_format = "%Y%m%d%H", or input.epoch'
            )
        if dialect.prefix:
            raise ConnectorError(f"input.prefix does not apply to {path}, which is a table")
        table = table.with_columns(as_names(table["variable"]))
        ignored = [name for name in table["variable"].drop_nulls().unique() if dialect.ignores(name)]
        skip = pl.when(pl.col("variable").is_in(ignored)).then(pl.lit(str(Skip.IGNORED)))
        return from_table(table.with_columns(pl.col("reason").fill_null(skip)), dialect).with_columns(table["row"])

    def _long(self, sheet: Sheet, keys: dict[str, pl.Expr | None]) -> pl.DataFrame:
        dialect = self._dialect
        keys |= {
            name: find_column(self._path, sheet, getattr(dialect, name), f"input.{name}")
            for name in ("variable", "value")
        }
        optional = {"unit": dialect.unit, "retract": "retract", "close": "close"}
        keys |= {name: find_column(self._path, sheet, own) for name, own in optional.items()}
        table = sheet.cells.select(column.alias(name) for name, column in keys.items() if column is not None)
        return table.with_columns(value=self._numbers(table["value"], table["row"]))

    def _wide(self, sheet: Sheet, keys: dict[str, pl.Expr | None]) -> pl.DataFrame:
        dialect, parts = self._dialect, list[pl.DataFrame]()
        unit, system = (find_column(self._path, sheet, name) for name in (dialect.unit, "usUnits"))
        notes = {"unit": pl.lit(None) if unit is None else unit, "system": pl.lit(None) if system is None else system}
        head = sheet.cells.select(**keys, **{name: note.cast(pl.String) for name, note in notes.items()})
        taken = {"", *map(folded, (*self.wanted[:-2], dialect.unit))}
        names = sheet.names[: len(sheet.names) - sheet.from_folders]
        for name, column in zip(map(str.strip, names), sheet.cells, strict=False):
            if folded(name) in taken or name.startswith(_PANDAS_INDEX) or dialect.ignores(name):
                continue
            find_column(self._path, sheet, name)
            # A bad row shows in one of its cells.
            own = column.is_not_null() | (head["reason"].is_not_null() & (not parts))
            part, column = head.filter(own).with_columns(variable=pl.lit(name)), column.filter(own)
            text = pl.repeat("?", len(column), eager=True) if column.dtype.is_nested() else column.cast(pl.String)
            if not is_numeric(column) and not dialect.knows(name):
                if not dialect.fields:
                    raise self._unclear(f"its column {name} is not numbers")
                words = ~_looks_numeric(text).fill_null(True)
                part = part.with_columns(reason=pl.when(words).then(pl.lit(str(Skip.NO_READING))).otherwise("reason"))
                text = text.set(words, None)
            units = {system: units_of(system).get(name) for system in head["system"].drop_nulls().unique()}
            implied = pl.col("system").replace_strict(units, default=None, return_dtype=pl.String)
            parts.append(
                part.with_columns(value=self._numbers(text, part["row"]), unit=implied.fill_null(pl.col("unit")))
            )
        if not parts:
            raise self._unclear("it has no other columns")
        if not dialect.fields and 2 * head.select("entity", "time").is_duplicated().sum() > len(head):
            raise self._unclear("most of its times are repeated")
        return pl.concat(parts).sort("row", maintain_order=True)

    def _unclear(self, cause: str) -> ConnectorError:
        return ConnectorError(
            f"{self._path} has no column named {self._dialect.variable} or {self._dialect.value}, and {cause}; set "
            'input.variable and input.value, or input.fields = "." if each column of numbers is a variable'
        )

    def _numbers(self, column: pl.Series, rows: pl.Series) -> pl.Series:
        """Text that a plain cast reads rightly."""
        if column.dtype != pl.String:
            return column
        text = _tidy(column)
        commas = text.str.contains(r"^[+-]?[\d.]*\d,\d[\d,.]*([eE][+-]?\d+)?$")
        points = text.str.contains(r"\d\.\d").any()
        if not self._dialect.decimal:
            # "1,5" can only be a decimal comma. "1,234" could be either, and so could any mix of commas and points.
            if (
                commas.any()
                and not self._decimal
                and not text.filter(commas).str.contains(_THOUSANDS.format(",", "x")).all()
            ):
                self._decimal = ","
            if (commas.any() and self._decimal != ",") or (points and self._decimal == ","):
                odd = commas if commas.any() else text.str.contains(r"\d\.\d")
                raise ConnectorError(
                    f"{self._path}: row {rows.filter(odd)[0]} has a number in which a comma or a point could mark "
                    'decimals or thousands; set input.decimal to "," or "."'
                )
            self._decimal = "." if points else self._decimal
        grouping, decimal = (r"\.", ",") if self._decimal == "," else (",", r"\.")
        grouped = text.str.contains(_THOUSANDS.format(grouping, decimal))
        text = text.str.replace_all(grouping, "").zip_with(grouped, text)
        return text.str.replace(",", ".") if self._decimal == "," else text


def is_numeric(column: pl.Series) -> bool:
    """Whether most of what is in it looks like numbers."""
    if column.dtype != pl.String:
        return column.dtype.is_numeric() or column.dtype == pl.Null
    text = column.drop_nulls()
    text = text.filter(~text.str.strip_chars().str.to_lowercase().is_in([*ABSENT_TEXTS, "nan"]))
    return 2 * _looks_numeric(text).sum() >= len(text)


def _looks_numeric(text: pl.Series) -> pl.Series:
    return _tidy(text).str.contains(r"^[+-]?[\d.,]*\d\.?([eE][+-]?\d+)?$")


def _tidy(column: pl.Series) -> pl.Series:
    """Spreadsheets also export a true minus sign, and several kinds of space between thousands."""
    text = column.str.normalize("NFKC").str.strip_chars().str.replace("\N{MINUS SIGN}", "-")
    return text.str.replace_all(" ", "").zip_with(text.str.contains(r"^[+-]?\d{1,3}( \d{3})+([.,]\d*)?$"), text)
