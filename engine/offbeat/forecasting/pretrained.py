"""The KAFNet that comes with Offbeat. docs/pretrained.md is its card, and bench/pretrain.py makes it."""

from dataclasses import replace
from functools import cache, lru_cache
from importlib.resources import files

from offbeat.forecasting.trained import TrainedModel
from offbeat.settings import ForecastSettings

WEIGHTS = files("offbeat.forecasting") / "pretrained.safetensors"


@cache
def shipped() -> TrainedModel:
    return TrainedModel.from_bytes(WEIGHTS.read_bytes())


@cache
def shipped_version() -> str:
    return TrainedModel.version_of(shipped().to_bytes())


def pretrained(forecast: ForecastSettings, timescale: int) -> TrainedModel:
    return _fitted(forecast.lookback, forecast.longest, timescale)


@lru_cache(16)
def _fitted(lookback: int, longest: int, timescale: int) -> TrainedModel:
    """It has seen leads of up to a look-back."""
    encoder = replace(shipped().encoder, lookback=lookback, horizon=min(2 * longest, lookback), timescale=timescale)
    return TrainedModel(shipped().network, encoder)
