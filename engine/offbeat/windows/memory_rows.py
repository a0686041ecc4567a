"""Long memory as rows of one size, for snapshots and merges. A series is a row for its summary, and then its bins."""

from typing import NamedTuple

import numpy as np

from offbeat.base.arrays import Ints, Records, offsets, ranges
from offbeat.windows.bins import BIN
from offbeat.windows.summary import BLANK, DAY_BINS, SUMMARY, SUMS, UNSEEN, WEEK_BINS

BINS_PER_ROW = 30
# `bins` is how many of them are in `data`. Where it is 0, `data` begins with a SUMMARY.
MEMORY = np.dtype([("variable", np.int32), ("bins", np.int16), ("data", np.uint8, BINS_PER_ROW * BIN.itemsize)])
# The rows of storage formats up to 4, which kept only a summary.
FORMAT_4_MEMORY = np.dtype(
    [
        ("first", np.int64),
        ("newest", np.int64),
        ("last", np.float64),
        *((name, np.float32) for name in ("reference", *SUMS)),
        ("archived", np.int32),
        ("variable", np.int32),
        ("day", np.float32, (2, DAY_BINS)),
        ("week", np.float32, (2, WEEK_BINS)),
    ]
)


class Histories(NamedTuple):
    """Of some series in turn."""

    summaries: Records  # SUMMARY
    bins: Records  # BIN
    sizes: Ints  # how many bins each has


def row_counts(sizes: Ints) -> Ints:
    """Returns how many rows it takes to hold each series, given how many bins each has."""
    return 1 + -(-sizes // BINS_PER_ROW)


def as_rows(histories: Histories) -> Records:
    summaries, bins, sizes = histories
    counts = row_counts(sizes)
    first = offsets(counts)
    rows = np.zeros(first[-1], MEMORY)
    rows["variable"] = summaries["variable"].repeat(counts)
    place = ranges(np.zeros_like(counts), counts)
    rows["bins"] = np.where(place, (sizes.repeat(counts) - (place - 1) * BINS_PER_ROW).clip(max=BINS_PER_ROW), 0)
    summaries = summaries.copy()
    summaries["variable"] = 0  # only the row's is renumbered
    rows["data"][first[:-1], : SUMMARY.itemsize] = summaries.view(np.uint8).reshape(-1, SUMMARY.itemsize)
    _bins_in(rows)[_used(rows)] = bins.view(f"V{BIN.itemsize}")
    return rows


def summaries_of(rows: Records) -> Records:
    """Returns a copy of the SUMMARY records among these rows."""
    chosen = rows["bins"] == 0
    summaries: Records = np.ascontiguousarray(rows["data"][chosen, : SUMMARY.itemsize]).view(SUMMARY).ravel()
    summaries["variable"] = rows["variable"][chosen]
    return summaries


def bins_of(rows: Records) -> Records:
    """Returns a copy of the BIN records in these rows."""
    bins: Records = _bins_in(rows)[_used(rows)].view(BIN)
    return bins


def histories_of(rows: Records) -> Histories:
    """The inverse of `as_rows`."""
    first = np.flatnonzero(rows["bins"] == 0)
    edges = offsets(rows["bins"].astype(np.int64))[np.append(first, len(rows))]
    return Histories(summaries_of(rows), bins_of(rows), np.diff(edges))


def _bins_in(rows: Records) -> Records:
    """Returns a view of shape (rows, BINS_PER_ROW). Its items are plain bytes, which NumPy copies fastest."""
    view: Records = rows["data"].view(f"V{BIN.itemsize}")
    return view


def _used(rows: Records) -> Records:
    used: Records = np.arange(BINS_PER_ROW) < rows["bins"][:, None]
    return used


def converted(rows: Records, variable: int, factor: float, offset: float, *, is_angle: bool = False) -> Records:
    """Returns MEMORY rows in which one variable's values are `factor * value + offset`. The factor is positive."""
    rows = rows.copy()
    chosen = rows["variable"] == variable
    part = rows.compress(chosen)
    bins = bins_of(part)
    bins["value"] = factor * bins["value"].astype(np.float64) + offset
    _bins_in(part)[_used(part)] = bins.view(f"V{BIN.itemsize}")
    summaries = summaries_of(part)
    summaries["variable"] = 0
    for name in ("last", "waiting", "previous", "previous_late", "base", "reference"):
        summaries[name] = factor * summaries[name] + offset
    summaries["largest"] = factor * summaries["largest"] + abs(offset)
    summaries["spread"] *= factor
    summaries["moves"] *= factor
    if not is_angle:  # whose sums are of sines and cosines
        summaries["total"] *= factor
        summaries["recent"] *= factor
        summaries["day"][:, 0] *= factor
        summaries["week"][:, 0] *= factor
    part["data"][part["bins"] == 0, : SUMMARY.itemsize] = summaries.view(np.uint8).reshape(-1, SUMMARY.itemsize)
    rows[chosen] = part
    return rows


def upgraded_memory(stored: Records) -> Records:
    """Returns MEMORY rows, one for each of these, which may be FORMAT_4_MEMORY. Their summaries are carried over."""
    if stored.dtype == MEMORY:
        return stored
    summaries = BLANK.repeat(len(stored))
    for name in ("first", "newest", "last", "reference", *SUMS, "variable", "day", "week"):
        summaries[name] = stored[name]
    for name in ("waiting_time", "base_time", "carried_until"):
        summaries[name] = np.where(stored["first"] == UNSEEN, summaries[name], stored["newest"])
    summaries["carried_from"] = stored["first"]
    summaries["base"] = stored["last"]
    weight = stored["weight"].clip(1e-30)
    usual = abs(stored["reference"] + stored["total"] / weight) + stored["spread"] / weight
    summaries["largest"] = np.maximum(usual, abs(stored["last"]))
    return as_rows(Histories(summaries, np.empty(0, BIN), np.zeros(len(stored), np.int64)))
