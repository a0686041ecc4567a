"""KAFNet's published encoder as a backbone, with its kernels spread over each part."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from offbeat_models.layers.aggregation import TIME_WIDTH, KernelAggregation
from offbeat_models.layers.attention import FrequencyBlock
from offbeat_models.ragged import pick
from offbeat_models.reimts.backbones.base import Backbone, Encoding
from offbeat_models.reimts.levels import Level

KERNELS = 4
CHANNELS = 16


class KAFNetBackbone(Backbone):
    kind = "variable"

    def __init__(self, variables: int, width: int, layers: int) -> None:
        super().__init__(variables, width, layers)
        self.aggregate = KernelAggregation(KERNELS, CHANNELS, published=True)
        self.embed = nn.Linear(KERNELS + 1, width)
        self.identity = nn.Parameter(0.3 * torch.randn(variables, width))
        self.blocks = nn.ModuleList(FrequencyBlock(width, 1, 2 * width) for _ in range(layers))
        self.read = nn.Linear(width + TIME_WIDTH, width)

    def forward(self, level: Level, inherited: Tensor | float) -> Encoding:
        # Cells are ordered by variable and time, so each node's cells are already a run.
        nodes, lengths = torch.unique_consecutive(level.cell_node, return_counts=True)
        parts = replace(
            level.batch,
            span=level.references(2).repeat(len(level.batch.span), 1),
            series_window=nodes // level.variables,
            series_variable=nodes % level.variables,
            series_start=nn.functional.pad(lengths.cumsum(0), (1, 0)),
            cell_row=level.cell_row - level.row_start[level.row_part[level.cell_row]],
        )
        flagged = parts.by_variable(nn.functional.pad(self.aggregate(parts), (0, 1), value=1.0), level.variables)
        tokens = self.embed(flagged) + self.identity + inherited
        for block in self.blocks:
            tokens = block(tokens, flagged[..., -1:].detach())
        asked = [pick(tokens.flatten(0, 1), level.query_node), self.aggregate.time(level.batch.query_time)]
        return Encoding(tokens, tokens, self.read(torch.cat(asked, dim=1)).relu())
