"""KAFNet's first half on observed cells: pre-convolution, time embedding and temporal kernel aggregation.

The kernels give unobserved cells no weight, and a width-3 convolution reads only a cell's two grid neighbours, so
the dense grid is never needed. Training and CUDA use torch; CPU inference uses one fused loop.
"""

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor, nn

from offbeat_models.contract import Batch

Floats = NDArray[np.float32]


class TimeEmbedding(nn.Module):
    """One linear term, then sines, then cosines, of learned frequencies and phases."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.angles = nn.Linear(1, width)
        self.sines = (width - 1) // 2
        self.shift: Tensor
        # cos(x) = sin(x + pi/2), so that one sine serves both.
        self.register_buffer("shift", (torch.arange(1, width) > self.sines) * (torch.pi / 2), persistent=False)

    def forward(self, time: Tensor) -> Tensor:
        angles = self.angles(time[:, None])
        return torch.cat([angles[:, :1], torch.sin(angles[:, 1:] + self.shift)], dim=1)


class KernelAggregation(nn.Module):
    """Summarises each series as K gated, Gaussian-weighted means over time.

    As published, the convolution sees values alone and the kernels span each window's own rows. Otherwise it also
    sees the mask, which tells a zero from a gap, and the kernels keep their place relative to the newest reading.
    """

    def __init__(self, kernels: int, channels: int, time_width: int, *, published: bool) -> None:
        super().__init__()
        self.published = published
        self.widen = nn.Conv1d(1 if published else 2, channels, 3, padding=1)
        self.narrow = nn.Conv1d(channels, 1, 1)
        self.time = TimeEmbedding(time_width)
        self.time_mix = nn.Linear(time_width, 1)
        self.centres = nn.Parameter(torch.linspace(0, 1, kernels))
        self.log_widths = nn.Parameter(torch.full((kernels,), 0.0 if published else -2.0))
        self.gates = nn.Parameter(torch.zeros(kernels))

    def forward(self, batch: Batch) -> Tensor:
        """(S, K)"""
        span = batch.span[batch.series_window]
        first, length = span[:, 0].contiguous(), span[:, 1] - span[:, 0] + 1e-8
        if not self.published:
            first, length = torch.zeros_like(first), torch.ones_like(length)
        sharpness = 0.5 / (self.log_widths.exp() + 1e-6) ** 2
        pool = self._fused if span.is_cpu and not torch.is_grad_enabled() else self._differentiable
        return pool(batch, first, length, sharpness) * torch.sigmoid(self.gates)

    def _differentiable(self, batch: Batch, first: Tensor, length: Tensor, sharpness: Tensor) -> Tensor:
        series, value = batch.cell_series(), batch.cell_value
        follows = (series == series.roll(1)) & (batch.cell_row == batch.cell_row.roll(1) + 1)
        precedes = follows.roll(-1)
        taps = [torch.where(follows, value.roll(1), 0.0), value, torch.where(precedes, value.roll(-1), 0.0)]
        if not self.published:
            taps += [follows.float(), torch.ones_like(value), precedes.float()]
        hidden = nn.functional.linear(torch.stack(taps, dim=1), self.widen.weight.flatten(1), self.widen.bias).relu()
        smooth = nn.functional.linear(hidden, self.narrow.weight.flatten(1), self.narrow.bias)
        smooth = smooth + self.time_mix(self.time(batch.cell_time))

        position = (batch.cell_time - first[series]) / length[series]
        logits = -((position[:, None] - self.centres) ** 2) * sharpness
        zeros = logits.new_zeros(len(first), len(self.centres))
        # Relative to each series' largest weight, so that a narrow kernel far from all data cannot underflow.
        peak = zeros.scatter_reduce(0, series[:, None].expand_as(logits), logits.detach(), "amax", include_self=False)
        weights = (logits - peak.index_select(0, series)).exp()
        return zeros.index_add(0, series, weights * smooth) / zeros.index_add(0, series, weights)

    def _fused(self, batch: Batch, first: Tensor, length: Tensor, sharpness: Tensor) -> Tensor:
        taps = nn.functional.pad(self.widen.weight.flatten(1), (0, 3 if self.published else 0)).T.contiguous()
        timing = self.time_mix(self.time(batch.cell_time))[:, 0] + self.narrow.bias
        cells = (batch.series_start, batch.cell_row, batch.cell_time, batch.cell_value, timing, first, length)
        weights = (taps, self.widen.get_parameter("bias"), self.narrow.weight.flatten(), self.centres, sharpness)
        return torch.from_numpy(_pool(*(tensor.detach().numpy() for tensor in (*cells, *weights))))


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz"})
def _pool(
    start: NDArray[np.int64],
    row: NDArray[np.int64],
    time: Floats,
    value: Floats,
    timing: Floats,
    first: Floats,
    length: Floats,
    taps: Floats,
    bias: Floats,
    narrow: Floats,
    centres: Floats,
    sharpness: Floats,
) -> Floats:
    zero, one = np.float32(0), np.float32(1)
    pooled = np.empty((len(first), len(centres)), np.float32)
    smooth = np.empty(len(value), np.float32)
    position = np.empty(len(value), np.float32)
    for s in range(len(first)):
        begin, end = start[s], start[s + 1]
        for i in range(begin, end):
            follows = one if i > begin and row[i] == row[i - 1] + 1 else zero
            precedes = one if i + 1 < end and row[i + 1] == row[i] + 1 else zero
            before, here, after = value[i - 1] if follows else zero, value[i], value[i + 1] if precedes else zero
            total = timing[i]
            for c in range(len(bias)):
                hidden = bias[c] + taps[0, c] * before + taps[1, c] * here + taps[2, c] * after
                hidden += taps[3, c] * follows + taps[4, c] + taps[5, c] * precedes
                total += narrow[c] * (hidden if hidden > zero else zero)
            smooth[i] = total
            position[i] = (time[i] - first[s]) / length[s]
        for k in range(len(centres)):
            nearest = np.float32(np.inf)
            for i in range(begin, end):
                nearest = min(nearest, (position[i] - centres[k]) ** 2)
            weighted, weights = zero, zero
            for i in range(begin, end):
                weight = np.exp((nearest - (position[i] - centres[k]) ** 2) * sharpness[k])
                weighted += weight * smooth[i]
                weights += weight
            pooled[s, k] = weighted / weights
    return pooled
