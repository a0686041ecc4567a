"""Turns a counter's totals into the amounts by which it rose."""

import numpy as np

from offbeat.base.arrays import Floats, Ints
from offbeat.base.durations import HOUR
from offbeat_models.runtime.compiled import compiled

# A fall to at most this share of the total is a reset. A smaller fall is a rolling total slipping, or a correction.
RESET_SHARE = 0.5
# A total that is back within this share of where it was has not been reset: a reset would hardly land just there.
RETURN_SHARE = 0.1


@compiled
def rises(time: Ints, total: Floats, max_rate: float) -> Floats:
    """One per reading, never negative. The first is NaN: nothing is known of what came before it.

    A reading that the next one contradicts, by returning to where the total was, is a glitch and counts for nothing,
    unless a reset explains the fall. So does a rise faster than `max_rate` per hour.
    """
    rise = np.full(len(total), np.nan)
    trusted = 0
    for i in range(1, len(total)):
        base, here = total[trusted], total[i]
        following = total[i + 1] if i + 1 < len(total) else here
        rise[i] = 0
        if following >= base and not base <= here <= following:
            before, after = (base, here) if here < base else (here, following)  # either side of the fall
            since_reset = following - here if here < base else here - base
            possible = since_reset <= max_rate * (time[i + 1] - time[trusted]) / HOUR
            returned = following < (1 + RETURN_SHARE) * base
            if returned or after > RESET_SHARE * before or not possible:
                continue
        amount = here - base if here >= base else here if here <= RESET_SHARE * base else 0.0
        if amount <= max_rate * (time[i] - time[trusted]) / HOUR:
            rise[i] = amount
        trusted = i
    return rise
