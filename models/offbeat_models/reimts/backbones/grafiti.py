"""GraFITi: a graph with one edge per observation. Query edges read from it and do not write to it."""

import torch
from torch import Tensor, nn

from offbeat_models.ragged import pick
from offbeat_models.reimts.backbones.base import Backbone, Encoding, TimeCode
from offbeat_models.reimts.backbones.graph import Graph, GraphLayer
from offbeat_models.reimts.levels import Level


class GraFITi(Backbone):
    kind = "variable"
    fixed_shapes = True

    def __init__(self, variables: int, width: int, layers: int) -> None:
        super().__init__(variables, width, layers)
        self.identity = nn.Parameter(0.3 * torch.randn(variables, width))
        self.time, self.value = TimeCode(width), nn.Linear(1, width)
        self.layers = nn.ModuleList(GraphLayer(width, last=layer == layers - 1) for layer in range(layers))
        self.query_time, self.query_variable = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def forward(self, level: Level, inherited: Tensor | float) -> Encoding:
        nodes = self.identity.expand(level.parts, -1, -1) + inherited
        edges = self.value(level.batch.cell_value[:, None]).relu()
        graph = Graph(nodes.flatten(0, 1), self.time(level.row_time), edges, level.cell_node, level.cell_row)
        for layer in self.layers:
            graph = layer(graph)
        # A query's time node has no observation to attend to, so it stays as it starts.
        query_edges = self.query_time(self.time(level.batch.query_time))
        query_edges = (query_edges + self.query_variable(pick(graph.variables, level.query_node))).relu()
        nodes = graph.variables.reshape(nodes.shape)
        return Encoding(nodes, nodes, query_edges)
