"""Forecasts that need no training: the fallback for any variable, and the rivals in the blend."""

from statistics import NormalDist

import numpy as np

from offbeat.arrays import Flags, Floats, Ints, Records
from offbeat.features import Queries, Series
from offbeat_models import QUANTILES
from offbeat_models.compiled import compiled

NORMAL_SCORES = np.array([NormalDist().inv_cdf(level) for level in QUANTILES])


def baselines(series: Series, queries: Queries, horizon: int) -> tuple[Floats, Floats]:
    """Quantiles (queries, levels) and three rival point forecasts (queries, 3). NaN where there is no reading.

    The quantiles are the last value with a normal spread that grows like a random walk's, up to twice the window's
    own; the rivals are the last value, a decayed mean and the median. An amount is instead none or an exponential
    draw, as often as in the window; its first rival is none, and its decayed mean fades with age.
    """
    found = series.find(queries.window, queries.variable)
    amount, lead = series.variables.is_amount(queries.variable), queries.time - series.newest[queries.window]
    return _baselines(series.features, found, amount, lead, horizon)


@compiled
def _baselines(features: Records, found: Ints, amount: Flags, lead: Ints, horizon: int) -> tuple[Floats, Floats]:
    quantiles, rivals = np.full((len(found), len(QUANTILES)), np.nan), np.full((len(found), 3), np.nan)
    for q in range(len(found)):
        if found[q] < 0:
            continue
        own = features[found[q]]
        last, count = own.last, own.count
        rivals[q, 0], rivals[q, 1], rivals[q, 2] = last, last + own.decayed_medium, last + own.median
        if amount[q]:
            chance, size = own.positive / (count + 1), (last + own.mean) * count / max(own.positive, 1.0)
            for k in range(len(QUANTILES)):
                quantiles[q, k] = size * np.log(max(chance / (1 - QUANTILES[k]), 1.0))
            rivals[q, 0] = 0
            rivals[q, 1] *= np.exp(-own.age / horizon) * (count - 1) / count
            rivals[q, 2] *= count > 2
        else:
            steps = (max(lead[q], 0) + own.age) * (count - 1) / max(own.extent, 1.0)
            walked = 1.25 * own.roughness * np.sqrt(max(steps, 1.0))
            deviation = min(walked, 2 * own.spread) + 0.1 * abs(last) / (count * count)
            for k in range(len(QUANTILES)):
                quantiles[q, k] = last + deviation * NORMAL_SCORES[k]
    return quantiles, rivals
