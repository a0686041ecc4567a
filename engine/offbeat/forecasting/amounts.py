"""Tells the amounts that come and go, like rain, from those that keep up, like a load or an infusion.

The first are forecast up from zero. The second are too many of their own moves from zero for that, so they are forecast
as a level is, from their last reading.
"""

import numpy as np

from offbeat.base.arrays import Flags
from offbeat.features.series import Series

SUSTAINED_MOVES = 4.0  # an amount keeps up if it is this many of its mean moves above zero


def sustained(series: Series) -> Flags:
    """Marks the amounts and counters that keep up.

    One does if its last reading is far from zero, and so is its window's median or a level that it has settled at.
    """
    features = series.features
    settled = np.where(features["steady"] > 0, features["level"], features["median"])
    size = features["last"] + np.maximum(features["median"], settled).clip(max=0)
    far_from_zero: Flags = (features["count"] > 1) & (size > SUSTAINED_MOVES * features["roughness"])
    return series.variables.is_amount(series.variable) & far_from_zero


def intermittent(series: Series) -> Flags:
    """Marks the other amounts and counters, which are forecast up from zero."""
    return series.variables.is_amount(series.variable) & ~sustained(series)
