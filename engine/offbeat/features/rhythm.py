"""How a series moves: its earlier values, how far it strays over each lag, and any cycle of its own."""

import numpy as np

from offbeat.base.arrays import Floats, Ints, Record
from offbeat.base.durations import DAY
from offbeat_models.runtime.compiled import compiled, fused

GRID, LAGS = 49, 37  # a series is resampled at so many even times, and compared with itself at so many lags
GRID_READINGS = 6  # with fewer, that says nothing
RECENT_MOVES, MOVES = 6, 48
SHORTEST_PERIOD, LEAST_DIP = 4, 0.15
# All but the last four are in the variable's unit. Values are less the last, and "one" is one timescale.
EARLIER = ("third", "fourth", "fifth", "quarter_ago", "half_ago", "one_ago", "two_ago", "day_ago")
STRAYS = ("lately", "least_move", "over_quarter", "over_one", "over_half_day", "over_day", "over_period")
RHYTHM = [(name, np.float64) for name in (*EARLIER, *STRAYS, "period", "dip", "momentum", "repeats")]


@compiled
def value_at(time: Ints, value: Floats, first: int, end: int, when: int) -> float:
    """Linear between the series' cells, and level beyond them."""
    low, high = first, end - 1
    if not time[low] < when < time[high]:
        return float(value[low] if when <= time[low] else value[high])
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if time[middle] <= when else (low, middle)
    return float(value[low] + (value[high] - value[low]) * (when - time[low]) / (time[high] - time[low]))


@compiled
def describe_rhythm(
    time: Ints, value: Floats, first: int, end: int, timescale: int, grid: Floats, strays: Floats, own: Record
) -> None:
    """Fills in the RHYTHM fields of `own`, which are zero, and with GRID_READINGS, `grid`. `strays` is scratch."""
    last, until, extent = value[end - 1], time[end - 1], time[end - 1] - time[first]
    own["third"], own["fourth"] = value[max(end - 3, first)] - last, value[max(end - 4, first)] - last
    own["fifth"] = value[max(end - 5, first)] - last
    own["quarter_ago"] = value_at(time, value, first, end, until - timescale // 4) - last
    own["half_ago"] = value_at(time, value, first, end, until - timescale // 2) - last
    own["one_ago"] = value_at(time, value, first, end, until - timescale) - last
    own["two_ago"] = value_at(time, value, first, end, until - 2 * timescale) - last
    own["day_ago"] = value_at(time, value, first, end, until - DAY) - last
    later = products = squares = 0.0
    for i in range(end - 1, max(first, end - 1 - MOVES), -1):
        move = value[i] - value[i - 1]
        own["lately"] += abs(move) / min(RECENT_MOVES, end - first - 1) if end - i <= RECENT_MOVES else 0.0
        if move:
            own["least_move"] = min(abs(move), own["least_move"] or np.inf)
        own["repeats"] += not own["least_move"]
        products, squares, later = products + move * later, squares + move * move, move
    own["momentum"] = products / squares if squares else 0.0
    if end - first < GRID_READINGS:
        return
    spacing, at = extent / (GRID - 1), first
    for point in range(GRID):
        when = point * spacing
        while at < end - 2 and time[at + 1] - time[first] <= when:
            at += 1
        share = (when - (time[at] - time[first])) / (time[at + 1] - time[at])
        grid[point] = value[at] + share * (value[at + 1] - value[at]) - last
    _strays(grid, strays)
    own["over_quarter"], own["over_one"] = _over(strays, timescale / 4 / spacing), _over(strays, timescale / spacing)
    own["over_half_day"], own["over_day"] = _over(strays, DAY / 2 / spacing), _over(strays, DAY / spacing)
    peak = 0.0
    for lag in range(1, LAGS - 1 if end - first >= 2 * GRID_READINGS else 0):
        before, here, after, peak = strays[lag - 1], strays[lag], strays[lag + 1], max(peak, strays[lag])
        # A long lag has few pairs to show for itself, and may be a multiple of the period.
        dip = 1 - here / peak - LEAST_DIP * lag / LAGS if peak else 0.0
        if lag >= SHORTEST_PERIOD and before > here <= after and dip > max(own["dip"], LEAST_DIP):
            shift = (before - after) / (2 * (max(before, after) - here))  # to the tip of a V
            own["period"], own["dip"], own["over_period"] = (lag + shift) * spacing, dip, here


@fused
def _strays(grid: Floats, strays: Floats) -> None:
    """The mean distance between points, by lag."""
    strays.fill(0)
    for point in range(GRID):
        for lag in range(np.uint64(min(LAGS, GRID - point))):
            strays[lag] += abs(grid[np.uint64(point) + lag] - grid[point])
    for lag in range(LAGS):
        strays[lag] /= GRID - lag


@compiled
def _over(strays: Floats, lag: float) -> float:
    """0 where the series is too short to tell."""
    if lag >= LAGS - 1:
        return 0.0
    return float(strays[int(lag)] + (lag - int(lag)) * (strays[int(lag) + 1] - strays[int(lag)]))
