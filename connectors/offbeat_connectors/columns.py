"""From loosely typed columns to a decoded frame: the rules that every format shares."""

import polars as pl

from offbeat_connectors.readings import CLOSE, DECODED, RETRACT, SET, Fault, first_reason
from offbeat_connectors.times import read_times

_ABSENT = ["", "na", "n/a", "#n/a", "null", "none"]


def from_frame(table: pl.DataFrame, timezone: str | None) -> pl.DataFrame:
    """A DECODED frame from entity, time, variable and value, with `retract`, `close` and `reason` if it has them."""
    optional = {"retract": pl.lit(False), "close": pl.lit(False), "reason": pl.lit(None, pl.String)}
    table = table.with_columns(**{name: default for name, default in optional.items() if name not in table.columns})
    flags = pl.col("retract", "close").cast(pl.String).str.strip_chars().str.to_lowercase().is_in(["true", "1"])
    if table["value"].dtype == pl.String:
        values = {"value": pl.lit(None, pl.Float64), "text": pl.col("value")}
    else:
        values = {"value": pl.col("value").cast(pl.Float64), "text": pl.lit(None, pl.String)}
    return to_decoded(table.with_columns(flags.fill_null(False), **values), timezone)


def to_decoded(raw: pl.DataFrame, timezone: str | None) -> pl.DataFrame:
    """`raw` has entity, time, variable, value, text, retract, close, and a reason where one is already known.

    A reading that came as a number is in `value`, and one that came as text is in `text`.
    """
    times = read_times(raw["time"], timezone)
    entity, variable = (pl.col(name).cast(pl.String).str.strip_chars() for name in ("entity", "variable"))
    close, retract, text = pl.col("close"), pl.col("retract"), pl.col("text").str.strip_chars()
    value = pl.col("value").fill_null(text.cast(pl.Float64, strict=False))
    unreadable = value.is_null() & ~text.str.to_lowercase().is_in(_ABSENT)
    reason = first_reason(
        [
            (close & retract, Fault.BAD_FIELD),
            ((entity.fill_null("") == "") | (~close & (variable.fill_null("") == "")), Fault.MISSING_FIELD),
            (~close & ~retract & unreadable, Fault.BAD_VALUE),
        ]
    )
    decoded = raw.with_columns(time=times["time"], ambiguous=times["ambiguous"], time_reason=times["reason"]).select(
        entity=entity,
        time="time",
        variable=pl.when(~close).then(variable),
        value=pl.when(~close & ~retract).then(value),
        action=pl.when(close).then(CLOSE).when(retract).then(RETRACT).otherwise(SET),
        ambiguous="ambiguous",
        reason=pl.coalesce("reason", reason, "time_reason"),
    )
    return decoded.cast(DECODED)
