"""How well each alert rule did in a backtest, beside plain thresholds on the current value."""

import math
from typing import Any

import polars as pl

from offbeat.base.durations import DAY, SECOND
from offbeat.settings import AlertSettings

_NEAREST: dict[str, Any] = {"by": "entity", "allow_exact_matches": False, "check_sortedness": False}


def judge_rule(rule: AlertSettings, assessed: pl.DataFrame, readings: pl.DataFrame, lookback: int) -> dict[str, Any]:
    """`assessed` is as the recorder has it. `readings` are the variable's, as Outcomes gives them."""
    sign, time = -rule.side, pl.col("time")
    seen = readings.join(assessed.group_by("entity").agg(pl.last("threshold"), began=pl.min("origin")), "entity").sort(
        "time"
    )
    rows = assessed.sort("origin")
    if rule.readings > 1:  # so many in a row are past a level if the mildest of them is
        mildest = sign * (sign * pl.col("value")).rolling_max(rule.readings).over("entity").fill_null(math.inf)
        seen = seen.with_columns(value=mildest)
        lasts = seen.select("entity", origin="time", last="value")
        rows = rows.drop("last").join_asof(lasts, on="origin", by="entity", check_sortedness=False)
        rows = rows.with_columns(pl.col("last").fill_null(sign * math.inf))
    crossings = seen.filter(sign * pl.col("value") < sign * pl.col("threshold"))
    onsets = crossings.filter(time.diff().over("entity").fill_null(rule.within + 1) > rule.within)
    onsets = onsets.filter(time >= pl.col("began"))
    days = rows.select(pl.col("origin").diff().over("entity").clip(0, lookback).sum()).item() / DAY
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
    margin, often = sign * (pl.col("last") - pl.col("threshold")), int(rows["open"].sum())
    rows, terms = rows.with_columns(past=margin < 0), (onsets, rule.within, days)
    # Where readings tie, as at no rain, the next level that has been read may be open for far longer.
    levels = rows.group_by(margin=margin).len().filter(pl.col("margin").is_finite()).sort("margin")
    nearest = (levels["len"].cum_sum().cast(pl.Int64) - often).abs().arg_min()
    matched = levels["margin"][nearest] if often and nearest is not None else 0
    return {
        "forecasts": len(rows),
        "followed_by_a_crossing": int(rows["crossed"].sum()),
        "onsets": len(onsets),
        "entity_days": days,
        "rule": _figures(rows, pl.col("open"), *terms),
        "threshold": _figures(rows, pl.col("past"), *terms),
        "matched_threshold": {"at": rule.threshold + sign * matched} | _figures(rows, margin <= matched, *terms),
    }


def _figures(rows: pl.DataFrame, raised: pl.Expr, onsets: pl.DataFrame, within: int, days: float) -> dict[str, Any]:
    """An onset is warned of if the alert stood at the last forecast before it; its lead is how long it had stood.

    An alert is false if the threshold was not crossed while it stood, nor within the rule's span afterwards.
    """
    rows = rows.with_columns(raised=raised)
    opening = pl.col("raised") & ~pl.col("raised").shift(fill_value=False)
    rows = rows.with_columns(
        since=pl.when(opening).then("origin").forward_fill().over("entity"), opening=opening.over("entity")
    )
    warned = onsets.join_asof(rows, left_on="time", right_on="origin", tolerance=within, **_NEAREST).filter("raised")
    right, alerts, crossed = (
        int(column.sum()) for column in (rows["raised"] & rows["crossed"], rows["raised"], rows["crossed"])
    )
    borne_out = rows.filter("raised").group_by("entity", "since").agg((pl.col("crossed") | pl.col("past")).any())
    false = int((~borne_out["crossed"]).sum())
    return {
        "alerts": int(rows["opening"].sum()),
        "share_open": alerts / len(rows) if len(rows) else None,
        "false_alerts": false,
        "false_alerts_per_entity_day": false / days if days else None,
        "warned": len(warned),
        "precision": right / alerts if alerts else None,
        "recall": right / crossed if crossed else None,
        "onsets_warned": len(warned) / len(onsets) if len(onsets) else None,
        "median_lead_minutes": warned.select(
            (pl.col("time") - pl.col("since")).clip(0, within).median() / (60 * SECOND)
        ).item(),
    }
