"""Which reading a forecast is judged by, in live scores and in backtests alike."""

import numpy as np

from offbeat.base.arrays import Ints
from offbeat_models.runtime.compiled import compiled


def tolerance_at(lead: Ints, lookback: int) -> Ints:
    """Returns how far from its target time a reading may be, for forecasts made so far ahead."""
    tolerance: Ints = lead.clip(0, lookback) // 4
    return tolerance


@compiled
def match(start: Ints, time: Ints, series: Ints, target: Ints, tolerance: Ints, opened: Ints, closed: Ints) -> Ints:
    """Returns the place in `time` of the reading nearest each target, or -1. A tie goes to the later reading.

    Series s has the times from `start[s]` to `start[s + 1]`, in order, and -1 stands for a series with none. A reading
    must be within the tolerance, and of the forecast's own stay: after `opened`, and not after `closed`.
    """
    found = np.full(len(series), -1)
    for i in range(len(series)):
        if series[i] < 0:
            continue
        begin = start[series[i]]
        end = start[series[i] + 1]
        earliest = max(target[i] - tolerance[i], opened[i] + 1)
        latest = min(target[i] + tolerance[i], closed[i])
        after = begin + np.searchsorted(time[begin:end], min(max(target[i], earliest), latest + 1))
        for place in range(max(after - 1, begin), min(after + 1, end)):
            closer = found[i] < 0 or abs(time[place] - target[i]) <= abs(time[found[i]] - target[i])
            if earliest <= time[place] <= latest and closer:
                found[i] = place
    return found
