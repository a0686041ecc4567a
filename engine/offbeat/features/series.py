"""Regroups windows into series (one variable in one window) and describes each, a whole micro-batch at once.

These are compiled loops because a Polars query costs 0.9 ms a call and 31 µs a window, which bounds latency and rate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Floats, Ints, Ragged, Record, Records
from offbeat.features.regrouping import DOUBTED, regroup
from offbeat.windows.grid import Windows
from offbeat.windows.variables import COUNTER, Variables
from offbeat_models.runtime.compiled import compiled

STEADY_RUN = 8  # readings that show a level to be holding
STEADY_SCATTER = 1.3  # their deviation over their mean move: 0.9 for noise, 1.5 for a random walk, 2.3 for a ramp
# Their time constants are a quarter, one and three timescales.
DECAYED = ("decayed_short", "decayed_medium", "decayed_long")
# Differences from the last value. `slope` is per timescale.
DIFFERENCES = ("previous", "mean", "median", *DECAYED, "slope", "lowest", "highest")
# Values are in the variable's unit, and times in microseconds. `age` is before the window's newest reading.
_NAMES = (*DIFFERENCES, "spread", "roughness", "last", "age", "gap", "extent", "count", "positive", "moving")
# `confirmed` is the median of the last three readings, less the last. Where the last STEADY_RUN only scatter about one
# level, `steady` is 1, `level` is their mean less the last, and `scatter` is their standard deviation.
FEATURES = np.dtype([(name, np.float64) for name in (*_NAMES, "confirmed", "steady", "level", "scatter")])


# What a query asks for: the value at its time or, of the readings from its window's end up to then, one of the spans.
VALUE, LOWEST, HIGHEST, TOTAL = range(4)
SPANS = {"min": LOWEST, "max": HIGHEST, "total": TOTAL}


@dataclass(frozen=True)
class Queries:
    window: Ints
    variable: Ints
    time: Ints
    span: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # by default, VALUE

    def __post_init__(self) -> None:
        if not len(self.span):
            object.__setattr__(self, "span", np.zeros(len(self.time), np.int64))

    @classmethod
    def concat(cls, parts: Sequence["Queries"]) -> "Queries":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def keep(self, kept: Flags) -> "Queries":
        return Queries(self.window[kept], self.variable[kept], self.time[kept], self.span[kept])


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
    features: Records  # (S,) FEATURES
    doubted: Records  # DOUBTED: the cells that were left out as wild, by series and time
    memory: Records  # SUMMARY
    remembered: Ints  # (S,) its row of that, or -1
    outside: Mapping[str, Ragged]  # as in Windows

    def find(self, window: Ints, variable: Ints) -> Ints:
        """The series of each (window, variable), or -1."""
        return _find(self.window << 32 | self.variable, window << 32 | variable)

    def readings_in(self, found: Ints, lead: Ints) -> Floats:
        """How many of each of these series are to be expected over a lead, at the pace of its window. At least 1."""
        oldest = self.newest.copy()
        np.minimum.at(oldest, self.window, self.time[self.start[:-1]])
        count, extent = self.features["count"][found], self.features["extent"][found]
        gap = np.maximum(extent / (count - 1).clip(1), (self.newest - oldest)[self.window[found]] / count)
        expected: Floats = np.divide(lead, gap, out=np.ones(len(found)), where=gap > 0).clip(1)
        return expected

    def newest_doubted(self) -> Records:
        """The doubted cells that no sound one has followed yet."""
        return self.doubted.compress(self.doubted["time"] > self.time[self.start[self.doubted["series"] + 1] - 1])

    def count_doubted(self, slots: Ints, counted_until: Ints, first: int = 0) -> int:
        """Those past each slot's `counted_until`, which it moves on. `slots` are of the windows from `first` on."""
        if not len(self.doubted):
            return 0
        series, time = self.doubted["series"], self.doubted["time"]
        own = (first <= self.window[series]) & (self.window[series] < first + len(slots))
        found = np.stack([slots[self.window[series[own]] - first], self.variable[series[own]], time[own]])
        fresh = found[:, found[2] > counted_until[found[0]]]
        np.maximum.at(counted_until, fresh[0], fresh[2])
        return len(set(map(tuple, fresh.T.tolist())))  # an entity's successive windows share readings

    def at_horizons(self, origins: Ints, horizons: tuple[int, ...]) -> Queries:
        """Every series at every horizon, so that answers reshape to (series, horizons)."""
        time = origins[self.window, None] + np.array(horizons, np.int64)
        return Queries(self.window.repeat(len(horizons)), self.variable.repeat(len(horizons)), time.ravel())


def describe(
    windows: Windows, variables: Variables, timescale: int, fence: Floats | None = None, *, whole: bool = True
) -> Series:
    """`fence` is as `screening.fences` gives it. Without one, every reading is believed.

    Unless `whole`, as a forecast needs them, the only features are `last`, `age` and `count`.
    """
    if fence is None:
        fence = np.tile([-np.inf, np.inf], (len(variables), 1))
    window, variable, start, time, value, row, doubted = regroup(
        windows.start,
        windows.cells,
        windows.cell_row(),
        windows.memory_start,
        windows.memory,
        fence,
        variables.turn,
        variables.kind == COUNTER,
        variables.max_rate,
        np.empty(len(windows.cells), DOUBTED),
    )
    newest, features = np.full(len(windows), NEVER), np.empty(len(window), FEATURES)
    np.maximum.at(newest, window, time[start[1:] - 1])
    newest = np.where(newest == NEVER, windows.origin, newest)
    if whole:
        _summarise(start, time, value, newest[window], timescale, features)
    else:
        ends = start[1:] - 1
        features["last"], features["age"], features["count"] = value[ends], newest[window] - time[ends], np.diff(start)
    remembered = _rows_of(window, variable, windows.memory_start, windows.memory, len(variables))
    cells, beyond = (start, time, value, row), (windows.memory, remembered, windows.outside)
    return Series(variables, newest, window, variable, *cells, features, doubted, *beyond)


@compiled
def _rows_of(window: Ints, variable: Ints, start: Ints, memory: Records, variables: int) -> Ints:
    found, place = np.empty(len(window), np.int64), np.full(variables, -1)
    for s in range(len(window)):
        if s == 0 or window[s] != window[s - 1]:
            for i in range(start[window[s]], start[window[s] + 1]):
                place[memory[i].variable] = i
        found[s] = place[variable[s]] if place[variable[s]] >= start[window[s]] else -1
    return found


@compiled
def _find(keys: Ints, wanted: Ints) -> Ints:
    """Tries the last place and the one after it first, since queries mostly come in order."""
    found, place = np.full(len(wanted), -1), 0
    for i in range(len(wanted) if len(keys) else 0):
        if keys[place] != wanted[i]:
            place = min(place + 1, len(keys) - 1)
        if keys[place] != wanted[i]:
            place, end = 0, len(keys) - 1
            while place < end:
                middle = (place + end) // 2
                place, end = (middle + 1, end) if keys[middle] < wanted[i] else (place, middle)
        if keys[place] == wanted[i]:
            found[i] = place
    return found


@compiled
def _summarise(start: Ints, time: Ints, value: Floats, newest: Ints, horizon: int, features: Records) -> None:
    """Sums are measured from each series' last reading, so they keep their precision whatever the level or date."""
    longest = 1
    for s in range(len(features)):
        longest = max(longest, start[s + 1] - start[s])
    changes, spare, fading = np.empty(longest), np.empty(longest), np.empty(longest)
    for s in range(len(features)):
        own, times, values = features[s], time[start[s] : start[s + 1]], value[start[s] : start[s + 1]]
        count, last, until = len(values), values[-1], times[-1]
        for i in range(count):
            fading[i] = np.exp(max((times[i] - until) / (3 * horizon), -50.0))
        total = squares = moves = moved = positive = lowest = highest = trend = leverage = 0.0
        short = medium = long = short_weight = medium_weight = long_weight = 0.0
        before = values[0]
        for i in range(count):
            change, lag, slow = values[i] - last, float(until - times[i]), fading[i]
            middling = slow * slow * slow
            quick = (middling * middling) * (middling * middling)
            total, squares, changes[i] = total + change, squares + change * change, change
            moves, moved, before = moves + abs(values[i] - before), moved + (values[i] != before), values[i]
            lowest, highest, positive = min(lowest, change), max(highest, change), positive + (values[i] > 0)
            short, medium, long = short + quick * change, medium + middling * change, long + slow * change
            short_weight, medium_weight, long_weight = (
                short_weight + quick,
                medium_weight + middling,
                long_weight + slow,
            )
            trend, leverage = trend + middling * lag * change, leverage + middling * lag * lag
        previous, steps = max(count - 2, 0), max(count - 1, 1)
        own.last, own.previous, own.mean = last, values[previous] - last, total / count
        own.age, own.gap, own.extent = newest[s] - until, until - times[previous], until - times[0]
        own.count, own.positive, own.lowest, own.highest = count, positive, lowest, highest
        own.spread = np.sqrt(max(squares / count - (total / count) ** 2, 0.0))
        own.roughness, own.moving, own.median = moves / steps, moved / steps, _median(changes, spare, count)
        own.decayed_short, own.decayed_medium = short / short_weight, medium / medium_weight
        own.decayed_long = long / long_weight
        # Through the last value, weighted to recent readings, and shrunk to 0 where they are few or close together.
        own.slope = -trend * horizon / (leverage + (horizon / 4) ** 2)
        _summarise_run(values, own)


@compiled
def _summarise_run(values: Floats, own: Record) -> None:
    count, last = len(values), values[-1]
    second, third = values[max(count - 2, 0)] - last, values[count - 3] - last if count > 2 else 0.0
    own["confirmed"] = min(max(0.0, min(second, third)), max(second, third))
    own["steady"] = own["level"] = own["scatter"] = total = squares = moves = 0.0
    if count >= STEADY_RUN:
        for i in range(count - STEADY_RUN, count - 1):
            total, squares = total + (values[i] - last), squares + (values[i] - last) ** 2
            moves += abs(values[i + 1] - values[i])
        scatter = np.sqrt(max(squares / STEADY_RUN - (total / STEADY_RUN) ** 2, 0.0))
        if scatter <= STEADY_SCATTER * moves / (STEADY_RUN - 1):
            own["steady"], own["level"], own["scatter"] = 1.0, total / STEADY_RUN, scatter


@compiled
def _median(items: Floats, spare: Floats, count: int) -> float:
    """Of the first `count` items, which it overwrites.

    A quickselect with no branch for the CPU to guess wrong. On 12 to 500 items it takes 4 to 9 ns each, and Numba's
    np.median 16 to 30.
    """
    even, rank, after = count % 2 == 0, (count - 1) // 2, np.inf  # `after` is the least item above those left
    while True:
        pivot, below, above = items[count * 5 // 8], np.uint64(0), np.uint64(0)
        for i in range(count):
            items[below] = spare[above] = item = items[i]
            below, above = below + np.uint64(item < pivot), above + np.uint64(item > pivot)
        up_to = count - int(np.int64(above))
        if rank < np.int64(below):
            count, after = int(np.int64(below)), pivot
        elif rank >= up_to:
            count, rank = int(np.int64(above)), rank - up_to
            for i in range(count):
                items[i] = spare[i]
        else:
            for i in range(np.int64(above)):
                after = min(after, spare[i])
            return float((pivot + after) / 2 if even and rank + 1 == up_to else pivot)
