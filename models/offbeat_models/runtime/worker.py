"""Runs a model on a device."""

import copy
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from offbeat_models.contract import Batch, Model
from offbeat_models.kafnet.served import ServedKAFNet
from offbeat_models.runtime.devices import choose_device
from offbeat_models.runtime.graphs import GraphRunner

Answers = NDArray[np.float32]
# A batch is cut into pieces of about this many series: few enough on the CPU for its caches.
CPU_PIECE, GPU_PIECE = 3000, 4000
_RUNNERS: WeakValueDictionary[str, GraphRunner] = WeakValueDictionary()


class Worker:
    """Answers batches with a model, whose weights must not change afterwards. Blocks: keep it off the event loop.

    `padded` chooses the fixed-size path, which is the default on a GPU, for models that can take it.
    """

    def __init__(self, model: Model, device: str = "auto", *, padded: bool | None = None) -> None:
        self.device, self.model = choose_device(device), model.eval()
        on_gpu = self.device.type == "cuda"
        self._piece = GPU_PIECE if on_gpu else CPU_PIECE
        self._graphs: GraphRunner | None = None
        if (on_gpu if padded is None else padded) and model.fixed_shapes:
            architecture = json.dumps([str(self.device), model.name, repr(model.shape), model.options])
            self._graphs = _RUNNERS[architecture] = _RUNNERS.get(architecture) or GraphRunner(model, self.device)

    def run(self, batch: Batch) -> Answers:
        """(queries, quantiles). Out of memory, it halves its pieces for good; a lone window then goes to the CPU."""
        while True:
            count = min(-(-len(batch.series_window) // self._piece), len(batch.span))
            try:
                if count <= 1:
                    return self._answer([batch])[0]
                pieces, places = zip(*batch.split(count), strict=True)
                answers = np.empty((len(batch.query_time), len(self.model.quantiles)), np.float32)
                answers[np.concatenate(places)] = np.concatenate(self._answer(pieces))
                return answers
            except torch.OutOfMemoryError:
                if count >= len(batch.span) or self._piece == 1:
                    return self._on_cpu(batch)
                self._piece = max(min(self._piece, len(batch.series_window)) // 2, 1)

    def _answer(self, pieces: Sequence[Batch]) -> list[Answers]:
        if self._graphs:
            return self._graphs.run(self.model, pieces)
        return list(map(self._on_cpu if self.device.type == "cpu" else self._on_gpu, pieces))

    @cached_property
    def _on_cpu(self) -> Callable[[Batch], Answers]:
        return ServedKAFNet.of(self.model) or _eager(self.model, torch.device("cpu"))

    @cached_property
    def _on_gpu(self) -> Callable[[Batch], Answers]:
        return _eager(copy.deepcopy(self.model).to(self.device), self.device)


def _eager(model: Model, device: torch.device) -> Callable[[Batch], Answers]:
    def run(batch: Batch) -> Answers:
        with torch.inference_mode():
            answers: Answers = model(batch.to(device)).cpu().numpy()
        return answers

    return run
