"""JSON readings: one to an object (narrow) or many (wide), with fields wherever the dialect says."""

import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from offbeat_connectors.dialect import STAMP, Dialect
from offbeat_connectors.formats.documents import ABSENT, as_name, as_value, at, leaves, load
from offbeat_connectors.formats.rows import Envelope, Row, Unreadable, clipped, outside, stamp_of
from offbeat_connectors.formats.weewx import units_of
from offbeat_connectors.readings import ABSENT_TEXTS, CLOSE, RETRACT, SET, Fault, Skip
from offbeat_connectors.times import write_times

_NUMBER = re.compile(r"[+-]?(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|[+-]?(?:nan|inf|infinity)", re.ASCII)


def parse(data: bytes, envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
    for document in load(data):
        batch = at(document, dialect.records) if dialect.records else ABSENT
        for item in batch if type(batch) is list else [document]:
            try:
                yield from mapped(item if type(item) is dict else {}, envelope, dialect)
            except Unreadable as fault:
                yield Row(reason=fault.args[0])


def mapped(item: dict[str, Any], envelope: Envelope, dialect: Dialect) -> list[Row]:
    source, times = dialect.entity or "entity", dialect.time or ("time",)
    entity = outside(source, envelope) if source.startswith("$") else as_name(at(item, source))
    time, prefix = _time(item, times, envelope), as_name(at(item, dialect.prefix)) if dialect.prefix else None
    flags = [item.get("retract"), item.get("close")]
    if any(type(flag) not in (bool, type(None)) for flag in flags) or all(flags):
        raise Unreadable(Fault.BAD_FIELD)
    if flags[1]:
        return [Row(entity, time, action=CLOSE)]
    lead, action = f"{prefix}." if prefix else "", RETRACT if flags[0] else SET
    variable, value = at(item, dialect.variable), at(item, dialect.value)
    unit = clipped(stated) if type(stated := at(item, dialect.unit)) is str else None
    if not dialect.fields and (variable is not ABSENT or value is not ABSENT):
        name = as_name(variable)
        if name is None or (value is ABSENT and action == SET):
            raise Unreadable(Fault.MISSING_FIELD)
        if dialect.ignores(name):
            return [Row(reason=Skip.IGNORED)]
        number = as_value(None if value is ABSENT else value)
        return [Row(entity, time, lead + name, number, unit, action)]

    members, path = at(item, dialect.fields or "."), "" if dialect.fields in (None, ".") else f"{dialect.fields}."
    if type(members) is not dict:
        raise Unreadable(Fault.MISSING_FIELD)
    taken, rows = {source, *times, dialect.prefix, "retract", "close", unit and dialect.unit}, []
    units = units_of(members.get("usUnits"))
    for name, value in leaves(members).items():
        if path + name in taken:
            continue
        if dialect.ignores(name):
            rows.append(Row(reason=Skip.IGNORED))
        elif is_number(value):
            rows.append(Row(entity, time, lead + name, as_value(value), units.get(name, unit), action))
        elif not dialect.fields:  # it may be a narrow record whose variable goes by another name
            raise Unreadable(Fault.MISSING_FIELD)
        else:
            rows.append(Row(reason=Fault.BAD_VALUE if dialect.knows(lead + name) else Skip.NO_READING))
    if not rows and not dialect.fields:
        raise Unreadable(Fault.MISSING_FIELD)
    return rows


def is_number(value: Any) -> bool:
    """Or a missing one."""
    if type(value) is str:
        text = value.strip().lower()
        return text in ABSENT_TEXTS or bool(_NUMBER.fullmatch(text))
    return type(value) in (float, int, type(None))


def _time(item: dict[str, Any], paths: tuple[str, ...], envelope: Envelope) -> str | int | None:
    parts = ["now" if path == STAMP else at(item, path) for path in paths]
    if any(part is ABSENT or part is None for part in parts):
        return None
    if any(type(part) not in (str, int, float) for part in parts):
        raise Unreadable(Fault.BAD_TIME)
    return stamp_of(envelope) if parts == ["now"] else clipped(" ".join(map(str, parts)))


def encode(readings: pl.DataFrame) -> list[bytes]:
    """One of Offbeat's own records per row of a readings frame."""
    head, action = [pl.col("entity"), write_times(pl.col("time"))], pl.col("action")
    forms = [
        (action == SET, pl.struct(*head, "variable", "value")),
        (action == RETRACT, pl.struct(*head, "variable", retract=True)),
        (action == CLOSE, pl.struct(*head, close=True)),
    ]
    if "unit" in readings.columns and readings["unit"].null_count() < len(readings):
        forms.insert(0, ((action == SET) & pl.col("unit").is_not_null(), pl.struct(*head, "variable", "value", "unit")))
    text = pl.coalesce(pl.when(fits).then(form.struct.json_encode()) for fits, form in forms)
    return readings.select(text.cast(pl.Binary)).to_series().to_list()
