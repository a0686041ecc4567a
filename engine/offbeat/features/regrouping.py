"""Regroups windows' cells by variable, and sets aside the wild values that no other reading bears out."""

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.features.counters import rises
from offbeat.intake.normaliser import MAX_MAGNITUDE
from offbeat.windows.variables import LEVEL, Variables
from offbeat_models.runtime.compiled import compiled

# With no other fence, a reading is wild if it lies this many times the size of the others away from them.
WILD_AMONG_FEW, WILD = 200.0, 20.0
FEW = 3  # readings
DOUBTED = np.dtype([("series", np.int64), ("time", np.int64), ("value", np.float64)])


def fences(variables: Variables, learned: Floats | None = None) -> Floats:
    """(variables, 2): the bounds outside which a reading needs a second. NaN where only its own series can say."""
    fence = np.tile([-np.inf, np.inf], (len(variables), 1)) if learned is None else learned.copy()
    # Real amounts differ a thousandfold, so only a model can fence them.
    unfenced = (fence[:, 1] >= MAX_MAGNITUDE) & (variables.kind == LEVEL)
    # A declared limit has had its say at Intake: what is inside it is possible, however rare.
    fence[np.isfinite(variables.low), 0], fence[np.isfinite(variables.high), 1] = -np.inf, np.inf
    fence[unfenced & np.isinf(variables.high)] = np.nan
    return fence


@compiled
def _own_fence(value: Floats, begin: int, end: int) -> tuple[float, float]:
    """From all but the value furthest from zero. There is none where the others are all zero, as at dawn."""
    largest = second = 0.0
    for i in range(begin, end):
        largest, second = max(largest, abs(value[i])), max(second, min(largest, abs(value[i])))
    reach = second * (WILD if end - begin > FEW else WILD_AMONG_FEW) if second else np.inf
    return -reach, reach


@compiled
def _bears_out(neighbour: float, value: float, low: float, high: float) -> bool:
    """Whether it is far out on the same side: at least half way to the fence, and of the same order."""
    if np.isinf(low) or np.isinf(high):  # measured from zero, which is where a one-sided range mostly ends
        edge = high if value > high else low
        centre = edge - np.sign(value - edge) * abs(edge)
    else:
        centre = (low + high) / 2
    reach, side = (high - centre, 1.0) if value > high else (centre - low, -1.0)
    return bool(side * (neighbour - centre) >= max(reach / 2, abs(value - centre) / WILD))


@compiled
def _mark_sound(value: Floats, first: int, begin: int, end: int, low: float, high: float, sound: Flags) -> None:
    """Of a series' cells from `first` on, which is its first outside the fence."""
    some = first > begin
    for i in range(first, end):
        sound[i] = (
            low <= value[i] <= high
            or (i > begin and _bears_out(value[i - 1], value[i], low, high))
            or (i + 1 < end and _bears_out(value[i + 1], value[i], low, high))
        )
        some |= sound[i]
    for i in range(first, first if some else end):  # they are all there is
        sound[i] = True


@compiled
def regroup(
    edges: Ints,
    cells: Records,
    rows: Ints,
    fence: Floats,
    turn: Floats,
    is_counter: Flags,
    max_rate: Floats,
    doubted: Records,
) -> tuple[Ints, Ints, Ints, Ints, Floats, Ints, Records]:
    """Each series' window, variable and start; each kept cell's time, value and row; and the used part of `doubted`."""
    size = len(cells)
    window, variable, start = np.empty(size, np.int64), np.empty(size, np.int64), np.zeros(size + 1, np.int64)
    time, value, row = np.empty(size, np.int64), np.empty(size), np.empty(size, np.int64)
    count, cursor, sound = np.zeros(len(turn), np.int64), np.zeros(len(turn), np.int64), np.empty(size, np.bool_)
    series = kept = doubts = 0
    for w in range(len(edges) - 1):
        own, own_rows = cells[edges[w] : edges[w + 1]], rows[edges[w] : edges[w + 1]]
        for i in range(len(own)):
            count[np.uint64(own[i].variable)] += 1
        position = kept
        for v in range(len(turn)):
            cursor[v] = position
            position += count[v]
        for i in range(len(own)):
            to = np.uint64(cursor[np.uint64(own[i].variable)])
            time[to], value[to], row[to] = own[i].time, own[i].value, own_rows[i]
            cursor[np.uint64(own[i].variable)] += 1
        for v in range(len(turn)):
            begin, end, low, high, count[v] = cursor[v] - count[v], cursor[v], fence[v, 0], fence[v, 1], 0
            if is_counter[v] and begin < end:
                risen = rises(time[begin:end], value[begin:end], max_rate[v])
                for i in range(begin, end):  # assigning to a slice takes Numba three seconds to compile
                    value[i] = risen[i - begin]
                begin += 1
            if begin == end:
                continue
            if np.isnan(low):
                low, high = _own_fence(value, begin, end)
            first = begin
            while first < end and low <= value[np.uint64(first)] <= high:
                first += 1
            if first < end:
                _mark_sound(value, first, begin, end, low, high, sound)
            if kept == begin:  # already in place
                kept = begin = first
            for i in range(begin, end):
                if i < first or sound[i]:
                    time[kept], value[kept], row[kept] = time[i], value[i], row[i]
                    kept += 1
                else:
                    doubted[doubts].series, doubted[doubts].time, doubted[doubts].value = series, time[i], value[i]
                    doubts += 1
            if turn[v]:
                for i in range(start[series], kept - 1):
                    value[i] -= turn[v] * np.floor((value[i] - value[kept - 1]) / turn[v] + 0.5)
            window[series], variable[series], start[series + 1] = w, v, kept
            series += 1
    found = window[:series], variable[:series], start[: series + 1]
    return found[0], found[1], found[2], time[:kept], value[:kept], row[:kept], doubted[:doubts].copy()
