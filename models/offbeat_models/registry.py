"""Models by name."""

from typing import Any

import torch

from offbeat_models.contract import Model, ModelError, Shape
from offbeat_models.kafnet import KAFNet, PublishedKAFNet

MODELS: dict[str, Any] = {model.name: model for model in (KAFNet, PublishedKAFNet)}


def build(name: str, shape: Shape, seed: int = 0, **options: Any) -> Model:
    """A new model whose weights depend on `seed` alone."""
    if name not in MODELS:
        raise ModelError(f"there is no model named {name!r}; choose from {', '.join(MODELS)}")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model: Model = MODELS[name](shape, **options)
    return model.eval()
