"""The report's figures. All of them come from forecasts.parquet."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from offbeat.backtest import wording
from offbeat.backtest.scores import Contrast, Kinds, contrast, of_kind, scored
from offbeat.base.durations import DAY
from offbeat.monitoring.scoreboard import UNUSUAL
from offbeat.settings import ForecastSettings

RIVALS = {
    "persistence": "repeating the last value",
    "yesterday": "the same time yesterday",
    "outside": "the outside forecast",
}
WORST, LEAST_SCORES = 5, 20  # entities and days listed, and the scores that one needs to be
DRAWN_WORST, DRAWN_TYPICAL, STEPS = 4, 2, 40
_ERROR, _NAIVE, _ORIGIN = pl.col("offbeat_error"), pl.col("persistence_error"), pl.col("origin").dt.epoch("us")
_MEANS = {"scores": pl.len(), "error": _ERROR.mean(), "persistence": _NAIVE.mean(), "coverage": pl.mean("covered")}
Row = dict[str, Any]


def naive_rival(persistence: Contrast | None, kinds: Kinds) -> str:
    """What the overall ratio is against."""
    amounts = persistence and {*persistence.variables} <= {*of_kind(kinds, "amount", "counter")}
    return "always saying none" if amounts else RIVALS["persistence"]


@dataclass(frozen=True)
class Findings:
    rival: str  # the naive one, in words
    extent: Row  # entities, scores, and the first and last origins
    contrasts: dict[str, Contrast]  # with those of RIVALS that gave forecasts
    coverage: float  # the median over the headline's variables
    variables: list[Row]  # worst first; each has its `horizons`; it and they have an `unusual`, or None
    unusual: Contrast | None
    worst_entities: list[Row]
    worst_days: list[Row]
    timeline: pl.DataFrame  # in steps with equally many forecasts
    examples: list[Row]

    def conclusion(self) -> str:
        extent, persistence = self.extent, self.contrasts.get("persistence")
        dates = " to ".join(dict.fromkeys(wording.when(extent[end], "%Y-%m-%d") for end in ("first", "last")))
        scope = f"on {wording.counted(extent['entities'], 'entity', 'entities')}, {dates}"
        if persistence is None:
            return f"There is no ratio to give: Offbeat or repeating the last value made no error at all, {scope}."
        own = persistence.overall
        verdict = "" if own.side() or own.low is None else " That could be luck."
        return f"Offbeat had {wording.difference(own, self.rival)}, {scope}.{verdict}"


def findings_of(forecasts: pl.LazyFrame, kinds: Kinds, forecast: ForecastSettings) -> Findings | None:
    """None if no reading followed any forecast."""
    rows = scored(forecasts, kinds)
    extent = rows.select(entities=pl.n_unique("entity"), scores=pl.len(), first=_ORIGIN.min(), last=_ORIGIN.max())
    if not (whole := extent.collect().row(0, named=True))["scores"]:
        return None
    rivals = [name for name in RIVALS if f"{name}_error" in rows.collect_schema()]
    contrasts = {name: own for name in rivals if (own := contrast(rows, "offbeat_error", f"{name}_error", kinds))}
    last, ends = pl.col("last"), {"low": UNUSUAL, "high": 1 - UNUSUAL}
    skill = _brier_skill(rows)
    means = rows.group_by("variable").agg(**_MEANS, **{end: last.quantile(at) for end, at in ends.items()}, skill=skill)
    variables = means.collect().fill_nan(None)
    rows = rows.join(variables.lazy().select("variable", *ends, usual="error"), "variable")
    unusual = rows.filter(~last.is_between("low", "high"), ~pl.col("variable").is_in(of_kind(kinds, "angle")))
    leading = contrasts["persistence"].variables if "persistence" in contrasts else variables["variable"].to_list()
    # In each variable's own mean errors, so that variables can be added up.
    main = rows.filter(pl.col("variable").is_in(leading), pl.col("usual") > 0).with_columns(
        size=_ERROR / pl.col("usual")
    )
    return Findings(
        rival=naive_rival(contrasts.get("persistence"), kinds),
        extent=whole,
        contrasts=contrasts,
        coverage=float(np.median(variables.filter(pl.col("variable").is_in(leading))["coverage"].to_numpy())),
        variables=_variables(variables, rows, unusual, forecast),
        unusual=contrast(unusual, "offbeat_error", "persistence_error", kinds),
        worst_entities=_worst(main, pl.col("entity")),
        worst_days=_worst(main, _ORIGIN // DAY * DAY),
        timeline=_timeline(main),
        examples=_examples(main),
    )


def _brier_skill(rows: pl.LazyFrame) -> pl.Expr:
    """For an amount's chance, 1 is perfect, and 0 is no better than always giving the share that were above zero."""
    if "chance" not in rows.collect_schema():
        return pl.lit(None, pl.Float64)
    wet = (pl.col("actual") > 0).cast(pl.Float64)
    return pl.when(wet.var(0) > 0).then(1 - ((pl.col("chance") - wet) ** 2).mean() / wet.var(0))


def _variables(means: pl.DataFrame, rows: pl.LazyFrame, unusual: pl.LazyFrame, forecast: ForecastSettings) -> list[Row]:
    """Returns each variable's figures, worst first. A query's lead counts under the first horizon that reaches it."""
    horizons = pl.lit(pl.Series(forecast.horizons))
    lead = pl.col("time").dt.epoch("us") - _ORIGIN
    horizon = horizons.gather(horizons.search_sorted(lead).clip(0, len(forecast.horizons) - 1))
    ahead = rows.group_by("variable", horizon=horizon).agg(**_MEANS, skill=_brier_skill(rows))
    unusual_ahead = unusual.group_by("variable", horizon=horizon).agg(
        unusual=pl.struct([mean.alias(name) for name, mean in _MEANS.items()])
    )
    ahead = ahead.join(unusual_ahead, ["variable", "horizon"], "left").sort("horizon")
    by_horizon = ahead.collect().rows_by_key("variable", named=True)
    tails = unusual.group_by("variable").agg(**_MEANS).collect().rows_by_key("variable", named=True, unique=True)
    ordered = means.sort(-(pl.col("error") / pl.col("persistence")).fill_nan(1), "variable").rows(named=True)
    return [row | {"horizons": by_horizon[row["variable"]], "unusual": tails.get(row["variable"])} for row in ordered]


def _by(rows: pl.LazyFrame, key: pl.Expr) -> pl.LazyFrame:
    """The ratio is a geometric mean over variables, as the report's first figure is."""
    sums = rows.group_by("variable", key=key).agg(
        pl.len(), pl.sum("size", "covered"), logs=(_ERROR.sum() / _NAIVE.sum()).log()
    )
    means = (pl.sum(name).alias(mean) / pl.sum("len") for name, mean in (("size", "size"), ("covered", "coverage")))
    ratio = pl.col("logs").filter(pl.col("logs").is_finite()).mean().exp()
    return sums.group_by("key").agg(*means, scores=pl.sum("len"), ratio=ratio)


def _worst(rows: pl.LazyFrame, key: pl.Expr) -> list[Row]:
    each = _by(rows, key).filter(pl.col("scores") >= LEAST_SCORES)
    return each.sort(-pl.col("size"), "key").head(WORST).collect().rows(named=True)


def _timeline(rows: pl.LazyFrame) -> pl.DataFrame:
    counts = rows.group_by("origin").len().sort("origin").collect()
    steps = min(STEPS, int(counts["len"].sum()) // (5 * LEAST_SCORES))
    passed = pl.col("len").cast(pl.Int64).cum_sum() - pl.col("len")
    numbered = counts.lazy().select("origin", step=passed * steps // pl.sum("len"))
    rows = rows.join(numbered, "origin")
    times = rows.group_by(key="step").agg(time=_ORIGIN.median().cast(pl.Int64))
    return _by(rows, pl.col("step")).join(times, "key").drop_nulls().sort("key").collect()


def _examples(rows: pl.LazyFrame) -> list[Row]:
    """The worst misses, each of another entity or day, and then some of middling size."""
    shown = rows.select(
        "entity", "variable", "model", "value", "actual", "size", _ORIGIN, pl.col("time").dt.epoch("us")
    )
    order = ["entity", "variable", "origin", "time"]
    worst = shown.sort(-pl.col("size"), *order).head(5000).with_columns(day=pl.col("time") // DAY)
    worst = worst.unique(["entity", "day"], keep="first", maintain_order=True).drop("day").head(DRAWN_WORST)
    typical = (
        shown.sort((pl.col("size") - 1).abs(), *order).head(500).unique("variable", keep="first", maintain_order=True)
    )
    both = [worst.with_columns(worst=True), typical.head(DRAWN_TYPICAL).with_columns(worst=False)]
    return pl.concat(both).collect().rows(named=True)
