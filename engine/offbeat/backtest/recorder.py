"""What a backtest notes as it goes, for the report: error over time, alerts, and a few example forecasts."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl

from offbeat.base.arrays import Floats, Ints
from offbeat.engine.engine import Applied, Engine
from offbeat.forecasting.forecasts import Forecasts
from offbeat.monitoring.scoreboard import Tally, coverage, relative_mae
from offbeat.windows.variables import STATIC
from offbeat_connectors.readings import TIME

BUCKETS = 60
EXAMPLES = 6
CURVE_POINTS = 12
MIN_BUCKET_SCORES = 10  # per variable
CHANCES = pl.Schema({"entity": pl.String(), "origin": TIME, "rule": pl.String(), "chance": pl.Float64()})


@dataclass(frozen=True)
class Example:
    forecasts: Forecasts  # of one entity
    place: int  # of the series shown


class BacktestRecorder:
    """Both are spread evenly over the readings, not over time, so gaps and stray dates do not squeeze the rest."""

    def __init__(self) -> None:
        self.examples: list[Example] = []
        self.assessed: dict[str, list[pl.DataFrame]] = {}  # by alert rule
        self._ends: dict[int, int] = {}  # the newest time in each bucket
        self._sums: dict[str, Floats] = defaultdict(lambda: np.zeros((BUCKETS, 6)))  # by variable, in Tally's order

    def note(self, engine: Engine, applied: Applied, now: int, share_done: float) -> None:
        bucket = min(int(share_done * BUCKETS), BUCKETS - 1)
        for scores in applied.scores:
            self._ends[bucket], number = now, scores.rows["variable"]
            columns = (None, abs(scores.miss("value")), abs(scores.naive_miss()), scores.covered())
            sums = np.stack([np.bincount(number, column) for column in columns], axis=1)
            for place in np.flatnonzero(sums[:, 0]).tolist():
                self._sums[scores.variables.names[place]][bucket, : len(columns)] += sums[place]
        if share_done * (EXAMPLES + 1) >= len(self.examples) + 1 and len(self.examples) < EXAMPLES:
            self._take_example(engine, now)

    def note_forecasts(self, forecasts: Forecasts) -> None:
        for one in forecasts.assessments:
            entities = pl.Series(forecasts.entities, dtype=pl.String).gather(one.window)
            columns = {"entity": entities, "origin": forecasts.origins[one.window], "last": one.last, "open": one.open}
            columns["chance"] = one.chance
            self.assessed.setdefault(one.rule, []).append(pl.DataFrame(columns))

    def chances(self) -> pl.DataFrame:
        """Each rule's, for every forecast of its variable."""
        parts = [
            pl.concat(own).with_columns(rule=pl.lit(rule)).select(CHANCES.names()).cast(CHANCES)
            for rule, own in self.assessed.items()
        ]
        return pl.concat([CHANCES.to_frame(), *parts]).unique(CHANCES.names()[:3], keep="last", maintain_order=True)

    def timeline(self, variables: Collection[str]) -> tuple[Ints, Floats, Floats]:
        """Times, with error over persistence's (a geometric mean over variables) and coverage (their median)."""
        points = []
        for bucket, time in sorted(self._ends.items()):
            own = {name: Tally(*self._sums[name][bucket].tolist()) for name in variables}
            own = {name: tally for name, tally in own.items() if tally.count >= MIN_BUCKET_SCORES}
            if ratio := relative_mae(own):
                points.append((time, ratio, coverage(own)))
        times, ratios, coverages = np.array(points).reshape(-1, 3).T
        return times.astype(np.int64), ratios, coverages

    def _take_example(self, engine: Engine, now: int) -> None:
        """Chosen without looking ahead: of an active entity, the liveliest variable that has not been shown yet."""
        slots, longest = engine.entities.used(), engine.settings.forecast.longest
        active = slots[engine.entities.table["clock"][slots] > now - longest]
        if not len(active):
            return
        slot = active[np.argsort(engine.store.sizes(active), kind="stable")[len(active) // 2]]
        leads = np.linspace(longest / CURVE_POINTS, longest, CURVE_POINTS).astype(np.int64).tolist()
        forecasts = engine.peek(engine.entities.names[slot], leads, now)
        if forecasts and len(forecasts.series.variable):
            series = forecasts.series
            shown = [example.forecasts.series.variable[example.place] for example in self.examples]
            stale = np.isin(series.variable, shown) | (series.variables.kind[series.variable] == STATIC)
            moves = series.features["count"] * series.features["moving"]
            self.examples.append(Example(forecasts, int(np.lexsort((moves, ~stale))[-1])))
