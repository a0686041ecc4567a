"""KAFNet (arXiv 2508.01971), as published and as served."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from offbeat_models.contract import QUANTILES, Batch, Model, Shape
from offbeat_models.errors import ModelError
from offbeat_models.layers.aggregation import TIME_WIDTH, KernelAggregation
from offbeat_models.layers.attention import FrequencyBlock, position_code
from offbeat_models.layers.heads import AnchoredHead, Mixing
from offbeat_models.ragged import pick


def _check_width(width: int, heads: int) -> None:
    if width % 2 or width % heads:
        raise ModelError(f"a model's width must be even and a multiple of its {heads} heads, not {width}")


class PublishedKAFNet(Model):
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

    def forward(self, batch: Batch) -> Tensor:
        flagged = nn.functional.pad(self.aggregate(batch), (0, 1), value=1.0)
        tokens = self.embed(batch.by_variable(flagged, self.shape.variables)) + self.identity
        for block in self.blocks:
            tokens = block(tokens)
        asked = torch.cat([batch.for_queries(self.summary(tokens)), self.aggregate.time(batch.query_time)], dim=1)
        result: Tensor = self.head(asked)
        return result


class KAFNet(Model):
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
        weights, shares_end = self.state_dict(), sum(self.head.sizes[:3]) + self.shape.leans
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

    def forward(self, batch: Batch) -> Tensor:
        described = torch.cat([self.aggregate(batch), batch.features], dim=1)
        tokens = self.embed(nn.functional.pad(described, (0, 1), value=1.0)) - self.embed.bias
        if self.priors is not None:
            tokens = tokens + pick(self.priors, batch.series_prior)
        variables = self.shape.variables or batch.variables_used()
        present = batch.by_variable(torch.ones_like(batch.step)[:, None], variables)
        tokens = batch.by_variable(tokens, variables) + self.embed.bias + (self.identity if len(self.identity) else 0)
        for block in self.blocks:
            tokens = block(tokens, present)
        result: Tensor = self.head(self.mix(tokens, present), self.aggregate.time(batch.query_time), batch)
        return result
