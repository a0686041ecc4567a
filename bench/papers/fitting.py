"""Training by epochs on squared error, keeping the weights of the best epoch on validation data."""

import copy
import sys
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from offbeat_models import Model
from papers.samples import Samples

BATCH = 32


@dataclass(frozen=True)
class Recipe:
    """The defaults are both papers': Adam, with no weight decay and no clipping."""

    epochs: int
    pooled: bool  # see Protocol
    rate_decay: float
    rate: float = 1e-3
    weight_decay: float = 0.0
    absolute: float = 0.0  # the weight of absolute error beside squared error, in the loss and in choosing an epoch
    annealed: bool = False  # the rate falls to zero, gradients are clipped, and variables keep fixed weights
    cushion: float = 0.0  # added to each variable's count in those weights, so that a few rare targets cannot dominate


@dataclass(frozen=True)
class Fitted:
    model: Model
    best_epoch: int
    curve: list[float]  # validation MSE after each epoch
    cpu_seconds: float


def _answers(model: Model, samples: Samples) -> Tensor:
    return samples.offset + samples.gain * model(samples.batch)[:, model.quantiles.index(0.5)]


@torch.inference_mode()
def predict(model: Model, samples: Samples) -> Tensor:
    windows = np.arange(len(samples))
    return torch.cat([_answers(model.eval(), samples.take(windows[at : at + 64])) for at in windows[::64]])


def _weights(samples: Samples, pooled: bool, cushion: float = 0.0) -> Tensor:
    """Per variable: the weight of each of its targets in a mean error."""
    counts = torch.bincount(samples.batch.query_variable)
    if pooled:
        return torch.full(counts.shape, 1 / counts.sum())
    return 1 / ((counts + cushion) * (counts > 0).sum()).clamp(min=1)


def errors(answers: Tensor, samples: Samples, pooled: bool) -> tuple[float, float]:
    """MSE and MAE."""
    miss, weight = (answers - samples.target).double(), _weights(samples, pooled)[samples.batch.query_variable].double()
    return float(weight @ miss.square()), float(weight @ miss.abs())


def fit(model: Model, train: Samples, validation: Samples, recipe: Recipe, seed: int) -> Fitted:
    torch.manual_seed(seed)
    rng, began = np.random.default_rng(seed), time.process_time()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, fused=True)
    fixed_weights = _weights(train, recipe.pooled, recipe.cushion) * len(train) / BATCH
    best, lowest, best_epoch, curve = copy.deepcopy(model), np.inf, 0, []
    for epoch in range(recipe.epochs):
        order = rng.permutation(len(train))
        model.train()
        for at in range(0, len(order), BATCH):
            done = (epoch + at / len(order)) / recipe.epochs
            pace = min(30 * done + 0.01, 1 - done) if recipe.annealed else recipe.rate_decay ** max(epoch - 2, 0)
            for group in optimiser.param_groups:
                group["lr"] = recipe.rate * pace
            example = train.take(order[at : at + BATCH])
            weight = fixed_weights if recipe.annealed else _weights(example, recipe.pooled)
            miss = _answers(model, example) - example.target
            optimiser.zero_grad()
            (weight[example.batch.query_variable] @ (miss.square() + recipe.absolute * miss.abs())).backward()
            if recipe.annealed:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimiser.step()
        mse, mae = errors(predict(model, validation), validation, recipe.pooled)
        curve.append(mse)
        if mse + recipe.absolute * mae < lowest:
            best, lowest, best_epoch = copy.deepcopy(model), mse + recipe.absolute * mae, epoch + 1
        spent = time.process_time() - began
        print(f"epoch {epoch + 1}: validation MSE {mse:.5g}, MAE {mae:.5g}, {spent:.0f} s", file=sys.stderr)
    return Fitted(best.eval(), best_epoch, curve, time.process_time() - began)
