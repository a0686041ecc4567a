"""What a backbone takes and returns, and the layers that several of them use."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from offbeat_models.reimts.levels import Level

HEADS = 4
FASTEST = 40.0  # radians per look-back, of a new time code


@dataclass(frozen=True)
class Encoding:
    representation: Tensor  # for the level below; its layout depends on the backbone's kind
    summary: Tensor  # (parts, variables, width), or (parts, 1, width) for the time kind
    reading: Tensor  # (queries, width) what each query reads from its part


class Backbone(nn.Module):
    """Encodes every part of one level.

    A representation of the time kind is (rows, width), and one of the observation kind is (cells, width): a child
    owns a range of its parent's, and unobserved places do not exist, which is the fusion's mask. One of the
    variable kind is (parts, variables, width), and is copied to each child.
    """

    kind: ClassVar[Literal["time", "variable", "observation"]]
    most_rows: ClassVar[int | None] = None  # per window, where cost grows faster than the readings do
    fixed_shapes: ClassVar[bool] = False  # as for a Model

    def __init__(self, variables: int, width: int, layers: int) -> None:
        super().__init__()
        self.width = width

    def hand_down(self, parent: Tensor, above: Level, level: Level) -> Tensor:
        """The representation of the level above, laid out like this level's own."""
        return parent.repeat_interleave(level.fan, dim=0) if self.kind == "variable" else parent

    def forward(self, level: Level, inherited: Tensor | float) -> Encoding:
        """Adds `inherited` to its own representation, at the point where its architecture fuses."""
        raise NotImplementedError


class TimeCode(nn.Module):
    """One linear term, then sines. Frequencies start spread out, or nearby times would long look the same."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.frequency = nn.Parameter(FASTEST ** torch.linspace(0, 1, width))
        self.phase = nn.Parameter(torch.rand(width) * 2 * torch.pi)

    def forward(self, time: Tensor) -> Tensor:
        lead = time[..., None] - 1
        return torch.cat([self.frequency[:1] * lead, torch.sin(self.frequency[1:] * lead + self.phase[1:])], dim=-1)


class PerVariable(nn.Module):
    """An affine map from (..., variables, channels). A variable's weights keep their place when more are added."""

    def __init__(self, variables: int, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter((2 * torch.rand(variables, channels, width) - 1) / (variables * channels) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(-2) @ self.weight.flatten(0, 1) + self.bias


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Multi-head attention within each of a stack of (tokens, width) sets."""
    heads = (tokens.unflatten(2, (HEADS, -1)).transpose(1, 2) for tokens in (query, key, value))
    return nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


class AfterAttention(nn.Module):
    """The rest of a post-norm Transformer block."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.join = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.Dropout(dropout))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = self.norms[0](tokens + self.join(attended))
        result: Tensor = self.norms[1](tokens + self.feed(tokens))
        return result
