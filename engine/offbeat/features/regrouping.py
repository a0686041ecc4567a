"""Regroups windows' cells by variable, and sets aside the wild values that no other reading bears out."""

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.features.counters import rises
from offbeat.windows.screening import WILD, bears_out, counter_rise
from offbeat_models.runtime.compiled import compiled

WILD_AMONG_FEW = 200.0  # in place of WILD, in a series of at most FEW
FEW = 3  # readings
DOUBTED = np.dtype([("series", np.int64), ("time", np.int64), ("value", np.float64)])


@compiled
def _own_fence(value: Floats, begin: int, end: int) -> tuple[float, float]:
    """From all but the value furthest from zero. There is none where the others are all zero, as at dawn."""
    largest = second = 0.0
    for i in range(begin, end):
        largest, second = max(largest, abs(value[i])), max(second, min(largest, abs(value[i])))
    reach = second * (WILD if end - begin > FEW else WILD_AMONG_FEW) if second else np.inf
    return -reach, reach


@compiled
def _mark_sound(value: Floats, first: int, begin: int, end: int, low: float, high: float, sound: Flags) -> None:
    """Of a series' cells from `first` on, which is its first outside the fence."""
    some = first > begin
    for i in range(first, end):
        sound[i] = (
            low <= value[i] <= high
            or (i > begin and bears_out(value[i - 1], value[i], low, high))
            or (i + 1 < end and bears_out(value[i + 1], value[i], low, high))
        )
        some |= sound[i]
    for i in range(first, first if some else end):  # they are all there is
        sound[i] = True


@compiled
def _mend_first_total(time: Ints, total: Floats, memory: Records, variable: int, max_rate: float) -> None:
    """Where a counter's oldest total is a glitch, which only its long memory can show, puts the trusted one there."""
    for summary in memory:
        if summary.variable == variable and summary.waiting_time == time[0] and not np.isnan(summary.base):
            elapsed = time[0] - summary.base_time
            if np.isnan(counter_rise(summary.base, total[0], total[1], elapsed, time[1] - time[0], max_rate)):
                time[0] = summary.base_time
                total[0] = summary.base


@compiled
def regroup(
    edges: Ints,
    cells: Records,
    rows: Ints,
    memory_start: Ints,
    memory: Records,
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
            if is_counter[v] and begin + 1 < end:
                summaries = memory[memory_start[w] : memory_start[w + 1]]
                _mend_first_total(time[begin:end], value[begin:end], summaries, v, max_rate[v])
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
