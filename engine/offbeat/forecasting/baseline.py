"""Forecasts that need no training: the fallback for any variable, and the rivals in the blend."""

from statistics import NormalDist

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Record, Records
from offbeat.base.durations import HOUR
from offbeat.features.series import LOWEST, TOTAL, VALUE, Queries, Series
from offbeat.forecasting.amounts import intermittent
from offbeat_models import QUANTILES
from offbeat_models.runtime.compiled import compiled

NORMAL_SCORES = np.array([NormalDist().inv_cdf(level) for level in QUANTILES])
# The lowest point of a random walk, by the reflection principle, and how much of it falls between readings, in one
# step's deviations (Siegmund, 1979).
_LOWEST_SCORES, UNREAD_DIP = np.array([NormalDist().inv_cdf(level / 2) for level in QUANTILES]), 0.5826
# Before a series has moved, it is guessed to move by this share of its size in an hour. Zero may be no special value,
# as in °C, so a small size is raised to LEAST_SIZE: but no more than MOST_RAISED times, or to a tenth of its range.
GUESSED_SHARE, LEAST_SIZE, MOST_RAISED = 0.15, 15.0, 50.0
GUESSED_READINGS = 8  # after which the guess counts for nothing


def baselines(series: Series, queries: Queries, found: Ints, lead: Ints, timescale: int) -> tuple[Floats, Floats]:
    """Quantiles (queries, levels) and three rival point forecasts (queries, 3). NaN where no series was `found`.

    The quantiles are the last value with a normal spread that grows like a random walk's, up to twice the window's
    own once the window is long enough to tell; the rivals are the last value, a decayed mean and the median. An
    intermittent amount is instead none or an exponential draw, as often as in the window; its first rival is none, and
    its decayed mean fades with age. A span is that of such a walk, or of such draws in spells.
    """
    variables, variable, readings = series.variables, queries.variable, np.ones(len(found))
    if len(spans := np.flatnonzero((queries.span != VALUE) & (found >= 0))):
        readings[spans] = series.readings_in(found[spans], lead[spans])
    least = np.where(variables.turn > 0, variables.turn, np.minimum((variables.high - variables.low) / 10, LEAST_SIZE))
    least[variables.is_amount(np.arange(len(variables)))] = 0  # their zero is a true one
    amount = np.append(intermittent(series), False)[found]
    kinds = amount, least[variable], queries.span, readings
    return _baselines(series.features, found, *kinds, lead, timescale)


@compiled
def _deviation(own: Record, least_size: float, ahead: float) -> float:
    """`ahead` is the time from the series' last reading."""
    count, extent = own["count"], max(own["extent"], 1.0)
    move, steps = 1.25 * own["roughness"], max(ahead * (count - 1) / extent, 1.0)
    # Moves that build on each other, as in a daily cycle, spread faster than a random walk's.
    building = np.log(max(2 * own["spread"] / move, 1.0)) / np.log(max(count / 3, 3.0)) if move else 0.5
    walked = move * steps ** min(max(building, 0.5), 0.85)
    # A short window has shown only a part of what the variable does, and a few readings understate even that.
    seen = min(walked, 2 * own["spread"] * np.sqrt(max(2 * ahead / extent, 1.0))) * (1 + 2 / count)
    evidence = count if own["roughness"] else min(count, count ** (1 / 3) + 4 * own["extent"] / max(ahead, 1.0))
    if evidence >= GUESSED_READINGS:
        return float(seen)
    size = abs(own["last"])
    size = max(size, min(least_size, MOST_RAISED * size)) or least_size
    guess = GUESSED_SHARE * size * max(ahead / HOUR, 0.01) ** 0.25 / evidence**2
    return float(seen + (min(guess, 2 * seen) if seen else guess))


@compiled
def _baselines(
    features: Records,
    found: Ints,
    amount: Flags,
    least_size: Floats,
    span: Ints,
    readings: Floats,
    lead: Ints,
    timescale: int,
) -> tuple[Floats, Floats]:
    quantiles, rivals = np.full((len(found), len(QUANTILES)), np.nan), np.full((len(found), 3), np.nan)
    for q in range(len(found)):
        if found[q] < 0:
            continue
        own = features[found[q]]
        last, count = own.last, own.count
        rivals[q, 0], rivals[q, 1], rivals[q, 2] = last, last + own.decayed_medium, last + own.median
        if amount[q]:
            chance, size = own.positive / (count + 1), (last + own.mean) * count / max(own.positive, 1.0)
            if span[q] != VALUE and chance:
                spells, mean = np.sqrt(readings[q]), readings[q] * chance * size
                chance = chance**spells if span[q] == LOWEST else 1 - (1 - chance) ** spells
                size = mean / chance if span[q] == TOTAL else size / spells if span[q] == LOWEST else size
            for k in range(len(QUANTILES)):
                quantiles[q, k] = size * np.log(max(chance / (1 - QUANTILES[k]), 1.0))
            rivals[q, 0] = 0
            rivals[q, 1] *= np.exp(-own.age / timescale) * (count - 1) / count
            rivals[q, 2] *= count > 2
        else:
            deviation = _deviation(own, least_size[q], max(lead[q], 0) + own.age)
            for k in range(len(QUANTILES)):
                score = NORMAL_SCORES[k]
                if span[q] not in (VALUE, TOTAL):
                    lowest = _LOWEST_SCORES[k if span[q] == LOWEST else -1 - k] + UNREAD_DIP / np.sqrt(readings[q])
                    score += (1 - 1 / readings[q]) * ((lowest if span[q] == LOWEST else -lowest) - score)
                quantiles[q, k] = (last + deviation * score) * (readings[q] if span[q] == TOTAL else 1.0)
    return quantiles, rivals
