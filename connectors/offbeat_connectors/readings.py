"""The readings frame, which every source decodes to."""

from collections.abc import Iterable
from enum import StrEnum

import polars as pl

SET, RETRACT, CLOSE = range(3)
MAX_DEPTH = 64  # of nesting in a record
ABSENT_TEXTS = ("", "na", "n/a", "#n/a", "null", "none", "-", "--", "---")  # in lower case

TIME = pl.Datetime("us", "UTC")
# `variable` is null for a CLOSE; `value` is null unless the action is SET.
READINGS = pl.Schema(
    {"entity": pl.String(), "time": TIME, "variable": pl.String(), "value": pl.Float64(), "action": pl.UInt8()}
)
# A decoder gives at least one row for every record. One that cannot be used has a `reason`, and may have nulls.
# `ambiguous` marks a local time that came twice.
DECODED = pl.Schema({**READINGS, "unit": pl.String(), "ambiguous": pl.Boolean(), "reason": pl.String()})


class ConnectorError(Exception):
    """A file or a broker cannot be used. The message names the cause and is fit to show to a user."""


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
    TWO_CHANNELS = "two_channels"


class Skip(StrEnum):
    """Why a row is left out through no fault of its sender. These are counted, and not dead-lettered."""

    MISSING = "missing_value"
    NO_SIGNAL = "no_signal"
    IGNORED = "ignored_variable"
    NO_READING = "not_a_reading"
    TEST = "test_reading"
    DOUBTFUL = "doubtful_reading"


# Each completes "the record ...".
ADVICE: dict[str, str] = {
    Fault.NO_TIMEZONE: 'has a time with no UTC offset; set input.timezone, for example to "UTC" or "Europe/Paris"',
    Fault.BAD_TIME: "has a time that is not ISO 8601, such as 2026-03-01T10:15:00Z, or an epoch; "
    "set input.time_format or input.epoch",
    Fault.BAD_VALUE: "has a value that is not a plain number, such as 1234.5",
    Fault.MISSING_FIELD: "lacks its entity, time, variable or value; check input.entity, input.time and the like",
    Fault.BAD_FIELD: "has a field of the wrong type, or more fields than the header",
    Fault.BAD_JSON: "is not a JSON object; check input.format",
    Fault.BAD_MESSAGE: "is not well formed for its input.format",
    Fault.FRAMED: "starts with a schema registry's framing, which Offbeat does not read; send it as plain JSON",
    Fault.TWO_CHANNELS: 'has one code on two channels; choose with aliases such as "150037@1.1.1.1"',
    Skip.MISSING: "has no value, or one of its variable's missing codes",
    Skip.NO_SIGNAL: "has one of its variable's no_signal values, so its probe has probably come off",
    Skip.IGNORED: "names a variable that input.only_declared or input.ignore leaves out",
    Skip.NO_READING: "holds text, a code, a waveform or a result still to come",
    Skip.TEST: "is marked as test, demo or calibration data; input.keep_test_data would keep it",
    Skip.DOUBTFUL: "is marked as invalid, questionable or off the scale",
    Fault.TOO_DEEP: f"is nested more than {MAX_DEPTH} deep",
    Fault.TOO_LARGE: "is larger than limits.record_bytes",
}


def first_reason(cases: Iterable[tuple[pl.Expr, str]]) -> pl.Expr:
    """The reason of the first condition that holds, or null."""
    return pl.coalesce(pl.when(condition).then(pl.lit(str(reason))) for condition, reason in cases)
