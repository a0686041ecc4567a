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
from offbeat_connectors.times import by_format, could_be_hours, read_times

SAMPLE_RECORDS = 5000
Columns = dict[str, pl.Series]
# Each is tried in turn, on the last part of a folded name.
TIMES = ("time", "timestamp|datetime|dateutc|charttime|ts", "date", ".*(time|dat[eu]|stamp|observed|valid|utc).*|.*at")
ENTITIES = (
    *("entity", "(icu)?stay(id)?", "encounter(id)?|hadmid|visit(id)?", "(patient|subject|stations?|device)(id|name)?"),
    "recordid|mrn|stn|host|site|bed|origin|location|id|.*(station|patient|device)(?!type).*",
)
VARIABLES = (
    "variable",
    "param(eter)?|metric|signal|measure(ment)?|label|element|sensor(type)?",
    "itemid|item|code|name|type|key",
)
VALUES = ("value", "valuenum|val|reading|result|observation", ".*value")
UNITS = ("unit", "units|uom|valueuom")
NOT_READINGS = r".*[_ ]id|id|interval|index|record|row|year|month|day|hour|minute|lat(itude)?|lon(gitude)?"
_SENML = {"bn", "bt", "bu", "bv", "bs", "bver", "n", "u", "v", "vs", "vb", "vd", "s", "t", "ut"}
_DATES = [
    mark.join(order) for mark in "/.-" for year in ("%Y", "%y") for order in (("%d", "%m", year), ("%m", "%d", year))
]
_DATES += ["%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%Y-%m-%d", "%Y/%m/%d", "%Y%m%d"]
_CLOCKS = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S%.f", " %H:%M:%S %z", " %H%M", " %H", "")


def infer_mapping(path: Path, given: Dialect) -> dict[str, Any]:
    """Keys of [input] that differ from their defaults. `given` has what the user has already said."""
    file = files.files_in(path)[0]
    kind = files.kind_of(file)
    if implied := files.RECORDS.get(kind):
        return {"format": implied}
    with files.reading(file, given):
        if kind not in files.RECORDS:
            sheet = next(files.read_sheets(file, given, ("time", "timestamp", "datetime", "date")), None)
            cells = dict(zip(map(str.strip, sheet.names), sheet.cells, strict=False)) if sheet else {}
            return _from_columns(file, {name: own for name, own in cells.items() if name}, given)
        objects: list[dict[str, Any]] = []
        for _, record in islice(files.read_records(file, given), SAMPLE_RECORDS):
            with suppress(Unreadable):
                objects += [one for one in load(record or b" ") if leaves(one)]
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
    if not (fields or variable) and _named(numbers, VALUES):
        apart = pl.DataFrame({name: columns[name] for name in (*keys["time"], *filter(None, [entity]))})
        words = [name for name in texts if name not in (entity, _named(rest, UNITS))]
        variable = max(words, key=lambda name: apart.with_columns(rest[name].alias("")).n_unique(), default=None)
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
    """The likeliest by name, among those that tell most rows apart: a date of birth does not."""
    hinted = [name for hint in TIMES for name in columns if _named([name], (hint,))]
    date, clock = _named(columns, ("date|day",)), _named(columns, ("time|clock|hour",))
    others = [name for name in columns if not is_numeric(columns[name])]
    candidates = [[date, clock]] if date and clock else []
    candidates += [[name] for name in dict.fromkeys([*hinted, *others])]
    joined = [
        pl.select(pl.concat_str([columns[name] for name in names], separator=" ")).to_series()
        if len(names) > 1
        else columns[names[0]]
        for names in candidates
    ]
    found: list[tuple[int, dict[str, Any]]] = []
    for names, column in zip(candidates, (column.drop_nulls() for column in joined), strict=True):
        if column.dtype.is_nested() or (found and 2 * found[-1][0] >= column.n_unique()):
            continue
        if could_be_hours(column) and not given.time_format:
            found.append((column.n_unique(), {"time": names, "time_format": "%Y%m%d%H"}))
        elif _reads(column, given):
            found.append((column.n_unique(), {"time": names}))
        elif not given.time_format and (form := _time_format(file, names[0], column.cast(pl.String), given)):
            found.append((column.n_unique(), {"time": names, "time_format": form}))
    if found:
        return found[-1][1]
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
        if pl.select(by_format(pl.lit(column[:20]).str.strip_chars(), form)).to_series().null_count()
        < len(column[:20]) / 2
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
