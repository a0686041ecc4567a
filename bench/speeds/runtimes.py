"""KAFNet's second half in ONNX Runtime, which serves it, and in torch's own runtimes, on the service's batches.

Each figure includes the same loops over observed cells.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from offbeat_models.kafnet.served import ServedKAFNet
from speeds.feed import Feed, brief_model
from speeds.growth import filled

SIZES = (16, 256)  # windows in a pass, at light load and at full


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
    engine, model = filled(Feed(max(SIZES)), trained), trained.network.eval().requires_grad_(False)
    compiled = torch.compile(model.second_half, dynamic=False)
    for size in SIZES:
        windows = engine.windows(np.arange(size))
        series = engine.forecaster.describe(windows, engine.variables)
        queries = series.at_horizons(windows.origin, engine.settings.forecast.horizons)
        batch = trained.encoder.encode(series, queries).batch
        runs = {
            "onnx_runtime": partial(ServedKAFNet.of(model), batch),
            "torch_compile": lambda batch=batch: compiled(model.aggregate(batch), model.lay_out(batch), batch),
            "torch": partial(model, batch),
        }
        with torch.no_grad():
            assert all(np.allclose(run(), model(batch), atol=1e-3) for run in runs.values())
            result[size] = {name: cost(run, size) for name, run in runs.items()}
    return {"microseconds_per_window_by_runtime": result}
