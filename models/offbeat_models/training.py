"""The training step, shared by every model."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from offbeat_models.contract import Batch, Model
from offbeat_models.errors import ModelError
from offbeat_models.optimisers import AdamW, Muon
from offbeat_models.runtime.devices import choose_device

# The median is the published value, so it counts for this many of the other quantiles.
MEDIAN_WEIGHT = 8.0
HIDDEN_SIZE = 48  # a linear layer with as many inputs and outputs is a hidden one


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
    towards: Model | None = None  # weights decay to this model's, and not to zero
    muon: bool = False  # for the hidden layers, in place of Adam; a step takes a little longer, and learns more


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
    decaying = {name: weights for name, weights in student.named_parameters() if weights.ndim > 1}
    optimisers = _optimisers(student, 0.0 if schedule.towards else schedule.weight_decay, schedule.muon)
    homes = schedule.towards.state_dict() if schedule.towards else {}
    pulled = [(weights.detach(), homes[name].to(place)) for name, weights in decaying.items() if homes]
    warm_up = max(schedule.steps // 30, 3)
    for step, example in zip(range(schedule.steps), batches, strict=False):
        rate = schedule.rate * min((step + 1) / warm_up, 1 - step / schedule.steps)
        answers = student(example.batch.to(place))
        loss = pinball_loss(answers, example.target.to(place), example.weight.to(place), student.quantiles)
        student.zero_grad()
        torch.autograd.backward(loss)
        if not (loss + torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0, foreach=True)).isfinite():
            raise ModelError(f"training diverged at step {step + 1}")
        for optimiser in optimisers:
            optimiser.step(rate)
        for weights, home in pulled:
            weights.lerp_(home, rate * schedule.weight_decay)
    student.zero_grad()


def _optimisers(student: Model, decay: float, muon: bool) -> list[AdamW | Muon]:
    linear = (layer.weight for layer in student.modules() if isinstance(layer, torch.nn.Linear))
    hidden = [weights for weights in linear if muon and min(weights.shape) >= HIDDEN_SIZE]
    others = [weights for weights in student.parameters() if all(weights is not one for one in hidden)]
    return [
        Muon(hidden, decay),
        AdamW([weights for weights in others if weights.ndim > 1], decay),
        AdamW([weights for weights in others if weights.ndim <= 1], 0.0),
    ]
