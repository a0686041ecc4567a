"""TimeCHEAT: a graph mixes variables and fills in reference times; a Transformer then reads each variable alone."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from offbeat_models.ragged import pick
from offbeat_models.reimts.backbones.base import AfterAttention, Backbone, Encoding, TimeCode, attend
from offbeat_models.reimts.backbones.graph import EdgeUpdate, Graph, GraphLayer
from offbeat_models.reimts.levels import Level

REFERENCES = 4  # per part. Each costs an edge per variable, which soon outnumber a sparse window's readings.


class TimeCHEAT(Backbone):
    kind = "variable"
    fixed_shapes = True

    def __init__(self, variables: int, width: int, layers: int) -> None:
        super().__init__(variables, width, layers)
        self.identity = nn.Parameter(0.3 * torch.randn(variables, width))
        self.time, self.value = TimeCode(width), nn.Linear(1, width)
        self.unfilled = nn.Parameter(torch.rand(width))
        self.layers = nn.ModuleList(GraphLayer(width, last=layer == layers - 1) for layer in range(layers))
        self.among_variables = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(layers))
        self.fill = EdgeUpdate(width)
        self.project, self.finish = nn.Linear(width, 3 * width), AfterAttention(width, dropout=0.0)
        self.slots = nn.Linear(REFERENCES * width, width)
        self.query_time = nn.Linear(width, width)

    def forward(self, level: Level, inherited: Tensor | float) -> Encoding:
        shape, cells = (level.parts, level.variables, self.width), len(level.cell_row)
        graph = self._graph(level)
        for layer, project in zip(self.layers, self.among_variables, strict=True):
            graph = layer(graph)
            nodes = graph.variables.reshape(shape)
            graph = replace(graph, variables=(nodes + attend(*project(nodes).chunk(3, dim=2))).flatten(0, 1))
        fused = (graph.variables.reshape(shape) + inherited).flatten(0, 1)
        references = Graph(
            fused, graph.times, graph.edges[cells:], graph.edge_variable[cells:], graph.edge_time[cells:]
        )
        tokens = self.fill(references).unflatten(0, (-1, REFERENCES))
        summary = self.slots(self.finish(tokens, attend(*self.project(tokens).chunk(3, dim=2))).flatten(1))
        reading = pick(summary, level.query_node) * self.query_time(self.time(level.batch.query_time))
        return Encoding(nodes, summary.reshape(shape), reading)

    def _graph(self, level: Level) -> Graph:
        """The observations' edges, then an edge from every node to each reference time of its part."""
        edge = torch.arange(level.parts * level.variables * REFERENCES, device=level.cell_row.device)
        node = edge // REFERENCES
        reference = len(level.row_time) + node // level.variables * REFERENCES + edge % REFERENCES
        times = torch.cat([level.row_time, level.references(REFERENCES).flatten().repeat(len(level.batch.span))])
        return Graph(
            self.identity.repeat(level.parts, 1),
            self.time(times),
            torch.cat([self.value(level.batch.cell_value[:, None]).relu(), self.unfilled.expand(len(edge), -1)]),
            torch.cat([level.cell_node, node]),
            torch.cat([level.cell_row, reference]),
        )
