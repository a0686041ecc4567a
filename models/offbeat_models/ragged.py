"""Sums, look-ups and softmax over edge lists: items that each name their owner, in any order."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offbeat_models.runtime.compiled import compiled


def sum_by(items: Tensor, owner: Tensor, owners: int) -> Tensor:
    """(owners, width) from (items, width)."""
    if not items.is_cpu:
        return items.new_zeros(owners, items.shape[1]).index_add(0, owner, items)
    result: Tensor = _Sum.apply(items, owner, owners)
    return result


def pick(table: Tensor, owner: Tensor) -> Tensor:
    """(items, width): each item's row of `table`."""
    result: Tensor = _Pick.apply(table, owner) if table.requires_grad else table.index_select(0, owner)
    return result


def softmax_by(scores: Tensor, owner: Tensor, owners: int) -> Tensor:
    """Each column of (items, width), normalised over each owner's items."""
    peak = scores.new_zeros(owners, scores.shape[1])
    peak.scatter_reduce_(0, owner[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
    # Stopping short of underflow keeps subnormal numbers, which are very slow, out of the sums.
    weights = (scores - pick(peak, owner)).clamp(min=-30).exp()
    return weights / pick(sum_by(weights, owner, owners), owner)


class _Sum(torch.autograd.Function):
    """torch's own index_add takes several times as long on the CPU, and every look-up's gradient is one."""

    @staticmethod
    def forward(context: Any, items: Tensor, owner: Tensor, owners: int) -> Tensor:
        context.owner = owner
        return torch.from_numpy(_add_rows(items.detach().contiguous().numpy(), owner.contiguous().numpy(), owners))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0].index_select(0, context.owner), None, None


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, owner: Tensor) -> Tensor:
        context.owner, context.owners = owner, len(table)
        return table.index_select(0, owner)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return sum_by(gradients[0], context.owner, context.owners), None


@compiled
def _add_rows(items: NDArray[np.float32], owner: NDArray[np.int64], owners: int) -> NDArray[np.float32]:
    sums = np.zeros((owners, items.shape[1]), items.dtype)
    for i in range(len(items)):
        if not 0 <= owner[i] < owners:
            raise IndexError("an item's owner is out of range")
        total, item = sums[owner[i]], items[i]
        for j in range(len(item)):
            total[j] += item[j]
    return sums
