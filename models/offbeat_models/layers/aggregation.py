"""KAFNet's first half on observed cells: pre-convolution, time embedding and temporal kernel aggregation.

The kernels give unobserved cells no weight, and a width-3 convolution reads only a cell's two grid neighbours, so
the dense grid is never needed. The CPU runs a fused loop; other devices run the same steps in torch.
"""

import torch
from torch import Tensor, nn

from offbeat_models.contract import Batch
from offbeat_models.layers.kernels import FusedPool

TIME_WIDTH = 10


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

    def __init__(self, kernels: int, channels: int, *, published: bool) -> None:
        super().__init__()
        self.published = published
        self.widen = nn.Conv1d(1 if published else 2, channels, 3, padding=1)
        self.narrow = nn.Conv1d(channels, 1, 1)
        self.time = TimeEmbedding(TIME_WIDTH)
        self.time_mix = nn.Linear(TIME_WIDTH, 1)
        self.centres = nn.Parameter(torch.linspace(0, 1, kernels))
        self.log_widths = nn.Parameter(torch.full((kernels,), 0.0 if published else -2.0))
        self.gates = nn.Parameter(torch.zeros(kernels))

    def loop_weights(self) -> tuple[Tensor, ...]:
        """The convolution's three, the time term's four, and the kernels' centres and sharpness."""
        taps, angles = (
            nn.functional.pad(self.widen.weight.flatten(1), (0, 3 if self.published else 0)),
            self.time.angles,
        )
        return (
            *(taps, self.widen.get_parameter("bias"), self.narrow.weight.flatten()),
            *(angles.weight[:, 0], angles.bias + nn.functional.pad(self.time.shift, (1, 0)), self.time_mix.weight[0]),
            self.time_mix.bias + self.narrow.get_parameter("bias"),
            *(self.centres, 0.5 / (self.log_widths.exp() + 1e-6) ** 2),
        )

    def cells(self, batch: Batch) -> tuple[Tensor, ...]:
        """Their series' starts; and their rows, values, times and positions under the kernels."""
        position = batch.cell_time
        if self.published:
            first, last = batch.span.index_select(0, batch.series_window).T
            stretch = torch.stack([first, last - first + 1e-8], dim=1).index_select(0, batch.cell_series())
            position = (position - stretch[:, 0]) / stretch[:, 1]
        return batch.series_start, batch.cell_row, batch.cell_value, batch.cell_time, position

    def forward(self, batch: Batch, *, fused: bool | None = None) -> Tensor:
        """(S, K). `fused` chooses the CPU loop, which is the default there unless the batch is padded."""
        cells, weights = self.cells(batch), self.loop_weights()
        if batch.cell_time.is_cpu and not batch.row_room if fused is None else fused:
            pooled: Tensor = FusedPool.apply(*cells, *weights)
        else:
            # The time term is the same along a grid row, so it is worked out once per row.
            row, rows = batch.grid_rows(batch.series_window[series := batch.cell_series()])
            row_time = batch.cell_time.new_zeros(rows).scatter(0, row, batch.cell_time)
            timing = (self.time_mix(self.time(row_time))[:, 0] + self.narrow.bias).index_select(0, row)
            smooth = timing + _convolve(series, batch.cell_row, batch.cell_value, *weights[:3])
            pooled = _pool(series, len(batch.series_window), cells[-1], smooth, *weights[-2:])
        return pooled * torch.sigmoid(self.gates)


def _convolve(series: Tensor, row: Tensor, value: Tensor, taps: Tensor, bias: Tensor, narrow: Tensor) -> Tensor:
    follows = (series == series.roll(1)) & (row == row.roll(1) + 1)
    observed = torch.stack([follows, torch.ones_like(follows), follows.roll(-1)], dim=1)
    values = torch.where(observed, torch.stack([value.roll(1), value, value.roll(-1)], dim=1), 0.0)
    return (torch.cat([values, observed.float()], dim=1) @ taps.T + bias).relu() @ narrow


def _pool(series: Tensor, count: int, position: Tensor, smooth: Tensor, centres: Tensor, sharpness: Tensor) -> Tensor:
    logits = -((position[:, None] - centres) ** 2) * sharpness
    zeros = logits.new_zeros(count, len(centres))
    # Relative to each series' largest weight, so that a narrow kernel far from all data cannot underflow.
    peak = zeros.scatter_reduce(0, series[:, None].expand_as(logits), logits.detach(), "amax", include_self=False)
    weights = (logits - peak.index_select(0, series)).exp()
    return zeros.index_add(0, series, weights * smooth[:, None]) / zeros.index_add(0, series, weights)
