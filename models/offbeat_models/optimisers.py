"""AdamW, and Muon (Jordan et al., 2024) scaled to take the same rates (arXiv 2502.16982).

torch's Optimizer classes load its compiler, which takes seconds. Its Muon also works in bfloat16, which on a CPU
without AVX-512 takes longer than all the rest of a training step.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

MOMENTUM = 0.95
ROUNDS, QUINTIC = 5, (3.4445, -4.7750, 2.0315)
ADAM_SIZE = 0.2  # the usual root mean square of AdamW's update
NEGLIGIBLE = 1e-9  # a dead unit's momentum fades below this, towards subnormal numbers, which are very slow


class AdamW:
    def __init__(self, weights: Sequence[Tensor], weight_decay: float) -> None:
        # Each with the means of its gradients and of their squares, and its count of steps.
        self._states = [(one, torch.zeros_like(one), torch.zeros_like(one), one.new_zeros(())) for one in weights]
        self._options: dict[str, Any] = {"beta1": 0.9, "beta2": 0.98, "eps": 1e-8, "weight_decay": weight_decay}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        if used := [(one, one.grad, *state) for one, *state in self._states if one.grad is not None]:
            weights, gradients, means, squares, steps = map(list, zip(*used, strict=True))
            tensors = weights, gradients, means, squares, list[Tensor](), steps
            adamw(*tensors, fused=True, amsgrad=False, maximize=False, lr=rate, **self._options)


def _lying(matrix: Tensor) -> Tensor:
    """A view with no more rows than columns."""
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


def _orthogonal(matrices: Tensor) -> Tensor:
    """(count, rows, columns), with their singular values brought near 1 by Newton-Schulz rounds."""
    sizes = torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    matrices, (linear, cubic, fifth) = nn.functional.hardshrink(matrices / sizes, NEGLIGIBLE), QUINTIC
    for _ in range(ROUNDS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=fifth), matrices, beta=linear)
    return matrices


class Muon:
    def __init__(self, matrices: Sequence[Tensor], weight_decay: float) -> None:
        self._alike: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weights in matrices:
            self._alike[_lying(weights).shape].append(weights)
        self._momenta = {shape: own[0].new_zeros(len(own), *shape) for shape, own in self._alike.items()}
        self._decay = weight_decay

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for shape, own in self._alike.items():
            gradients = torch.stack([_lying(torch.zeros_like(one) if one.grad is None else one.grad) for one in own])
            momentum = self._momenta[shape].lerp_(gradients, 1 - MOMENTUM)
            for weights, update in zip(own, _orthogonal(gradients.lerp_(momentum, MOMENTUM)), strict=True):
                _lying(weights).mul_(1 - rate * self._decay).sub_(update, alpha=rate * ADAM_SIZE * shape[1] ** 0.5)
