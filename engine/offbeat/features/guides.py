"""Reads guides: the series of readings ahead that go with a window, such as a weather model's temperatures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offbeat.base.arrays import Floats, Ints
from offbeat.features.series import HIGHEST, LOWEST, TOTAL, Series
from offbeat.windows.grid import GUIDANCE
from offbeat_models.runtime.compiled import compiled


class Guides(NamedTuple):
    time: Ints
    value: Floats  # an angle's are unwrapped, so that it can be read between its times
    known: Ints
    begin: Ints  # (windows, guides)
    end: Ints
    turn: Floats  # (guides,)


def guides_of(series: Series, names: Sequence[str]) -> Guides:
    given, numbers = series.outside[GUIDANCE], series.variables.find(names)
    keys = given.owners() << 32 | given.rows["variable"]
    order = np.argsort(keys, kind="stable")
    rows, keys, wanted = (
        given.rows.take(order),
        keys[order],
        np.arange(len(series.newest))[:, None] << 32 | numbers & 0xFFFF,
    )
    variable, value = rows["variable"], rows["value"].copy()
    _unwrap(keys, value, series.variables.turn[variable])
    edges = (np.searchsorted(keys, wanted, side) for side in ("left", "right"))
    turn = np.append(series.variables.turn, 0)[numbers]
    return Guides(rows["time"].copy(), value, rows["known"].copy(), next(edges), next(edges), turn)


@compiled
def _unwrap(keys: Ints, value: Floats, turn: Floats) -> None:
    for i in range(1, len(value)):
        if turn[i] and keys[i] == keys[i - 1]:
            value[i] -= turn[i] * np.rint((value[i] - value[i - 1]) / turn[i])


@compiled
def read_at(
    time: Ints, value: Floats, known: Ints, begin: int, end: int, when: int, timescale: int
) -> tuple[float, float, int]:
    """A guide's value at a time; how well it covers that time, from 0 to 1; and how far ahead that was forecast.

    It is linear between its times. Past its ends, and across a hole, its cover fades out over half a timescale.
    """
    if begin == end:
        return 0.0, 0.0, 0
    low, high = begin, end - 1
    if time[low] < when < time[high]:
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if time[middle] <= when else (low, middle)
        gap, before = time[high] - time[low], time[low] - time[max(low - 1, begin)]
        if gap <= max(timescale, 2 * (before or time[min(high + 1, end - 1)] - time[high])):
            share = (when - time[low]) / gap
            return value[low] + share * (value[high] - value[low]), 1.0, when - known[high if share else low]
    at = low if abs(when - time[low]) <= abs(when - time[high]) else high
    return value[at], max(1 - 2 * abs(when - time[at]) / timescale, 0.0), when - known[at]


@compiled
def read_span(
    time: Ints, value: Floats, begin: int, end: int, after: int, until: int, span: int, at_end: float
) -> float:
    """The lowest, highest or total of a guide after one time and up to another; or else its mean."""
    lowest = highest = at_end
    total = count = 0.0
    for i in range(begin, end):
        if after < time[i] <= until:
            lowest, highest, total, count = min(lowest, value[i]), max(highest, value[i]), total + value[i], count + 1
    if span in (LOWEST, HIGHEST):
        return lowest if span == LOWEST else highest
    return total if span == TOTAL else total / count if count else at_end
