"""Pre-convolution, time term and kernel aggregation as CPU loops over observed cells, for serving and for training."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offbeat_models.runtime.compiled import compiled, fused, reduction
from offbeat_models.runtime.vector import F, Floats, exp, sine

Ints = NDArray[np.int64]
TAPS = 6  # the values before, at and after a cell, then whether each was observed
_RUN = 1024  # cells at a time, so that a pass per channel stays in the fastest cache
_FAINTEST = F(30)  # in e-folds. Stopping short of underflow keeps subnormal numbers, which are slow, out of the sums.


def aggregate(*inputs: Any, kept: int = 1) -> tuple[Floats, ...]:
    """(series, kernels) weighted means; then, for the gradient, what was weighed, `kept` kernels' weights, their sums.

    `inputs` are the cells' start, row, value, time and position, then `KernelAggregation.loop_weights`.
    """
    start, row, value, time, position, taps, bias, narrow, frequency, phase, mix, offset, centres, sharpness = inputs
    smooth, weights = _convolve(start, row, value, taps, bias, narrow), np.empty((kept, len(value)), F)
    _add_timing(smooth, time, frequency, phase, mix, offset[0])
    pooled, totals = _pool(start, position, smooth, centres, sharpness, weights)
    return pooled, smooth, weights, totals


class FusedPool(torch.autograd.Function):
    """`aggregate`, with a gradient for the weights."""

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        context.inputs = [tensor.detach().contiguous().numpy() for tensor in inputs]
        context.results = aggregate(*context.inputs, kept=len(inputs[-1]))
        return torch.from_numpy(context.results[0])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        start, row, value, time, position, taps, bias, narrow, frequency, phase, mix, _, *kernels = context.inputs
        pooling = *kernels, *context.results, gradients[0].contiguous().numpy()
        by_smooth, *by_kernels = _pool_gradient(start, position, *pooling)
        by_convolution = _convolve_gradient(_neighbours(start, row, value), taps, bias, narrow, by_smooth)
        by_timing = _timing_gradient(time, frequency, phase, mix, by_smooth)
        return *[None] * 5, *map(torch.from_numpy, (*by_convolution, *by_timing, *by_kernels))


@fused
def _convolve(start: Ints, row: Ints, value: Floats, taps: Floats, bias: Floats, narrow: Floats) -> Floats:
    """`taps` is (channels, TAPS)."""
    cells = len(value)
    follows, around = np.zeros(cells + 1, np.float32), np.zeros(cells + 2, np.float32)
    for i in range(np.uint64(cells)):
        around[i + np.uint64(1)] = value[i]
    for i in range(np.uint64(max(cells - 1, 0))):
        follows[i + np.uint64(1)] = row[i + np.uint64(1)] == row[i] + 1
    for s in range(len(start) - 1):
        follows[start[s]] = 0
    smooth = np.zeros(cells, np.float32)
    for begin in range(0, cells, _RUN):
        out, before, after = smooth[begin : begin + _RUN], follows[begin:], follows[begin + 1 :]
        previous, own, following = around[begin:], around[begin + 1 :], around[begin + 2 :]
        for c in range(len(bias)):
            a, b, d, had, steady, will = taps[c, 0], taps[c, 1], taps[c, 2], taps[c, 3], taps[c, 4], taps[c, TAPS - 1]
            steady, weight = steady + bias[c], narrow[c]
            for i in range(len(out)):
                hidden = (
                    steady + b * own[i] + before[i] * (a * previous[i] + had) + after[i] * (d * following[i] + will)
                )
                out[i] += weight * max(hidden, F(0))
    return smooth


@fused
def _add_timing(smooth: Floats, time: Floats, frequency: Floats, phase: Floats, mix: Floats, bias: F) -> None:
    slope, offset = mix[0] * frequency[0], mix[0] * phase[0] + bias
    for i in range(len(smooth)):
        smooth[i] += slope * time[i] + offset
    for k in range(1, len(mix)):
        speed, lead, weight = frequency[k], phase[k], mix[k]
        for i in range(len(smooth)):
            smooth[i] += weight * sine(speed * time[i] + lead)


@fused
def _pool(
    start: Ints, position: Floats, smooth: Floats, centres: Floats, sharpness: Floats, kept: Floats
) -> tuple[Floats, Floats]:
    pooled, totals = np.empty((len(start) - 1, len(centres)), F), np.empty((len(start) - 1, len(centres)), F)
    for k in range(len(centres)):
        centre, sharp, weights = centres[k], sharpness[k], kept[k % len(kept)]
        # No weight can underflow where the kernel is this broad. Otherwise they are relative to each series' largest.
        broad = sharp * max(centre, F(1) - centre) ** 2 < _FAINTEST
        for i in range(len(weights)):
            weights[i] = (position[i] - centre) * (position[i] - centre)
        for s in range(0 if broad else len(pooled)):
            nearest = weights[start[s]]
            for i in range(np.uint64(start[s]), np.uint64(start[s + 1])):
                nearest = min(nearest, weights[i])
            for i in range(np.uint64(start[s]), np.uint64(start[s + 1])):
                weights[i] -= nearest
        for i in range(len(weights)):
            weights[i] = exp(max(-sharp * weights[i], -_FAINTEST))
        for s in range(len(pooled)):
            totals[s, k] = _total(weights, start[s], start[s + 1])
            pooled[s, k] = _dot(weights, smooth, start[s], start[s + 1]) / totals[s, k]
    return pooled, totals


@compiled
def _neighbours(start: Ints, row: Ints, value: Floats) -> Floats:
    """(TAPS, cells), so that the loops below run along cells and vectorise."""
    seen = np.zeros((TAPS, len(value)), np.float32)
    for s in range(len(start) - 1):
        for i in range(start[s], start[s + 1]):
            seen[1, i], seen[4, i] = value[i], 1
            if i > start[s] and row[i] == row[i - 1] + 1:
                seen[0, i], seen[3, i], seen[2, i - 1], seen[5, i - 1] = value[i - 1], 1, value[i], 1
    return seen


@reduction
def _total(a: Floats, begin: int, end: int) -> np.float32:
    total = np.float32(0)
    for i in range(np.uint64(begin), np.uint64(end)):  # unsigned, or each index is checked for counting from the end
        total += a[i]
    return total


@reduction
def _dot(a: Floats, b: Floats, begin: int, end: int) -> np.float32:
    total = np.float32(0)
    for i in range(np.uint64(begin), np.uint64(end)):
        total += a[i] * b[i]
    return total


@fused
def _convolve_gradient(
    seen: Floats, taps: Floats, bias: Floats, narrow: Floats, by_smooth: Floats
) -> tuple[Floats, Floats, Floats]:
    by_taps, by_bias, by_narrow = np.empty_like(taps), np.empty_like(bias), np.empty_like(narrow)
    passed = np.empty_like(by_smooth)  # the gradient that gets through one channel's ReLU
    for c in range(len(bias)):
        for i in range(len(passed)):
            hidden = bias[c]
            for tap in range(TAPS):
                hidden += taps[c, tap] * seen[tap, i]
            passed[i] = by_smooth[i] if hidden > 0 else np.float32(0)
        total = _total(passed, 0, len(passed))
        by_narrow[c], by_bias[c] = bias[c] * total, narrow[c] * total
        for tap in range(TAPS):
            total = _dot(passed, seen[tap], 0, len(passed))
            by_narrow[c] += taps[c, tap] * total
            by_taps[c, tap] = narrow[c] * total
    return by_taps, by_bias, by_narrow


@fused
def _timing_gradient(
    time: Floats, frequency: Floats, phase: Floats, mix: Floats, by_smooth: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    by_frequency, by_phase, by_mix, cells = np.empty_like(mix), np.empty_like(mix), np.empty_like(mix), len(time)
    term, slope = frequency[0] * time + phase[0], by_smooth.copy()  # of the linear term, which comes first
    for k in range(len(mix)):
        speed, lead = frequency[k], phase[k]
        for i in range(cells if k else 0):
            angle = speed * time[i] + lead
            term[i], slope[i] = sine(angle), by_smooth[i] * sine(angle + F(np.pi / 2))
        by_mix[k] = _dot(by_smooth, term, 0, cells)
        by_frequency[k], by_phase[k] = mix[k] * _dot(slope, time, 0, cells), mix[k] * _total(slope, 0, cells)
    return by_frequency, by_phase, by_mix, np.full(1, _total(by_smooth, 0, cells), F)


@fused
def _pool_gradient(
    start: Ints,
    position: Floats,
    centres: Floats,
    sharpness: Floats,
    pooled: Floats,
    smooth: Floats,
    weights: Floats,
    totals: Floats,
    by_pooled: Floats,
) -> tuple[Floats, Floats, Floats]:
    by_smooth, by_centres, by_sharpness = np.zeros_like(smooth), np.zeros_like(centres), np.zeros_like(centres)
    moments = np.empty_like(smooth)
    for k in range(len(centres)):
        distance = position - centres[k]
        for s in range(len(pooled)):
            scale, mean = by_pooled[s, k] / totals[s, k], pooled[s, k]
            for i in range(np.uint64(start[s]), np.uint64(start[s + 1])):
                share = scale * weights[k, i]
                by_smooth[i] += share
                moments[i] = share * (smooth[i] - mean) * distance[i]
        by_centres[k] = 2 * sharpness[k] * _total(moments, 0, len(moments))
        by_sharpness[k] = -_dot(moments, distance, 0, len(moments))
    return by_smooth, by_centres, by_sharpness
