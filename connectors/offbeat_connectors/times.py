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
_BARE_EPOCH = r"^(?:[0-9]{10}|[0-9]{13}|[0-9]{16}|[0-9]{19})$"
_PLAIN_LOCAL = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T(?:[01][0-9]|2[0-3]):[0-9]{2}:[0-9]{2}$"
_YEAR_FIRST = r"^(\d{4})/(\d\d)/(\d\d)"
_EITHER: tuple[Literal["earliest", "latest"], ...] = ("earliest", "latest")
_NANOS: dict[Epoch, int] = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_LONG_NANOS: dict[Epoch, int] = {"m": 60 * 10**9, "h": 3600 * 10**9, "d": 86_400 * 10**9}  # only where they are named
_HALF_DAY = r"(?i)(\d\s*[ap])\.?\s?(?:m\b\.?|$)"  # as in "1:00 a" and "1:00 p.m."
# An epoch's unit is told by its size from 2001 to 2286, where each has its own number of digits.
_RECOGNISED = 10**9, 10**10
_EXCEL_1970 = 25_569
HOURS = r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d"  # such as 2026030101
FEW = 1000  # times, up to which a search for repeats costs more than it saves
_LOCAL = pl.Datetime("us")


def usual_time(text: pl.Expr) -> pl.Expr:
    """RFC 3339, or null. It would take "01-02-03T..." for the year 1, so the range must be checked."""
    return text.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="us", time_zone="UTC", strict=False, cache=False)


def one_time(text: str, timezone: str | None) -> int:
    """As a person types it, in microseconds. Raises ValueError, whose text says why."""
    time, _, reason = read_times(pl.Series([text[:100]]), Dialect(timezone=timezone)).cast({TIME: pl.Int64}).row(0)
    if reason == Fault.NO_TIMEZONE:
        raise ValueError("end the time with Z or an offset such as -05:00, or set input.timezone")
    if reason:
        raise ValueError("expected a time such as 2026-03-01T03:00Z")
    return int(time)


def read_times(column: pl.Series, dialect: Dialect) -> pl.DataFrame:
    """Returns `time`, any `second_time` that it could be, and the `reason` where there is none.

    `column` holds text, numbers, dates or datetimes. A time without an offset is read in the dialect's zone. When
    clocks go back, `time` is the first of the two instants. One that clocks skipped is a bad time.
    """
    if column.dtype == pl.String and len(column) > FEW:
        runs = column.rle()  # the readings of one record mostly share a time
        if 2 * len(runs) <= len(column):
            return read_times(runs.struct.field("value"), dialect)[column.rle_id()]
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
    if (offset := dialect.stated_offset) is not None:
        time = later = zoned.fill_null((local.to_physical() - offset * 60 * 10**6).cast(TIME))
    elif (zone := dialect.timezone) and local.null_count() < len(local):
        local = local.clip(EARLIEST - 10**12, LATEST + 10**12)
        time, later = (
            zoned.fill_null(local.dt.replace_time_zone(zone, ambiguous=which, non_existent="null").cast(TIME))
            for which in _EITHER
        )
    plausible = pl.col("time").dt.epoch("us").is_between(EARLIEST, LATEST).fill_null(False)
    reason = first_reason(
        [
            (pl.col("absent"), Fault.MISSING_FIELD),
            (pl.col("local") & (dialect.timezone is None and offset is None), Fault.NO_TIMEZONE),
            (~plausible, Fault.BAD_TIME),
        ]
    )
    parsed = pl.DataFrame({"time": time, "later": later, "absent": column.is_null(), "local": local.is_not_null()})
    second_time = pl.when(pl.col("later") != pl.col("time")).then("later")
    return parsed.select(time=pl.when(plausible).then("time"), second_time=second_time, reason=reason)


def _read_any(column: pl.DataFrame, dialect: Dialect) -> tuple[pl.Series, pl.Series]:
    """Times with an offset, and times without."""
    given = column["text"]
    if not (dialect.time_format or dialect.epoch == "excel"):  # two usual forms, which need none of the patterns
        if given.str.contains(_BARE_EPOCH).all():
            epochs = column.select(_epoch(pl.col("text"), dialect.epoch)).to_series()
            return epochs, epochs.clear(len(epochs)).cast(_LOCAL)
        if given.str.contains(_PLAIN_LOCAL).all():
            plain = given.str.to_datetime("%Y-%m-%dT%H:%M:%S", time_unit="us", strict=False)
            return plain.clear(len(plain)).cast(TIME), plain
    text = pl.col("text").str.replace_all(r"\s+", " ").str.strip_chars()
    iso = text.str.to_uppercase().str.replace(_YEAR_FIRST, "$1-$2-$3")
    if not dialect.epoch:
        iso = iso.str.replace(_COMPACT, "$1-$2-${3}T$4:$5:$6$7").str.replace(_COMPACT_MINUTES, "$1-$2-${3}T$4:$5$6")
    parts = column.select(parts=iso.str.extract_groups(_PARTS), text=text).unnest("parts")
    date, hour, minute, seconds, offset = (pl.nth(index) for index in range(5))
    hour = hour.fill_null("0").str.zfill(2)
    clock = date + "T" + hour.replace("24", "00") + ":" + minute.fill_null("00") + seconds.fill_null(":00")
    carried = pl.duration(days=(hour == "24").cast(pl.Int8))  # a day's last hour is often written as 24:00
    zoned = usual_time(clock + offset.replace("UTC", "Z")) + carried
    local = pl.when(offset.is_null()).then(clock).str.to_datetime("%Y-%m-%dT%H:%M:%S%.f", time_unit="us", strict=False)
    local += carried
    if dialect.epoch == "excel":  # local days since 30 December 1899
        millis = ((pl.col("text").cast(pl.Float64, strict=False) - _EXCEL_1970) * 86_400_000).round()
        local = local.fill_null((millis * 1000).cast(pl.Int64, strict=False).cast(_LOCAL))
    elif not (form := dialect.time_format):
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
    form = form.replace(".%f", "%.f").replace("%T", "%H:%M:%S").replace("%R", "%H:%M")
    if re.search("%[-_0]?[HIkl]", form) and "%M" not in form:  # Polars wants minutes with an hour
        text, form = text + " 00", f"{form} %M"
    if re.search("%[pP]", form):
        text = text.str.replace(_HALF_DAY, "${1}m")
    time = text.str.to_datetime(form, time_unit="us", strict=False)
    if (midnight := re.sub("%[-_0]?[Hk]", "24", form)) == form:
        return time
    next_day = (pl.when(time.is_null()).then(text) + " 00").str.to_datetime(
        f"{midnight} %H", time_unit="us", strict=False
    )
    return time.fill_null(next_day + pl.duration(days=1))


def could_be_hours(column: pl.Series) -> bool:
    """Whether these look like 2026030101, which is also an epoch."""
    text = (
        column.drop_nulls().unique().cast(pl.String).str.strip_chars()
        if column.dtype.is_integer() or column.dtype == pl.String
        else pl.Series([""])
    )
    return len(text) > 2 and bool(text.str.contains(f"^{HOURS}$").all())


def _epoch(text: pl.Expr, unit: Epoch | None) -> pl.Expr:
    whole, real = text.cast(pl.Int64, strict=False), text.cast(pl.Float64, strict=False)
    readings = []
    for nanos in [(_NANOS | _LONG_NANOS)[unit]] if unit else _NANOS.values():
        low, high = (EARLIEST // 10**6, LATEST // 10**6) if unit else _RECOGNISED
        exact = whole // (1000 // nanos) if nanos < 1000 else whole * (nanos // 1000)
        micros = exact.fill_null((real * (nanos / 1000)).round().cast(pl.Int64, strict=False))
        readings.append(pl.when((real / (1e9 / nanos)).is_between(low, high, closed="left")).then(micros))
    return pl.coalesce(readings).cast(TIME)


def write_times(time: pl.Expr) -> pl.Expr:
    return time.dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ")
