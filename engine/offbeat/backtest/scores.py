"""Turns the rows of forecasts.parquet into errors, and says how sure a difference between two forecasters is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy import special

from offbeat.base.arrays import Floats
from offbeat.base.durations import DAY
from offbeat.monitoring.scoreboard import Tally, headline
from offbeat.settings import VariableSettings

KEYS = ["entity", "origin", "variable", "time"]
RESAMPLES, CONFIDENCE = 1000, 0.95
LEAST_BLOCKS = 5  # entities or days, from fewer of which nothing can be said of luck
MOST_BLOCKS = 400  # more are dealt into so many groups, which are resampled whole
Kinds = Mapping[str, Mapping[str, Any]]  # by variable: what `kind_of` gives


def kind_of(own: VariableSettings) -> dict[str, Any]:
    low, high = own.range or (0, 360)
    return {"kind": own.kind, "unit": own.unit, "turn": high - low if own.kind == "angle" else None}


def of_kind(kinds: Kinds, *wanted: str) -> list[str]:
    return [name for name, own in kinds.items() if own["kind"] in wanted]


def miss(forecast: pl.Expr) -> pl.Expr:
    """The absolute error, by the shortest arc for angles."""
    apart, turn = (pl.col("actual") - forecast).abs(), pl.col("turn")
    return pl.when(turn.is_null()).then(apart).otherwise(pl.min_horizontal(apart % turn, turn - apart % turn))


def scored(forecasts: pl.LazyFrame, kinds: Kinds) -> pl.LazyFrame:
    """The rows that a reading followed, with `covered` and the errors of `offbeat`, `persistence` and the others."""
    variable, actual, lower, upper = map(pl.col, ("variable", "actual", "lower", "upper"))
    turns = {name: own["turn"] for name, own in kinds.items() if own["turn"]}
    rows = forecasts.drop_nulls(["value", "actual", "last"]).filter(~variable.is_in(of_kind(kinds, "static")))
    rows = rows.with_columns(turn=variable.replace_strict(turns, default=None, return_dtype=pl.Float64))
    slack, turn = 1e-6 * actual.abs(), pl.col("turn")
    clockwise = (upper - lower >= turn) | ((actual - lower + slack) % turn <= (upper - lower) % turn + 2 * slack)
    others = {f"{name}_error": miss(pl.col(name)) for name in ("yesterday", "outside") if name in rows.collect_schema()}
    return rows.with_columns(
        offbeat_error=miss(pl.col("value")),
        persistence_error=miss(pl.when(variable.is_in(of_kind(kinds, "amount", "counter"))).then(0).otherwise("last")),
        covered=pl.coalesce(clockwise, actual.is_between(lower - slack, upper + slack)),
        **others,
    )


@dataclass(frozen=True)
class Ratio:
    """One mean absolute error over another, with its interval where there is enough to resample."""

    ratio: float
    low: float | None
    high: float | None

    def side(self, margin: float = 0.0) -> int:
        """-1 if it is surely lower by more than that share, 1 if surely higher, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return -1 if self.high < 1 - margin else 1 if self.low > 1 + margin else 0


@dataclass(frozen=True)
class Contrast:
    overall: Ratio  # the geometric mean over `variables`
    variables: list[str]  # those with ample scores, less any amounts
    scores: int  # of those
    resampled: str | None  # "entities" or "days": whichever gave the wider interval
    each: dict[str, Ratio]


def contrast(rows: pl.LazyFrame, ours: str, theirs: str, kinds: Kinds) -> Contrast | None:
    """Of two columns of errors, on the rows that have both.

    Forecasts of one entity are not independent, nor are those of one day, so whole entities and whole days are drawn.
    """
    rows = rows.drop_nulls([ours, theirs])
    # Where the last value is always right, as for a constant, one error over another is a ratio of roundings.
    sums = rows.group_by("variable").agg(
        pl.len(), ours=pl.sum(ours), theirs=pl.sum(theirs), moves=pl.max("persistence_error") > 0
    )
    totals = sums.filter("moves").drop("moves").sort("variable").collect()
    tallies = {name: Tally(count, own, other, 0, 0, 0) for name, count, own, other in totals.rows()}
    if not (ratios := {name: tally.relative_mae for name, tally in tallies.items() if tally.relative_mae}):
        return None
    leading = [name for name in headline(tallies, of_kind(kinds, "amount", "counter")) if name in ratios] or list(
        ratios
    )
    logs, chosen = np.log(list(ratios.values())), np.isin(list(ratios), leading)
    origin, lead = pl.col("origin").dt.epoch("us"), (pl.col("time") - pl.col("origin")).dt.total_microseconds()
    days = -(-rows.select(lead.max()).collect().item() // DAY) or 1  # a block must hold a forecast's whole lead
    reaches = {}
    for name, block in (("entities", pl.col("entity")), ("days", origin // (days * DAY))):
        blocks = rows.filter(pl.col("variable").is_in(list(ratios))).group_by("variable", block=block)
        reaches[name] = _reaches(blocks.agg(pl.col(ours, theirs).sum()).collect(), logs, chosen)
    reach = np.fmax(*reaches.values())
    # Rounded, since the order of a parallel sum changes its last digits from run to run.
    ends = np.exp(np.append(logs, logs[chosen].mean()) + np.array([np.zeros_like(reach), -reach, reach])).round(6)
    found = [Ratio(own, None, None) if np.isnan(low) else Ratio(own, low, high) for own, low, high in ends.T.tolist()]
    resampled = next((name for name, own in reaches.items() if own[-1] == reach[-1]), None)
    scores = int(sum(tallies[name].count for name in leading))
    return Contrast(found[-1], leading, scores, resampled, dict(zip(ratios, found, strict=False)))


def _reaches(sums: pl.DataFrame, logs: Floats, chosen: Any) -> Floats:
    """Half the interval of each variable's log ratio, and then of the mean of those chosen. NaN with too few blocks."""
    variable, block = (sums[name].rank("dense").to_numpy().astype(np.int64) - 1 for name in ("variable", "block"))
    block %= MOST_BLOCKS
    errors = np.zeros((2, count := block.max() + 1, len(logs)))
    for side in range(2):
        np.add.at(errors[side], (block, variable), sums[:, 2 + side].to_numpy())
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES).astype(float)
    ours, theirs = draws @ errors
    with np.errstate(divide="ignore", invalid="ignore"):
        drawn = np.where((ours > 0) & (theirs > 0), np.log(ours / theirs), logs)
        spread = np.append(drawn.std(axis=0), drawn[:, chosen].mean(axis=1).std())
        erring = errors.sum(axis=0) > 0
        blocks = np.append(erring.sum(axis=0), erring[:, chosen].any(axis=1).sum())
        # Resampling a few blocks understates their spread, which Student's t and Bessel's correction make up for.
        reach = spread * np.sqrt(blocks / (blocks - 1)) * special.stdtrit(blocks - 1, (1 + CONFIDENCE) / 2)
    return np.where(blocks >= LEAST_BLOCKS, reach, np.nan)
