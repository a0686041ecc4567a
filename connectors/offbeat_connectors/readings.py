"""The readings frame, which every source decodes to."""

from collections.abc import Iterable
from enum import StrEnum

import polars as pl

SET, RETRACT, CLOSE = range(3)
MAX_DEPTH = 64  # of nesting in a record

TIME = pl.Datetime("us", "UTC")
# `variable` is null for a CLOSE; `value` is null unless the action is SET.
READINGS = pl.Schema(
    {"entity": pl.String(), "time": TIME, "variable": pl.String(), "value": pl.Float64(), "action": pl.UInt8()}
)
# A decoder gives one row for every record. A row that cannot be used has a `reason`, and nulls where it was unreadable.
# `ambiguous` marks a local time that came twice.
DECODED = pl.Schema({**READINGS, "ambiguous": pl.Boolean(), "reason": pl.String()})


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


# Each completes "the record ...".
ADVICE: dict[str, str] = {
    Fault.NO_TIMEZONE: 'has a time with no UTC offset; set input.timezone, for example to "UTC" or "Europe/Paris"',
    Fault.BAD_TIME: "has a time that is not ISO 8601, such as 2026-03-01T10:15:00Z",
    Fault.BAD_VALUE: "has a value that is not a plain number, such as 1234.5",
    Fault.MISSING_FIELD: "lacks one of its fields",
    Fault.BAD_FIELD: "has a field of the wrong type, or more fields than the header",
    Fault.BAD_JSON: "is not a JSON object",
    Fault.TOO_DEEP: f"is nested more than {MAX_DEPTH} deep",
    Fault.TOO_LARGE: "is larger than limits.record_bytes",
}


def first_reason(cases: Iterable[tuple[pl.Expr, str]]) -> pl.Expr:
    """The reason of the first condition that holds, or null."""
    return pl.coalesce(pl.when(condition).then(pl.lit(str(reason))) for condition, reason in cases)
