"""The readings frame, which every source decodes to."""

from collections.abc import Iterable
from enum import StrEnum

import polars as pl

SET, RETRACT, CLOSE = range(3)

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


def first_reason(cases: Iterable[tuple[pl.Expr, str]]) -> pl.Expr:
    """The reason of the first condition that holds, or null."""
    return pl.coalesce(pl.when(condition).then(pl.lit(str(reason))) for condition, reason in cases)
