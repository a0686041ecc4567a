"""Tables of readings, long or wide, as decoded frames."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from offbeat_connectors.cells import looks_numeric, read_cells
from offbeat_connectors.columns import as_names, from_table
from offbeat_connectors.dialect import SHEET, STAMP, Dialect, folded, without_zone
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.files.numbers import Numbers
from offbeat_connectors.files.sheets import REASON, ROW, Sheet
from offbeat_connectors.formats.rows import Message, outside
from offbeat_connectors.formats.stations import rain_names, unit_fields, units_of
from offbeat_connectors.readings import OR, Fault, Skip
from offbeat_connectors.times import could_be_hours

PANDAS_INDEX = "Unnamed: ", "__index_level_"  # in CSV, and in Parquet


def find_place(
    path: Path, sheet: Sheet, name: str, setting: str | None = None, wanted: Sequence[str] = ()
) -> int | None:
    """It must be there if a `setting` is named. Case counts only between `wanted` names, such as MM and mm."""
    others = set(wanted) - {name}
    places = [at for at, own in enumerate(sheet.names) if name and folded(own) == folded(name) and own not in others]
    if not places and setting == "input.time":  # a logger's heading changes with daylight saving
        places = [at for at, own in enumerate(sheet.names) if folded(without_zone(own)) == folded(without_zone(name))]
    if len(places) > 1:
        raise ConnectorError(
            f"{path} has two columns named {name}; if names take several lines, set input.header_line and "
            "input.header_lines, or else give them in input.columns"
        )
    if setting is not None and not places:
        advice = f"; set {setting}, or let `offbeat init` find it, or pick a source with --source" if setting else ""
        raise ConnectorError(f"{path} has no column named {name}{advice}")
    return places[0] if places else None


def is_numeric(column: pl.Series, name: str, dialect: Dialect) -> bool:
    """Whether most of what is in it looks like readings."""
    if column.dtype != pl.String:
        return column.dtype.is_numeric() or column.dtype == pl.Null
    return _mostly_numbers(_cells(column, name, dialect)["text"])


def _mostly_numbers(text: pl.Series) -> bool:
    return 2 * looks_numeric(text).sum() >= text.count()


def _cells(column: pl.Series, variable: str | pl.Series, dialect: Dialect) -> pl.DataFrame:
    if not dialect.cell and column.cast(pl.Float64, strict=False).null_count() == column.null_count():
        return pl.DataFrame({"text": column}).with_columns(unit=pl.lit(None, pl.String))
    names = pl.repeat(variable, len(column), eager=True) if isinstance(variable, str) else variable
    return read_cells(column, names, dialect)


class Table:
    """One file's sheets, in order."""

    def __init__(self, path: Path, name: str | pl.Series, dialect: Dialect) -> None:
        """`name` is what "$file" stands for, in every row or in each."""
        self._path, self._name, self._dialect, self._numbers = path, name, dialect, Numbers(path, dialect)
        self._entities, self._times = dialect.entities or ("entity",), dialect.time or ("time",)
        self.wanted = (*self._entities, *self._times, dialect.variable, dialect.value)

    def decode(self, sheet: Sheet) -> pl.DataFrame:
        """DECODED, with `row`."""
        path, dialect = self._path, self._dialect
        if STAMP in self._times:
            raise ConnectorError(f"{path} has no arrival times; set input.time to its column of times")
        if dialect.prefix:
            raise ConnectorError(f"input.prefix does not apply to {path}, which is a table")
        entity = self._entity(sheet)
        times = [at for name in self._times if (at := self._place(sheet, name, "input.time")) is not None]
        time = (
            pl.nth(times[0])
            if len(times) == 1
            else pl.concat_str(pl.nth(times).cast(pl.String).str.strip_chars(), separator=" ")
        )
        known_at = self._column(sheet, dialect.known_at, None if dialect.known_at == "known_at" else "input.known_at")
        head = sheet.cells.select(entity=entity, time=time, row=ROW, reason=REASON, known_at=known_at)
        narrow = any(self._place(sheet, name) is not None for name in (dialect.variable, dialect.value))
        table = self._long(sheet, head) if narrow and not dialect.fields else self._wide(sheet, head, times)
        if not (dialect.time_format or dialect.epoch) and could_be_hours(table["time"]):
            raise ConnectorError(
                f'{path} has times that could be hours or epochs; set input.time_format = "%Y%m%d%H", or input.epoch'
            )
        ignored = [name for name in table["variable"].drop_nulls().unique() if dialect.ignores(name)]
        skip = pl.when(pl.col("variable").is_in(ignored)).then(pl.lit(str(Skip.IGNORED)))
        rest = replace(dialect, time=tuple(sheet.names[at] for at in times), cell={})  # patterns have been applied
        return from_table(table.with_columns(pl.col("reason").fill_null(skip)), rest).with_columns(table["row"])

    def _place(self, sheet: Sheet, name: str, setting: str | None = None) -> int | None:
        return find_place(self._path, sheet, name, setting, self.wanted)

    def _column(self, sheet: Sheet, name: str, setting: str | None = None) -> pl.Series:
        """All null if there is none."""
        place = self._place(sheet, name, setting)
        return sheet.cells[REASON].clear(len(sheet.cells)) if place is None else sheet.cells.to_series(place)

    def _entity(self, sheet: Sheet) -> pl.Expr:
        parts = [
            pl.lit(sheet.title if source == SHEET else self._from_name(source), pl.String)
            if source.startswith("$")
            else pl.lit(as_names(self._column(sheet, source, "input.entity")))
            for source in self._entities
        ]
        if len(parts) == 1:
            return parts[0]
        name = pl.concat_str([part.str.strip_chars().fill_null("") for part in parts], separator="/")
        return pl.when(name != "/" * (len(parts) - 1)).then(name)

    def _from_name(self, source: str) -> str | pl.Series | None:
        if isinstance(self._name, str):
            return outside(source, Message(None, self._name))
        parts = {name: outside(source, Message(None, name)) for name in self._name.unique()}
        return self._name.replace_strict(parts, return_dtype=pl.String)

    def _long(self, sheet: Sheet, head: pl.DataFrame) -> pl.DataFrame:
        dialect = self._dialect
        variable = as_names(self._column(sheet, dialect.variable, "input.variable"))
        value, unit = (
            self._column(sheet, dialect.value, "input.value"),
            self._column(sheet, dialect.unit).cast(pl.String),
        )
        if value.dtype == pl.String:
            cells = _cells(value, variable, dialect)
            value, unit = self._numbers.plain(cells["text"], head["row"]), cells["unit"].fill_null(unit)
        # With no numbers to its right, nothing can have slid into the value's place.
        right = sheet.cells.get_columns()[
            (self._place(sheet, dialect.value) or 0) + 1 : len(sheet.names) - sheet.from_folders
        ]
        if not any(column.count() and is_numeric(column, "", dialect) for column in right):
            head = head.with_columns(pl.col("reason").replace(str(Fault.SHORT_ROW), None))
        flags = {name: self._column(sheet, name) for name in ("retract", "close", "reopen", "merge_into")}
        flags["merge_into"] = as_names(flags["merge_into"])
        return head.with_columns(variable=variable, value=value, unit=unit, **flags)

    def _wide(self, sheet: Sheet, head: pl.DataFrame, times: list[int]) -> pl.DataFrame:
        dialect, parts, bad = self._dialect, list[pl.DataFrame](), head["reason"].is_not_null()
        names = [name.strip() for name in sheet.names[: len(sheet.names) - sheet.from_folders]]
        stating, rain = unit_fields(tuple(names), tuple(names)), rain_names(names, dialect)
        stating = {name: field for name, field in stating.items() if self._has_words(sheet, field)}
        taken = {"", *map(folded, (*self._entities, dialect.unit, dialect.known_at, *stating.values()))}
        for place, (name, column) in enumerate(zip(names, sheet.cells, strict=False)):
            if place in times or folded(name) in taken or name.startswith(PANDAS_INDEX) or dialect.ignores(name):
                continue
            self._place(sheet, name)
            variable, implied = rain.get(name, (name, None))
            own = column.is_not_null() & ~bad
            unit = self._units(sheet, place, stating.get(name), implied)
            part = head.with_columns(variable=pl.lit(variable), unit=unit).filter(own)
            parts.append(self._with_values(part, column.filter(own), name))
        if not parts:
            raise self._unclear("it has no other columns")
        if not dialect.fields and 2 * head.filter(~bad).drop("row").is_duplicated().sum() > len(head):
            raise self._unclear("most of its times are repeated")
        return pl.concat([*parts, head.filter(bad)], how="diagonal").sort("row", maintain_order=True)

    def _has_words(self, sheet: Sheet, field: str) -> bool:
        """A column such as insulin_units holds readings, and no unit."""
        return bool(self._column(sheet, field).cast(pl.String).str.contains(r"^\s*[^\d\s.+-]").any()) and not (
            self._column(sheet, field).cast(pl.Float64, strict=False).count()
        )

    def _units(self, sheet: Sheet, place: int, field: str | None, implied: str | None) -> pl.Expr:
        name, system = sheet.names[place].strip(), self._column(sheet, "usUnits").cast(pl.String)
        by_system = {own: units_of(own).get(name) for own in system.drop_nulls().unique()}
        under_name = sheet.units[place] if place < len(sheet.units) else ""
        return pl.coalesce(
            pl.lit(implied, pl.String),
            pl.lit(self._column(sheet, field or "").cast(pl.String)),
            pl.lit(system.replace_strict(by_system, default=None, return_dtype=pl.String)),
            pl.lit(self._column(sheet, self._dialect.unit).cast(pl.String)),
            pl.lit(under_name + OR if under_name else None, pl.String),
        )

    def _with_values(self, part: pl.DataFrame, column: pl.Series, name: str) -> pl.DataFrame:
        dialect = self._dialect
        cells = _cells(
            pl.repeat("?!", len(column), eager=True) if column.dtype.is_nested() else column.cast(pl.String),
            name,
            dialect,
        )
        text = cells["text"]
        if not (column.dtype.is_numeric() or _mostly_numbers(text) or dialect.knows(name)):
            if not dialect.fields:
                raise self._unclear(f"its column {name} is not numbers")
            words = ~looks_numeric(text).fill_null(False)
            part = part.with_columns(reason=pl.when(words).then(pl.lit(str(Skip.NO_READING))))
            text = text.set(words, None)
        return part.with_columns(
            value=self._numbers.plain(text, part["row"], name), unit=cells["unit"].fill_null(part["unit"])
        )

    def _unclear(self, cause: str) -> ConnectorError:
        return ConnectorError(
            f"{self._path} has no column named {self._dialect.variable} or {self._dialect.value}, and {cause}; set "
            'input.variable and input.value, or input.fields = "." if each column of numbers is a variable'
        )
