"""A plug-in model: exponential smoothing for irregular times, with a learned memory and spread per variable."""

import torch
from torch import Tensor, nn

from offbeat_models import QUANTILES, Batch, Model, Shape
from offbeat_models.ragged import softmax_by, sum_by


class Smoother(Model):
    name = "smoother"  # the same as the entry point's

    def __init__(self, shape: Shape, memory: float = 0.1) -> None:
        """`memory` is where each variable's time constant starts, in look-backs."""
        super().__init__(shape, {"memory": memory}, QUANTILES)
        # Variables go along the first axis, so that adding one leaves the others where they are.
        self.log_memory = nn.Parameter(torch.full((shape.variables,), memory).log())
        self.gaps = nn.Parameter(torch.randn(shape.variables, len(QUANTILES)) / 10 - 1)
        self.trend = nn.Linear(1, 1)

    def forward(self, batch: Batch) -> Tensor:
        series, count = batch.cell_series(), len(batch.series_variable)
        recency = batch.cell_time / self.log_memory.exp()[batch.series_variable[series]]
        level = sum_by(softmax_by(recency[:, None], series, count) * batch.cell_value[:, None], series, count)
        # A variable with no reading gets 0, which is its usual value.
        level = batch.for_queries(batch.by_variable(level, self.shape.variables))
        ladder = nn.functional.softplus(self.gaps).cumsum(dim=1)
        spread = ladder - ladder[:, QUANTILES.index(0.5), None]
        return level + self.trend(batch.query_time[:, None] - 1) + spread[batch.query_variable]
