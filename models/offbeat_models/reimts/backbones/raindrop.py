"""Raindrop: each observation ripples out to the other variables, and attention over time sums up each variable."""

import torch
from torch import Tensor, nn

from offbeat_models.ragged import pick, softmax_by, sum_by
from offbeat_models.reimts.backbones.base import Backbone, Encoding, TimeCode
from offbeat_models.reimts.levels import Level


class Ripple(nn.Module):
    """Messages between the observations of one row, along learned edges that are a product of two variables' codes."""

    def __init__(self, variables: int, width: int) -> None:
        super().__init__()
        self.ends = nn.Parameter(0.5 * torch.randn(variables, 2, width))
        self.gate, self.own = nn.Linear(width, 1), nn.Linear(width, width)

    def forward(self, cells: Tensor, level: Level) -> Tensor:
        sending, receiving = pick(self.ends.flatten(1), level.cell_variable).chunk(2, dim=1)
        sent = cells * sending * self.gate(cells).sigmoid()
        rows = len(level.row_time)
        senders = sum_by(sent.new_ones(len(sent), 1), level.cell_row, rows).clamp(min=1)
        heard = pick(sum_by(sent, level.cell_row, rows) / senders.sqrt(), level.cell_row)
        result: Tensor = cells + (self.own(cells) + heard * receiving).relu()
        return result


class Raindrop(Backbone):
    kind = "observation"
    fixed_shapes = True

    def __init__(self, variables: int, width: int, layers: int) -> None:
        super().__init__(variables, width, layers)
        self.identity = nn.Parameter(0.5 * torch.randn(variables, 2, width))  # a slope and an offset for its values
        self.time = TimeCode(width)
        self.row_time, self.query_time = nn.Linear(width, width), nn.Linear(width, width)
        self.layers = nn.ModuleList(Ripple(variables, width) for _ in range(layers))
        self.importance = nn.Linear(width, width)
        self.edges = nn.Parameter(torch.zeros(variables, variables))  # to, from
        self.send = nn.Linear(width, width, bias=False)

    def forward(self, level: Level, inherited: Tensor | float) -> Encoding:
        slope, offset = pick(self.identity.flatten(1), level.cell_variable).chunk(2, dim=1)
        timing = pick(self.row_time(self.time(level.row_time)), level.cell_row)
        cells = (level.batch.cell_value[:, None] * slope + offset + timing).relu()
        for layer in self.layers:
            cells = layer(cells, level)
        cells = cells + inherited
        nodes = level.parts * level.variables
        pooled = sum_by(softmax_by(self.importance(cells), level.cell_node, nodes) * cells, level.cell_node, nodes)
        pooled = pooled.unflatten(0, (level.parts, level.variables))
        # This reaches the variables that were not observed, too.
        summary = pooled + self.edges @ self.send(pooled)
        reading = pick(summary.flatten(0, 1), level.query_node) * self.query_time(self.time(level.batch.query_time))
        return Encoding(cells, summary, reading)
