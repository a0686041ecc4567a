"""What a backtest notes as it goes, for the report: error over time, alerts, and a few example forecasts."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from offbeat.arrays import Floats, Ints, with_room
from offbeat.engine import Applied, Engine
from offbeat.forecasts import Forecasts
from offbeat.variables import STATIC

BUCKETS = 60
EXAMPLES = 6
CURVE_POINTS = 12
MIN_BUCKET_SCORES = 10  # per variable


@dataclass(frozen=True)
class Example:
    forecasts: Forecasts  # of one entity
    place: int  # of the series shown


class Chronicle:
    """Both are spread evenly over the readings, not over time, so gaps and stray dates do not squeeze the rest."""

    def __init__(self) -> None:
        self.examples: list[Example] = []
        self.assessed: dict[str, list[pl.DataFrame]] = {}  # by alert rule
        self._ends: dict[int, int] = {}  # the newest time in each bucket
        self._sums: Floats = np.zeros((0, BUCKETS, 4))  # by variable: count, error, persistence's error, covered

    def note(self, engine: Engine, applied: Applied, now: int, share_done: float) -> None:
        bucket = min(int(share_done * BUCKETS), BUCKETS - 1)
        self._sums = with_room(self._sums, len(engine.variables))
        for scores in applied.scores:
            self._ends[bucket] = now
            columns = (
                np.ones(len(scores.rows)),
                abs(scores.miss("value")),
                abs(scores.miss("naive")),
                scores.covered(),
            )
            np.add.at(self._sums[:, bucket], scores.rows["variable"], np.stack(columns, axis=1))
        if share_done * (EXAMPLES + 1) >= len(self.examples) + 1 and len(self.examples) < EXAMPLES:
            self._take_example(engine, now)

    def note_forecasts(self, forecasts: Forecasts) -> None:
        for one in forecasts.assessments:
            entities = pl.Series(forecasts.entities, dtype=pl.String).gather(one.window)
            columns = {"entity": entities, "origin": forecasts.origins[one.window], "last": one.last, "open": one.open}
            self.assessed.setdefault(one.rule, []).append(pl.DataFrame(columns))

    def timeline(self) -> tuple[Ints, Floats, Floats]:
        """Times, with error over persistence's (a geometric mean over variables) and coverage (their median)."""
        points = []
        for bucket, time in sorted(self._ends.items()):
            count, error, naive, covered = self._sums[:, bucket].T
            usable = (count >= MIN_BUCKET_SCORES) & (error > 0) & (naive > 0)
            if usable.any():
                ratio = np.exp(np.log(error[usable] / naive[usable]).mean())
                points.append((time, ratio, np.median(covered[usable] / count[usable])))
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
