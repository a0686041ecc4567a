"""Chooses the CPU or a GPU. That torch can see a card does not mean that it can use it."""

import logging
from functools import cache

import torch

from offbeat_models.errors import ModelError
from offbeat_models.registry import build
from offbeat_models.samples import SHAPE, Window, random_batch, roughen

log = logging.getLogger("offbeat.models")
TOLERANCE = 1e-3


@cache
def choose_device(name: str) -> torch.device:
    """`name` is "auto", "cpu", "cuda" or "cuda:N". "auto" takes the first GPU if that works, and otherwise the CPU."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if (fault := _fault(device)) is None:
        return device
    if name != "auto":
        raise ModelError(f'the device "{name}" was asked for, but {fault}; use "cpu" or "auto"')
    log.warning("using the CPU: there is a GPU, but %s", fault)
    return torch.device("cpu")


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "the CPU"


def _fault(device: torch.device) -> str | None:
    if (device.index or 0) >= torch.cuda.device_count():
        return "torch finds no such GPU"
    # TF32 keeps three digits, so forecasts would depend on the worker that made them.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    try:
        gap = float((_sample_answers(device) - _sample_answers(torch.device("cpu"))).abs().max())
    except (RuntimeError, AssertionError) as error:  # too old a card or driver, or no free memory
        return f"torch cannot use it: {str(error).strip().splitlines()[0]}"
    return None if gap <= TOLERANCE else f"its answers on a sample differ from the CPU's by {gap:.2g}"


def _sample_answers(device: torch.device) -> torch.Tensor:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model, batch = roughen(build("kafnet", SHAPE)), random_batch(SHAPE, [Window(seed) for seed in range(4)])
        answers: torch.Tensor = model.eval().to(device)(batch.to(device))
    return answers.cpu()
