"""One series' plain history: its readings one by one while there is room, and then means in bins that widen with age.

Bins are in order of time. Each knows which stretches of time its readings came from, and that only ever grows. So a
reading that has been taken once is known again, however coarse its bin has become, and is not counted twice.
"""

import numpy as np

from offbeat.base.arrays import Record, Records
from offbeat_models.runtime.compiled import compiled

MAX_BINS = 180
MERGED_DOWN_TO = 156  # bins, so that a series is merged only once in many readings
PARTS = 16  # of a bin
SINGLE = 0  # the level of a bin that is one reading
BIN = np.dtype(
    [
        ("time", np.int64),  # of its newest reading
        ("value", np.float32),  # the mean of those that count. A counter's is of its rises.
        ("count", np.uint32),  # a reading that was set aside or retracted does not count
        ("parts", np.uint16),  # a bit for each part in which a reading's thinning period begins
        ("level", np.uint8),  # each part is 2 ** level microseconds long
    ]
)


@compiled
def _level(one: Record) -> int:
    return int(np.int64(one["level"]))  # signed, since Numba turns a mix of signed and unsigned into floats


@compiled
def holder(bins: Records, time: int, period: int, whole_period: bool) -> int:
    """Returns the place of the bin that has taken a reading of this time, or -1.

    A reading stands for the earlier ones of its thinning `period`, and if `whole_period` for the later ones too.
    """
    opens = time // period * period
    found = -1
    for at in range(len(bins) - 1, -1, -1):
        newest = bins[at].time
        level = _level(bins[at])
        if newest < (opens if whole_period else time):
            break
        if level == SINGLE:
            if newest == time:
                return at
            if newest < opens + period:
                found = at
        elif newest - opens < (PARTS << level) + period:
            part = opens >> level
            same_bin = part // PARTS == (newest // period * period >> level) // PARTS
            if same_bin and np.int64(bins[at].parts) >> part % PARTS & 1:
                found = at
    return found


@compiled
def insert(bins: Records, size: int, time: int, value: float, count: int) -> int:
    """Puts one reading among the first `size` bins, and returns its place. There must be room for one more."""
    at = size
    while at > 0 and bins[at - 1].time > time:
        bins[at] = bins[at - 1]
        at -= 1
    bins[at].time = time
    bins[at].value = value
    bins[at].count = count
    bins[at].parts = 0
    bins[at].level = SINGLE
    return at


@compiled
def coarsen(bins: Records, forgotten: int, period: int) -> int:
    """Drops the bins dated before `forgotten`, and merges others until there is room. Returns how many are left."""
    size = len(bins)
    fineness = 64  # a bin's age is at least this many times its width, unless it is of the finest level
    while size > MERGED_DOWN_TO:
        size = _merge_neighbours(bins[:size], forgotten, period, fineness)
        fineness = max(fineness * 2 // 3, 1)
    return size


@compiled
def _merge_neighbours(bins: Records, forgotten: int, period: int, fineness: int) -> int:
    """Merges those that share a bin of the width for their age. The newest stays apart. Returns how many are left."""
    last = len(bins) - 1
    level = 57  # of the widest bin whose width fits in 63 bits
    size = 0
    for at in range(last):
        if bins[at].time < forgotten:
            continue
        widest_part = max((bins[last].time - bins[at].time) // (fineness * PARTS), 2 * period)
        while 1 << level > widest_part:
            level -= 1
        if size:
            shared = max(level, _level(bins[size - 1]), _level(bins[at]))
            if _part(bins[size - 1], shared, period) // PARTS == _part(bins[at], shared, period) // PARTS:
                _merge(bins[size - 1], bins[at], shared, period)
                continue
        bins[size] = bins[at]
        size += 1
    bins[size] = bins[last]
    return size + 1


@compiled
def _part(one: Record, level: int, period: int) -> int:
    """Numbers the part that has a bin's newest reading, from the epoch."""
    return int(one["time"] // period * period >> level)


@compiled
def _parts_at(one: Record, level: int, period: int) -> int:
    """Returns a bin's `parts` as they would be at a level that is no finer."""
    present = _level(one)
    if present == level:
        return int(np.int64(one["parts"]))
    if present == SINGLE:
        return 1 << _part(one, level, period) % PARTS
    first = _part(one, present, period) // PARTS * PARTS
    parts = 0
    for part in range(PARTS):
        if np.int64(one["parts"]) >> part & 1:
            parts |= 1 << ((first + part) >> (level - present)) % PARTS
    return int(parts)


@compiled
def _merge(older: Record, newer: Record, level: int, period: int) -> None:
    older["parts"] = _parts_at(older, level, period) | _parts_at(newer, level, period)
    older["level"] = level
    older["time"] = newer["time"]
    if not older["count"]:
        older["value"] = newer["value"]
    elif newer["count"]:
        share = newer["count"] / (older["count"] + newer["count"])
        older["value"] += share * (np.float64(newer["value"]) - older["value"])
    older["count"] += newer["count"]
