"""KAFNet's block: frequency linear attention across variables, then a feed-forward layer."""

import torch
from torch import Tensor, nn

RANDOM_FEATURES = 32
# The attention denominator estimates a sum of Gaussian kernels, but the estimate is signed and can cross zero.
# Flooring it at this much per key bounds the output by 20 times the mean size of the values.
DENOMINATOR_FLOOR = 0.05


def feed_forward(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))


def position_code(positions: Tensor, width: int) -> Tensor:
    """The Transformer's fixed sines and cosines, (positions, width)."""
    angles = positions[:, None] * 10000.0 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def _fourier_matrices(width: int) -> tuple[Tensor, Tensor]:
    """The packed real transform along the feature axis and its way back, each (width out, width in)."""
    half = width // 2
    angles = 2 * torch.pi * torch.outer(torch.arange(half + 1.0).double(), torch.arange(width).double()) / width
    forward = torch.cat([angles.cos(), angles[: half - 1].sin()]) / width
    backward = 2 * torch.cat([angles[:half].cos(), angles[:half].sin()])
    backward[0] = 1
    return forward.float(), backward.T.float()


def _mapped(rows: Tensor, affine: Tensor, shift: Tensor | None = None) -> Tensor:
    """The last column of `affine` is the bias."""
    return nn.functional.linear(rows, affine[:, :-1], affine[:, -1] if shift is None else affine[:, -1] + shift)


def _waves(rows: Tensor, affine: Tensor, phase: Tensor) -> Tensor:
    angles = _mapped(rows, affine, phase)
    return torch.cat([angles.cos(), angles.sin()], dim=2)


class FrequencyBlock(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        head_width = width // heads
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.omega = nn.Parameter(torch.randn(heads, head_width, RANDOM_FEATURES) / head_width**0.5)
        self.beta = nn.Parameter(torch.rand(heads, 1, RANDOM_FEATURES) * 2 * torch.pi)
        self.join = nn.Linear(width, width)
        self.feed = feed_forward(width, hidden)
        self.to_spectrum: Tensor
        self.from_spectrum: Tensor
        for name, matrix in zip(("to_spectrum", "from_spectrum"), _fourier_matrices(width), strict=True):
            self.register_buffer(name, matrix, persistent=False)

    def forward(self, tokens: Tensor, present: Tensor | None = None) -> Tensor:
        """`tokens` is (W, N, width). With `present` (W, N, 1), only those tokens are attended to."""
        normed = self.norm(tokens)
        # The Fourier transforms, the random features and the output map are linear, so each joins its neighbour.
        maps = torch.cat([self.project.weight @ self.to_spectrum, self.project.bias[:, None]], dim=1)
        queries, keys, values = maps.unflatten(0, (3, self.heads, -1))  # each (heads, head's width, width + 1)
        backs = (self.from_spectrum @ self.join.weight).chunk(self.heads, dim=1)
        present = torch.ones_like(tokens[..., :1]) if present is None else present
        floor = DENOMINATOR_FLOOR * RANDOM_FEATURES * present.sum(1, keepdim=True).clamp(min=1)
        tokens = tokens + self.join.bias @ self.from_spectrum.T
        for head, back in enumerate(backs):
            query, key = (_waves(normed, self.omega[head].T @ own[head], self.beta[head, 0]) for own in (queries, keys))
            value, key = _mapped(normed, back @ values[head]), key * present
            total = (query * key.sum(1, keepdim=True)).sum(2, keepdim=True)
            tokens = tokens + (query / torch.maximum(total, floor)) @ (key.mT @ value)
        result: Tensor = tokens + self.feed(tokens)
        return result
