"""Forecasting networks, their training step and their worker. They need only torch, NumPy, Numba and safetensors.

`contract` says what a model is, `registry` finds one by name, and `checks` holds it to the contract. Nothing here knows
of entities, units or settings.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from offbeat_models.errors import ModelError

if TYPE_CHECKING:
    from offbeat_models.contract import QUANTILES, Batch, Model, Shape
    from offbeat_models.registry import build
    from offbeat_models.runtime.worker import Worker

# Otherwise ONNX Runtime stores a device id and reports to Microsoft. It reads this once, as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = ["QUANTILES", "Batch", "Model", "ModelError", "Shape", "Worker", "build"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that code which only compiles loops does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'offbeat_models' has no attribute {name!r}")
    return getattr(
        import_module("offbeat_models." + {"build": "registry", "Worker": "runtime.worker"}.get(name, "contract")), name
    )
