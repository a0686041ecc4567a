"""Cuts windows into sub-windows by time period, and those again, for a model such as ReIMTS that reads them.

Cuts run backwards from the newest reading, so the newest sub-window is whole and only the oldest is short. Cells stay
where they are: each is only told which of the finest sub-windows it lies in.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from offbeat.base.arrays import Ints

Cuts = Sequence[tuple[float, int]]  # for each level: its period in look-backs, and its sub-windows per one above
# In look-backs. Times are float32, so a reading exactly one period old needs this to fall on the older side.
ROUNDING = 5e-7


def sub_window_of(position: NDArray[np.float32], cuts: Cuts) -> Ints:
    """For each cell, how many of the finest sub-windows come after its own.

    `position` is its time in look-backs, with its window's newest reading at 1.
    """
    later, end = np.zeros(len(position), np.int64), np.ones_like(position)
    for period, count in cuts:
        back = ((end - position + ROUNDING) / period).astype(np.int64).clip(0, count - 1)
        later, end = later * count + back, end - period * back.astype(np.float32)
    return later
