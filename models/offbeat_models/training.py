"""The training step, shared by every model."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from offbeat_models.contract import Batch, Model
from offbeat_models.errors import ModelError
from offbeat_models.runtime.devices import choose_device

# The median is the published value, so it counts for this many of the other quantiles.
MEDIAN_WEIGHT = 8.0


@dataclass(frozen=True)
class TrainingBatch:
    batch: Batch
    target: Tensor  # (Q,) standardised like the batch's values; finite
    weight: Tensor  # (Q,) of each query's error in the loss


@dataclass(frozen=True)
class Schedule:
    steps: int
    rate: float
    weight_decay: float
    seed: int = 0  # of dropout and the like


def pinball_loss(answers: Tensor, target: Tensor, weight: Tensor, quantiles: tuple[float, ...]) -> Tensor:
    """The weighted sum over queries. With the median alone, this is the weighted absolute error."""
    levels = answers.new_tensor(quantiles)
    emphasis = torch.where(levels == 0.5, MEDIAN_WEIGHT, 1.0)
    miss = target[:, None] - answers
    return 2 * weight @ (torch.maximum(levels * miss, (levels - 1) * miss) @ (emphasis / emphasis.sum()))


def fit(
    model: Model,
    batches: Iterable[TrainingBatch],
    schedule: Schedule,
    device: str = "auto",
) -> Model:
    """A trained copy of `model`, on the CPU. The rate warms up briefly, then falls linearly to zero."""
    place = choose_device(device)
    student = copy.deepcopy(model).to(place).train()
    with torch.random.fork_rng(devices=[place] if place.type == "cuda" else []):
        torch.manual_seed(schedule.seed)
        _descend(student, batches, schedule, place)
    return student.cpu().eval()


def _descend(student: Model, batches: Iterable[TrainingBatch], schedule: Schedule, place: torch.device) -> None:
    groups = [
        {"params": [p for p in student.parameters() if p.ndim > 1], "weight_decay": schedule.weight_decay},
        {"params": [p for p in student.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    warm_up = max(schedule.steps // 30, 3)
    for step, example in zip(range(schedule.steps), batches, strict=False):
        for group in optimiser.param_groups:
            group["lr"] = schedule.rate * min((step + 1) / warm_up, 1 - step / schedule.steps)
        answers = student(example.batch.to(place))
        loss = pinball_loss(answers, example.target.to(place), example.weight.to(place), student.quantiles)
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        if not (loss + torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0, foreach=True)).isfinite():
            raise ModelError(f"training diverged at step {step + 1}")
        optimiser.step()
    optimiser.zero_grad()
