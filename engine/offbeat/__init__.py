"""Offbeat: streaming forecasts for irregular sensor feeds. docs/python.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offbeat.engine import Engine
    from offbeat.errors import UsageError
    from offbeat.intake import Intake
    from offbeat.pipeline import Pipeline
    from offbeat.settings import Settings
    from offbeat.trained import TrainedModel

__all__ = ["Engine", "Intake", "Pipeline", "Settings", "TrainedModel", "UsageError"]
_HOMES = dict(zip(__all__, ("engine", "intake", "pipeline", "settings", "trained", "errors"), strict=True))


def __getattr__(name: str) -> Any:
    """Imports on first use: torch takes seconds to load, which `offbeat --help` should not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module 'offbeat' has no attribute {name!r}")
    return getattr(import_module(f"offbeat.{_HOMES[name]}"), name)
