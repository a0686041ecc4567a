"""Random batches and weights, for checking a model or a device."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from offbeat_models.contract import Batch, Model, Shape

SHAPE = Shape(variables=7, features=5, leans=3, query_features=2, query_leans=2, priors=3)


@dataclass(frozen=True)
class Window:
    """The recipe for one random window and its queries."""

    seed: int
    rows: int = 20
    density: float = 0.3
    queries: int = 12


def random_batch(shape: Shape, windows: Sequence[Window]) -> Batch:
    """A window comes out the same whatever its companions."""
    return Batch.concat([_random_window(replace(shape, variables=shape.variables or 7), window) for window in windows])


def _random_window(shape: Shape, window: Window) -> Batch:
    rng = np.random.default_rng(window.seed)
    mask = rng.random((window.rows, shape.variables)) < window.density
    mask = mask[mask.any(axis=1)]
    times = np.sort(rng.uniform(rng.uniform(0, 0.9), 1, len(mask)))
    variable, row = np.nonzero(mask.T)
    observed, counts = np.unique(variable, return_counts=True)
    arrays = {
        "span": np.array([[times[0], times[-1]] if len(times) else [1.0, 0.0]]),
        "series_window": np.zeros_like(observed),
        "series_variable": observed,
        "series_start": np.append(0, counts.cumsum()),
        "features": rng.normal(size=(len(observed), shape.features)),
        "anchor": rng.normal(size=len(observed)),
        "step": rng.uniform(0.1, 1, len(observed)),
        "leans": rng.normal(size=(len(observed), shape.leans)),
        "cell_time": times[row],
        "cell_value": rng.normal(size=len(row)),
        "cell_row": row,
        "cell_part": (4 * (1 - times[row])).astype(np.int64),  # quarters, which will do for any model's cuts
        "query_window": np.zeros(window.queries, np.int64),
        "query_variable": rng.integers(shape.variables, size=window.queries),
        "query_time": rng.uniform(1, 1.5, window.queries),
        "query_features": rng.normal(size=(window.queries, shape.query_features)),
        "query_leans": rng.normal(size=(window.queries, shape.query_leans)),
        "series_prior": rng.integers(max(shape.priors, 1), size=len(observed)),
    }
    tensors = {
        name: torch.tensor(a, dtype=torch.float32 if a.dtype.kind == "f" else torch.int64) for name, a in arrays.items()
    }
    return Batch(**tensors, row_room=None)


def roughen(model: Model, seed: int = 0) -> Model:
    """A copy with noise on every weight, so that layers which start at zero cannot hide a fault."""
    rough, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in rough.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.05)
    return rough
