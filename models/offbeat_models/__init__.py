"""Forecasting networks, their training step and their worker. Needs only torch, NumPy, Numba and safetensors."""

from offbeat_models.contract import QUANTILES, Batch, Model, ModelError, Shape
from offbeat_models.registry import build
from offbeat_models.worker import Worker

__all__ = ["QUANTILES", "Batch", "Model", "ModelError", "Shape", "Worker", "build"]
