"""Dates a variable's readings again, once its device's clock turns out to have been fast.

A monitor that is 20 minutes fast is read as it stands. When it is corrected, its new readings would fall among the old
ones and replace them, and for 20 minutes none would be the newest. So the old ones are moved back to make way.
"""

import numpy as np

from offbeat.base.arrays import Ints, Record, Records
from offbeat.windows.clock_rules import on_time


def true_times(cells: Records, entity: Record, time: int, value: float, arrival: int) -> Ints:
    """Returns the times that one variable's cells should have, given a new reading of it.

    They stay as they are unless that reading is on time, while some of them are still in the future.
    """
    times: Ints = cells["time"].copy()
    first = int(np.searchsorted(times, time))
    if first == len(times) or not on_time(time, arrival, times[-1]):
        return times
    if times[first] == time and cells["value"][first] == value:  # it has only been sent again
        return times
    if arrival == entity["arrived"] and 2 * (times[first] - time) < times[-1] - time:  # one upload, newest first
        return times
    shift = max(entity["clock"] - entity["arrived"], times[-1] - time + 1)
    # A gap of about that length shows where the clock became fast. The readings before it are right.
    gaps = np.flatnonzero(4 * np.diff(times[: first + 1]) > 3 * shift)
    start = gaps[-1] + 1 if len(gaps) else 0
    times[start:] -= shift
    if start and times[start] <= times[start - 1]:  # they do not quite fit, so they are spread over the gap
        steps = len(times) - start + 1
        times[start:] = times[start - 1] + (time - times[start - 1]) // steps * np.arange(1, steps)
    return times
