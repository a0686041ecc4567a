"""Inputs scaled by each series' own window, so that one model serves any variable, unit and cadence.

The last few of a series' and a query's features, and a series' last lean, are particular to one feed: its own levels
and its time of day. They are zero in pretraining, and so are their weights, so fine-tuning starts at the same answers.
"""

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Record, Records
from offbeat.base.durations import DAY, HOUR
from offbeat.features.context import CONTEXT, COURSES, LEVELS, SIZES, context_of, courses
from offbeat.features.rhythm import EARLIER, STRAYS
from offbeat.features.series import DIFFERENCES, FEATURES, HIGHEST, LOWEST, TOTAL, Queries, Series
from offbeat.forecasting.amounts import intermittent
from offbeat.forecasting.inputs.common import Inputs, Times, compress, time_of_day
from offbeat_models import Shape
from offbeat_models.runtime import vector
from offbeat_models.runtime.compiled import compiled
from offbeat_models.runtime.vector import F

# Those in the variable's unit, by their places in FEATURES and then CONTEXT. The leans come first.
_NAMES = [*(FEATURES.names or ()), *(CONTEXT.names or ())]
_LEANING = (*DIFFERENCES, "confirmed", "third", "quarter_ago", "one_ago", "recent_mean", "long_mean")
_MEASURED = dict.fromkeys((*_LEANING, "spread", "roughness", *EARLIER, *STRAYS, *LEVELS, *SIZES))
_PLACES = np.array([_NAMES.index(name) for name in _MEASURED])
_LEANS = len(_LEANING)
_PLAIN, _PRIOR, OWN_FEATURES = 30, 4, 5
_QUERY_PLAIN, OWN_QUERY_FEATURES = 13, 6
SHAPE = Shape(
    variables=0,
    features=len(_PLACES) + _PLAIN + _PRIOR + OWN_FEATURES,
    leans=_LEANS + 3,  # and to zero, to the prior's centre, and to its own
    query_features=len(COURSES) + _QUERY_PLAIN + OWN_QUERY_FEATURES,
    query_leans=len(COURSES),
)
FURTHEST_LEAN = 30.0  # in scales
MEMORY_SHARE, PRIOR_READINGS, PRIOR_SHARE = 0.25, 2.0, 0.1  # of a scale
GUESSED_SHARE = 0.05  # of its size: the scale of a series of which nothing else is known


def inputs(
    series: Series, chosen: Ints, scalers: Floats | None, priors: Floats, queries: Queries, found: Ints, times: Times
) -> Inputs:
    """`scalers` and `priors` start with centre, scale and step for each chosen series. With no prior, its row is NaN.

    `found` is each query's place among the chosen, or -1.
    """
    variables, variable, features = series.variables, series.variable[chosen], series.features.take(chosen)
    context = context_of(series, chosen, times.timescale)
    amount = intermittent(series)[chosen]
    parts = [part.view(np.float64).reshape(len(chosen), part.itemsize // 8) for part in (features, context.rows)]
    measured, own = np.hstack(parts).take(_PLACES, axis=1), np.full_like(priors, np.nan) if scalers is None else scalers
    kinds, newest = (amount, variables.turn[variable]), series.newest[series.window[chosen]]
    described = features, context.rows, measured, priors, own, *kinds, newest
    zero, scale, series_inputs, leans = _series(*described, times.lookback, times.timescale)

    asked_from, expected = series.newest[queries.window], np.ones(len(found))
    if len(spans := np.flatnonzero(queries.span)):
        expected[spans] = series.readings_in(chosen[found[spans]], (queries.time - asked_from)[spans])
    cells, asked = (series.start, series.time, series.value), (found, asked_from, queries.time, queries.span)
    profiles = context.rows, context.day, context.week
    ahead, evidence = courses(*cells, series.features, chosen, *profiles, *asked, expected, times.timescale)
    lengths = times.lookback, times.timescale, times.horizon
    questions = _questions(features, zero, scale, *asked, ahead, evidence, *lengths, scalers is not None)
    fields = dict(zip(("query_time", "query_features", "query_leans"), questions, strict=True))
    fields |= {"anchor": np.zeros(len(chosen), np.float32), "step": np.ones(len(chosen), np.float32)}
    unaided = np.isnan(priors[:, 0]) & np.isnan(own[:, 0]) & (context.rows["long_spread"] == 0) & ~amount
    return Inputs(zero, scale, fields | {"features": series_inputs, "leans": leans}, unaided)


@compiled
def _log(ratio: float) -> F:
    """Halved, and bounded, to suit a network."""
    return vector.log(F(min(max(ratio, 1e-4), 1e4))) / F(2)


@compiled
def _lean(change: float) -> float:
    return min(max(change, -FURTHEST_LEAN), FURTHEST_LEAN)


@compiled
def _gap(seen: Record, timescale: int) -> float:
    return float(seen["extent"] / (seen["count"] - 1) if seen["count"] > 1 else timescale)


@compiled
def _scale(seen: Record, more: Record, prior_step: float, own_step: float, turn: float, timescale: int) -> float:
    """Roughly the series' change over a timescale. It need only be of the right order: the network sees how it fits."""
    moves = seen["count"] - 1
    scale = (seen["roughness"] + seen["spread"] * np.sqrt(min(timescale / max(seen["extent"], 1.0), 1.0))) / 2
    longer = (2 * more["long_moves"] + more["long_spread"]) / 4
    if longer > 0:
        scale += max(1 / (moves + 1), MEMORY_SHARE) * (longer - scale)
    if not np.isnan(prior_step):
        scale += max(PRIOR_READINGS / (moves + PRIOR_READINGS), PRIOR_SHARE) * (prior_step - scale)
    if scale <= 1e-9 * abs(seen["last"]):
        scale = (GUESSED_SHARE * (turn or abs(seen["last"])) or 1.0) if np.isnan(own_step) else own_step
    return float(max(scale, 1e-30))


@compiled
def _series(
    features: Records,
    context: Records,
    measured: Floats,
    priors: Floats,
    scalers: Floats,
    amount: Flags,
    turn: Floats,
    newest: Ints,
    lookback: int,
    timescale: int,
) -> tuple[Floats, Floats, vector.Floats, vector.Floats]:
    """Each one's zero, scale, inputs and leans. `amount` marks those whose zero is none, not their last value."""
    count, width = measured.shape
    zero, scales, large = np.empty(count), np.empty(count), np.empty((count, width), np.float32)
    inputs = np.zeros((count, width + _PLAIN + _PRIOR + OWN_FEATURES), np.float32)
    leans = np.zeros((count, _LEANS + 3), np.float32)
    for s in range(count):
        seen, more, last = features[s], context[s], features[s].last
        scales[s] = scale = _scale(seen, more, priors[s, 2], scalers[s, 2], turn[s], timescale)
        zero[s] = 0.0 if amount[s] else last
        for k in range(width):
            large[s, k] = min(max(measured[s, k] / scale, -100.0), 100.0)
        for k in range(_LEANS):
            leans[s, k] = _lean((measured[s, k] + (last - zero[s])) / scale)
        leans[s, _LEANS] = 0.0 if turn[s] else _lean(-last / scale)
        gap, age, size = _gap(seen, timescale), min(seen.age, lookback), 0.0 if turn[s] else last / scale
        plain = (
            np.float64(_log(0.05 + age / timescale)),
            np.exp(-age / gap),
            _log(max(seen.gap, 1.0) / gap) * np.float64(seen.count > 1),
            np.float64(_log(gap / timescale)),
            _log(gap / HOUR) / 2,
            min(seen.extent / lookback, 1.0),
            _log(seen.count) - 1.0,
            np.float64(seen.count == 1),
            seen.moving,
            seen.positive / seen.count,
            np.float64(_log(1 + more.repeats)),
            2 * more.momentum,
            np.float64(amount[s]),
            np.float64(turn[s] > 0),
            seen.steady,
            np.float64(seen.roughness == 0),
            _log(timescale / (4 * HOUR)) / 2,
            np.float64(_log(lookback / (8 * timescale))),
            np.float64(more.remembered > 0),
            np.float64(_log(1 + more.remembered / seen.count)),
            np.float64(_log(1 + min(more.reach / DAY, 28.0))),
            more.long_positive,
            more.day_skill,
            more.week_skill,
            2 * more.dip,
            _log(more.period / timescale) * np.float64(more.period > 0),
            min(seen.extent / DAY, 2.0),
            np.sign(size) * _log(1 + abs(size)) / 2,
            np.float64(last == 0),
            np.float64(seen.lowest + last == 0),
        )
        for k in range(_PLAIN):
            inputs[s, width + k] = plain[k]
        at = width + _PLAIN
        if not np.isnan(priors[s, 0]):
            inputs[s, at] = 1
            leans[s, _LEANS + 1] = _place(last, zero[s], scale, turn[s], priors[s], inputs[s, at + 1 :])
        at += _PRIOR
        if not np.isnan(scalers[s, 0]):
            leans[s, _LEANS + 2] = _place(last, zero[s], scale, turn[s], scalers[s], inputs[s, at:])
            inputs[s, at + 3], inputs[s, at + 4] = time_of_day(newest[s])
    flat = large.reshape(-1)
    for i in range(len(flat)):
        flat[i] = compress(flat[i])
    for s in range(count):
        for k in range(width):
            inputs[s, k] = large[s, k]
    return zero, scales, inputs, leans


@compiled
def _place(last: float, zero: float, scale: float, turn: float, scaler: Floats, inputs: vector.Floats) -> float:
    """Fills in three inputs that set a series against its variable's habits. Returns the lean to its centre."""
    level, inputs[2] = (last - scaler[0]) / scaler[1], _log(scale / scaler[2])
    if turn:
        inputs[0], inputs[1] = np.sin(2 * np.pi * last / turn), np.cos(2 * np.pi * last / turn)
        return 0.0
    inputs[0], inputs[1] = compress(F(min(max(level, -100.0), 100.0))), min(max(level, -3.0), 3.0) / 2
    return _lean((scaler[0] - zero) / scale)


@compiled
def _questions(
    features: Records,
    zero: Floats,
    scale: Floats,
    found: Ints,
    newest: Ints,
    time: Ints,
    span: Ints,
    ahead: Floats,
    evidence: Floats,
    lookback: int,
    timescale: int,
    horizon: int,
    own_feed: bool,
) -> tuple[vector.Floats, vector.Floats, vector.Floats]:
    """Each query's time, features and leans."""
    count, width = ahead.shape
    position, leans = np.empty(count, np.float32), np.zeros((count, width), np.float32)
    inputs = np.zeros((count, width + _QUERY_PLAIN + OWN_QUERY_FEATURES), np.float32)
    for q in range(count):
        s, lead = found[q], min(max(time[q] - newest[q], 0), 2 * horizon)
        since, gap = max(lead, 1) + 0.0, timescale + 0.0
        if s >= 0:
            since, gap = since + min(features[s].age, lookback), _gap(features[s], timescale)
            for k in range(width):
                leans[q, k] = _lean((ahead[q, k] + (features[s].last - zero[s]) * (k < 3)) / scale[s])
                inputs[q, k] = compress(F(_lean(ahead[q, k] / scale[s])))
        position[q] = 1 + min(lead / lookback, 2.0)
        (sine, cosine), (old_sine, old_cosine) = time_of_day(time[q]), time_of_day(time[q] - lead)
        plain = (
            _log(0.01 + lead / timescale) + 0.5,
            _log(0.01 + since / timescale) + 0.5,
            _log(since / (3 * HOUR)) / 2,
            np.float64(_log(since / gap)),
            np.exp(-since / (2 * gap)),
            np.float64(sine * old_cosine - cosine * old_sine),
            1.0 - (cosine * old_cosine + sine * old_sine),
            np.float64(span[q] == LOWEST),
            np.float64(span[q] == HIGHEST),
            np.float64(span[q] == TOTAL),
            evidence[q, 0],
            np.float64(_log(1 + evidence[q, 1] * gap / HOUR)),
            evidence[q, 2],
        )
        for k in range(_QUERY_PLAIN):
            inputs[q, width + k] = plain[k]
        if own_feed:  # the last four say how far each daily harmonic moves over the lead
            at = width + _QUERY_PLAIN
            inputs[q, at], inputs[q, at + 1] = sine, cosine
            inputs[q, at + 2], inputs[q, at + 3] = sine - old_sine, cosine - old_cosine
            inputs[q, at + 4] = 2 * (sine * cosine - old_sine * old_cosine)
            inputs[q, at + 5] = 2 * (old_sine**2 - sine**2)
    return position, inputs, leans
