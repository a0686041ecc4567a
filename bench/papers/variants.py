"""The papers' point forecasters and their ablations. The authors released none of the ablations' code."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from offbeat_models import Batch, Model, Shape
from offbeat_models.kafnet.network import PublishedKAFNet
from offbeat_models.layers.attention import feed_forward
from offbeat_models.ragged import pick
from offbeat_models.reimts.levels import Level
from offbeat_models.reimts.network import Pyramid

KAFNET_ABLATIONS = {
    "no-cpa": "each variable keeps only its own rows",
    "no-preconv": "values skip the convolution",
    "no-tnorm": "kernels see time as it is",
    "no-tka": "a masked mean replaces the kernels",
    "no-fla": "the attention block is skipped",
    "softmax": "ordinary self-attention replaces frequency linear attention",
}
REIMTS_ABLATIONS = {
    "unsplit": "every level sees the whole window",
    "by-count": "parts hold equal numbers of rows, not equal times",
    "addition": "a parent's representation is added as it is",
    "no-fusion": "levels are encoded apart",
}


def kafnet(shape: Shape, width: int, blocks: int, ablation: str | None) -> Model:
    kernels, channels = 1 if ablation == "no-tka" else 4, 2 if ablation == "no-preconv" else 16
    model = PublishedKAFNet(shape, width, kernels, channels, blocks=0 if ablation == "no-fla" else blocks)
    layer = model.aggregate
    if ablation == "no-cpa":
        layer.register_forward_pre_hook(lambda _, inputs: _own_rows(*inputs))
    elif ablation == "no-tnorm":
        layer.register_forward_pre_hook(lambda _, inputs: _unit_span(*inputs))
    elif ablation == "no-preconv":  # ReLU(x) - ReLU(-x) is x
        _freeze(layer.widen.weight, [0, 1, 0, 0, -1, 0]), _freeze(layer.widen.bias, [0, 0])
        _freeze(layer.narrow.weight, [1, -1]), _freeze(layer.narrow.bias, [0])
    elif ablation == "no-tka":  # one kernel, too wide to tell times apart
        _freeze(layer.log_widths, [10]), _freeze(layer.centres, [0])
    elif ablation == "softmax":
        model.blocks = nn.ModuleList(_SoftmaxBlock(width) for _ in range(blocks))
    return model


def _freeze(parameter: Tensor, values: list[float]) -> None:
    parameter.requires_grad_(False).copy_(torch.tensor(values).view_as(parameter))


def _own_rows(batch: Batch) -> Batch:
    """Makes each series a window of its own."""
    first, last = batch.series_start[:-1], batch.series_start[1:] - 1
    return replace(
        batch,
        span=torch.stack([batch.cell_time[first], batch.cell_time[last]], dim=1),
        series_window=torch.arange(len(first)),
        cell_row=torch.arange(len(batch.cell_row)) - first[batch.cell_series()],
    )


def _unit_span(batch: Batch) -> Batch:
    return replace(batch, span=torch.tensor([0.0, 1.0]).expand_as(batch.span))


class _SoftmaxBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join, self.feed = nn.Linear(width, width), feed_forward(width, 4 * width)

    def forward(self, tokens: Tensor) -> Tensor:
        attended = nn.functional.scaled_dot_product_attention(*self.project(tokens).chunk(3, dim=2))
        tokens = tokens + self.join(attended)
        return tokens + self.feed(tokens)


class PointReIMTS(Model):
    """The readings alone in, and one number out. Every backbone has this decoder, alone and under ReIMTS."""

    def __init__(
        self, shape: Shape, backbone: str, periods: list[float], width: int, layers: int, ablation: str | None
    ) -> None:
        super().__init__(shape, {}, quantiles=(0.5,))
        kind = {"unsplit": _Unsplit, "by-count": _ByCount}.get(ablation, Pyramid)
        self.pyramid = kind(shape.variables, backbone, periods, width, layers)
        if ablation in ("addition", "no-fusion"):
            self.pyramid.fusions = nn.ModuleList(_Scaled(float(ablation == "addition")) for _ in periods)
        self.hidden = nn.Linear(width, width)
        self.out = nn.Parameter(torch.randn(shape.variables, width + 1) / width)

    def forward(self, batch: Batch) -> Tensor:
        found = self.pyramid(batch)
        hidden = nn.functional.pad(found + self.hidden(found).relu(), (0, 1), value=1.0)
        return (hidden * pick(self.out, batch.query_variable)).sum(dim=1, keepdim=True)


class _Scaled(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, parent: Tensor) -> Tensor:
        return self.factor * parent


class _Unsplit(Pyramid):
    def __init__(self, variables: int, backbone: str, periods: list[float], width: int, layers: int) -> None:
        super().__init__(variables, backbone, periods, width, layers)
        self.summaries = nn.Linear(len(self.backbones) * width, width)

    def levels(self, batch: Batch) -> list[Level]:
        return [Level.whole(batch, self.variables)] * len(self.backbones)


class _ByCount(Pyramid):
    def levels(self, batch: Batch) -> list[Level]:
        whole, *cuts = super().levels(batch)
        window, starts = whole.row_part, whole.row_start
        # Counted back from the newest row, which therefore lies in the newest part.
        back, rows = starts[window + 1] - 1 - torch.arange(len(window)), starts.diff()[window]
        return [
            whole,
            *(replace(c, row_part=(window + 1) * len(c.ends) - 1 - back * len(c.ends) // rows) for c in cuts),
        ]
