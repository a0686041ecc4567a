"""Past readings laid out so that a training window can be cut at any origin, with the targets that followed it."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numba import njit

from offbeat.arrays import Floats, Ints, Records, offsets, owners, ranges
from offbeat.features import Queries
from offbeat.grid import CELL, Windows
from offbeat.settings import Settings
from offbeat.store import thinning_period
from offbeat.variables import AMOUNT, STATIC, Variables
from offbeat_connectors.readings import CLOSE, SET

MAX_TARGETS = 256  # per window, so that a fast feed costs no more than a slow one


@dataclass(frozen=True)
class Examples:
    windows: Windows
    queries: Queries
    actual: Floats


class History:
    """`readings` is a checked readings frame in order of arrival.

    Replacement, retraction and thinning apply as they do in a live window. A close ends one life of an entity:
    no window or target reaches across it.
    """

    def __init__(self, readings: pl.DataFrame, settings: Settings) -> None:
        self.forecast = settings.forecast
        self.variables = Variables(settings.variables, settings.limits.variables)
        table = self._settled(readings)
        self.cells: Records = np.empty(len(table), CELL)
        for column in ("time", "value", "variable"):
            self.cells[column] = table[column].to_numpy()
        life, time = table["life"].to_numpy().astype(np.int64), table["time"].to_numpy()
        self.start = offsets(np.bincount(life))
        self._statics = np.flatnonzero(self.variables.kind[self.cells["variable"]] == STATIC)

        # An origin lies between a row and the next, within a horizon of the row, and has a target within a horizon.
        gap = np.where(np.diff(life) == 0, np.diff(time), 0)
        rows = np.flatnonzero((gap > 0) & (gap < 2 * self.forecast.longest))
        self.row_life, self.row_time = life[rows], time[rows]
        self._earliest = (gap[rows] - self.forecast.longest).clip(0)
        self.duration = gap[rows].clip(max=self.forecast.longest) - self._earliest

    def _settled(self, readings: pl.DataFrame) -> pl.DataFrame:
        timed = readings.select(
            "entity",
            "value",
            "action",
            pl.col("time").dt.epoch("us"),
            variable=self.variables.admit(readings["variable"]),
        )
        closes = timed.filter(pl.col("action") == CLOSE).select("entity", "time", closed="time").sort("time")
        period = pl.col("time") // thinning_period(self.forecast.lookback)
        is_newest = pl.struct("entity", "variable", period).is_last_distinct()
        is_amount = pl.col("variable").is_in(np.flatnonzero(self.variables.kind == AMOUNT))
        return (
            timed.filter(pl.col("variable") >= 0)
            .unique(["entity", "variable", "time"], keep="last")
            .filter(pl.col("action") == SET)
            .sort("time")
            .filter(is_newest | (is_amount & (pl.col("value") != 0)))
            .join_asof(closes, on="time", by="entity", allow_exact_matches=False, check_sortedness=False)
            .sort("entity", "time", "variable")
            .select("time", "variable", "value", life=pl.struct("entity", "closed").rle_id())
        )

    def draw(self, rng: np.random.Generator, count: int, weights: Floats | None = None) -> Examples:
        """Examples at origins spread evenly over time, or in proportion to `weights` (one per `row_time`)."""
        chance = np.cumsum(self.duration * (1.0 if weights is None else weights))
        rows = np.searchsorted(chance, rng.random(count) * chance[-1], side="right")
        origin = self.row_time[rows] + self._earliest[rows] + rng.integers(self.duration[rows])
        life = self.row_life[rows]
        reach = origin[:, None] + [-self.forecast.lookback, 0, self.forecast.longest]
        first, middle, end = _search(self.cells, self.start[life], self.start[life + 1], reach).T

        shown, start = _with_statics(self.cells, self._statics, self.start[life], first, middle, len(self.variables))
        available = end - middle
        taken = available.clip(max=MAX_TARGETS)
        window = owners(taken)
        place = ranges(np.zeros_like(taken), taken)
        picked = np.where(available[window] > MAX_TARGETS, rng.integers(available[window]), place)
        targets = self.cells.take(middle[window] + picked)
        queries = Queries(window, targets["variable"].astype(np.int64), targets["time"])
        return Examples(Windows(origin, start, self.cells.take(shown)), queries, targets["value"])


@njit(cache=True, nogil=True)
def _search(cells: Records, begin: Ints, end: Ints, times: Ints) -> Ints:
    """For each of `times` (ranges, k), the first cell after it within that range."""
    found = np.empty_like(times)
    for r in range(len(times)):
        for k in range(times.shape[1]):
            low, high = begin[r], end[r]
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if cells[middle].time <= times[r, k] else (low, middle)
            found[r, k] = low
    return found


@njit(cache=True, nogil=True)
def _with_statics(cells: Records, statics: Ints, born: Ints, first: Ints, end: Ints, width: int) -> tuple[Ints, Ints]:
    """Cells first to end for each window, after the newest earlier cell of each static variable; and the offsets."""
    shown = np.empty((end - first).sum() + len(first) * min(width, len(statics)), np.int64)
    start, newest = np.zeros(len(first) + 1, np.int64), np.zeros(width, np.int64)
    size = 0
    for w in range(len(first)):
        earlier = statics[np.searchsorted(statics, born[w]) : np.searchsorted(statics, first[w])]
        for i in earlier:
            newest[cells[i].variable] = i
        for i in earlier:
            if newest[cells[i].variable] == i:
                shown[size] = i
                size += 1
        for i in range(first[w], end[w]):
            shown[size] = i
            size += 1
        start[w + 1] = size
    return shown[:size], start
