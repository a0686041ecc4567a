"""KAFNet (arXiv 2508.01971), as published and as served."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from offbeat_models.contract import QUANTILES, Batch, Model, Shape
from offbeat_models.errors import ModelError
from offbeat_models.layers.aggregation import TIME_WIDTH, KernelAggregation
from offbeat_models.layers.attention import FrequencyBlock, position_code
from offbeat_models.layers.heads import AnchoredHead, Mixing
from offbeat_models.layers.tokens import Tokens, look_up
from offbeat_models.ragged import pick


def _check_width(width: int, heads: int) -> None:
    if width % 2 or width % heads:
        raise ModelError(f"a model's width must be even and a multiple of its {heads} heads, not {width}")


class TwoHalves(Model):
    """A sum over each series' cells, and then layers that need only those sums."""

    aggregate: KernelAggregation

    def lay_out(self, batch: Batch) -> Tokens:
        return Tokens.every(batch, self.shape.variables)

    def second_half(self, pooled: Tensor, layout: Tokens, batch: Batch) -> Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        return self.second_half(self.aggregate(batch), self.lay_out(batch), batch)


class PublishedKAFNet(TwoHalves):
    """The paper's architecture: one point forecast per query, from the readings alone."""

    name = "kafnet-published"
    fixed_shapes = True

    def __init__(
        self, shape: Shape, width: int = 16, kernels: int = 4, channels: int = 32, blocks: int = 1, heads: int = 1
    ) -> None:
        options = {"width": width, "kernels": kernels, "channels": channels, "blocks": blocks, "heads": heads}
        super().__init__(shape, options, quantiles=(0.5,))
        _check_width(width, heads)
        self.aggregate = KernelAggregation(kernels, channels, published=True)
        self.embed = nn.Linear(kernels + 1, width)
        self.blocks = nn.ModuleList(FrequencyBlock(width, heads, 4 * width) for _ in range(blocks))
        self.summary = nn.Linear(width, width)
        self.head = nn.Sequential(
            nn.Linear(width + TIME_WIDTH, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )
        self.identity: Tensor
        self.register_buffer("identity", position_code(torch.arange(shape.variables), width), persistent=False)

    def second_half(self, pooled: Tensor, layout: Tokens, batch: Batch) -> Tensor:
        tokens = self.embed(layout.spread(nn.functional.pad(pooled, (0, 1), value=1.0))) + self.identity
        for block in self.blocks:
            tokens = block(tokens)
        asked = torch.cat([layout.for_queries(self.summary(tokens)), self.aggregate.time(batch.query_time)], dim=1)
        result: Tensor = self.head(asked)
        return result


class KAFNet(TwoHalves):
    """Adds window features, a learned variable embedding, a mixing layer and an anchored quantile head.

    The embedding and the mixing start at zero, so giving variables to a model that had none changes no answer.
    """

    name = "kafnet"
    relative = True

    def __init__(
        self, shape: Shape, width: int = 64, kernels: int = 4, channels: int = 8, blocks: int = 1, heads: int = 1
    ) -> None:
        options = {"width": width, "kernels": kernels, "channels": channels, "blocks": blocks, "heads": heads}
        super().__init__(shape, options, QUANTILES)
        _check_width(width, heads)
        self.aggregate = KernelAggregation(kernels, channels, published=False)
        self.embed = nn.Linear(kernels + shape.features + 1, width)
        self.identity = nn.Parameter(torch.zeros(shape.variables, width))
        self.priors = nn.Parameter(torch.zeros(shape.priors, width)) if shape.priors else None
        self.fixed_shapes = shape.variables > 0
        self.blocks = nn.ModuleList(FrequencyBlock(width, heads, 2 * width) for _ in range(blocks))
        self.mix = Mixing(shape.variables, width)
        self.head = AnchoredHead(shape, width, TIME_WIDTH)

    def with_inputs(self, features: int, leans: int) -> "KAFNet":
        """A copy that takes so many of each, the new ones last. They start with no effect."""
        with torch.random.fork_rng(devices=[]):
            wider = KAFNet(replace(self.shape, features=features, leans=leans), **self.options)
        weights, shares_end = self.state_dict(), 3 + self.shape.leans
        for name, axis, at in (
            ("embed.weight", 1, -1),
            ("head.out.weight", 0, shares_end),
            ("head.out.bias", 0, shares_end),
        ):
            old, size = weights[name], list(wider.state_dict()[name].shape)
            size[axis] -= old.shape[axis]
            before, after = old.tensor_split([at], axis)
            weights[name] = torch.cat([before, old.new_zeros(size), after], axis)
        wider.load_state_dict(weights)
        return wider.eval()

    def lay_out(self, batch: Batch) -> Tokens:
        return super().lay_out(batch) if batch.row_room else Tokens.needed(batch, self.shape.variables)

    def second_half(self, pooled: Tensor, layout: Tokens, batch: Batch) -> Tensor:
        weight = self.embed.weight  # whose last column is for a flag that the variable was observed
        tokens = nn.functional.linear(torch.cat([pooled, batch.features], dim=1), weight[:, :-1], weight[:, -1])
        if self.priors is not None:
            tokens = tokens + pick(self.priors, batch.series_prior)
        bias = self.embed.bias
        tokens = layout.spread(tokens) + (
            look_up(self.identity + bias, layout.variable) if self.shape.variables else bias
        )
        for block in self.blocks:
            tokens = block(tokens, layout.present())
        code = self.aggregate.time(batch.query_time)
        result: Tensor = self.head(self.mix(tokens, layout), code, batch, layout)
        return result
