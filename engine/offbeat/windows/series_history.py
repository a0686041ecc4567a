"""Changes one series' bins, and keeps its summary in step with them.

The bins decide what is new, so the summary takes each reading once. When a bin is set again, the summary moves by the
difference between what the bins sum to before and after. It thereby keeps the detail that coarse bins have lost.

Each function is given the series' stretch of bins, of which the first `size` are in use.
"""

import numpy as np

from offbeat.base.arrays import Flags, Record, Records
from offbeat.windows.bins import MAX_BINS, SINGLE, coarsen, holder, insert
from offbeat.windows.screening import is_believed
from offbeat.windows.summary import (
    FORGOTTEN,
    add_late,
    add_sums,
    advance,
    epoch,
    remember,
    scale_weights,
    tidy,
)
from offbeat.windows.variables import AMOUNT, COUNTER
from offbeat_models.runtime.compiled import compiled


@compiled
def take_reading(
    summary: Record, bins: Records, size: int, reading: Record, rule: Record, fading: int, period: int, blank: Records
) -> int:
    """Takes a new reading, a repeat, a correction, or a retraction, whose value is NaN. Returns the new size."""
    time = reading["time"]
    value = reading["value"]
    forgotten = summary["waiting_time"] - FORGOTTEN * fading
    if size == MAX_BINS and time > summary["waiting_time"] and not np.isnan(value):
        size = coarsen(bins[:size], forgotten, period)
    if time > summary["waiting_time"]:
        return size if np.isnan(value) else _append(summary, bins, size, time, value, rule, fading, period)
    if time == summary["waiting_time"] and _last_waits(summary, bins, size):
        _set_waiting(summary, bins[size - 1], time, value, rule)
        return size
    if time < forgotten or rule["kind"] == COUNTER:  # a total tells of a rise only when it comes in its turn
        return size
    at = holder(bins[:size], time, period, _is_thinned(value, rule))
    if at >= 0:
        if bins[at].level == SINGLE and bins[at].time == time:
            _correct(summary, bins[:size], at, value, rule, fading, blank)
        return size
    if np.isnan(value):
        return size
    if size == MAX_BINS:
        size = coarsen(bins[:size], forgotten, period)
    insert(bins, size, time, value, int(add_late(summary, time, value, rule, fading)))
    return size + 1


@compiled
def _is_thinned(value: float, rule: Record) -> bool:
    """Whether a reading gives way to another of its thinning period, as it would in a window."""
    return bool(rule["kind"] != AMOUNT or value == 0)


@compiled
def _last_waits(summary: Record, bins: Records, size: int) -> bool:
    return bool(size > 0 and bins[size - 1].time == summary["waiting_time"] and bins[size - 1].level == SINGLE)


@compiled
def _set_waiting(summary: Record, last: Record, time: int, value: float, rule: Record) -> None:
    summary["waiting_time"] = last["time"] = time
    summary["waiting"] = last["value"] = value
    last["count"] = rule["kind"] != COUNTER and not np.isnan(value)


@compiled
def _append(
    summary: Record, bins: Records, size: int, time: int, value: float, rule: Record, fading: int, period: int
) -> int:
    waits = _last_waits(summary, bins, size)
    if waits and time // period == summary["waiting_time"] // period and _is_thinned(summary["waiting"], rule):
        _set_waiting(summary, bins[size - 1], time, value, rule)
        return size
    remembered = advance(summary, time, value, rule, fading)
    if waits:
        bins[size - 1].count = not np.isnan(remembered)
        if bins[size - 1].count:
            bins[size - 1].value = remembered
    insert(bins, size, time, value, int(rule["kind"] != COUNTER))
    return size + 1


@compiled
def _correct(summary: Record, bins: Records, at: int, value: float, rule: Record, fading: int, blank: Records) -> None:
    if bins[at].value == np.float32(value) or (np.isnan(value) and np.isnan(bins[at].value)):
        return
    before = _summed(summary, bins, rule, fading, blank)
    earlier = np.float64(bins[at - 1].value) if at else np.nan
    later = np.float64(bins[at + 1].value) if at + 1 < len(bins) else np.nan
    bins[at].value = value
    bins[at].count = not np.isnan(value) and is_believed(value, earlier, later, summary["largest"], rule)
    _follow(summary, before, _summed(summary, bins, rule, fading, blank), rule, fading)


@compiled
def discount(summary: Record, bins: Records, refused: Flags, rule: Record, fading: int, blank: Records) -> None:
    """Makes the flagged bins count for nothing. Their readings are still known as repeats."""
    before = _summed(summary, bins, rule, fading, blank)
    for at in range(len(bins)):
        if refused[at]:
            bins[at].count = 0
            if bins[at].time == summary["waiting_time"]:
                summary["waiting"] = np.nan
    _follow(summary, before, _summed(summary, bins, rule, fading, blank), rule, fading)


@compiled
def _summed(summary: Record, bins: Records, rule: Record, fading: int, blank: Records) -> Records:
    """Returns one summary, made from the bins alone. It leaves out the reading that waits."""
    rows = blank.copy()
    for one in bins:
        if one.count and one.time < summary["waiting_time"]:
            remember(rows[0], one.time, np.float64(one.value), np.float64(one.count), rule, fading)
    return rows


@compiled
def _follow(summary: Record, before: Records, after: Records, rule: Record, fading: int) -> None:
    add_sums(summary, before[0], -1.0, rule["turn"], fading)
    add_sums(summary, after[0], 1.0, rule["turn"], fading)
    tidy(summary, rule["turn"])
    if before[0].newest == summary["newest"]:
        summary["last"] = after[0].last
    if before[0].largest != after[0].largest:
        summary["largest"] = after[0].largest


@compiled
def join_summaries(summary: Record, others: Records, rule: Record, fading: int) -> None:
    """Adds another entity's summary, which it overwrites. Of the two readings that wait, the newer goes on waiting."""
    other = others[0]
    if other.waiting_time < summary["waiting_time"]:
        advance(other, other.waiting_time + 1, summary["waiting"], rule, fading)
    elif other.waiting_time > summary["waiting_time"]:
        advance(summary, summary["waiting_time"] + 1, other.waiting, rule, fading)
        summary["waiting_time"] = other.waiting_time
        summary["previous"] = other.previous
        summary["base"] = other.base
        summary["base_time"] = other.base_time
    if other.carried_until > summary["carried_until"]:
        summary["carried_from"] = other.carried_from
        summary["carried_until"] = other.carried_until
    summary["largest"] = max(summary["largest"], other.largest)
    add_sums(summary, other, 1.0, rule["turn"], fading)


@compiled
def join_bins(summary: Record, bins: Records, size: int, others: Records, fading: int, period: int) -> int:
    """Adds bins of an entity whose summary has been joined already, and returns the new size.

    Where both have a reading of one time, the first stands, and the sums lose the weight of the second.
    """
    repeated = 0.0
    for other in others:
        if holder(bins[:size], other.time, period, False) < 0:
            if size == MAX_BINS:
                size = coarsen(bins[:size], summary["waiting_time"] - FORGOTTEN * fading, period)
            bins[insert(bins, size, other.time, 0.0, 0)] = other
            size += 1
        elif other.count and other.time <= summary["newest"]:
            repeated += other.count * np.exp((other.time - epoch(summary, fading)) / fading)
    if repeated and summary["weight"]:
        share = max(1 - repeated / summary["weight"], 0.5)  # at worst, every reading came twice
        scale_weights(summary, share, share)
    return size
