"""Offbeat: streaming forecasts for irregular sensor feeds.

docs/python.md describes these names, and docs/code.md is a map of the folders.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offbeat.base.errors import UsageError
    from offbeat.engine.engine import Engine
    from offbeat.forecasting.trained import TrainedModel
    from offbeat.intake.intake import Intake
    from offbeat.pipeline import Pipeline
    from offbeat.settings import Settings

__all__ = ["Engine", "Intake", "Pipeline", "Settings", "TrainedModel", "UsageError"]
_HOMES = {
    "Engine": "engine.engine",
    "Intake": "intake.intake",
    "Pipeline": "pipeline",
    "Settings": "settings",
    "TrainedModel": "forecasting.trained",
    "UsageError": "base.errors",
}


def __getattr__(name: str) -> Any:
    """Imports on first use: torch takes seconds to load, which `offbeat --help` should not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module 'offbeat' has no attribute {name!r}")
    return getattr(import_module(f"offbeat.{_HOMES[name]}"), name)
