"""Runs a model on padded batches: as CUDA graphs on a GPU, and through the same steps, uncaptured, on the CPU."""

import copy
import threading
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from offbeat_models.contract import Batch, Model
from offbeat_models.runtime.padding import Padded, Sizes

KEPT_STAGES = 32
WARM_UP_RUNS = 3  # libraries choose kernels and allocate workspaces on first use, which a capture forbids


class _Stage:
    """One size's buffers and graph. `start` only queues work on the stream; `finish` waits for it."""

    def __init__(self, model: Model, sizes: Sizes, device: torch.device, stream: torch.cuda.Stream | None) -> None:
        self._model, self._stream = model, stream
        self._host = Padded(sizes, model.shape, torch.device("cpu"), pinned=stream is not None)
        self._inputs = Padded(sizes, model.shape, device)
        self._answers = torch.empty(sizes.queries, len(model.quantiles), pin_memory=stream is not None)
        self._graph: tuple[torch.cuda.CUDAGraph, Tensor] | None = None
        self._queries = 0

    def start(self, batch: Batch) -> None:
        self._host.fill(batch)
        self._queries = len(batch.query_time)
        if self._stream is None:
            self._inputs.buffer.copy_(self._host.buffer)
            self._answers.copy_(self._model(self._inputs.batch))
            return
        # New weights, and a new stage's zeros, are written on the default stream.
        self._stream.wait_stream(torch.cuda.default_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            self._inputs.buffer.copy_(self._host.buffer, non_blocking=True)
            graph, outputs = self._graph = self._graph or self._capture()
            graph.replay()
            self._answers.copy_(outputs, non_blocking=True)

    def finish(self) -> NDArray[np.float32]:
        if self._stream is not None:
            self._stream.synchronize()
        return self._answers.numpy()[: self._queries].copy()

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        for _ in range(WARM_UP_RUNS):
            self._model(self._inputs.batch)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            outputs = self._model(self._inputs.batch)
        return graph, outputs


class GraphRunner:
    """Serves every model of one architecture: new weights are copied over the old, so the graphs stay valid."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._network, self._loaded, self._device = copy.deepcopy(model).to(device).eval(), model, device
        self._streams = [torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(2)]
        self._stages: dict[tuple[Sizes, int], _Stage] = {}
        self._lock = threading.Lock()

    def run(self, model: Model, pieces: Sequence[Batch]) -> list[NDArray[np.float32]]:
        """Pieces take two streams in turn, so that one is padded and copied while the one before is computed."""
        with self._lock, torch.no_grad():
            if model is not self._loaded:
                self._network.load_state_dict(model.state_dict())
                self._loaded = model
            if len(self._stages) > KEPT_STAGES:  # all at once: a stream's graphs can share a workspace
                self._stages.clear()
            answers, running = [], None
            try:
                for place, piece in enumerate(pieces):
                    stage = self._stage(Sizes.fitting(piece), place % 2)
                    stage.start(piece)
                    if running:
                        answers.append(running.finish())
                    running = stage
            except torch.OutOfMemoryError:
                if running:
                    running.finish()
                self._stages.clear()
                raise
            return [*answers, running.finish()] if running else []

    def _stage(self, sizes: Sizes, turn: int) -> _Stage:
        if (sizes, turn) not in self._stages:
            self._stages[sizes, turn] = _Stage(self._network, sizes, self._device, self._streams[turn])
        return self._stages[sizes, turn]
