"""Records in any format to one decoded frame."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import iadd
from typing import Any, TypeVar

import polars as pl
from msgspec.structs import astuple

from offbeat_connectors.columns import NAMES, to_decoded
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.formats import fhir, hl7, influx, json, own, senml
from offbeat_connectors.formats.rows import Envelope, Message, Payload, Row, Unreadable, stamp_of
from offbeat_connectors.readings import TIME, Fault, Skip
from offbeat_connectors.times import EARLIEST, LATEST

MAX_ROWS = 2**20  # from one record
_PARSERS: dict[str, Callable[[bytes, Envelope, Dialect], Iterable[Row]]] = {
    "json": json.parse,
    "influx": influx.parse,
    "senml": senml.parse,
    "hl7": hl7.parse,
    "fhir": fhir.parse,
}
_NO_ENVELOPE, _FIELDS = Message(None), Row.__struct_fields__
Item = TypeVar("Item")


def decode(records: Sequence[Payload], dialect: Dialect, envelopes: Sequence[Envelope] = ()) -> pl.DataFrame:
    """A DECODED frame with at least one row for each record, in order, and each row's record as `place`."""
    if not dialect.plain:
        return _decode(records, range(len(records)), dialect, envelopes)
    frame, others = own.decode_usual(records, dialect.max_bytes)
    if not others:
        return frame
    return pl.concat([frame, _decode(records, others, dialect, envelopes)]).sort("place", maintain_order=True)


def _decode(
    records: Sequence[Payload], places: Sequence[int], dialect: Dialect, envelopes: Sequence[Envelope]
) -> pl.DataFrame:
    rows: list[Row] = []
    owners: list[int] = []
    for place in places:
        parsed = _parse(records[place], envelopes[place] if envelopes else _NO_ENVELOPE, dialect)
        rows += parsed
        owners += [place] * len(parsed)
    cells: list[Any] = reduce(iadd, map(astuple, rows), [])
    found = {name: cells[place :: len(_FIELDS)] for place, name in enumerate(_FIELDS)}
    time, value = ((found[name], set(map(type, found[name]))) for name in ("time", "value"))
    texts: dict[str, Sequence[Any]] = {
        name: found[name] for name in (*NAMES, "unit", "reason", "channel", "authority", "known_at", "detail", "visit")
    }
    texts |= {"time": _only(str, *time), "text": _only(str, *value)}
    micros = _only(int, *time)
    micros = [x and min(max(x, EARLIEST - 1), LATEST + 1) for x in micros] if any(micros) else micros
    numbers: dict[str, tuple[Sequence[Any], type[pl.DataType]]] = {
        "micros": (micros, pl.Int64),
        "value": (_only(float, *value), pl.Float64),
    }
    numbers |= {"action": (found["action"], pl.UInt8), "revision": (found["revision"], pl.Int64)}
    columns = [_column(name, column, pl.String) for name, column in texts.items()]
    raw = pl.DataFrame([*columns, *(_column(name, *typed) for name, typed in numbers.items())])
    decoded = to_decoded(raw, dialect).with_columns(place=pl.Series(owners, dtype=pl.Int64))
    if envelopes and decoded["second_time"].count():
        stamps = pl.Series([stamp_of(envelopes[place]) for place in owners], dtype=pl.Int64).cast(TIME)
        decoded = decoded.with_columns(received=pl.min_horizontal("received", stamps))
    return decoded


def _only(kind: type[Item], column: Sequence[Any], kinds: set[type]) -> Sequence[Item | None]:
    if kind not in kinds:
        return [None] * len(column)
    return column if kinds <= {kind, type(None)} else [item if type(item) is kind else None for item in column]


def _column(name: str, items: Sequence[Any], kind: type[pl.DataType]) -> pl.Series:
    empty = not items or (items[0] is None and items.count(None) == len(items))
    return pl.Series(name, [], kind).clear(len(items)) if empty else pl.Series(name, items, kind)


def _parse(data: Payload, envelope: Envelope, dialect: Dialect) -> list[Row]:
    if isinstance(data, Fault):
        return [Row(reason=data)]
    if not data and any("after" in path.split(".") for path in dialect.entities + (dialect.time or ())):
        return [Row(reason=Skip.NO_READING)]  # a change stream follows each deletion with an empty record
    if not data:
        return [Row(reason=Fault.BAD_JSON if dialect.format == "json" else Fault.BAD_MESSAGE)]
    if len(data) > dialect.max_bytes:
        return [Row(reason=Fault.TOO_LARGE)]
    try:
        rows = list(_PARSERS[dialect.format](data, envelope, dialect))
    except Unreadable as fault:
        return [Row(reason=fault.args[0])]
    return [Row(reason=Fault.TOO_LARGE)] if len(rows) > MAX_ROWS else rows or [Row(reason=Skip.NO_READING)]
