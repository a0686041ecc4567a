"""Text and numbers to UTC times. Files and messages share this, so the same text always means the same instant."""

import re
from typing import Literal

import polars as pl

from offbeat_connectors.dialect import Dialect, Epoch
from offbeat_connectors.readings import TIME, Fault, first_reason

# The years 1000 to 9000, in microseconds. Placeholders such as 0001-01-01 and 9999-12-31 fall outside.
EARLIEST, LATEST = -30_610_224_000_000_000, 221_845_392_000_000_000
# Date, then optionally hour, minute, seconds and offset.
_PARTS = r"^(\d{4}-\d\d-\d\d)(?:[T ](\d\d?):(\d\d)(:\d\d(?:\.\d+)?)? ?(Z|UTC|[+-]\d\d(?::?\d\d)?)?)?$"
# The same without separators, as HL7 and many loggers write it. No epoch that is recognised has 12 or 14 digits.
_COMPACT = r"^(\d{4})(\d\d)(\d\d)T?(\d\d)(\d\d)(\d\d)(\D.*)?$"
_COMPACT_MINUTES = r"^((?:19|2\d)\d\d)(\d\d)(\d\d)T?(\d\d)(\d\d)([Z+-].*)?$"
_YEAR_FIRST = r"^(\d{4})/(\d\d)/(\d\d)"
_EITHER: tuple[Literal["earliest", "latest"], ...] = ("earliest", "latest")
_PER_SECOND: dict[Epoch, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# An epoch's unit is told by its size from 2001 to 2286, where each has its own number of digits.
_RECOGNISED = 10**9, 10**10
_LOCAL = pl.Datetime("us")


def usual_time(text: pl.Expr) -> pl.Expr:
    """RFC 3339, or null. It would take "01-02-03T..." for the year 1, so the range must be checked."""
    return text.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="us", time_zone="UTC", strict=False, cache=False)


def read_times(column: pl.Series, dialect: Dialect) -> pl.DataFrame:
    """`time`, whether it is `ambiguous`, and the `reason` where there is none.

    `column` holds text, numbers, dates or datetimes. A time without an offset is read in the dialect's zone. When
    clocks go back it is the first of the two instants; one that clocks skipped is a bad time.
    """
    zoned = local = pl.repeat(None, len(column), dtype=_LOCAL, eager=True)
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone:
        zoned = column
    elif column.dtype in (pl.Datetime, pl.Date):
        local = column.cast(_LOCAL)
    elif column.dtype == pl.String or column.dtype.is_numeric():
        text = column.cast(pl.String).to_frame("text")
        zoned = text.select(usual_time(pl.col("text"))).to_series()
        if dialect.time_format or zoned.null_count() > column.null_count():
            zoned, local = _read_any(text, dialect)
    time = later = zoned = zoned.cast(TIME)
    if (zone := dialect.timezone) and local.null_count() < len(local):
        local = local.clip(EARLIEST - 10**12, LATEST + 10**12)
        time, later = (
            zoned.fill_null(local.dt.replace_time_zone(zone, ambiguous=which, non_existent="null").cast(TIME))
            for which in _EITHER
        )
    plausible = pl.col("time").dt.epoch("us").is_between(EARLIEST, LATEST).fill_null(False)
    reason = first_reason(
        [
            (pl.col("absent"), Fault.MISSING_FIELD),
            (pl.col("local") & (zone is None), Fault.NO_TIMEZONE),
            (~plausible, Fault.BAD_TIME),
        ]
    )
    parsed = pl.DataFrame({"time": time, "absent": column.is_null(), "local": local.is_not_null()})
    return parsed.select(time=pl.when(plausible).then("time"), ambiguous=time.ne_missing(later), reason=reason)


def _read_any(column: pl.DataFrame, dialect: Dialect) -> tuple[pl.Series, pl.Series]:
    """Times with an offset, and times without."""
    text = pl.col("text").str.strip_chars()
    iso = text.str.to_uppercase().str.replace(_YEAR_FIRST, "$1-$2-$3")
    if not dialect.epoch:
        iso = iso.str.replace(_COMPACT, "$1-$2-${3}T$4:$5:$6$7").str.replace(_COMPACT_MINUTES, "$1-$2-${3}T$4:$5$6")
    parts = column.select(parts=iso.str.extract_groups(_PARTS), text=text).unnest("parts")
    date, hour, minute, seconds, offset = (pl.nth(index) for index in range(5))
    clock = date + "T" + hour.fill_null("0").str.zfill(2) + ":" + minute.fill_null("00") + seconds.fill_null(":00")
    zoned = usual_time(clock + offset.replace("UTC", "Z"))
    local = pl.when(offset.is_null()).then(clock).str.to_datetime("%Y-%m-%dT%H:%M:%S%.f", time_unit="us", strict=False)
    if not (form := dialect.time_format):
        zoned = zoned.fill_null(_epoch(pl.col("text"), dialect.epoch))
    else:
        own = by_format(pl.col("text"), form)
        if any(code in form for code in ("%z", "%:z", "%#z")):
            zoned, local = own.cast(TIME).fill_null(zoned), pl.when(own.is_null()).then(local)
        else:
            zoned, local = pl.when(own.is_null()).then(zoned), own.fill_null(local)
    both = parts.select(zoned=zoned, local=local)
    return both["zoned"], both["local"]


def by_format(text: pl.Expr, form: str) -> pl.Expr:
    if re.search("%[-_0]?[HIkl]", form) and "%M" not in form:  # Polars wants minutes with an hour
        text, form = text + " 00", f"{form} %M"
    return text.str.to_datetime(form.replace(".%f", "%.f"), time_unit="us", strict=False)


def could_be_hours(column: pl.Series) -> bool:
    """Whether these look like 2026030101, which is also an epoch."""
    text = (
        column.drop_nulls().unique().cast(pl.String).str.strip_chars()
        if column.dtype.is_integer() or column.dtype == pl.String
        else pl.Series([""])
    )
    return len(text) > 2 and bool(text.str.contains(r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d$").all())


def _epoch(text: pl.Expr, unit: Epoch | None) -> pl.Expr:
    whole, real = text.cast(pl.Int64, strict=False), text.cast(pl.Float64, strict=False)
    readings = []
    for name, per_second in _PER_SECOND.items():
        low, high = (EARLIEST // 10**6, LATEST // 10**6) if unit else _RECOGNISED
        exact = whole // (per_second // 10**6) if per_second > 10**6 else whole * (10**6 // per_second)
        micros = exact.fill_null((real * (1e6 / per_second)).round().cast(pl.Int64, strict=False))
        if unit in (None, name):
            readings.append(pl.when((real / per_second).is_between(low, high, closed="left")).then(micros))
    return pl.coalesce(readings).cast(TIME)


def write_times(time: pl.Expr) -> pl.Expr:
    return time.dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ")
