"""A steady simulated feed. Entities take turns, and each reports its ten variables in rotation, one per record."""

import numpy as np
import polars as pl

from offbeat import Settings, TrainedModel
from offbeat.base.durations import DAY, HOUR
from offbeat.history import History
from offbeat.training import train
from scale import START, VARIABLES, simulated

FORECAST = {"lookback": "24h", "horizons": ["1h", "4h"]}


class Feed:
    """`per_window` readings fill a look-back."""

    def __init__(self, entities: int, per_window: int = 500) -> None:
        self.entities, self.per_window, self.sent = entities, per_window, 0

    def take(self, count: int) -> pl.DataFrame:
        turn, entity = np.divmod(np.arange(self.sent, self.sent + count), self.entities)
        self.sent += count
        # Each entity's clock has a phase of its own, so that they do not all end a stride together.
        phase = entity * 0.618034 % 1 * HOUR
        times = START + (turn * (DAY / self.per_window) + phase).astype(np.int64) // 1000 * 1000
        return simulated(entity, (turn + entity) % VARIABLES, times, 2 * HOUR)


def brief_model() -> TrainedModel:
    """The default architecture. Its speed does not depend on how well it is trained."""
    settings = Settings.from_dict({"forecast": FORECAST, "training": {"max_steps": 50}, "model": {"device": "cpu"}})
    return train(History.of(Feed(50).take(40_000), settings), settings)
