"""Models by name: the built-in ones, and those that installed packages offer."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor

from offbeat_models.contract import QUANTILES, Model, Shape
from offbeat_models.errors import ModelError
from offbeat_models.kafnet.network import KAFNet, PublishedKAFNet
from offbeat_models.reimts.backbones import BACKBONES
from offbeat_models.reimts.backbones.base import PerVariable
from offbeat_models.reimts.network import ReIMTS, alone

ENTRY_POINTS = "offbeat.models"
MODELS: dict[str, type[Model]] = {KAFNet.name: KAFNet, PublishedKAFNet.name: PublishedKAFNet, ReIMTS.name: ReIMTS}
MODELS |= {name: alone(name) for name in BACKBONES if name not in MODELS}


def find(name: str) -> type[Model]:
    """A plug-in is imported only when it is named, and cannot replace a built-in model."""
    if name in MODELS:
        return MODELS[name]
    offered = entry_points(group=ENTRY_POINTS)
    if name not in offered.names:
        known = ", ".join([*MODELS, *sorted(offered.names)])
        raise ModelError(f"there is no model named {name!r}; choose from {known}, or install the package that has it")
    try:
        found = offered[name].load()
    except (ImportError, AttributeError) as error:
        raise ModelError(f"the plug-in model {name!r} cannot be imported: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Model) and getattr(found, "name", None) == name):
        raise ModelError(f"{offered[name].value} must be a subclass of offbeat_models.Model whose name is {name!r}")
    return found


def check_options(name: str, options: Mapping[str, Any]) -> None:
    taken = list(inspect.signature(find(name)).parameters)[1:]
    if unknown := [option for option in options if option not in taken]:
        raise ModelError(f"the model {name!r} has no option {unknown[0]}; it takes {', '.join(taken) or 'none'}")


def build(name: str, shape: Shape, seed: int = 0, /, **options: Any) -> Model:
    """A new model whose weights depend on `seed` alone."""
    check_options(name, options)
    kind: Any = find(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # the CPU's alone, since no other is put back
        try:
            model: Model = kind(shape, **options)
        except (TypeError, ValueError) as error:
            raise ModelError(f"the model {name!r} cannot be built with these options: {error}") from error
    if model.quantiles not in (QUANTILES, (0.5,)):
        raise ModelError(f"the model {name!r} must give offbeat_models.QUANTILES, or the median alone")
    return model.eval()


def widened(model: Model, variables: int, seed: int = 0) -> Model:
    """A copy with room for more variables. The weights that it had keep their places."""
    wider = build(model.name, replace(model.shape, variables=variables), seed, **model.options)
    for layer in wider.modules():
        if isinstance(layer, PerVariable):  # it reads absent variables too, so a new one must start with no effect
            torch.nn.init.zeros_(layer.weight)
    for new, old in shared_weights(wider, model):
        new.copy_(old)
    return wider


def shared_weights(wider: Model, narrower: Model) -> list[tuple[Tensor, Tensor]]:
    """Each of the narrower model's tensors, after a view of its place in the wider one."""
    weights = wider.state_dict()
    return [(weights[name][tuple(map(slice, old.shape))], old.cpu()) for name, old in narrower.state_dict().items()]
