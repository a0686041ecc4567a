"""Finds the columns that hold a sample's times, and their form."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import polars as pl

from offbeat.base.errors import UsageError
from offbeat.cli.onboarding.names import TIMES, named
from offbeat.cli.onboarding.samples import Columns, Sample
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.files.tables import is_numeric
from offbeat_connectors.times import by_format, could_be_hours, read_times

_DATES = [
    mark.join(order) for mark in "/.-" for year in ("%Y", "%y") for order in (("%d", "%m", year), ("%m", "%d", year))
]
_DATES += ["%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%Y-%m-%d", "%Y/%m/%d", "%Y%m%d"]
_CLOCKS = (" %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S%.f", " %H:%M:%S %z", " %H%M", " %H", "")
# A time in several columns. MM and mm are told apart by their order.
_PARTS = {
    "yy|yyyy|year|yr": "%Y",
    "mm|mo|month": "%m",
    "dd|dy|day": "%d",
    "hh|hr|hour": "%H",
    "mm|mi|mn|min|minute": "%M",
}


def time_keys(sample: Sample, given: Dialect) -> dict[str, Any]:
    """The likeliest by name, among those that tell most rows apart: a date of birth does not."""
    file, columns = sample.file, sample.columns
    if given.time and not columns.keys() >= set(given.time):
        return {"time": list(given.time)}  # such as a position in an array, which only reading it can try
    found: list[tuple[int, dict[str, Any]]] = []
    for names, form in [(list(given.time), None)] if given.time else _candidates(columns, given):
        parts = [columns[name].cast(pl.String).str.strip_chars() for name in names] if len(names) > 1 else []
        column = (
            pl.select(pl.concat_str(parts, separator=" ")).to_series() if parts else columns[names[0]]
        ).drop_nulls()
        if column.dtype.is_nested() or (found and 2 * found[-1][0] >= column.n_unique()):
            continue
        if could_be_hours(column) and not (given.time_format or given.epoch):
            found.append((column.n_unique(), {"time": names, "time_format": "%Y%m%d%H"}))
        elif _reads(column, given):
            found.append((column.n_unique(), {"time": names}))
        elif given.time_format:
            continue
        elif (
            form := form
            if form and _reads(column, replace(given, time_format=form))
            else _time_format(file, names[0], column.cast(pl.String), given)
        ):
            found.append((column.n_unique(), {"time": names, "time_format": form}))
    if found:
        return found[-1][1]
    advice = 'give its form, such as --time-format "%d/%m/%Y %H:%M"'
    serials = (
        own.cast(pl.Float64, strict=False)
        for name, own in columns.items()
        if named([name], TIMES) and not own.dtype.is_nested() and not own.dtype.is_temporal()
    )
    if any(days.count() and days.is_between(30_000, 60_000).all() for days in serials):
        advice += "; or --epoch excel, if they are a spreadsheet's serial dates"
    elif offset := (given.time or [named(columns, (".*(offset|elapsed|minutes|hours|seconds).*",))])[0]:
        advice += f"; or, if it counts from some start, its unit, as in --time {offset} --epoch m (or s, h or d)"
    elif sample.arrays:
        advice = (
            f"the numbers in {sample.arrays[0]} have no names, so give positions, as in --time {sample.arrays[0]}.0"
        )
    raise UsageError(f"{file} has no column of times that can be read among {', '.join(columns) or 'none'}; {advice}")


def _candidates(columns: Columns, given: Dialect) -> Iterator[tuple[list[str], str | None]]:
    """Each with its form, where the names give that."""
    date, clock = named(columns, ("date|day|yyyymmdd",)), named(columns, ("time|clock|hour|hh|hhmm",))
    parts: dict[str, str] = {}
    for hint, code in _PARTS.items():
        if not (name := named([name for name in columns if name not in parts], (hint,))):
            break
        parts[name] = code
    if len(parts) >= 3:
        two_digits = columns[next(iter(parts))].cast(pl.String).str.strip_chars().str.len_chars().max() == 2
        yield list(parts), " ".join(parts.values()).replace("%Y", "%y" if two_digits else "%Y")
    if date and clock:
        yield [date, clock], None
    hinted = [name for hint in TIMES for name in columns if named([name], (hint,))]
    for name in dict.fromkeys([*hinted, *(name for name in columns if not is_numeric(columns[name], name, given))]):
        yield [name], None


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
