"""Forecasts that need no training: the fallback for any variable, and the rivals in the blend."""

from statistics import NormalDist

import numpy as np

from offbeat.arrays import Floats
from offbeat.features import Queries, Series
from offbeat_models import QUANTILES

NORMAL_SCORES = np.array([NormalDist().inv_cdf(level) for level in QUANTILES])
_NEEDED = ("last", "age", "spread", "roughness", "extent", "count", "mean", "positive", "decayed_medium", "median")


def baselines(series: Series, queries: Queries, horizon: int) -> tuple[Floats, Floats]:
    """Quantiles (queries, levels) and three rival point forecasts (queries, 3). NaN where there is no reading.

    The quantiles are the last value with a normal spread that grows like a random walk's, up to twice the window's
    own; the rivals are the last value, a decayed mean and the median. An amount is instead none or an exponential
    draw, as often as in the window; its first rival is none, and its decayed mean fades with age.
    """
    found = series.find(queries.window, queries.variable)
    last, age, spread, roughness, extent, count, mean, positive, decayed, median = (
        np.append(series.features[name], np.nan)[found] for name in _NEEDED
    )
    lead = (queries.time - series.newest[queries.window]).clip(0) + age
    walked = 1.25 * roughness * np.sqrt((lead * (count - 1) / extent.clip(1)).clip(1))
    deviation = np.minimum(walked, 2 * spread) + 0.1 * abs(last) / count**2
    quantiles = last[:, None] + deviation[:, None] * NORMAL_SCORES
    rivals = np.stack([last, last + decayed, last + median], axis=1)

    amount = series.variables.is_amount(queries.variable)
    if amount.any():
        chance, size = positive / (count + 1), (last + mean) * count / positive.clip(1)
        quantiles[amount] = size[amount, None] * np.log((chance[amount, None] / (1 - np.array(QUANTILES))).clip(1))
        fading = np.exp(-age / horizon) * (count - 1) / count
        rivals[amount] *= np.stack([0 * last, fading, count > 2], axis=1)[amount]
    return quantiles, rivals
