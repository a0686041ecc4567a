"""Offbeat's own JSON in its usual form, which nearly every record has. Any other is left to the full rules."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import compress, repeat
from operator import floordiv, itemgetter, sub

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from offbeat_connectors.columns import stated_unit, usual_names, usual_rows
from offbeat_connectors.formats.documents import UNDECODABLE, too_deep
from offbeat_connectors.formats.rows import Payload
from offbeat_connectors.times import EARLIEST, LATEST

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Python takes any character between a date and a time, even a digit, and so would misread 202603010200+0100.
_PUNCTUATION, _IN_FULL = itemgetter(slice(4, 17, 3)), "--T::"


class _Usual(msgspec.Struct, gc=False):
    entity: str
    time: str
    variable: str
    value: float
    unit: str | None = None
    retract: None = None
    close: None = None
    known_at: None = None
    move_to: None = None


_DECODE = msgspec.json.Decoder(_Usual).decode
_UNUSUAL = _Usual("", "", "", 0.0)


def decode_usual(records: Sequence[Payload], max_bytes: int) -> tuple[pl.DataFrame, list[int]]:
    """A DECODED frame of those that are usual, with each one's `place`; and the places of the others."""
    parsed = _parsed(records, max_bytes)
    entities, variables = usual_names([one.entity for one in parsed]), usual_names([one.variable for one in parsed])
    times = _micros([one.time for one in parsed])
    usual = (times >= EARLIEST) & (times <= LATEST)
    for names in (names for names in (entities, variables) if not all(names)):
        usual &= np.fromiter(map(bool, names), bool, len(names))
    if not usual.all():
        parsed, entities, variables = (list(compress(column, usual)) for column in (parsed, entities, variables))  # type: ignore[assignment]
    values, units = pl.Series("value", [one.value for one in parsed], pl.Float64), [one.unit for one in parsed]
    stated = pl.select(stated_unit(pl.lit(pl.Series("unit", units, pl.String)))).to_series() if any(units) else None
    frame = usual_rows(entities, times[usual], variables, values, stated, pl.Series("place", usual.nonzero()[0]))
    return frame, (~usual).nonzero()[0].tolist()


def _parsed(records: Sequence[Payload], max_bytes: int) -> list[_Usual]:
    try:
        whole = b"".join(records)  # type: ignore[arg-type]
        if b"[" not in whole and whole.count(b"{") == len(records) and max(map(len, records), default=0) <= max_bytes:  # type: ignore[arg-type]
            return list(map(_DECODE, records))  # type: ignore[arg-type]
    except (TypeError, *UNDECODABLE):
        pass
    return [_one(data, max_bytes) for data in records]


def _one(data: Payload, max_bytes: int) -> _Usual:
    try:
        return _DECODE(data) if type(data) is bytes and len(data) <= max_bytes and not too_deep(data) else _UNUSUAL
    except UNDECODABLE:
        return _UNUSUAL


def _micros(texts: list[str]) -> NDArray[np.int64]:
    """Past LATEST where it is not ISO 8601 in full, with an offset."""
    if set(map(_PUNCTUATION, texts)) == {_IN_FULL}:
        with suppress(ValueError, TypeError):
            since = map(sub, map(datetime.fromisoformat, texts), repeat(_EPOCH))
            return np.fromiter(map(floordiv, since, repeat(timedelta.resolution)), np.int64, len(texts))
    return np.fromiter(map(_one_time, texts), np.int64, len(texts))


def _one_time(text: str) -> int:
    if _PUNCTUATION(text) == _IN_FULL:
        with suppress(ValueError, TypeError):
            return (datetime.fromisoformat(text) - _EPOCH) // timedelta.resolution
    return LATEST + 1
