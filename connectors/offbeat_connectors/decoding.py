"""Records in any format to one decoded frame."""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

import msgspec
import polars as pl

from offbeat_connectors.columns import NAMES, stated_unit, tidy_names, to_decoded
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.formats import fhir, hl7, influx, json, senml
from offbeat_connectors.formats.documents import UNDECODABLE, too_deep
from offbeat_connectors.formats.rows import Envelope, Message, Row, Unreadable
from offbeat_connectors.readings import MAX_DEPTH, PROVENANCE, SET, Fault, Skip
from offbeat_connectors.times import EARLIEST, LATEST, usual_time

MAX_ROWS = 2**20  # from one record
_PARSERS = {"json": json.parse, "influx": influx.parse, "senml": senml.parse, "hl7": hl7.parse, "fhir": fhir.parse}
_NO_ENVELOPE = Message(None)
Item = TypeVar("Item")


class _Plain(msgspec.Struct, gc=False):
    """Nearly every record of Offbeat's own JSON."""

    entity: str
    time: str
    variable: str
    value: float
    unit: str | None = None
    retract: None = None
    close: None = None
    known_at: None = None


_DECODE = msgspec.json.Decoder(_Plain).decode
_NOT_PLAIN = _Plain("", "", "", 0.0)


def decode(records: Sequence[bytes | None], dialect: Dialect, envelopes: Sequence[Envelope] = ()) -> pl.DataFrame:
    """A DECODED frame with at least one row for each record, in order, and each row's record as `place`."""
    if not dialect.plain:
        return _decode(records, range(len(records)), dialect, envelopes)
    frame = _decode_plain(records, dialect.max_bytes)
    if not frame["time"].has_nulls():
        return frame
    others = _decode(records, frame["time"].is_null().arg_true().to_list(), dialect, envelopes)
    return pl.concat([frame.drop_nulls("time"), others]).sort("place", maintain_order=True)


def _decode_plain(records: Sequence[bytes | None], max_bytes: int) -> pl.DataFrame:
    """With a null time where a record needs the full rules. One query does it all, since each has a fixed cost."""
    parsed, short = [], min(2 * MAX_DEPTH, max_bytes)
    for data in records:
        try:
            sound = data and (len(data) <= short or (len(data) <= max_bytes and not too_deep(data)))
            parsed.append(_DECODE(data) if data and sound else _NOT_PLAIN)
        except UNDECODABLE:
            parsed.append(_NOT_PLAIN)
    units = [one.unit for one in parsed]
    columns = [
        _names("entity", [one.entity for one in parsed]),
        pl.Series("time", [one.time for one in parsed], pl.String),
        _names("variable", [one.variable for one in parsed]),
        pl.Series("value", [one.value for one in parsed], pl.Float64),
        *([pl.Series("unit", units, pl.String)] if any(units) else []),
    ]
    names, times = _plain_query(any(units))
    return (
        pl.LazyFrame(columns)
        .with_columns(names)
        .select(times)
        .collect(engine="in-memory", optimizations=pl.QueryOptFlags.none())
    )


def _names(column: str, names: list[str]) -> pl.Series:
    series = pl.Series(column, names, pl.String)
    return series if "".join(names).isascii() else tidy_names(series)


@cache
def _plain_query(with_units: bool) -> tuple[list[pl.Expr], list[pl.Expr]]:
    entity, time, variable = map(pl.col, ("entity", "time", "variable"))
    sound = time.to_physical().is_between(EARLIEST, LATEST) & (entity != "") & (variable != "")
    unit = stated_unit(pl.col("unit")) if with_units else pl.lit(None, pl.String).alias("unit")
    rest = [
        pl.lit(SET, pl.UInt8).alias("action"),
        unit,
        *(pl.lit(None, kind).alias(name) for name, kind in PROVENANCE.items()),
    ]
    rest += [
        pl.lit(False).alias("ambiguous"),
        pl.lit(None, pl.String).alias("reason"),
        pl.int_range(pl.len()).alias("place"),
    ]
    first = [entity.str.strip_chars(), variable.str.strip_chars(), usual_time(time)]
    return first, [entity, pl.when(sound).then(time), variable, pl.col("value"), *rest]


def _decode(
    records: Sequence[bytes | None], places: Sequence[int], dialect: Dialect, envelopes: Sequence[Envelope]
) -> pl.DataFrame:
    rows: list[Row] = []
    owners: list[int] = []
    for place in places:
        own = _parse(records[place], envelopes[place] if envelopes else _NO_ENVELOPE, dialect)
        rows += own
        owners += [place] * len(own)
    found = dict(zip(Row._fields, zip(*rows, strict=True) if rows else [()] * len(Row._fields), strict=True))
    time, value = found["time"], found["value"]
    texts = {name: found[name] for name in (*NAMES, "unit", "reason", "channel", "authority", "known_at")}
    texts |= {"time": _only(str, time), "text": _only(str, value)}
    raw = pl.DataFrame(
        [
            *(pl.Series(name, column, pl.String) for name, column in texts.items()),
            pl.Series(
                "micros",
                [x if x is None else min(max(x, EARLIEST - 1), LATEST + 1) for x in _only(int, time)],
                pl.Int64,
            ),
            pl.Series("value", _only(float, value), pl.Float64),
            pl.Series("action", found["action"], pl.UInt8),
            pl.Series("revision", found["revision"], pl.Int64),
        ]
    )
    return to_decoded(raw, dialect).with_columns(place=pl.Series(owners, dtype=pl.Int64))


def _only(kind: type[Item], column: Sequence[object]) -> tuple[Item | None, ...]:
    return tuple(item if isinstance(item, kind) else None for item in column)


def _parse(data: bytes | None, envelope: Envelope, dialect: Dialect) -> list[Row]:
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
