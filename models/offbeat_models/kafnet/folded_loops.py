"""The passes of `FoldedKAFNet` that are not plain matrix products.

Arrays with a row per token or query have spare rows at the end, and spare columns, for whole tiles.
"""

import numpy as np
from numpy.typing import NDArray

from offbeat_models.contract import QUANTILES
from offbeat_models.layers.attention import DENOMINATOR_FLOOR, RANDOM_FEATURES
from offbeat_models.runtime.compiled import compiled, fused, reduction
from offbeat_models.runtime.vector import TILE_COLUMNS, TILE_ROWS, F, Floats, exp, log, multiply, sine

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
_GAPS, _MEDIAN = len(QUANTILES) - 1, QUANTILES.index(0.5)
_FEW_TOKENS = 56  # up to which scoring every pair is cheaper than linear attention's summary of the keys


@compiled
def lay_out(
    windows: int, variables: int, window: Ints, variable: Ints, query_window: Ints, query_variable: Ints, every: bool
) -> tuple[Ints, Ints, Ints, Ints]:
    """Where each window's tokens start; each token's variable, and its series or -1; and each query's token."""
    table = np.full((windows, variables), -1 if every else -2)
    for owner, own in ((query_window, query_variable), (window, variable)):
        for i in range(len(own)):
            if not (0 <= owner[i] < windows and 0 <= own[i] < variables):
                raise IndexError("a window or a variable is out of range")
            table[owner[i], own[i]] = -1
    for s in range(len(window)):
        table[window[s], variable[s]] = s
    room = (table.size if every else len(window) + len(query_window)) + 2 * TILE_ROWS
    start, token_variable, series = np.zeros(windows + 1, np.int64), np.zeros(room, np.int64), np.full(room, -1)
    count = 0
    for w in range(windows):
        for v in range(variables):
            if table[w, v] > -2:
                token_variable[count], series[count], table[w, v] = v, table[w, v], count
                count += 1
        start[w + 1] = count
    asked = np.zeros((len(query_window) + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS, np.int64)
    for q in range(len(query_window)):
        asked[q] = table[query_window[q], query_variable[q]]
    rows = (count // TILE_ROWS + 2) * TILE_ROWS  # a window's last tile may start at any row
    return start, token_variable[:rows], series[:rows], asked


@compiled
def stretch(span: Floats, window: Ints, start: Ints, time: Floats) -> Floats:
    """Times as shares of their own window's span."""
    position = np.empty_like(time)
    for s in range(len(window)):
        first, length = span[window[s], 0], span[window[s], 1] - span[window[s], 0] + F(1e-8)
        for i in range(np.uint64(start[s]), np.uint64(start[s + 1])):
            position[i] = (time[i] - first) / length
    return position


@compiled
def describe(series: Ints, pooled: Floats, features: Floats, with_features: bool) -> Floats:
    """Each token's inputs: kernel means, features and a 1; or zeros, where it has no series."""
    kernels, more = pooled.shape[1], features.shape[1] if with_features else 0
    inputs = np.zeros((len(series), kernels + more + 1), np.float32)
    for t in range(len(series)):
        if series[t] >= 0:
            for k in range(kernels):
                inputs[t, k] = pooled[series[t], k]
            for k in range(more):
                inputs[t, np.uint64(kernels + k)] = features[np.uint64(series[t]), k]
            inputs[t, kernels + more] = 1
    return inputs


@compiled
def add_row(rows: Floats, row: Floats) -> None:
    for t in range(len(rows)):
        for j in range(rows.shape[1]):
            rows[t, j] += row[0, j]


@reduction
def _moments(rows: Floats, t: int, width: int) -> tuple[F, F]:
    total = squares = F(0)
    for j in range(width):
        total += rows[t, j]
    mean = total / F(width)
    for j in range(width):
        squares += (rows[t, j] - mean) * (rows[t, j] - mean)
    return mean, F(1) / np.sqrt(squares / F(width) + F(1e-5))


@fused
def standardise(tokens: Floats, width: int) -> Floats:
    normed = np.empty((len(tokens), width), np.float32)
    for t in range(len(tokens)):
        mean, scale = _moments(tokens, t, width)
        for j in range(width):
            normed[t, j] = (tokens[t, j] - mean) * scale
    return normed


@fused
def attend(tokens: Floats, start: Ints, attended: Flags, angles: Floats, values: Floats, width: int) -> None:
    """Adds one head's output. `angles` has each token's as a query, then as a key; `values[:, width]` is 1."""
    flat, cosines, most = angles.reshape(-1), np.empty(angles.size, np.float32), TILE_COLUMNS
    for i in range(len(flat)):
        cosines[i] = sine(flat[i] + F(np.pi / 2))
    for i in range(len(flat)):
        flat[i] = sine(flat[i])
    waves, features = cosines.reshape(angles.shape), RANDOM_FEATURES
    for w in range(len(start) - 1):
        most = max(most, (start[w + 1] - start[w] + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS)
    room, both, free = np.zeros(2 * features * most, np.float32), 2 * features, F(-np.inf)
    queries, sums = np.zeros((most, both), np.float32), np.empty((most, values.shape[1]), np.float32)
    zero = np.zeros((1, max(most, values.shape[1])), np.float32)
    between = np.empty((max(both, _FEW_TOKENS + TILE_ROWS), max(2 * _FEW_TOKENS, values.shape[1])), np.float32)
    for w in range(len(start) - 1):
        first, count, present = start[w], start[w + 1] - start[w], 0
        columns = (count + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS
        keys = room[: both * columns].reshape(both, columns)
        for n in range(count):
            t, share = np.uint64(first + n), F(attended[first + n]) / F(features)
            present += attended[t]
            for f in range(features):
                queries[n, f], queries[n, features + f] = waves[t, f], angles[t, f]
                keys[f, n], keys[features + f, n] = share * waves[t, features + f], share * angles[t, features + f]
        if count <= _FEW_TOKENS:
            multiply(queries, 0, count, both, keys, zero, between, free)
            multiply(between, 0, count, count, values[first:], zero, sums, free)
        else:
            summary = between.reshape(-1)[: both * values.shape[1]].reshape(both, values.shape[1])
            multiply(keys, 0, both, count, values[first:], zero, summary, free)
            multiply(queries, 0, count, both, summary, zero, sums, free)
        for n in range(count):
            scale = F(1) / max(sums[n, width], F(DENOMINATOR_FLOOR) * F(max(present, 1)))
            for j in range(width):
                tokens[np.uint64(first + n), j] += scale * sums[n, j]


@compiled
def mix(channels: Floats, start: Ints, variable: Ints, present: Flags, matrices: Floats) -> Floats:
    """`matrices` is (channel, from, to)."""
    mixed, windows, variables = np.zeros_like(channels), len(start) - 1, matrices.shape[1]
    shape = len(matrices), 2 * TILE_ROWS, matrices.shape[2]
    sent, heard, zero = np.zeros(shape, np.float32), np.empty(shape, np.float32), np.zeros((1, shape[2]), np.float32)
    for first in range(0, windows, shape[1]):
        count = min(shape[1], windows - first)
        sent.fill(0)
        for w in range(count):
            for t in range(np.uint64(start[first + w]), np.uint64(start[first + w + 1])):
                for c in range(len(matrices) if present[t] else 0):
                    sent[c, w, np.uint64(variable[t])] = channels[t, c]
        for c in range(len(matrices)):
            multiply(sent[c], 0, count, variables, matrices[c], zero, heard[c], F(-np.inf))
        for w in range(count):
            for t in range(np.uint64(start[first + w]), np.uint64(start[first + w + 1])):
                for c in range(len(matrices)):
                    mixed[t, c] = heard[c, w, np.uint64(variable[t])]
    return mixed


@fused
def ask(time: Floats, frequency: Floats, phase: Floats, features: Floats) -> Floats:
    """Each query's time embedding, then its features."""
    count, terms = len(time), len(frequency)
    questions = np.zeros(((count + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS, terms + features.shape[1]), np.float32)
    waves = np.empty((terms, count), np.float32)
    for k in range(1, terms):
        speed, lead, wave = frequency[k], phase[k], waves[k]
        for q in range(count):
            wave[q] = sine(speed * time[q] + lead)
    for q in range(count):
        waves[0, q] = frequency[0] * time[q] + phase[0]
        for k in range(terms):
            questions[q, k] = waves[k, q]
        for k in range(features.shape[1]):
            questions[q, np.uint64(terms + k)] = features[q, k]
    return questions


@fused
def anchor(
    outputs: Floats,
    direct: Floats,
    asked: Ints,
    series: Ints,
    anchors: Floats,
    steps: Floats,
    leans: Floats,
    query_leans: Floats,
    features: Floats,
) -> Floats:
    """The last steps of `AnchoredHead`."""
    count, shares, more = len(features), leans.shape[1], query_leans.shape[1]
    gaps, gate, size = np.empty(count * _GAPS, np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
    for q in range(count):
        gate[q], size[q] = outputs[q, 0], outputs[q, 1]
        for k in range(_GAPS):
            gaps[q * _GAPS + k] = outputs[q, 3 + shares + more + k]
    for i in range(len(gaps)):
        gaps[i] = max(gaps[i], F(0)) + log(F(1) + exp(-abs(gaps[i])))
    for q in range(count):
        gate[q] = F(1) / (F(1) + exp(F(-2) * gate[q]))
        size[q] = exp(F(4) - F(8) / (F(1) + exp(size[q] * F(0.5))))  # exp(4 tanh(size / 4))
    answers = np.empty((count, _GAPS + 1), np.float32)
    for q in range(count):
        s, free = series[asked[q]], outputs[q, 2]
        for k in range(features.shape[1]):
            free += direct[asked[q], k] * features[q, k]
        step = size[q] * (steps[s] if s >= 0 else F(1))
        change = step * free
        for k in range(shares if s >= 0 else 0):
            change += outputs[q, 3 + k] * leans[s, k]
        for k in range(more):
            change += outputs[q, 3 + shares + k] * query_leans[q, k]
        answers[q, _MEDIAN] = (anchors[s] if s >= 0 else F(0)) + gate[q] * change
        for k in range(_MEDIAN, _GAPS):
            answers[q, k + 1] = answers[q, k] + step * gaps[q * _GAPS + k]
        for k in range(_MEDIAN - 1, -1, -1):
            answers[q, k] = answers[q, k + 1] - step * gaps[q * _GAPS + k]
    return answers
