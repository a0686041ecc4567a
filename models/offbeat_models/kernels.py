"""Pre-convolution and kernel aggregation as one CPU loop over observed cells, with its gradient."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offbeat_models.compiled import compiled, vectorised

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


@vectorised
def _convolve(seen: Floats, timing: Floats, taps: Floats, bias: Floats, narrow: Floats) -> Floats:
    smooth = timing.copy()
    for c in range(len(bias)):
        for i in range(len(smooth)):
            hidden = bias[c]
            for tap in range(TAPS):
                hidden += taps[tap, c] * seen[tap, i]
            smooth[i] += narrow[c] * max(hidden, np.float32(0))
    return smooth


@vectorised
def _convolve_gradient(
    seen: Floats, taps: Floats, bias: Floats, narrow: Floats, by_smooth: Floats
) -> tuple[Floats, Floats, Floats]:
    by_taps, by_bias, by_narrow = np.empty_like(taps), np.empty_like(bias), np.empty_like(narrow)
    passed = np.empty_like(by_smooth)  # the gradient that gets through one channel's ReLU
    for c in range(len(bias)):
        weighted = total = np.float32(0)
        for i in range(len(passed)):
            hidden = bias[c]
            for tap in range(TAPS):
                hidden += taps[tap, c] * seen[tap, i]
            passed[i] = by_smooth[i] if hidden > 0 else np.float32(0)
            weighted += passed[i] * hidden
            total += passed[i]
        by_narrow[c], by_bias[c] = weighted, narrow[c] * total
        for tap in range(TAPS):
            total = np.float32(0)
            for i in range(len(passed)):
                total += passed[i] * seen[tap, i]
            by_taps[tap, c] = narrow[c] * total
    return by_taps, by_bias, by_narrow


@vectorised
def _pool(start: Ints, position: Floats, smooth: Floats, centres: Floats, sharpness: Floats) -> tuple[Floats, Floats]:
    """The means, and the (kernels, cells) weights, which sum to 1 in each series."""
    pooled = np.empty((len(start) - 1, len(centres)), np.float32)
    weights = np.empty((len(centres), len(smooth)), np.float32)
    for s in range(len(pooled)):
        for k in range(len(centres)):
            nearest, weighted, total = np.float32(np.inf), np.float32(0), np.float32(0)
            for i in range(start[s], start[s + 1]):
                nearest = min(nearest, (position[i] - centres[k]) ** 2)
            for i in range(start[s], start[s + 1]):
                # Stopping short of underflow keeps subnormal numbers, which are very slow, out of the sums.
                weights[k, i] = np.exp(max((nearest - (position[i] - centres[k]) ** 2) * sharpness[k], np.float32(-30)))
                weighted += weights[k, i] * smooth[i]
                total += weights[k, i]
            for i in range(start[s], start[s + 1]):
                weights[k, i] /= total
            pooled[s, k] = weighted / total
    return pooled, weights


@vectorised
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
    for s in range(len(pooled)):
        for k in range(len(centres)):
            first = second = np.float32(0)
            for i in range(start[s], start[s + 1]):
                share, distance = by_pooled[s, k] * weights[k, i], position[i] - centres[k]
                by_smooth[i] += share
                moment = share * (smooth[i] - pooled[s, k]) * distance
                first += moment
                second += moment * distance
            by_centres[k] += 2 * sharpness[k] * first
            by_sharpness[k] -= second
    return by_smooth, by_centres, by_sharpness
