"""Pre-convolution and kernel aggregation as one CPU loop over observed cells, with its gradient."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offbeat_models.runtime.compiled import compiled, fused, reduction

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
TAPS = 6  # the values before, at and after a cell, then whether each was observed


class FusedPool(torch.autograd.Function):
    """(series, kernels) weighted means of convolved values plus `timing`. The first four inputs have no gradient."""

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        """start, row, position, value; then timing (C,), taps (TAPS, channels), bias, narrow, centres, sharpness."""
        context.arrays = start, row, position, value, timing, taps, bias, narrow, centres, sharpness = [
            tensor.detach().contiguous().numpy() for tensor in inputs
        ]
        context.seen = _neighbours(start, row, value)
        context.smooth = _convolve(context.seen, timing, taps, bias, narrow)
        context.pooled, context.weights = _pool(start, position, context.smooth, centres, sharpness)
        return torch.from_numpy(context.pooled)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        start, _, position, _, _, taps, bias, narrow, centres, sharpness = context.arrays
        pooling = (context.smooth, context.weights, context.pooled, gradients[0].contiguous().numpy())
        by_smooth, *by_kernels = _pool_gradient(start, position, centres, sharpness, *pooling)
        by_convolution = _convolve_gradient(context.seen, taps, bias, narrow, by_smooth)
        return None, None, None, None, *map(torch.from_numpy, (by_smooth, *by_convolution, *by_kernels))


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


@fused
def _convolve(seen: Floats, timing: Floats, taps: Floats, bias: Floats, narrow: Floats) -> Floats:
    smooth = timing.copy()
    for c in range(len(bias)):
        for i in range(len(smooth)):
            hidden = bias[c]
            for tap in range(TAPS):
                hidden += taps[tap, c] * seen[tap, i]
            smooth[i] += narrow[c] * max(hidden, np.float32(0))
    return smooth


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
                hidden += taps[tap, c] * seen[tap, i]
            passed[i] = by_smooth[i] if hidden > 0 else np.float32(0)
        total = _total(passed, 0, len(passed))
        by_narrow[c], by_bias[c] = bias[c] * total, narrow[c] * total
        for tap in range(TAPS):
            total = _dot(passed, seen[tap], 0, len(passed))
            by_narrow[c] += taps[tap, c] * total
            by_taps[tap, c] = narrow[c] * total
    return by_taps, by_bias, by_narrow


@fused
def _pool(start: Ints, position: Floats, smooth: Floats, centres: Floats, sharpness: Floats) -> tuple[Floats, Floats]:
    """The means, and the (kernels, cells) weights, which sum to 1 in each series."""
    pooled = np.empty((len(start) - 1, len(centres)), np.float32)
    weights = np.empty((len(centres), len(smooth)), np.float32)
    for k in range(len(centres)):
        own, squares = weights[k], (position - centres[k]) ** 2
        for s in range(len(pooled)):
            nearest, total = np.float32(np.inf), np.float32(0)
            for i in range(start[s], start[s + 1]):
                nearest = min(nearest, squares[i])
            for i in range(start[s], start[s + 1]):
                # Stopping short of underflow keeps subnormal numbers, which are very slow, out of the sums.
                own[i] = np.exp(max((nearest - squares[i]) * sharpness[k], np.float32(-30)))
                total += own[i]
            for i in range(start[s], start[s + 1]):
                own[i] /= total
            pooled[s, k] = _dot(own, smooth, start[s], start[s + 1])
    return pooled, weights


@fused
def _pool_gradient(
    start: Ints,
    position: Floats,
    centres: Floats,
    sharpness: Floats,
    smooth: Floats,
    weights: Floats,
    pooled: Floats,
    by_pooled: Floats,
) -> tuple[Floats, Floats, Floats]:
    by_smooth, by_centres, by_sharpness = np.zeros_like(smooth), np.zeros_like(centres), np.zeros_like(centres)
    moments = np.empty_like(smooth)
    for k in range(len(centres)):
        distance = position - centres[k]
        for s in range(len(pooled)):
            for i in range(start[s], start[s + 1]):
                share = by_pooled[s, k] * weights[k, i]
                by_smooth[i] += share
                moments[i] = share * (smooth[i] - pooled[s, k]) * distance[i]
        by_centres[k] = 2 * sharpness[k] * _total(moments, 0, len(moments))
        by_sharpness[k] = -_dot(moments, distance, 0, len(moments))
    return by_smooth, by_centres, by_sharpness
