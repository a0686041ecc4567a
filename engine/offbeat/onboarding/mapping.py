"""Infers the [input] table from the start of a file."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import polars as pl

from offbeat.errors import UsageError
from offbeat_connectors import files
from offbeat_connectors.dialect import Dialect, folded
from offbeat_connectors.formats.documents import leaves, load
from offbeat_connectors.formats.rows import Unreadable
from offbeat_connectors.tables import is_numeric
from offbeat_connectors.times import read_times

SAMPLE_RECORDS = 5000
Columns = dict[str, pl.Series]
# Each is tried in turn, on the last part of a folded name.
TIMES = ("time", "timestamp|datetime|dateutc|charttime|ts", "date", ".*(time|date|stamp|observed|valid|utc|at).*")
ENTITIES = (
    *("entity", "(icu)?stay(id)?|encounter(id)?|hadmid|visit(id)?"),
    *(
        "(patient|subject|station|device|record)(id|name)?|mrn",
        "host|site|bed|origin|location|id|.*(station|patient|device).*",
    ),
)
VARIABLES = (
    "variable",
    "param(eter)?|metric|signal|measure(ment)?|label|element|sensor(type)?",
    "itemid|item|code|name|type|key",
)
VALUES = ("value", "valuenum|val|reading|result|observation", ".*value")
UNITS = ("unit", "units|uom|valueuom")
NOT_READINGS = r".*[_ ]id|id|usunits|interval|index|row|year|month|day|hour|minute|lat(itude)?|lon(gitude)?"
_SENML = {"bn", "bt", "bu", "bv", "bs", "bver", "n", "u", "v", "vs", "vb", "vd", "s", "t", "ut"}
_DATES = [
    mark.join(order) for mark in "/.-" for year in ("%Y", "%y") for order in (("%d", "%m", year), ("%m", "%d", year))
]
_DATES += ["%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%Y-%m-%d", "%Y/%m/%d"]
_CLOCKS = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S%.f", " %H:%M:%S %z", "")


def infer_mapping(path: Path, given: Dialect) -> dict[str, Any]:
    """Keys of [input] that differ from their defaults. `given` has what the user has already said."""
    file = files.files_in(path)[0]
    kind = files.kind_of(file)
    if implied := files.RECORDS.get(kind):
        return {"format": implied}
    with files.reading(file, given):
        if kind not in files.RECORDS:
            sheet = next(files.read_sheets(file, given), None)
            cells = dict(zip(map(str.strip, sheet.names), sheet.cells, strict=False)) if sheet else {}
            return _from_columns(file, {name: own for name, own in cells.items() if name}, given)
        objects: list[dict[str, Any]] = []
        for _, record in islice(files.read_records(file, given), SAMPLE_RECORDS):
            with suppress(Unreadable):
                objects += load(record or b" ")
    labels, keys = {label for one in objects for label in one}, {}
    if "resourceType" in labels or (labels & {"n", "bn"} and labels <= _SENML):
        return {"format": "fhir" if "resourceType" in labels else "senml"}
    batches = sorted(label for label in labels if any(_is_batch(one.get(label)) for one in objects))
    if batches:
        keys["records"] = batches[0]
        objects = [item for one in objects for item in (one[batches[0]] if _is_batch(one.get(batches[0])) else [one])]
    rows = [leaves(one) for one in objects[:SAMPLE_RECORDS]]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {
        name: pl.Series([None if row.get(name) is None else str(row[name]) for row in rows], dtype=pl.String)
        for name in names
    }
    return keys | _from_columns(file, columns, given, "fields" if "fields" in labels else None)


def _is_batch(member: Any) -> bool:
    return type(member) is list and bool(member) and all(type(item) is dict for item in member)


def _from_columns(file: Path, columns: Columns, given: Dialect, fields: str | None = None) -> dict[str, Any]:
    keys = _time_keys(file, columns, given)
    rest = {name: own for name, own in columns.items() if name not in keys["time"] and name not in ("retract", "close")}
    if fields:
        rest = {name: own for name, own in rest.items() if name.startswith("tags.")}
    texts = [name for name, own in rest.items() if not is_numeric(own) and 2 * own.n_unique() <= len(own)]
    numbers = [name for name, own in rest.items() if is_numeric(own)]
    entity = _named(rest, ENTITIES)
    if fields and len(varied := [name for name in texts if rest[name].n_unique() > 1]) == 1:
        entity = varied[0]
    numbers = [name for name in numbers if name != entity]
    value = _named(numbers, VALUES) or (numbers[0] if len(numbers) == 1 else None)
    variable = (
        None if fields or not value else _named([name for name in rest if name not in (entity, value)], VARIABLES)
    )
    # A column of words names the entity if it tells apart rows that share a time.
    shared = pl.DataFrame({name: columns[name] for name in (*keys["time"], *filter(None, [variable]))})
    for name in (name for name in texts if name != variable):
        if not entity and shared.with_columns(rest[name].alias("")).n_unique() > 1.5 * shared.n_unique():
            entity = name
    keys["entity"] = entity or "$file"
    if variable:
        keys |= {"variable": variable, "value": value, "unit": _named(rest, UNITS) or "unit"}
    else:
        ignored = [name for name in numbers if re.fullmatch(NOT_READINGS, name.lower())]
        keys |= {"fields": fields or "."} | ({"ignore": ignored} if ignored else {})
    keys["time"] = keys["time"] if len(keys["time"]) > 1 else keys["time"][0]
    return {key: setting for key, setting in keys.items() if setting != key}


def _named(names: Any, hints: tuple[str, ...]) -> str | None:
    return next((name for hint in hints for name in names if re.fullmatch(hint, folded(name.rpartition(".")[2]))), None)


def _time_keys(file: Path, columns: Columns, given: Dialect) -> dict[str, Any]:
    hinted = [name for hint in TIMES for name in columns if _named([name], (hint,))]
    date, clock = _named(columns, ("date|day",)), _named(columns, ("time|clock",))
    apart = bool(date and clock and columns[clock].cast(pl.String).str.contains(r"^\s*\d\d?:").any())
    candidates = [[str(date), str(clock)]] * apart + [[name] for name in (*hinted, *columns)]
    for names in candidates:
        if names[0] in hinted or not is_numeric(columns[names[0]]):
            parts = pl.DataFrame([columns[name].alias(name) for name in names])
            column = (
                (parts.select(pl.concat_str(pl.all(), separator=" ")) if len(names) > 1 else parts)
                .to_series()
                .drop_nulls()
            )
            if _reads(column, given):
                return {"time": names}
            if (
                column.dtype == pl.String
                and not given.time_format
                and (form := _time_format(file, names[0], column, given))
            ):
                return {"time": names, "time_format": form}
    raise UsageError(
        f"{file} has no column of times that can be read among {', '.join(columns) or 'none'}; "
        'give its form, such as --time-format "%d/%m/%Y %H:%M"'
    )


def _reads(column: pl.Series, dialect: Dialect) -> bool:
    times = read_times(column, replace(dialect, timezone="UTC"))["time"]
    return len(column) > 0 and times.null_count() <= len(column) / 10


def _time_format(file: Path, name: str, column: pl.Series, given: Dialect) -> str | None:
    """The one form that reads the most times. Day and month are never guessed."""
    column = column.unique(maintain_order=True)
    forms = ["".join(parts) for parts in product(_DATES, _CLOCKS)] if column[:20].str.contains(r"\d\d").any() else []
    read = {
        form: read_times(column, replace(given, time_format=form, timezone="UTC"))["time"]
        for form in forms
        if column[:20].str.strip_chars().str.to_datetime(form, strict=False).null_count() < len(column[:20]) / 2
    }
    best = [form for form, times in read.items() if times.null_count() == min(t.null_count() for t in read.values())]
    if not best or read[best[0]].null_count() > len(column) / 10:
        return None
    if rivals := [form for form in best if not read[form].equals(read[best[0]])]:
        raise UsageError(
            f"the dates in the column {name} of {file} could have the day or the month first; "
            f'say which, with --time-format "{best[0]}" or "{rivals[0]}"'
        )
    return best[0]
