"""Keeps one entity's scores from counting for more than its share: by their number, their size, or their misses."""

import numpy as np

from offbeat.arrays import Flags, Floats, Ints, Records
from offbeat.fairness import FAIR_LEAD, limit_of, shares_within
from offbeat.history import origin_gap
from offbeat.settings import ForecastSettings
from offbeat_models.compiled import compiled

PACE_MEMORY = 32  # origins' worth of arrival time
MAX_PACES = 20_000
RECORDS = 2**15
RECORD_MEMORY = 100  # scores
# In its entity's mean loss: the most that one score counts for, which lets a rare shower count in full; and the most
# that recent ones count for on average, which they pass only while errors keep growing.
MAX_LOSS, MAX_MEAN_LOSS = 40.0, 2.0
BENEFIT = 8  # scores inside the interval, that an entity is taken to have had before its first
TOLERATED_MISSES = 2.5  # times the share that should miss
GEOMETRIC_TO_MEAN = 1.5  # of absolute errors, if they are about normal
# One entity's recent scores of one variable at one horizon, as decayed sums.
RECORD = np.dtype(
    [
        ("key", np.int64),
        *((name, np.float32) for name in ("count", "misses", "wrong", "log_error", "load")),
        ("loss", np.float64),
    ]
)


class Paces:
    """How fast each entity has been completing origins. One that races both the wall clock and the rest counts less."""

    def __init__(self, forecast: ForecastSettings, origins: dict[int, float]) -> None:
        self._memory, self._origins = PACE_MEMORY * origin_gap(forecast), origins

    def pass_time(self, passed: int) -> None:
        fading = float(np.exp(-passed / self._memory))
        self._replace({key: count * fading for key, count in self._origins.items() if count * fading > 0.1})

    def add(self, keys: list[int]) -> dict[int, float]:
        """One key per origin. Returns the weight of each entity's evidence, where that is not 1."""
        for key in keys:
            self._origins[key] = self._origins.get(key, 0) + 1
        if len(self._origins) > MAX_PACES:
            self._replace(dict(list(self._origins.items())[-MAX_PACES // 2 :]))
        counts = np.fromiter(self._origins.values(), float)
        # Squared, so that all that a flood ever counts for is bounded.
        weights = shares_within(counts, max(limit_of(counts, FAIR_LEAD), 2 * PACE_MEMORY)) ** 2
        racing = np.flatnonzero(weights < 1).tolist()
        entities = list(self._origins) if racing else []
        return {entities[place]: float(weights[place]) for place in racing}

    def _replace(self, origins: dict[int, float]) -> None:
        self._origins.clear()
        self._origins.update(origins)


def weighted(entity: Ints, weights: dict[int, float]) -> Floats:
    found = np.ones(len(entity))
    for key, weight in weights.items():
        found[entity == key] = weight
    return found


@compiled
def review(records: Records, keys: Ints, error: Floats, worst: Floats, missed: Flags, miss_rate: float) -> Floats:
    """Adds each score to its RECORD, which it takes over if another key has it. `worst` is the measure of its losses.

    Gives, per score: how far its entity's misses are to be trusted, from 0 to 1; its entity's usual error, from a
    geometric mean, which a fault code moves little; and the factor that frees its losses of their unit.
    """
    found, fading = np.zeros((3, len(keys))), 1 - 1 / RECORD_MEMORY
    for i in range(len(keys)):
        own = records[keys[i] % len(records)]
        if own.key != keys[i]:
            own.key = keys[i]
            own.count = own.misses = own.wrong = own.log_error = own.load = own.loss = 0
        found[0, i] = min(TOLERATED_MISSES * miss_rate * (own.count + BENEFIT) / (own.misses + 1e-9), 1.0) ** 2
        own.count, own.misses = fading * own.count + 1, fading * own.misses + missed[i]

        own.wrong = fading * own.wrong + (error[i] > 0)
        own.log_error = fading * own.log_error + (np.log(error[i]) if error[i] > 0 else 0.0)
        if own.wrong > 0.01:
            found[1, i] = GEOMETRIC_TO_MEAN * np.exp(np.float64(own.log_error / own.wrong)) * own.wrong / own.count

        # A loss can at most multiply the sum by ten, so that a fault code does not mute the scores after it.
        own.loss = fading * own.loss + (min(worst[i], 10 * own.loss) if own.loss else worst[i])
        factor = 1 / max(own.loss / own.count, worst[i] / MAX_LOSS, 1e-300)
        own.load = fading * own.load + factor * worst[i]
        found[2, i] = factor * min(MAX_MEAN_LOSS * own.count / (own.load + 1e-9), 1.0) ** 2
    return found
