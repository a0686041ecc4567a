"""One JSON reading per record."""

import re
from collections.abc import Sequence

import msgspec
import numpy as np
import polars as pl

from offbeat_connectors.columns import to_decoded
from offbeat_connectors.readings import CLOSE, MAX_DEPTH, RETRACT, SET, Fault
from offbeat_connectors.times import write_times


class _Record(msgspec.Struct, gc=False):
    entity: str | int | None = None
    time: str | None = None
    variable: str | int | None = None
    value: float | str | msgspec.UnsetType | None = msgspec.UNSET
    retract: bool | None = None
    close: bool | None = None


_DECODE = msgspec.json.Decoder(_Record).decode
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_EMPTY = _Record(value=None)
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
# Python's and Jackson's writers emit bare NaN and Infinity. Strings match too, so that their insides are passed over.
_NON_FINITE = re.compile(rb"(%s)|-?Infinity|NaN" % _STRING.pattern, re.DOTALL)


def decode(records: Sequence[bytes | None], timezone: str | None, max_bytes: int) -> pl.DataFrame:
    """A DECODED frame with one row per record."""
    parsed: list[_Record] = []
    reasons: list[str | None] = [None] * len(records)
    texts: list[str | None] = [None] * len(records)
    for index, data in enumerate(records):
        if not data or len(data) > max_bytes:
            record, reasons[index] = _EMPTY, Fault.TOO_LARGE if data else Fault.BAD_JSON
        elif len(data) > 2 * MAX_DEPTH and _too_deep(data):
            record, reasons[index] = _EMPTY, Fault.TOO_DEEP
        else:
            try:
                record = _DECODE(data)
            except _UNDECODABLE:
                record, reasons[index] = _look_closer(data)
        if type(record.value) is not float:
            if isinstance(record.value, str):
                texts[index] = record.value
            elif record.value is msgspec.UNSET and not (record.retract or record.close):
                reasons[index] = Fault.MISSING_FIELD
            record.value = None
        parsed.append(record)
    raw = pl.DataFrame(
        {
            "entity": _texts([record.entity for record in parsed]),
            "time": pl.Series([record.time for record in parsed], dtype=pl.String),
            "variable": _texts([record.variable for record in parsed]),
            "value": pl.Series([record.value for record in parsed], dtype=pl.Float64),
            "text": pl.Series(texts, dtype=pl.String),
            "retract": pl.Series([record.retract is True for record in parsed], dtype=pl.Boolean),
            "close": pl.Series([record.close is True for record in parsed], dtype=pl.Boolean),
            "reason": pl.Series(reasons, dtype=pl.String),
        }
    )
    return to_decoded(raw, timezone)


def _too_deep(data: bytes) -> bool:
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    bare = np.frombuffer(_STRING.sub(b"", data), np.uint8)
    return bool((np.isin(bare, list(b"[{")).cumsum() - np.isin(bare, list(b"]}")).cumsum() > MAX_DEPTH).any())


def _texts(names: list[str | int | None]) -> pl.Series:
    return pl.Series([str(name) if type(name) is int else name for name in names], dtype=pl.String)


def _look_closer(data: bytes) -> tuple[_Record, str | None]:
    try:
        return _DECODE(_NON_FINITE.sub(lambda found: found[1] or b"null", data.removeprefix(b"\xef\xbb\xbf"))), None
    except msgspec.ValidationError as error:
        field = str(error).rpartition(" - at ")[2]
        if field.startswith("`$."):
            return _EMPTY, {"`$.time`": Fault.BAD_TIME, "`$.value`": Fault.BAD_VALUE}.get(field, Fault.BAD_FIELD)
    except _UNDECODABLE:
        pass
    return _EMPTY, Fault.BAD_JSON


def encode(readings: pl.DataFrame) -> list[bytes]:
    """One record per row of a readings frame."""
    head = [pl.col("entity"), write_times(pl.col("time"))]
    forms = {
        SET: pl.struct(*head, "variable", "value"),
        RETRACT: pl.struct(*head, "variable", retract=True),
        CLOSE: pl.struct(*head, close=True),
    }
    text = pl.coalesce(
        pl.when(pl.col("action") == action).then(form.struct.json_encode()) for action, form in forms.items()
    )
    return readings.select(text.cast(pl.Binary)).to_series().to_list()
