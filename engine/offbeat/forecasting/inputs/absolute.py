"""Inputs standardised by each variable's scaler, for a model that is not `relative`."""

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.features.series import DIFFERENCES, FEATURES, Queries, Series
from offbeat.forecasting.inputs.common import Inputs, Times, compress, time_of_day
from offbeat_models import Shape
from offbeat_models.runtime import vector
from offbeat_models.runtime.compiled import compiled
from offbeat_models.runtime.vector import F

# FEATURES starts with the differences, spread, roughness and last value, all in the variable's unit.
_IN_UNITS = len(DIFFERENCES) + 2
_LEANS = tuple(DIFFERENCES.index(name) for name in DIFFERENCES if name not in ("mean", "lowest", "highest"))
_INPUTS = _IN_UNITS + 12  # per series: `_series` fills them in
SHAPE = Shape(variables=0, features=_INPUTS, leans=len(_LEANS) + 1, query_features=9)


def inputs(series: Series, chosen: Ints, scalers: Floats, queries: Queries, times: Times) -> Inputs:
    """`scalers` has centre, scale, step and fence for each chosen series."""
    variables, variable, features = series.variables, series.variable[chosen], series.features.take(chosen)
    kinds, newest = (variables.is_amount(variable), variables.turn[variable]), series.newest[series.window[chosen]]
    table = features.view(np.float64).reshape(len(chosen), FEATURES.itemsize // 8)
    zero, *own = _series(features, table, scalers, *kinds, newest, times.lookback, times.timescale)
    asked = _questions(queries.time, series.newest[queries.window], times.lookback, times.timescale, times.horizon)
    names = "features", "anchor", "step", "leans", "query_time", "query_features"
    fields = dict(zip(names, (*own, *asked), strict=True))
    fields["query_leans"] = np.empty((len(queries.time), 0), np.float32)
    return Inputs(zero, scalers[:, 1].copy(), fields, np.zeros(len(chosen), bool))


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
        flat[i] = compress(flat[i])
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
        inputs[s, at + 10], inputs[s, at + 11] = time_of_day(newest[s])
    return zero, inputs, anchor, steps, leans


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
            time_of_day(time[q]),
            time_of_day(time[q] - lead),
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
