"""What both forms of input share."""

from dataclasses import dataclass, replace

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints
from offbeat.base.durations import DAY
from offbeat_models.runtime import vector
from offbeat_models.runtime.compiled import compiled, fused
from offbeat_models.runtime.vector import F


@dataclass(frozen=True)
class Times:
    """In microseconds."""

    lookback: int
    timescale: int
    horizon: int  # a lead of over twice this is given as twice this


@dataclass(frozen=True)
class Inputs:
    """A standardised value `z` of series s stands for `zero[s] + z * scale[s]`."""

    zero: Floats
    scale: Floats
    fields: dict[str, vector.Floats]  # of a Batch
    unaided: Flags  # nothing but its own window says what its scale is

    def extended(self, **columns: vector.Floats) -> "Inputs":
        return replace(
            self, fields=self.fields | {name: np.hstack([self.fields[name], own]) for name, own in columns.items()}
        )


@fused
def compress(value: F) -> F:
    """The inverse hyperbolic sine: linear near zero and logarithmic beyond, up to a bound."""
    size = min(abs(value), F(100))
    result: F = np.copysign(vector.log(size + np.sqrt(size * size + F(1))), value)
    return result


@fused
def time_of_day(time: int) -> tuple[F, F]:
    angle = F((time % DAY) * (2 * np.pi / DAY))
    return vector.sine(angle), vector.sine(angle + F(np.pi / 2))


@compiled
def cells_of(
    start: Ints,
    time: Ints,
    value: Floats,
    row: Ints,
    chosen: Ints,
    window: Ints,
    newest: Ints,
    zero: Floats,
    scale: Floats,
    lookback: int,
) -> tuple[vector.Floats, Ints, vector.Floats, vector.Floats, Ints]:
    """Each window's span; then the start, time, value and row of the chosen series' cells."""
    edges, span = np.zeros(len(chosen) + 1, np.int64), np.zeros((len(newest), 2), np.float32)
    for w in range(len(span)):
        span[w, 0] = 1
    for s in range(len(chosen)):
        edges[s + 1] = edges[s] + start[chosen[s] + 1] - start[chosen[s]]
    times, values, rows = (
        np.empty(edges[-1], np.float32),
        np.empty(edges[-1], np.float32),
        np.empty(edges[-1], np.int64),
    )
    for s in range(len(chosen)):
        w, first, to = window[s], np.uint64(start[chosen[s]]), np.uint64(edges[s])
        until, origin, per_unit, per_time = newest[w], zero[s], 1 / (3 * scale[s]), 1 / lookback
        for i in range(np.uint64(edges[s + 1] - edges[s])):
            times[to + i] = max(1 + (time[first + i] - until) * per_time, 0.0)
            values[to + i], rows[to + i] = (value[first + i] - origin) * per_unit, row[first + i]
        span[w, 0], span[w, 1] = min(span[w, 0], times[to]), max(span[w, 1], times[edges[s + 1] - 1])
    for i in range(len(values)):
        values[i] = F(3) * compress(values[i])
    return span, edges, times, values, rows
