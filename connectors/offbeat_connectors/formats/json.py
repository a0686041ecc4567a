"""JSON readings: one to an object (narrow) or many (wide), with fields wherever the dialect says."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
import polars as pl

from offbeat_connectors.cells import may_be_reading
from offbeat_connectors.dialect import OWN_FIELDS, STAMP, Dialect
from offbeat_connectors.formats.changes import WRAPPERS, unwrapped
from offbeat_connectors.formats.documents import (
    ABSENT,
    BROKEN,
    Scopes,
    as_name,
    as_value,
    at,
    inherited,
    items,
    leaves,
    load,
)
from offbeat_connectors.formats.rows import Envelope, Row, Unreadable, clipped, joined, location, outside, stamp_of
from offbeat_connectors.formats.stations import rain_names, unit_fields, units_of
from offbeat_connectors.readings import ABSENT_TEXTS, ABSORB, CLOSE, IN, MERGE, MOVE, REOPEN, RETRACT, SET, Fault, Skip
from offbeat_connectors.times import write_times
from offbeat_connectors.visits import VisitNote

Around = dict[int, dict[str, str]]  # the units that each scope states, by its id, since many items may share one
_OWN_FIELDS = frozenset(OWN_FIELDS)
_ADT_NOTE = pl.Struct({"step": pl.String, "several_ids": pl.Boolean})
_MAY_STATE_UNITS = re.compile(rb"nit|NIT|[uU]o[mM]|UOM")
_UNIT_MEMBER = re.compile(r".(?:units?|uom)$|units\.", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|[+-]?(?:nan|inf|infinity)", re.ASCII)


def parse(data: bytes, envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
    units = bool(_MAY_STATE_UNITS.search(data))
    for document in load(data):
        if document is BROKEN:
            yield Row(reason=Fault.BAD_JSON)
        elif WRAPPERS.isdisjoint(document):
            yield from _rows(document, envelope, dialect, units)
        else:
            yield from unwrapped(document, partial(_rows, document, envelope, dialect, units))


def _rows(document: dict[str, Any], envelope: Envelope, dialect: Dialect, units: bool) -> list[Row]:
    rows, around = [], dict[int, dict[str, str]]() if units else None
    for scopes in items(document, dialect.records):
        try:
            rows += mapped(scopes, envelope, dialect, around)
        except Unreadable as fault:
            rows.append(Row(reason=fault.args[0]))
    return rows


def mapped(scopes: Scopes, envelope: Envelope, dialect: Dialect, around: Around | None = None) -> list[Row]:
    """With `around`, members that state units are sought."""
    item, sources = scopes[0], dialect.entities or ("entity",)
    names = [outside(path, envelope) if path[0] == "$" else as_name(inherited(scopes, path)) for path in sources]
    entity, time = names[0] if len(names) == 1 else joined(names), _time(scopes, dialect.time or ("time",), envelope)
    action, detail = _action(item) if type(item) is dict and not _OWN_FIELDS.isdisjoint(item) else (SET, None)
    if type(item) is dict and item.get("adt_note") is not None:
        return [_published_event(Row(entity, time, action=action, detail=detail), item)]
    if action >= CLOSE:
        return [Row(entity, time, action=action, detail=detail)]
    if detail and item.keys() <= dialect.keys:
        return [Row(entity, time, action=MOVE, detail=detail)]
    prefix = as_name(inherited(scopes, dialect.prefix)) if dialect.prefix else None
    lead = f"{prefix}." if prefix else ""
    variable, value = inherited(scopes, dialect.variable), at(item, dialect.value)
    unit = clipped(stated) if type(stated := inherited(scopes, dialect.unit)) is str else None
    known = None if (known := inherited(scopes, dialect.known_at)) in (ABSENT, None) else clipped(str(known))
    if dialect.fields or (variable is ABSENT and value is ABSENT):
        rows = _wide(Row(entity, time, lead, None, unit, action), scopes, dialect, around)
        return [row.but(known_at=known, detail=detail) for row in rows] if known or detail else rows
    name = as_name(variable)
    if name is None and detail:
        return [Row(entity, time, action=MOVE, detail=detail)]
    if name is None or (value is ABSENT and action == SET):
        raise Unreadable(Fault.MISSING_FIELD)
    if dialect.ignores(name):
        return [Row(reason=Skip.IGNORED)]
    reading = as_value(None if value is ABSENT else value)
    return [Row(entity, time, lead + name, reading, unit, action, known_at=known, detail=detail)]


def _action(item: dict[str, Any]) -> tuple[int, str | None]:
    """With its `detail`. A schema gives every field, so false, null and "" are all as good as absent."""
    flags = {RETRACT: item.get("retract"), CLOSE: item.get("close"), REOPEN: item.get("reopen")}
    target, place = as_name(item.get("merge_into")), item.get("move_to")
    actions = [action for action, given in (*flags.items(), (MERGE, target)) if given]
    if any(type(flag) not in (bool, type(None)) for flag in flags.values()) or len(actions) > 1:
        raise Unreadable(Fault.BAD_FIELD)
    if place is not None and not (type(place) is dict and place.keys() <= {"ward", "bed"}):
        raise Unreadable(Fault.BAD_FIELD)
    where = None if place is None else location(as_name(place.get("ward")), as_name(place.get("bed")))
    return actions[0] if actions else SET, target or where


def _published_event(event: Row, item: dict[str, Any]) -> Row:
    """An ADT event, with what `encode` keeps of its visit."""
    try:
        note = msgspec.convert(item["adt_note"], VisitNote)
    except msgspec.ValidationError:
        raise Unreadable(Fault.BAD_FIELD) from None
    return event.but(action=event.action if event.action >= CLOSE else MOVE, visit=note.text())


def _wide(head: Row, scopes: Scopes, dialect: Dialect, around: Around | None) -> list[Row]:
    """`head` has the prefix as its variable."""
    entity, time, lead, unit, action = head.entity, head.time, head.variable, head.unit, head.action
    members, path = at(scopes[0], dialect.fields or "."), "" if dialect.fields in (None, ".") else f"{dialect.fields}."
    if type(members) is not dict and not (type(members) is list and dialect.records):
        raise Unreadable(Fault.MISSING_FIELD)
    found, stated = leaves(members, opened=dialect.arrays), {} if around is None else _unit_members(scopes, around)
    taken = dialect.keys | {*stated, unit and dialect.unit} if stated or unit else dialect.keys
    units, rain, rows = units_of(found.get("usUnits")), rain_names(found, dialect), []
    if stated:
        own = {field.removeprefix(path): text for field, text in stated.items()}
        units = units | {name: own[field] for name, field in unit_fields(tuple(found), tuple(own)).items()}
    for name, value in found.items():
        if path + name in taken:
            continue
        variable, own_unit = rain.get(name) or (f"{lead}{name}", units.get(name, unit))
        # Without `fields`, a letter may be the name in a narrow record whose variable goes by another member.
        expected = dialect.fields or dialect.knows(variable)
        if dialect.ignores(name):
            rows.append(Row(reason=Skip.IGNORED))
        elif is_number(value) or (expected and type(value) is str and may_be_reading(value, variable, dialect)):
            rows.append(Row(entity, time, variable, as_value(value), own_unit, action))
        elif not dialect.fields:
            raise Unreadable(Fault.MISSING_FIELD)
        else:
            rows.append(Row(reason=Fault.BAD_VALUE if dialect.knows(variable) else Skip.NO_READING))
    if not rows and not dialect.fields:
        raise Unreadable(Fault.MISSING_FIELD)
    return rows


def _unit_members(scopes: Scopes, around: Around) -> dict[str, str]:
    """Those such as "TempUnit": "F", by path."""
    stated: dict[str, str] = {}
    for scope in reversed(scopes):
        if id(scope) not in around:
            texts = ((name, text) for name, text in leaves(scope).items() if type(text) is str)
            named = [(name, clipped(text)) for name, text in texts if _UNIT_MEMBER.search(name) and not is_number(text)]
            around[id(scope)] = dict(named[:256])
        stated |= around[id(scope)]
    return stated


def is_number(value: Any) -> bool:
    """Or a missing one."""
    if type(value) is str:
        text = value.strip().lower()
        return text in ABSENT_TEXTS or bool(_NUMBER.fullmatch(text))
    return type(value) in (float, int, type(None))


def _time(scopes: Scopes, paths: tuple[str, ...], envelope: Envelope) -> str | int | None:
    parts = ["now" if path == STAMP else inherited(scopes, path) for path in paths]
    if any(part is ABSENT or part is None for part in parts):
        return None
    if any(type(part) not in (str, int, float) for part in parts):
        raise Unreadable(Fault.BAD_TIME)
    return stamp_of(envelope) if parts == ["now"] else clipped(" ".join(map(str, parts)))


def encode(readings: pl.DataFrame) -> list[bytes]:
    """One of Offbeat's own records per row of a readings frame."""
    action, given = pl.col("action"), [name for name in ("unit", "known_at") if name in readings.columns]
    head, notes = [pl.col("entity"), write_times(pl.col("time"))], [name for name in given if readings[name].count()]
    known = [write_times(pl.col("known_at"))] if "known_at" in notes else []
    detailed = "detail" in readings.columns and readings["detail"].count()
    detail = pl.col("detail") if detailed else pl.lit(None, pl.String)
    parts = detail.str.splitn(IN, 2).struct.rename_fields(["ward", "bed"])
    place = [pl.when(detail.is_not_null()).then(parts).alias("move_to")] if detailed else []
    adt = []
    if "visit" in readings.columns and readings["visit"].count():
        # A visit's number is left out: its readings go without theirs, and other visits' events have been rejected.
        adt = [pl.col("visit").str.json_decode(_ADT_NOTE).alias("adt_note")]
    forms = [
        (action == SET, pl.struct(*head, "variable", "value", *(["unit"] if "unit" in notes else []), *known, *place)),
        (action == RETRACT, pl.struct(*head, "variable", *known, retract=True)),
        (action == CLOSE, pl.struct(*head, close=True)),
        (action == REOPEN, pl.struct(*head, *place, reopen=True)),
        (action.is_in([MERGE, ABSORB]), pl.struct(*head, *adt, merge_into=detail)),
        (action == MOVE, pl.struct(*head, *place, *adt)),
    ]
    present = forms if readings["action"].to_numpy().max(initial=0) > CLOSE else forms[:3]
    text = pl.coalesce(pl.when(fits).then(form.struct.json_encode()) for fits, form in present)
    text = text.str.replace_all(',"(?:unit|known_at|move_to)":null', "") if notes or place else text
    if adt:
        text = text.str.replace_all(',"(?:adt_note|several_ids)":null', "")
    return readings.select(text.cast(pl.Binary)).to_series().to_list()
