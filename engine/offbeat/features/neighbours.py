"""What an entity's neighbours say of each of its variables: how they differ from it, and how they have been changing.

Each neighbour is summarised from its readings up to the origin. The summaries are then averaged overall and in four
directions or, with no coordinates, overall and over those most like the entity. The cost is fixed for each window.
"""

from collections.abc import Callable

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Ragged, Records
from offbeat.intake.entity_table import NOBODY, Neighbourhood
from offbeat.settings import ForecastSettings
from offbeat.windows.grid import Windows
from offbeat.windows.variables import AMOUNT, ANGLE, LEVEL, Variables
from offbeat_models.runtime.compiled import compiled

# After `last`, and less it: the values a sixth and a half of a timescale before, and the mean of half a look-back.
# `swing` is the standard deviation over that time. An amount counts only as 1 if it is above zero, or else as 0.
SUMMARY = np.dtype([("variable", np.int32), ("time", np.int64), ("values", np.float64, 4), ("swing", np.float64)])
_RUNNING = np.dtype(  # on the way to one, back from the newest reading; `age` is that of the last one taken
    [
        ("time", np.int64),
        *((name, np.float64) for name in ("last", "sixth", "half", "count", "total", "squares", "age")),
    ]
)
GROUPS, MEASURES = 5, 4
COMPARED = 3  # the nearest, against which an entity's drift is measured
# `means` are as a SUMMARY's values, but the first is less the entity's own last. `present` is the share of a group that
# was heard from, and `age` how long before the entity they were, in timescales. `bias` is the entity's last less that
# of each of those `compared`, or with no coordinates, less the median of all. It is NaN if too few were heard from.
NEARBY_ROW = np.dtype(
    [
        ("variable", np.int32),
        ("placed", np.bool_),
        ("means", np.float32, (GROUPS, MEASURES)),
        ("present", np.float32, GROUPS),
        ("age", np.float32),
        ("bias", np.float64, COMPARED),
        ("swing", np.float64),
        ("compared", np.int64, COMPARED),
    ]
)
# A neighbour's number is a fault, or in another unit, and fades out: past so many usual swings, or where it alone is
# past this multiple of the next largest and one swing.
OUTLYING, ALONE = 12.0, 1.5
Summariser = Callable[[Ints, Ints], Ragged]  # from keys and times, to a run of SUMMARY for each


def summarise(
    cells: Records,
    begin: Ints,
    end: Ints,
    until: Ints,
    variables: Variables,
    forecast: ForecastSettings,
    delay: Ints | None = None,
) -> Ragged:
    """Each range of cells as it was at a time, given any `delay` of each.

    Derived variables are left out, since a copy has none.
    """
    usable = np.isin(variables.kind, (LEVEL, ANGLE, AMOUNT)) & ~variables.derived
    out = np.empty(np.minimum(end - begin, usable.sum()).sum(), SUMMARY)
    rules = usable, variables.kind == AMOUNT, variables.turn, forecast.timescale, forecast.lookback // 2
    start = _summarise(cells, np.empty(0, np.int64) if delay is None else delay, begin, end, until, *rules, out)
    return Ragged(start, out[: start[-1]])


def nearby(
    windows: Windows,
    near: Neighbourhood,
    until: Ints,
    others: Summariser,
    variables: Variables,
    forecast: ForecastSettings,
) -> Ragged:
    """A run of NEARBY_ROW for each window. `until` is, for each of `near`, the time up to which it is seen."""
    edges = windows.start
    own = summarise(windows.cells, edges[:-1], edges[1:], windows.origin, variables, forecast)
    keys, key = np.unique(near.keys.ravel(), return_inverse=True)
    times, time = np.unique(until.ravel(), return_inverse=True)
    pairs, place = np.unique(key * len(times) + time, return_inverse=True)
    seen = others(keys[pairs // len(times)], times[pairs % len(times)])
    weights, out = _weights(near), np.zeros(len(own.rows), NEARBY_ROW)
    out["placed"], out["bias"] = near.offsets is not None, np.nan
    theirs = seen.start, seen.rows, place.reshape(until.shape), near.keys
    _average(own.start, own.rows, *theirs, weights, variables.kind == AMOUNT, variables.turn, forecast.timescale, out)
    return Ragged(own.start, out)


def without_self(panel: Ints, keys: Ints) -> Neighbourhood:
    """From each entity's panel, with one to spare, the others."""
    others = np.argsort(panel == keys[:, None], axis=1, kind="stable")[:, :-1]
    return Neighbourhood(np.take_along_axis(panel, others, 1), None)


def _weights(near: Neighbourhood) -> Floats:
    """(windows, neighbours, GROUPS): overall, east, north, west and south. The far ones show what is on its way."""
    weights, real = np.zeros((*near.keys.shape, GROUPS)), near.keys != NOBODY
    weights[..., 0] = real
    if near.offsets is not None:
        distance = np.hypot(near.offsets[..., 0], near.offsets[..., 1]) + 1e-3
        usual = (distance * real).sum(axis=1, keepdims=True) / real.sum(axis=1, keepdims=True).clip(1)
        direction = near.offsets / distance[..., None]
        weights[..., 1:3], weights[..., 3:] = direction.clip(0) ** 2, direction.clip(max=0) ** 2
        weights *= (real / (distance + usual))[..., None]
    return weights


@compiled
def _less(value: float, other: float, turn: float) -> float:
    return value - other - turn * np.rint((value - other) / turn) if turn else value - other


@compiled
def _summarise(
    cells: Records,
    delay: Ints,
    begin: Ints,
    end: Ints,
    until: Ints,
    usable: Flags,
    amount: Flags,
    turn: Floats,
    timescale: int,
    span: int,
    out: Records,
) -> Ints:
    start, place, size = np.zeros(len(begin) + 1, np.int64), np.full(len(turn), -1), 0
    running = np.zeros(len(turn), _RUNNING)
    for r in range(len(begin)):
        low, high, latest = begin[r], end[r], until[r]
        if low < high and cells[high - 1].time <= latest:
            low = high
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if cells[middle].time <= latest else (low, middle)
        for i in range(low - 1, begin[r] - 1, -1):
            cell = cells[np.uint64(i)]
            time, v = cell.time, np.uint64(cell.variable)
            if time <= latest - span:
                break
            if not usable[v] or (len(delay) and time + delay[i] > latest):
                continue
            value, own = np.float64(cell.value > 0) if amount[v] else cell.value, running[v]
            if place[v] < start[r]:
                place[v], out[size].variable, size = size, v, size + 1
                own.time, own.last = time, value
                own.count = own.total = own.squares = own.age = 0
            change = _less(value, own.last, turn[v])
            if 2 * own.age < timescale:
                own.half = change
                if 6 * own.age < timescale:
                    own.sixth = change
            own.count, own.total = own.count + 1, own.total + change
            own.squares, own.age = own.squares + change * change, own.time - time
        for at in range(start[r], size):
            own, row = running[out[at].variable], out[at]
            mean, values = own.total / own.count, row["values"]
            values[0], values[1], values[2], values[3] = own.last, own.sixth, own.half, mean
            row.time, row.swing = own.time, np.sqrt(max(own.squares / own.count - mean * mean, 0.0))
        start[r + 1] = size
    return start


@compiled
def _ranked(items: Floats, count: int, rank: int) -> float:
    """Of the first `count`, which it sorts. They are few."""
    for i in range(1, count):
        item, at = items[i], i
        while at and items[at - 1] > item:
            items[at], at = items[at - 1], at - 1
        items[at] = item
    return float(items[rank])


@compiled
def _average(
    own_start: Ints,
    own: Records,
    start: Ints,
    seen: Records,
    whose: Ints,
    keys: Ints,
    weights: Floats,
    amount: Flags,
    turn: Floats,
    timescale: int,
    out: Records,
) -> None:
    count, widest = whose.shape[1], 1
    for w in range(len(whose)):
        widest = max(widest, own_start[w + 1] - own_start[w])
    column, found, items = np.full(len(turn), -1), np.empty((widest, count), np.int64), np.empty(count + 1)
    scales, values, unlike = np.empty(widest), np.empty((widest, count, MEASURES)), np.empty((2, count))
    sums, room, limits = np.empty((2, GROUPS, MEASURES)), np.empty(GROUPS), np.empty(MEASURES)
    for w in range(len(whose)):
        first, width = own_start[w], own_start[w + 1] - own_start[w]
        found.fill(-1)
        unlike.fill(0)
        for i in range(first, first + width):
            column[own[i].variable] = i
        for k in range(count):
            for at in range(start[whose[w, k]], start[whose[w, k] + 1] if weights[w, k, 0] else 0):
                i = column[seen[at].variable]
                if i >= first and own[i].time - seen[at].time <= timescale:
                    found[i - first, k] = at
        for j in range(width):
            mine, v, heard = own[first + j], own[first + j].variable, 1
            items[0] = mine.swing
            for k in range(count):
                if found[j, k] >= 0:
                    items[heard], heard = seen[found[j, k]].swing, heard + 1
            scales[j] = scale = 1.0 if amount[v] else _ranked(items, heard, (heard - 1) // 2) + 1e-300
            for k in range(count):
                if found[j, k] < 0:
                    continue
                other = seen[found[j, k]]
                if not amount[v] and other.swing < 1e-3 * scale:  # it is stuck
                    found[j, k] = -1
                    continue
                values[j, k, 0] = apart = _less(other["values"][0], mine["values"][0], turn[v])
                distance = min(abs(apart) / scale, 3.0)
                for m in range(1, MEASURES):
                    values[j, k, m] = other["values"][m]
                    distance += min(abs(other["values"][m] - mine["values"][m]) / scale, 3.0)
                unlike[0, k], unlike[1, k] = unlike[0, k] + distance, unlike[1, k] + 1
        room.fill(1e-300)
        for k in range(count):
            if width and not out[first].placed:
                weights[w, k, 1] = (unlike[0, k] / unlike[1, k] + 0.1) ** -4 if unlike[1, k] else 0.0
            for g in range(GROUPS):
                room[g] += weights[w, k, g]
        for j in range(width):
            mine, row, heard, ages = own[first + j], out[first + j], 0, 0.0
            row.variable, row.swing = mine.variable, scales[j]
            sums.fill(0)
            for m in range(MEASURES):
                largest = second = others = 0.0
                for k in range(count):
                    size = abs(values[j, k, m]) if found[j, k] >= 0 else 0.0
                    largest, second = max(largest, size), max(second, min(largest, size))
                    others += found[j, k] >= 0
                limits[m] = min(OUTLYING * scales[j], ALONE * (second + scales[j]) if others >= COMPARED else np.inf)
            for k in range(count):
                if found[j, k] < 0:
                    continue
                age = max(mine.time - seen[found[j, k]].time, 0) / timescale
                fresh, ages = 1 - age, ages + age * weights[w, k, 0]
                for m in range(MEASURES):
                    far = min(abs(values[j, k, m]) / limits[m], 1e6) ** 2
                    trust = fresh / (1 + far * far * far * far)
                    for g in range(GROUPS):
                        sums[0, g, m] += weights[w, k, g] * trust * values[j, k, m]
                        sums[1, g, m] += weights[w, k, g] * trust
                if age < 1 / 12 and (heard < COMPARED or not row.placed):
                    row.compared[heard % COMPARED] = keys[w, k] * row.placed
                    items[heard], heard = -values[j, k, 0], heard + 1
            for g in range(GROUPS):
                row.present[g] = sums[1, g, 2] / room[g]
                for m in range(MEASURES):  # with few left to trust, it fades to nothing
                    row.means[g, m] = sums[0, g, m] / (sums[1, g, m] + 0.02 * room[g])
            row.age = ages / room[0]
            for k in range(COMPARED if heard >= COMPARED else 0):
                row.bias[k] = items[k] if row.placed else _ranked(items, heard, heard // 2)
