"""Between readings in their own units and a network's standardised inputs and outputs."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import torch

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.base.durations import DAY
from offbeat.features.regrouping import fences
from offbeat.features.series import DIFFERENCES, FEATURES, Queries, Series, describe
from offbeat.forecasting.novelty import EXPERIENCE
from offbeat.windows.grid import Windows
from offbeat.windows.subwindows import Cuts, sub_window_of
from offbeat.windows.variables import Variables, number_names
from offbeat_models import Batch, Shape
from offbeat_models.runtime import vector
from offbeat_models.runtime.compiled import compiled, fused
from offbeat_models.runtime.vector import F

# FEATURES starts with the differences, spread, roughness and last value, all in the variable's unit.
_IN_UNITS = len(DIFFERENCES) + 2
_LEANS = tuple(DIFFERENCES.index(name) for name in DIFFERENCES if name not in ("mean", "lowest", "highest"))
_INPUTS = _IN_UNITS + 12  # per series: `_series` fills them in
SHAPE = Shape(variables=0, features=_INPUTS, leans=len(_LEANS) + 1, query_features=9)
FENCE_WIDTHS = 3  # beyond the bulk of a variable's values, in widths of that bulk
NO_FENCE = (-1e30, 1e30)


@dataclass(frozen=True)
class Scaler:
    """What a model knows of one variable, in the variable's unit."""

    variable: str
    kind: int
    centre: float
    scale: float  # a typical distance from the centre
    step: float  # persistence's mean error
    fence: tuple[float, float]  # far outside everything seen in training
    trace: float  # for an amount, half a small real one: less than this is forecast as none
    unit: str | None = None
    # A stored model may lack these.
    familiar: tuple[float, float] | None = None  # the levels of which it has seen plenty
    seen: tuple[float, float] | None = None  # and of which it has seen more than a few
    cadence: tuple[float, float] | None = None  # the shortest and longest usual gap that it has seen, in microseconds

    def levels(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """`familiar` and `seen`. By default they reach a step beyond the bulk that the fence was built on."""
        inset = (self.fence[1] - self.fence[0]) * FENCE_WIDTHS / (2 * FENCE_WIDTHS + 1) - self.step
        bulk = self.fence[0] + inset, self.fence[1] - inset
        return self.familiar or bulk, self.seen or bulk


@dataclass(frozen=True)
class Encoded:
    """A batch for the network. An output `z` for query q stands for `zero[q] + z * scale[q]`."""

    batch: Batch
    known: Flags  # which of the queries are in the batch: those whose variable the model knows
    zero: Floats
    scale: Floats


@dataclass(frozen=True)
class Encoder:
    lookback: int
    horizon: int  # the longest one trained for
    scalers: tuple[Scaler, ...]
    experience: float  # how much data the model has learned from, in origins
    timescale: int | None = None  # of its features, where that is not `horizon`

    @property
    def shape(self) -> Shape:
        return replace(SHAPE, variables=len(self.scalers))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {scaler.variable: number for number, scaler in enumerate(self.scalers)}

    @cached_property
    def _table(self) -> Floats:
        """Centre, scale, step, fence and trace per variable. The extra last row, number -1, serves unknown ones."""
        rows = [(scaler.centre, scaler.scale, scaler.step, *scaler.fence, scaler.trace) for scaler in self.scalers]
        return np.array([*rows, (0, 1, 1, -np.inf, np.inf, 0)])

    @cached_property
    def _experience(self) -> Records:
        rows = [(own.step, *chain(*own.levels()), *(own.cadence or (0, np.inf))) for own in self.scalers]
        return np.array([*rows, (1, *(-np.inf, np.inf) * 3)], EXPERIENCE)

    def describe(self, windows: Windows, variables: Variables) -> Series:
        return describe(windows, variables, self.timescale or self.horizon, fences(variables, self.fence(variables)))

    def numbers(self, variables: Variables) -> Ints:
        """The model's number for each of `variables`, or -1."""
        return number_names(variables.names, self._numbers)

    def steps(self, variables: Variables) -> Floats:
        return self._table[:, 2].take(self.numbers(variables))

    def fence(self, variables: Variables) -> Floats:
        return self._table[self.numbers(variables), 3:5]

    def traces(self, variables: Variables) -> Floats:
        return self._table[:, 5].take(self.numbers(variables))

    def known(self, variables: Variables) -> Records:
        """The EXPERIENCE of each variable."""
        return self._experience.take(self.numbers(variables))

    def encode(
        self, series: Series, queries: Queries, cuts: Cuts = (), shown: Flags | None = None, nudge: Floats | None = None
    ) -> Encoded:
        """`cuts` are the network's `sub_windows`.

        For training, and per series: `shown` hides some from the network, and `nudge` moves centres, in scales.
        """
        numbers = self.numbers(series.variables)
        variables, usable = series.variables, numbers[series.variable] >= 0
        chosen = np.flatnonzero(usable if shown is None else usable & shown)
        window, variable = series.window[chosen], series.variable[chosen]
        scalers, features = self._table.take(numbers[variable], axis=0), series.features.take(chosen)
        if nudge is not None:
            scalers[:, 0] += scalers[:, 1] * nudge[chosen]
        kinds, newest = (variables.is_amount(variable), variables.turn[variable]), series.newest[window]
        table = features.view(np.float64).reshape(len(chosen), FEATURES.itemsize // 8)
        spans = self.lookback, self.timescale or self.horizon
        zero, inputs, anchor, step, leans = _series(features, table, scalers, *kinds, newest, *spans)
        cells = series.start, series.time, series.value, series.row
        span, start, time, value, row = _cells(*cells, chosen, window, series.newest, zero, scalers, self.lookback)

        known = numbers[queries.variable] >= 0
        asked = queries if known.all() else queries.keep(known)
        asked_variable = numbers[asked.variable]
        zeros = np.full(len(series.window) + 1, np.nan)
        zeros[chosen] = zero
        anchored = zeros[series.find(asked.window, asked.variable)]
        questions = _questions(asked.time, series.newest[asked.window], *spans, self.horizon)
        arrays = (span, window, numbers[variable], start, inputs, anchor, step, leans, time, value, row)
        asking = (asked.window, asked_variable, *questions, sub_window_of(time, cuts))
        batch = Batch(*map(torch.from_numpy, (*arrays, *asking)))  # type: ignore[arg-type]
        centre, scale = self._table[:, 0].take(asked_variable), self._table[:, 1].take(asked_variable)
        return Encoded(batch, known, np.where(np.isnan(anchored), centre, anchored), scale)


@fused
def _compress(value: F) -> F:
    """The inverse hyperbolic sine: linear near zero and logarithmic beyond, up to a bound."""
    size = min(abs(value), F(100))
    result: F = np.copysign(vector.log(size + np.sqrt(size * size + F(1))), value)
    return result


@fused
def _time_of_day(time: int) -> tuple[F, F]:
    angle = F((time % DAY) * (2 * np.pi / DAY))
    return vector.sine(angle), vector.sine(angle + F(np.pi / 2))


@compiled
def _series(
    features: Records,
    table: Floats,
    scalers: Floats,
    amount: Flags,
    turn: Floats,
    newest: Ints,
    lookback: int,
    timescale: int,
) -> tuple[Floats, vector.Floats, vector.Floats, vector.Floats, vector.Floats]:
    """Each one's zero, inputs, anchor, step and leans. `table` is `features` as plain numbers."""
    count = len(features)
    zero, anchor, steps = np.empty(count), np.empty(count, np.float32), np.empty(count, np.float32)
    inputs, leans = np.empty((count, _INPUTS), np.float32), np.empty((count, len(_LEANS) + 1), np.float32)
    large = np.empty((count, _IN_UNITS + 1), np.float32)  # those to compress
    for s in range(count):
        own, centre, scale, step = features[s], scalers[s, 0], scalers[s, 1], scalers[s, 2]
        low, high = scalers[s, 3], scalers[s, 4]
        # An amount is never carried forward: its forecast starts from none, and what it has been fades with age.
        fading = np.exp(-own.age / timescale) if amount[s] else 1.0
        # Inputs stop at the fence, but `zero` absorbs the excess: a forecast still starts from the true last value.
        level = 0.0 if turn[s] else (min(max(fading * own.last, low), high) - centre) / scale
        zero[s], start = (centre, -centre / scale) if amount[s] else (own.last - level * scale, level)
        anchor[s], steps[s], width = start, step / scale, min((high - low) / scale, 1e4)
        for k in range(len(_LEANS) + 1):
            lean = fading * table[s, _LEANS[k]] / scale if k < len(_LEANS) else -level
            leans[s, k] = min(max(lean + (level - start), -width), width)
        for k in range(_IN_UNITS):
            large[s, k] = table[s, k] * (fading / step)
        large[s, _IN_UNITS], inputs[s, _IN_UNITS + 1] = level, min(max(level, -3.0), 3.0) / 2
    flat = large.reshape(-1)
    for i in range(len(flat)):
        flat[i] = _compress(flat[i])
    for s in range(count):
        own, at = features[s], _IN_UNITS
        for k in range(_IN_UNITS + 1):
            inputs[s, k] = large[s, k]
        if turn[s]:
            bearing = 2 * np.pi * own.last / turn[s]
            inputs[s, at], inputs[s, at + 1] = np.sin(bearing), np.cos(bearing)
        age, gap = min(own.age, lookback), min(own.gap, lookback)
        inputs[s, at + 2], inputs[s, at + 3] = age / lookback, vector.exp(F(-4 * age / timescale))
        inputs[s, at + 4] = vector.log(F(1 + 4 * age / timescale)) / 2
        inputs[s, at + 5] = vector.log(F(1 + 4 * gap / timescale)) / 2
        inputs[s, at + 6], inputs[s, at + 7] = min(own.extent / lookback, 1.0), vector.log(F(own.count)) / 3
        inputs[s, at + 8], inputs[s, at + 9] = own.count == 1, own.moving
        inputs[s, at + 10], inputs[s, at + 11] = _time_of_day(newest[s])
    return zero, inputs, anchor, steps, leans


@compiled
def _cells(
    start: Ints,
    time: Ints,
    value: Floats,
    row: Ints,
    chosen: Ints,
    window: Ints,
    newest: Ints,
    zero: Floats,
    scalers: Floats,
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
        until, origin, per_unit, per_time = newest[w], zero[s], 1 / (3 * scalers[s, 1]), 1 / lookback
        for i in range(np.uint64(edges[s + 1] - edges[s])):
            times[to + i] = max(1 + (time[first + i] - until) * per_time, 0.0)
            values[to + i], rows[to + i] = (value[first + i] - origin) * per_unit, row[first + i]
        span[w, 0], span[w, 1] = min(span[w, 0], times[to]), max(span[w, 1], times[edges[s + 1] - 1])
    for i in range(len(values)):
        values[i] = F(3) * _compress(values[i])
    return span, edges, times, values, rows


@compiled
def _questions(
    time: Ints, newest: Ints, lookback: int, timescale: int, horizon: int
) -> tuple[vector.Floats, vector.Floats]:
    """The last four inputs say how far each daily harmonic moves over the lead: a daily cycle is linear in them."""
    position, inputs = np.empty(len(time), np.float32), np.empty((len(time), 9), np.float32)
    for q in range(len(time)):
        lead = min(max(time[q] - newest[q], 0), 2 * horizon)
        ahead, (sine, cosine), (old_sine, old_cosine) = (
            lead / horizon,
            _time_of_day(time[q]),
            _time_of_day(time[q] - lead),
        )
        position[q], inputs[q, 0], inputs[q, 1] = (
            1 + lead / lookback,
            2 * ahead - 1,
            vector.log(F(lead / timescale + 0.03)) + 1,
        )
        inputs[q, 2], inputs[q, 3], inputs[q, 4] = sine, cosine, ahead
        inputs[q, 5], inputs[q, 6] = sine - old_sine, cosine - old_cosine
        inputs[q, 7], inputs[q, 8] = 2 * (sine * cosine - old_sine * old_cosine), 2 * (old_sine**2 - sine**2)
    return position, inputs
