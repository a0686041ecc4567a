"""Models by name."""

from dataclasses import replace
from typing import Any

import torch

from offbeat_models.contract import Model, ModelError, Shape
from offbeat_models.kafnet import KAFNet, PublishedKAFNet

MODELS: dict[str, Any] = {model.name: model for model in (KAFNet, PublishedKAFNet)}


def widened(model: Model, variables: int, seed: int = 0) -> Model:
    """A copy with room for more variables. The weights that it had keep their places."""
    wider = build(model.name, replace(model.shape, variables=variables), seed, **model.options)
    weights = wider.state_dict()
    for name, old in model.state_dict().items():
        weights[name][tuple(slice(size) for size in old.shape)] = old
    return wider


def build(name: str, shape: Shape, seed: int = 0, **options: Any) -> Model:
    """A new model whose weights depend on `seed` alone."""
    if name not in MODELS:
        raise ModelError(f"there is no model named {name!r}; choose from {', '.join(MODELS)}")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model: Model = MODELS[name](shape, **options)
    return model.eval()
