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
        projected = nn.functional.linear(self.norm(tokens), self.project.weight @ self.to_spectrum, self.project.bias)
        query, key, value = torch.unflatten(projected, 2, (3, self.heads, -1)).permute(
            2, 0, 3, 1, 4
        )  # (W, heads, N, d)
        value = nn.functional.pad(value, (0, 1), value=1.0)  # the extra column sums to the denominator
        keys: Tensor | int = tokens.shape[1]
        if present is not None:
            value, keys = value * present[:, None], present.sum(1).clamp(min=1)[:, None, None]
        query, key = query @ self.omega + self.beta, key @ self.omega + self.beta
        sums = (query.cos() @ (key.cos().mT @ value) + query.sin() @ (key.sin().mT @ value)) / RANDOM_FEATURES
        attended = sums[..., :-1] / sums[..., -1:].clamp(min=DENOMINATOR_FLOOR * keys)
        back = self.from_spectrum
        joined = attended.transpose(1, 2).flatten(2)
        tokens = tokens + nn.functional.linear(joined, back @ self.join.weight, back @ self.join.bias)
        result: Tensor = tokens + self.feed(tokens)
        return result
