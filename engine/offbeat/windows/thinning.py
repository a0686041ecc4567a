"""Thins a fast feed. Windows and training data share this, so a model is trained on what it will be shown."""

import numpy as np

from offbeat.base.arrays import Flags, Ints, Records
from offbeat_models.runtime.compiled import compiled

PERIODS_PER_LOOKBACK = 1440
# An amount keeps its non-zero readings apart, so that one sent twice or corrected still counts once.
# Past this many in one thinning period, the second cell is the sum of all the readings since the first.
MAX_AMOUNTS_PER_PERIOD = 64


def thinning_period(lookback: int) -> int:
    return max(lookback // PERIODS_PER_LOOKBACK, 1)


@compiled
def remove_cell(arena: Records, stretch: Records, at: int) -> None:
    stretch["stop"] -= 1
    for i in range(at, stretch["stop"]):
        arena[i] = arena[i + 1]


@compiled
def thin(arena: Records, stretch: Records, at: int, period: int, is_amount: bool) -> int:
    """Keeps the newest of the variable's cells in the period of the cell `at`. Returns how many went."""
    variable = arena[at].variable
    opens = arena[at].time // period * period
    while at + 1 < stretch["stop"] and arena[at + 1].time < opens + period:
        at += 1
    kept = dropped = oldest_kept = next_kept = 0
    while at >= stretch["start"] and arena[at].time >= opens:
        if arena[at].variable == variable:
            if kept and not (is_amount and arena[at].value != 0):
                remove_cell(arena, stretch, at)
                dropped += 1
                oldest_kept -= 1
                next_kept -= 1
            elif kept < MAX_AMOUNTS_PER_PERIOD:
                kept += 1
                next_kept = oldest_kept
                oldest_kept = at
            else:
                arena[next_kept].value += arena[oldest_kept].value
                remove_cell(arena, stretch, oldest_kept)
                dropped += 1
                next_kept -= 1
                oldest_kept = at
        at -= 1
    return dropped


@compiled
def is_summed(arena: Records, stretch: Records, at: int, time: int, variable: int, period: int) -> bool:
    """Whether an amount of this time, whose place is `at`, lies in the run that thinning has added up in one cell."""
    opens = time // period * period
    earlier = 0
    for i in range(at - 1, stretch["start"] - 1, -1):
        if arena[i].time < opens or earlier > 1:
            break
        earlier += arena[i].variable == variable
    if earlier != 1:
        return False
    count = earlier
    while at < stretch["stop"] and arena[at].time < opens + period:
        count += arena[at].variable == variable
        at += 1
    return count >= MAX_AMOUNTS_PER_PERIOD


def thinned(rows: Records, owner: Ints, is_amount: Flags, lookback: int) -> Records:
    """What a window would keep of `rows`, which are ordered by `owner`, time and variable. They are overwritten."""
    stretch = np.zeros(1, [("start", np.int64), ("stop", np.int64)])
    return rows[: _thin_in_turn(rows, owner, is_amount, thinning_period(lookback), stretch)]


@compiled
def _thin_in_turn(rows: Records, owner: Ints, is_amount: Flags, period: int, stretches: Records) -> int:
    kept = stretches[0]
    for i in range(len(rows)):
        if i and owner[i] != owner[i - 1]:
            kept.start = kept.stop
        rows[kept.stop] = rows[i]
        kept.stop += 1
        thin(rows, kept, kept.stop - 1, period, is_amount[rows[kept.stop - 1].variable])
    return int(kept.stop)
