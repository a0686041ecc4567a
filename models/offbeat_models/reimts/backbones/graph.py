"""The bipartite graph of GraFITi and TimeCHEAT, as an edge list between variable nodes and time nodes."""

from dataclasses import dataclass

from torch import Tensor, nn

from offbeat_models.ragged import pick, softmax_by, sum_by
from offbeat_models.reimts.backbones.base import HEADS


@dataclass(frozen=True)
class Graph:
    variables: Tensor  # (nodes, width)
    times: Tensor  # (time nodes, width)
    edges: Tensor  # (edges, width)
    edge_variable: Tensor  # (edges,)
    edge_time: Tensor  # (edges,)


class NodeUpdate(nn.Module):
    """Each node attends to its own edges, each joined with the node at its far end. It may have none."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        # One map of the joined pair, in two halves, so that the far node's half is worked out once per node.
        self.from_far, self.from_edge = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width, bias=False)

    def forward(self, nodes: Tensor, own: Tensor, far_nodes: Tensor, far: Tensor, edges: Tensor) -> Tensor:
        query = self.query(nodes)
        key, value = (pick(self.from_far(far_nodes), far) + self.from_edge(edges)).chunk(2, dim=1)
        head_width = query.shape[1] // HEADS
        in_head = query.new_ones(HEADS).diag().repeat_interleave(head_width, dim=1)  # (heads, width)
        weights = softmax_by((pick(query, own) * key) @ (in_head.T / head_width**0.5), own, len(nodes))
        attended = query + sum_by(weights @ in_head * value, own, len(nodes))
        result: Tensor = attended + self.out(attended).relu()
        return result


class EdgeUpdate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_variable = nn.Linear(width, width)
        self.from_time, self.from_edge = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, graph: Graph) -> Tensor:
        ends = pick(self.from_variable(graph.variables), graph.edge_variable)
        ends = ends + pick(self.from_time(graph.times), graph.edge_time)
        result: Tensor = (graph.edges + self.from_edge(graph.edges) + ends).relu()
        return result


class GraphLayer(nn.Module):
    """Updates everything from the old state. The last layer updates variable nodes only: nothing reads the rest."""

    def __init__(self, width: int, *, last: bool) -> None:
        super().__init__()
        self.variables = NodeUpdate(width)
        self.times = None if last else NodeUpdate(width)
        self.edges = None if last else EdgeUpdate(width)

    def forward(self, old: Graph) -> Graph:
        variables = self.variables(old.variables, old.edge_variable, old.times, old.edge_time, old.edges)
        times, edges = old.times, old.edges
        if self.times and self.edges:
            times = self.times(old.times, old.edge_time, old.variables, old.edge_variable, old.edges)
            edges = self.edges(old)
        return Graph(variables, times, edges, old.edge_variable, old.edge_time)
