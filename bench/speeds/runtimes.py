"""KAFNet's compiled CPU path, beside general runtimes that run its one definition in torch, on the service's batches.

The runtimes get the layers after the sum over observed cells. They cannot fuse that sum, which is timed apart.
"""

import copy
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from offbeat_models import Batch, Model
from offbeat_models.kafnet.folded import FoldedKAFNet
from speeds.feed import Feed, brief_model
from speeds.growth import filled

SIZES = (16, 256)  # windows in a pass, at light load and at full
INPUTS = ("span", "series_window", "series_variable", "series_prior", "features", "anchor", "step", "leans")
INPUTS += ("query_window", "query_variable", "query_time", "query_features", "query_leans")


class Layers(torch.nn.Module):
    def __init__(self, model: Model, example: Batch) -> None:
        super().__init__()
        self.model, self.example = copy.deepcopy(model).requires_grad_(False), example
        self.model.aggregate.forward = lambda batch: batch.cell_value

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(replace(self.example, **dict(zip(("cell_value", *INPUTS), inputs, strict=True))))


def in_onnx_runtime(layers: Layers, inputs: list[torch.Tensor]) -> Callable[[], np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(layers.eval(), tuple(inputs), path := Path(folder) / "layers.onnx", verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    given = {one.name: inputs[int(one.name.rpartition("_")[2])].numpy() for one in session.get_inputs()}
    return lambda: session.run(None, given)[0]


def cost(run: Callable[[], object], windows: int) -> float:
    """Microseconds per window."""
    spent = []
    for _ in range(40):
        began = time.thread_time()
        run()
        spent.append(time.thread_time() - began)
    return round(1e6 * float(np.median(spent)) / windows, 1)


def measure() -> dict[str, object]:
    torch.set_num_threads(1)
    trained, result = brief_model(), {}
    engine, model = filled(Feed(max(SIZES)), trained), trained.network.eval()
    for size in SIZES:
        windows = engine.windows(np.arange(size))
        series = engine.forecaster.describe(windows, engine.variables)
        batch = trained.encoder.encode(series, series.at_horizons(windows.origin, engine.settings.forecast.horizons))
        served, layers = partial(FoldedKAFNet(model), batch.batch), Layers(model, batch.batch)
        with torch.no_grad():
            cells = partial(model.aggregate, batch.batch)
            inputs = [cells(), *(getattr(batch.batch, name) for name in INPUTS)]
            runs = {
                "torch": partial(layers, *inputs),
                "torch_compile": partial(torch.compile(layers, dynamic=False), *inputs),
                "onnx_runtime": in_onnx_runtime(layers, inputs),
            }
            assert all(np.allclose(run(), served(), atol=1e-3) for run in runs.values())
            result[size] = {name: cost(run, size) for name, run in (runs | {"cells": cells, "served": served}).items()}
    return {"microseconds_per_window_by_runtime": result}
