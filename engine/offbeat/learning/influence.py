"""Keeps one entity's scores from counting for more than its share: by their number, their size, or their misses."""

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.base.fairness import FAIR_LEAD, QUORUM, fair_shares, limit_of
from offbeat.history import origin_gap
from offbeat.settings import ForecastSettings
from offbeat_models.runtime.compiled import compiled

PACE_MEMORY = 32  # origins' worth of arrival time
MAX_PACES = 20_000
RECORDS = 2**15
RECORD_MEMORY = 100  # scores
MAX_LOSS = 40.0  # that one score counts for, in mean losses: a rare shower counts in full, and a fault code does not
# Should several entities be wild at once, no total counts for more than this multiple of the upper quartile's.
QUARTILE_LEAD = 20.0
CALIBRATION_LEAD = 1.5  # times the limit on losses, past which misses count less too: hard cases must be covered
BENEFIT = 8  # scores inside the interval, that an entity is taken to have had before its first
TOLERATED_MISSES = 2.0  # times the share that should miss
GEOMETRIC_TO_MEAN = 1.5  # of absolute errors, if they are about normal
# One entity's recent scores of one variable at one horizon, as decayed sums.
RECORD = np.dtype(
    [
        ("key", np.int64),  # of all three
        ("kind", np.int64),  # of the variable and horizon
        ("loss", np.float64),
        *((name, np.float32) for name in ("count", "misses", "wrong", "log_error")),
    ]
)


class OriginRates:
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
        weights = fair_shares(counts, FAIR_LEAD, least_limit=2 * PACE_MEMORY) ** 2
        racing = np.flatnonzero(weights < 1).tolist()
        entities = list(self._origins) if racing else []
        return {entities[place]: float(weights[place]) for place in racing}

    def _replace(self, origins: dict[int, float]) -> None:
        self._origins.clear()
        self._origins.update(origins)


def review(
    records: Records, entity: Ints, kind: Ints, error: Floats, loss: Floats, missed: Flags, miss_rate: float
) -> tuple[Floats, Floats, Floats]:
    """Adds each score to its RECORD, which it takes over if another key has it. Gives, per score:

    - how far its entity's misses are to be trusted, from 0 to 1;
    - its entity's usual error, from a geometric mean, which a fault code moves little;
    - the factor that turns its losses into shares of all entities' mean loss, and less where its entity's stand out.
    """
    trust, usual, total = _note(records, entity + kind, kind, error, loss, missed, miss_rate)
    kinds, place = np.unique(kind, return_inverse=True)
    limit, mean = _pooled(records, kinds)[:, place]
    within = np.divide(limit, total, out=np.full(len(total), np.inf), where=total > 0)
    trust *= np.minimum(CALIBRATION_LEAD * within, 1) ** 2
    return trust, usual, np.minimum(within, 1) ** 2 / np.maximum(mean, loss / MAX_LOSS).clip(1e-300)


@compiled
def _note(
    records: Records, keys: Ints, kind: Ints, error: Floats, loss: Floats, missed: Flags, miss_rate: float
) -> Floats:
    found, fading = np.zeros((3, len(keys))), 1 - 1 / RECORD_MEMORY
    for i in range(len(keys)):
        own = records[keys[i] % len(records)]
        if own.key != keys[i]:
            own.key, own.kind = keys[i], kind[i]
            own.count = own.misses = own.wrong = own.log_error = own.loss = 0
        found[0, i] = min(TOLERATED_MISSES * miss_rate * (own.count + BENEFIT) / (own.misses + 1e-9), 1.0) ** 2
        own.count, own.misses = fading * own.count + 1, fading * own.misses + missed[i]
        own.wrong = fading * own.wrong + (error[i] > 0)
        own.log_error = fading * own.log_error + (np.log(error[i]) if error[i] > 0 else 0.0)
        if own.wrong > 0.01:
            found[1, i] = GEOMETRIC_TO_MEAN * np.exp(np.float64(own.log_error / own.wrong)) * own.wrong / own.count
        # One loss can add only so much to a long record, so that a fault code does not mute the scores after it.
        most = MAX_LOSS * own.loss if own.count > BENEFIT and own.loss else np.inf
        found[2, i] = own.loss = fading * own.loss + min(loss[i], most)
    return found


def _pooled(records: Records, kinds: Ints) -> Floats:
    """For each kind, in order: the limit on an entity's total loss, and the mean loss of all within that limit."""
    used = records.compress(records["count"] > 0)
    used = used.take(np.argsort(used["kind"]))
    found, losses, counts = np.zeros((2, len(kinds))), used["loss"].copy(), used["count"].copy()
    edges = (np.searchsorted(used["kind"].copy(), kinds, side).tolist() for side in ("left", "right"))
    for place, (begin, end) in enumerate(zip(*edges, strict=True)):
        own, limit = losses[begin:end], limit_of(losses[begin:end], FAIR_LEAD)
        if len(own) >= QUORUM:
            limit = min(limit, QUARTILE_LEAD * np.partition(own, rank := 3 * (len(own) - 1) // 4)[rank])
        found[:, place] = limit, np.minimum(own, limit).sum() / max(counts[begin:end].sum(), 1)
    return found
