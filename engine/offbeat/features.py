"""Regroups windows into series (one variable in one window) and describes each, in one Polars query."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl

from offbeat.arrays import NEVER, Flags, Floats, Ints, Records, owners
from offbeat.counters import rises
from offbeat.grid import Windows
from offbeat.settings import ForecastSettings
from offbeat.variables import COUNTER, Variables
from offbeat_models.compiled import compiled

BELIEVED_RUN = 3  # readings in a row outside the fence; fewer are spikes, unless they are all there is
# Time constants of the decayed means, in longest horizons.
DECAYS = {"decayed_short": 0.25, "decayed_medium": 1.0, "decayed_long": 3.0}


@dataclass(frozen=True)
class Queries:
    window: Ints
    variable: Ints
    time: Ints

    def keep(self, kept: Flags) -> "Queries":
        return Queries(self.window[kept], self.variable[kept], self.time[kept])


@dataclass(frozen=True)
class Series:
    """S series, ordered by window and variable, and their C cells, ordered by series and time.

    An angle's values are unwrapped to lie within half a turn of its last one. A counter's are its rises.
    """

    variables: Variables
    newest: Ints  # (W,) time of each window's newest reading, or its origin if it has none
    window: Ints  # (S,)
    variable: Ints  # (S,)
    start: Ints  # (S + 1,)
    time: Ints  # (C,)
    value: Floats  # (C,)
    row: Ints  # (C,) the cell's row in its window's grid
    features: dict[str, Floats]  # each (S,): values in the variable's unit, ages in microseconds before `newest`

    def find(self, window: Ints, variable: Ints) -> Ints:
        """The series of each (window, variable), or -1."""
        keys = np.append(self.window << 32 | self.variable, np.iinfo(np.int64).max)
        wanted = window << 32 | variable
        found = np.searchsorted(keys, wanted)
        return np.where(keys[found] == wanted, found, -1)

    def at_horizons(self, origins: Ints, horizons: tuple[int, ...]) -> Queries:
        """Every series at every horizon, so that answers reshape to (series, horizons)."""
        time = origins[self.window, None] + horizons
        return Queries(self.window.repeat(len(horizons)), self.variable.repeat(len(horizons)), time.ravel())


def describe(windows: Windows, variables: Variables, forecast: ForecastSettings, fence: Floats | None = None) -> Series:
    """`fence` is (variables, 2): the bounds outside which a reading may be left out as a spike."""
    if fence is None:
        fence = np.tile([-np.inf, np.inf], (len(variables), 1))
    window, variable, start, time, value, row = _regroup(
        windows.start, windows.cells, fence, variables.turn, variables.kind == COUNTER, variables.max_rate
    )
    newest = np.full(len(windows), NEVER)
    np.maximum.at(newest, window, time[start[1:] - 1])
    newest = np.where(newest == NEVER, windows.origin, newest)

    series, last = owners(np.diff(start)), start[1:] - 1
    previous = np.maximum(last - 1, start[:-1])
    # Measured from each series' last reading, so that sums keep their precision whatever the level or the date.
    cells = {"series": series, "change": value - value[last][series], "lag": (time[last][series] - time).astype(float)}
    cells["positive"] = (value > 0).astype(float)
    table = (
        pl.LazyFrame(cells)
        .set_sorted("series")
        .with_columns(_per_cell(forecast.longest))
        .group_by("series", maintain_order=True)
        .agg(_sums())
        .select(_per_series(forecast.longest))
        .collect(engine="in-memory")
    )
    features = {column.name: column.to_numpy() for column in table.iter_columns()}
    features |= {
        "last": value[last],
        "age": (newest[window] - time[last]).astype(float),
        "previous": value[previous] - value[last],
        "gap": (time[last] - time[previous]).astype(float),
    }
    return Series(variables, newest, window, variable, start, time, value, row, features)


@cache
def _per_cell(horizon: int) -> list[pl.Expr]:
    change, lag = pl.col("change"), pl.col("lag")
    columns = {"square": change * change, "move": pl.when(lag > 0).then(change.shift(-1) - change).otherwise(0).abs()}
    for name, decay in DECAYS.items():
        weight = (lag / (-decay * horizon)).exp()
        columns |= {f"{name}_weight": weight, f"{name}_sum": weight * change}
    recent = (lag / (-DECAYS["decayed_medium"] * horizon)).exp() * lag
    columns |= {"trend": recent * change, "leverage": recent * lag, "moved": (columns["move"] > 0).cast(pl.Float64)}
    return [column.alias(name) for name, column in columns.items()]


@cache
def _sums() -> list[pl.Expr]:
    change = pl.col("change")
    return [
        pl.exclude("series", "lag").sum(),
        pl.len().cast(pl.Float64).alias("count"),
        pl.col("lag").max().alias("extent"),
        change.min().alias("lowest"),
        change.max().alias("highest"),
        change.median().alias("median"),
    ]


@cache
def _per_series(horizon: int) -> list[pl.Expr]:
    """Means, the median and the extremes are differences from the last value. `slope` is per longest horizon."""
    count, mean = pl.col("count"), pl.col("change") / pl.col("count")
    steps = (count - 1).clip(1)
    return [
        pl.col("count", "positive", "extent", "lowest", "highest", "median"),
        mean.alias("mean"),
        (pl.col("square") / count - mean * mean).clip(0).sqrt().alias("spread"),
        (pl.col("move") / steps).alias("roughness"),
        (pl.col("moved") / steps).alias("moving"),
        # Through the last value, weighted to recent readings, and shrunk to 0 where they are few or close together.
        (-pl.col("trend") * horizon / (pl.col("leverage") + (horizon / 4) ** 2)).alias("slope"),
        *((pl.col(f"{name}_sum") / pl.col(f"{name}_weight")).alias(name) for name in DECAYS),
    ]


@compiled
def _regroup(
    edges: Ints, cells: Records, fence: Floats, turn: Floats, is_counter: Flags, max_rate: Floats
) -> tuple[Ints, Ints, Ints, Ints, Floats, Ints]:
    size = len(cells)
    window, variable, start = np.empty(size, np.int64), np.empty(size, np.int64), np.zeros(size + 1, np.int64)
    time, value, row = np.empty(size, np.int64), np.empty(size), np.empty(size, np.int64)
    count, cursor = np.zeros(len(turn), np.int64), np.zeros(len(turn), np.int64)
    series = kept = 0
    for w in range(len(edges) - 1):
        for i in range(edges[w], edges[w + 1]):
            count[cells[i].variable] += 1
        position = kept
        for v in range(len(turn)):
            cursor[v] = position
            position += count[v]
        grid_row = -1
        for i in range(edges[w], edges[w + 1]):
            if grid_row < 0 or cells[i].time != cells[i - 1].time:
                grid_row += 1
            to = cursor[cells[i].variable]
            time[to], value[to], row[to] = cells[i].time, cells[i].value, grid_row
            cursor[cells[i].variable] += 1
        for v in range(len(turn)):
            begin, end, low, high, count[v] = cursor[v] - count[v], cursor[v], fence[v, 0], fence[v, 1], 0
            if is_counter[v] and begin < end:
                risen = rises(time[begin:end], value[begin:end], max_rate[v])
                for i in range(begin, end):  # assigning to a slice takes Numba three seconds to compile
                    value[i] = risen[i - begin]
                begin += 1
            if begin == end:
                continue
            i = begin
            while i < end:
                run = i
                while run < end and not low <= value[run] <= high:
                    run += 1
                if 0 < run - i < min(BELIEVED_RUN, end - begin):
                    i = run
                    continue
                for j in range(i, max(run, i + 1)):
                    time[kept], value[kept], row[kept] = time[j], value[j], row[j]
                    kept += 1
                i = max(run, i + 1)
            if turn[v]:
                for i in range(start[series], kept - 1):
                    value[i] -= turn[v] * np.floor((value[i] - value[kept - 1]) / turn[v] + 0.5)
            window[series], variable[series], start[series + 1] = w, v, kept
            series += 1
    return window[:series], variable[:series], start[: series + 1], time[:kept], value[:kept], row[:kept]
