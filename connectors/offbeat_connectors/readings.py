"""The readings frame, which every source decodes to."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import lru_cache

import polars as pl

# From CLOSE on they are events, of a whole entity. ABSORB is only in the journal: it brings a merged entity's window.
SET, RETRACT, CLOSE, REOPEN, MERGE, MOVE, ABSORB = range(7)
NAMESAKE = "@@"  # between an id and its authority, for the second of two patients who have the same id
IN = "\x1f"  # between a ward and a bed, and between an authority's name and its universal id
MAX_DEPTH = 64  # of nesting in a record
ABSENT_TEXTS = ("", "na", "n/a", "#n/a", "null", "none", "-", "--", "---")  # in lower case
# Between spellings of one unit, in order of preference. After a last one, with nothing more, they may be no unit at
# all.
OR = "|"

TIME = pl.Datetime("us", "UTC")
# `variable` is null for an event; `value` is null unless the action is SET.
READINGS = pl.Schema(
    {"entity": pl.String(), "time": TIME, "variable": pl.String(), "value": pl.Float64(), "action": pl.UInt8()}
)
# What a record may say of a reading besides its value. Most leave these null.
# - `revision`: twice the time at which this version was issued, in microseconds, plus one if it corrects another.
# - `channel`: which probe, site or method gave it.
# - `authority`: who issued its entity's id.
# - `known_at`: when it arrived, or was issued.
# - `detail`: for a MERGE, the entity that it becomes; otherwise, its entity's ward and bed.
# - `visit`: a VisitNote, as text.
PROVENANCE = pl.Schema(
    {
        "revision": pl.Int64(),
        "channel": pl.String(),
        "authority": pl.String(),
        "known_at": TIME,
        "detail": pl.String(),
        "visit": pl.String(),
    }
)
# A decoder gives at least one row for every record. One that cannot be used has a `reason`, and may have nulls.
# `ambiguous` marks a local time that came twice. Until `repeated_hour` has settled it, `time` is its first instant and
# `second_time` its other, and `received` is when its record is known to have been sent or stored.
_AMBIGUITY = {"ambiguous": pl.Boolean(), "second_time": TIME, "received": TIME}
DECODED = pl.Schema({**READINGS, "unit": pl.String(), **PROVENANCE, **_AMBIGUITY, "reason": pl.String()})


class Fault(StrEnum):
    """Why a record could not be decoded."""

    TOO_LARGE = "too_large"
    TOO_DEEP = "too_deep"
    BAD_JSON = "bad_json"
    MISSING_FIELD = "missing_field"
    BAD_FIELD = "bad_field"
    BAD_TIME = "bad_time"
    NO_TIMEZONE = "no_timezone"
    BAD_VALUE = "bad_value"
    BAD_MESSAGE = "bad_message"
    FRAMED = "schema_registry"
    BAD_SCHEMA = "bad_schema"
    BAD_FRAME = "bad_frame"
    TWO_CHANNELS = "two_channels"
    BAD_TEXT = "bad_text"
    BAD_QUOTE = "bad_quote"
    SHORT_ROW = "short_row"
    BARE_DELETE = "bare_delete"
    OTHER_VISIT = "other_visit"
    OLD_EVENT = "old_event"


class Skip(StrEnum):
    """Why a row is left out through no fault of its sender. These are counted, and not dead-lettered."""

    MISSING = "missing_value"
    NO_SIGNAL = "no_signal"
    IGNORED = "ignored_variable"
    NO_READING = "not_a_reading"
    TEST = "test_reading"
    DOUBTFUL = "doubtful_reading"
    SECOND_SOURCE = "second_source"
    FORECAST = "own_forecast"


# Each completes "the record ...".
ADVICE: dict[str, str] = {
    Fault.NO_TIMEZONE: 'has a time with no UTC offset; set input.timezone, for example to "UTC" or "Europe/Paris"',
    Fault.BAD_TIME: "has a time that is not ISO 8601, such as 2026-03-01T10:15:00Z, or an epoch; "
    'set input.time_format, or input.epoch, which is "excel" for a spreadsheet\'s serial dates. '
    "If it is well formed, it is in the hour that input.timezone skips in spring",
    Fault.BAD_VALUE: "has a value that is not a plain number, such as 1234.5; "
    "input.missing lists texts that mean no value, and input.cell picks a number out of others",
    Fault.MISSING_FIELD: "lacks its entity, time, variable or value; check input.entity, input.time and the like",
    Fault.BAD_FIELD: "has a field of the wrong type, or more fields than the header",
    Fault.BAD_JSON: "is not a JSON object; check input.format, "
    "or name a file .json if it is one document over many lines",
    Fault.BAD_MESSAGE: "is not well formed for its input.format",
    Fault.FRAMED: "starts with a schema registry's framing; send it on Kafka, and add a [registry] table",
    Fault.BAD_SCHEMA: "names a schema that the registry does not have, or one that cannot be used",
    Fault.BAD_FRAME: "does not fit the schema that it names",
    Skip.FORECAST: "is one of Offbeat's own forecasts",
    Fault.TWO_CHANNELS: "has two values of one variable at one time, from two channels or methods; "
    'tell them apart with an alias such as "150037@1.1.1.1"',
    Fault.BAD_TEXT: "has a NUL, or bytes that are not text in its encoding; save the file as UTF-8, "
    'or set input.encoding, such as to "cp1252" or "utf-16"',
    Fault.BAD_QUOTE: "has a misplaced quotation mark",
    Fault.SHORT_ROW: "has fewer cells than the header, so its columns cannot be known; "
    "only if such rows leave off empty cells at their ends, set input.pad_rows = true",
    Fault.BARE_DELETE: "deletes a row without saying what it held; in PostgreSQL, give the table REPLICA IDENTITY FULL",
    Fault.OTHER_VISIT: "is an event of another of its patient's visits than the one that is being followed",
    Fault.OLD_EVENT: "is an event of an earlier stay, or one that a later event has overruled",
    Skip.SECOND_SOURCE: "gives a variable under two of its names at one time, and the name listed first is kept",
    Skip.MISSING: "has no value, or one of its variable's missing codes",
    Skip.NO_SIGNAL: "has one of its variable's no_signal values, so its probe has probably come off",
    Skip.IGNORED: "has a field that input.only_declared or input.ignore leaves out, or one such as PASSKEY or usUnits",
    Skip.NO_READING: "holds text, a code, a waveform or a result still to come",
    Skip.TEST: "is marked as test, demo or calibration data; input.keep_test_data would keep it",
    Skip.DOUBTFUL: "is marked as invalid, questionable or off the scale",
    Fault.TOO_DEEP: f"is nested more than {MAX_DEPTH} deep",
    Fault.TOO_LARGE: "is larger than limits.record_bytes, or has a cell of over 128 KiB",
}


def blank(schema: Mapping[str, pl.DataType], rows: int) -> list[pl.Series]:
    """Columns of nulls, but for an `action` of SET and nothing `ambiguous`.

    Where readings come one at a time, frames are made of whole columns like these, and with no expressions: each of
    those is a query, which costs more than a reading's forecast does.
    """
    make = _blank if rows <= 2**16 else _blank.__wrapped__
    return make(tuple(schema.items()), 1 << max(rows - 1, 0).bit_length()).head(rows).get_columns()


@lru_cache(64)
def _blank(schema: tuple[tuple[str, pl.DataType], ...], rows: int) -> pl.DataFrame:
    usual = {"action": SET, "ambiguous": False}
    return pl.select(pl.repeat(usual.get(name), rows, dtype=kind).alias(name) for name, kind in schema)


def first_reason(cases: Iterable[tuple[pl.Expr, str]]) -> pl.Expr:
    """The reason of the first condition that holds, or null."""
    return pl.coalesce(pl.when(condition).then(pl.lit(str(reason))) for condition, reason in cases)
