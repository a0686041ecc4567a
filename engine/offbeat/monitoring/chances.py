"""What an alert rule asks of a forecast: the chance of crossing its threshold."""

import numpy as np

from offbeat.base.arrays import Floats, Ints
from offbeat.features.series import Queries, Series
from offbeat.forecasting.forecaster import chance_above
from offbeat.settings import AlertSettings

LEADS = 4  # evenly spaced up to a rule's horizon


def questions(rule: AlertSettings, series: Series, origins: Ints) -> Queries:
    """Its variable at its leads, in every window that has it."""
    (number,) = series.variables.find([rule.variable])
    window = series.window[series.variable == number]
    times = origins[window, None] + rule.within * np.arange(1, LEADS + 1) // LEADS
    return Queries(window.repeat(LEADS), np.full(times.size, number), times.ravel())


def chances(rule: AlertSettings, asked: Queries, quantiles: Floats) -> tuple[Ints, Floats]:
    """The windows asked about, and for each the largest probability at any lead."""
    turned = quantiles if rule.side > 0 else -quantiles[:, ::-1]
    each = chance_above(turned, np.full(len(quantiles), rule.side * rule.threshold))
    return asked.window[::LEADS], each.reshape(-1, LEADS).max(axis=1)
