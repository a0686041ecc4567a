"""ISO 8601 text to UTC times. Files and messages share this, so the same text always means the same instant."""

from typing import Literal

import polars as pl

from offbeat_connectors.readings import TIME, Fault, first_reason

_USUAL = "%Y-%m-%dT%H:%M:%S%.f%#z"
# Date, then optionally hour, minute, seconds and offset.
_PARTS = r"^(\d{4}-\d\d-\d\d)(?:[T ](\d\d?):(\d\d)(:\d\d(?:\.\d+)?)? ?(Z|UTC|[+-]\d\d(?::?\d\d)?)?)?$"
# The same without separators, as HL7 and many loggers write it. Fewer digits could be an epoch.
_COMPACT = r"^(\d{4})(\d\d)(\d\d)T?(\d\d)(\d\d)(\d\d)(\D.*)?$"
_EITHER: tuple[Literal["earliest", "latest"], ...] = ("earliest", "latest")
# The years 1000 to 9000, in microseconds. Placeholders such as 0001-01-01 and 9999-12-31 fall outside.
_EARLIEST, _LATEST = -30_610_224_000_000_000, 221_845_392_000_000_000


def read_times(column: pl.Series, timezone: str | None) -> pl.DataFrame:
    """`time`, whether it is `ambiguous`, and the `reason` where there is none.

    `column` holds text, dates or datetimes. A time without an offset is read in `timezone`. When clocks go back it is
    the first of the two instants; one that clocks skipped is a bad time.
    """
    zoned = local = pl.repeat(None, len(column), dtype=pl.Datetime("us"), eager=True)
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone:
        zoned = column
    elif column.dtype in (pl.Datetime, pl.Date):
        local = column.cast(pl.Datetime("us"))
    elif column.dtype == pl.String:
        zoned = column.str.to_datetime(_USUAL, time_unit="us", time_zone="UTC", strict=False)
        # The parser would take "01-02-03T..." for the year 1, and that is refused below.
        if zoned.null_count() > column.null_count():
            zoned, local = _read_any(column)
    time = later = zoned = zoned.cast(TIME)
    if timezone and local.null_count() < len(local):
        time, later = (
            zoned.fill_null(local.dt.replace_time_zone(timezone, ambiguous=which, non_existent="null").cast(TIME))
            for which in _EITHER
        )
    plausible = pl.col("time").dt.epoch("us").is_between(_EARLIEST, _LATEST).fill_null(False)
    reason = first_reason(
        [
            (pl.col("absent"), Fault.MISSING_FIELD),
            (pl.col("local") & (timezone is None), Fault.NO_TIMEZONE),
            (~plausible, Fault.BAD_TIME),
        ]
    )
    parsed = pl.DataFrame({"time": time, "absent": column.is_null(), "local": local.is_not_null()})
    return parsed.select(time=pl.when(plausible).then("time"), ambiguous=time.ne_missing(later), reason=reason)


def _read_any(column: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Times with an offset, and times without."""
    text = column.str.strip_chars().str.to_uppercase().str.replace(_COMPACT, "$1-$2-${3}T$4:$5:$6$7")
    parts = text.str.extract_groups(_PARTS).struct.unnest()
    date, hour, minute, seconds, offset = (pl.nth(index) for index in range(5))
    clock = date + "T" + hour.fill_null("0").str.zfill(2) + ":" + minute.fill_null("00") + seconds.fill_null(":00")
    both = parts.select(
        zoned=(clock + offset.replace("UTC", "Z")).str.to_datetime(
            _USUAL, time_unit="us", time_zone="UTC", strict=False
        ),
        local=pl.when(offset.is_null())
        .then(clock)
        .str.to_datetime("%Y-%m-%dT%H:%M:%S%.f", time_unit="us", strict=False),
    )
    return both["zoned"], both["local"]


def write_times(time: pl.Expr) -> pl.Expr:
    return time.dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ")
