"""Sets backtests side by side, on the forecasts that all of them made."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import polars as pl

from offbeat.backtest.scores import KEYS, Contrast, Kinds, contrast, scored
from offbeat.base.errors import UsageError

# Resampling sees the luck of the data, and not that of training. docs/backtests.md has what a seed alone does.
SEED_MARGIN = 0.02


@dataclass(frozen=True)
class Comparison:
    scores: int
    entities: int
    left_out: dict[str, int]  # each run's scores that another lacks
    unlike: list[str]  # variables that are left out, since most of their readings differ between the runs
    against_persistence: dict[str, Contrast | None]
    pairs: dict[tuple[str, str], Contrast | None]  # the first one's error over the second's

    def side(self, one: str, other: str) -> int:
        """-1 if the one is better by more than noise, 1 if the other is, and otherwise 0."""
        if (one, other) not in self.pairs:
            return -self.side(other, one)
        return own.overall.side(SEED_MARGIN) if (own := self.pairs[one, other]) else 0

    def winner(self) -> str | None:
        runs = self.left_out.keys()
        return next((one for one in runs if all(self.side(one, other) < 0 for other in runs - {one})), None)


def compared(runs: Mapping[str, pl.LazyFrame], kinds: Kinds) -> Comparison:
    each = [scored(rows, kinds).unique(KEYS, keep="last") for rows in runs.values()]
    common = each[0].select(*KEYS, "persistence_error")
    for number, rows in enumerate(each):
        own = {f"error{number}": pl.col("offbeat_error"), f"actual{number}": pl.col("actual")}
        common = common.join(rows.select(*KEYS, **own), KEYS)
    both = common.collect()
    if not len(both):
        raise UsageError("these backtests scored no forecast in common; run them on one file, with a horizon in common")
    agrees = pl.all_horizontal(pl.col("^actual.*$").is_close(pl.col("actual0"), rel_tol=1e-6, abs_tol=1e-9))
    telling = (pl.col("actual0") != 0) | ~agrees  # 0 is the same in most units
    alike = agrees.filter(telling).mean().fill_null(1).over("variable") >= 0.5
    agreeing = both.filter(agrees, alike)
    if not len(agreeing):
        raise UsageError("these backtests were scored on different readings; run them on one file, in the same units")
    rows, names = agreeing.lazy(), list(runs)
    return Comparison(
        len(agreeing),
        agreeing["entity"].n_unique(),
        {name: own.select(pl.len()).collect().item() - len(agreeing) for name, own in zip(names, each, strict=True)},
        sorted(both.filter(~alike)["variable"].unique()),
        {name: contrast(rows, f"error{number}", "persistence_error", kinds) for number, name in enumerate(names)},
        {
            (names[later], names[earlier]): contrast(rows, f"error{later}", f"error{earlier}", kinds)
            for earlier, later in combinations(range(len(names)), 2)
        },
    )
