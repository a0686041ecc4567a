"""How well each alert rule did in a backtest, beside plain thresholds on the current value."""

from typing import Any

import polars as pl

from offbeat.base.durations import SECOND
from offbeat.settings import AlertSettings
from offbeat_connectors.readings import SET

_NEAREST: dict[str, Any] = {"by": "entity", "allow_exact_matches": False, "check_sortedness": False}


def judge_rule(rule: AlertSettings, assessed: pl.DataFrame, readings: pl.LazyFrame) -> dict[str, Any]:
    """`assessed` has entity, origin, last and open for each forecast. `readings` are as a Spool has them."""
    sign, time = -1 if rule.below is None else 1, pl.col("time")
    own = (
        readings.filter(variable=rule.variable).sort("place").unique(["entity", "time"], keep="last").filter(action=SET)
    )
    seen = own.select("entity", time.dt.epoch("us"), "value").collect().sort("time")
    crossings = seen.filter(sign * pl.col("value") < sign * rule.threshold)
    onsets = crossings.filter(time.diff().over("entity").fill_null(rule.within + 1) > rule.within)
    rows = assessed.sort("origin")
    for name, later in (("read", seen), ("crossed", crossings)):
        rows = rows.join_asof(
            later.select("entity", time.alias(name)),
            left_on="origin",
            right_on=name,
            strategy="forward",
            tolerance=rule.within,
            **_NEAREST,
        )
    # A forecast that no reading follows cannot be judged.
    rows = rows.filter(pl.col("read").is_not_null()).with_columns(crossed=pl.col("crossed").is_not_null())
    level, often = sign * pl.col("last"), int(rows["open"].sum())
    matched = rows.select(level.sort().get(often - 1)).item() if often else sign * rule.threshold
    return {
        "forecasts": len(rows),
        "followed_by_a_crossing": int(rows["crossed"].sum()),
        "onsets": len(onsets),
        "rule": _figures(rows, pl.col("open"), onsets, rule.within),
        "threshold": _figures(rows, level < sign * rule.threshold, onsets, rule.within),
        "matched_threshold": {"at": sign * matched} | _figures(rows, level <= matched, onsets, rule.within),
    }


def _figures(rows: pl.DataFrame, raised: pl.Expr, onsets: pl.DataFrame, within: int) -> dict[str, float | None]:
    """An onset is warned of if the alert stood at the last forecast before it; its lead is how long it had stood."""
    rows = rows.with_columns(raised=raised)
    opening = pl.col("raised") & ~pl.col("raised").shift(fill_value=False)
    rows = rows.with_columns(
        since=pl.when(opening).then("origin").forward_fill().over("entity"), opening=opening.over("entity")
    )
    warned = onsets.join_asof(rows, left_on="time", right_on="origin", tolerance=within, **_NEAREST).filter("raised")
    right, alerts, crossed = (
        int(column.sum()) for column in (rows["raised"] & rows["crossed"], rows["raised"], rows["crossed"])
    )
    return {
        "alerts": int(rows["opening"].sum()),
        "precision": right / alerts if alerts else None,
        "recall": right / crossed if crossed else None,
        "onsets_warned": len(warned) / len(onsets) if len(onsets) else None,
        "median_lead_minutes": warned.select(
            (pl.col("time") - pl.col("since")).clip(0, within).median() / (60 * SECOND)
        ).item(),
    }
