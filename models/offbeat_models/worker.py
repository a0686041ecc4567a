"""Runs a model on a device."""

import numpy as np
import torch
from numpy.typing import NDArray

from offbeat_models.contract import Batch, Model, ModelError


def choose_device(name: str) -> torch.device:
    """`name` is "auto", "cpu", "cuda" or "cuda:N"."""
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise ModelError(f'the device "{name}" was asked for, but torch finds no such GPU; use "cpu" or "auto"')
        # TF32 keeps three digits, so forecasts would depend on the worker that made them.
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
    return device


class Worker:
    """Answers batches with a model, which it moves to its device. Blocks: keep it off the event loop."""

    def __init__(self, model: Model, device: str = "auto") -> None:
        self.device = choose_device(device)
        self.model = model.to(self.device).eval()

    def run(self, batch: Batch) -> NDArray[np.float32]:
        """(queries, quantiles)"""
        with torch.inference_mode():
            answers: NDArray[np.float32] = self.model(batch.to(self.device)).cpu().numpy()
        return answers
