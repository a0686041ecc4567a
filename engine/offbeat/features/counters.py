"""Turns a counter's totals into the amounts by which it rose."""

import numpy as np

from offbeat.base.arrays import Floats, Ints
from offbeat.windows.screening import counter_rise
from offbeat_models.runtime.compiled import compiled


@compiled
def rises(time: Ints, total: Floats, max_rate: float) -> Floats:
    """One per reading, never negative. The first is NaN: nothing is known of what came before it.

    A reading that the next one contradicts, by returning to where the total was, is a glitch and counts for nothing,
    unless a reset explains the fall. So does a rise faster than `max_rate` per hour.
    """
    rise = np.full(len(total), np.nan)
    trusted = 0
    for i in range(1, len(total)):
        following = min(i + 1, len(total) - 1)
        elapsed = time[i] - time[trusted]
        rise[i] = counter_rise(total[trusted], total[i], total[following], elapsed, time[following] - time[i], max_rate)
        if np.isnan(rise[i]):
            rise[i] = 0
        else:
            trusted = i
    return rise
