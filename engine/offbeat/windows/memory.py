"""Long memory: for each entity and variable, the history of the readings that have left the window or were archived.

A series has up to MAX_BINS `bins`, and the `summary` of them that models are shown. Together they take at most 4 kB.
"""

from collections.abc import Callable

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Floats, Ints, Record, Records, offsets, owners, ranges, with_room
from offbeat.windows.bins import BIN, MAX_BINS
from offbeat.windows.memory_rows import (
    MEMORY,
    Histories,
    as_rows,
    bins_of,
    converted,
    histories_of,
    row_counts,
    summaries_of,
    upgraded_memory,
)
from offbeat.windows.screening import rules_of
from offbeat.windows.series_history import discount, join_bins, join_summaries, take_reading
from offbeat.windows.summary import BLANK, SUMMARY, UNSEEN
from offbeat.windows.thinning import thinning_period
from offbeat.windows.variables import COUNTER, STATIC, Variables
from offbeat_connectors.readings import CLOSE
from offbeat_models.runtime.compiled import compiled

__all__ = ["LEAVING", "MEMORY", "MemoryStore", "converted", "upgraded_memory"]

# A reading that has left a window or was too old for it; a retraction, whose value is NaN; or a close.
LEAVING = np.dtype(
    [("time", np.int64), ("value", np.float64), ("slot", np.int32), ("variable", np.int32), ("action", np.uint8)]
)
# Apart from the summaries, so that a search stays in cache. Its bins are `size` of the `room` from `start` on.
_SERIES = np.dtype(
    [("start", np.int64), ("next", np.int32), ("variable", np.int32), ("size", np.int32), ("room", np.int32)]
)
_USED = np.dtype([("series", np.int64), ("bins", np.int64), ("first_free", np.int64)])
_END = 0  # of a list. Series 0 is never used.


class MemoryStore:
    """Each entity's series are a linked list in one table, and so are the free ones. All bins are in one arena."""

    def __init__(self, remembered: int, lookback: int, variables: Variables) -> None:
        self.fading = remembered // 2
        self._period = thinning_period(lookback)
        self._variables = variables
        self.doubt_by(None)
        self.load(np.empty(0, MEMORY), np.empty(0, np.int64))

    @property
    def nbytes(self) -> int:
        """Of what has been used. The system gives the rest no memory until it is."""
        series, bins, _ = self._used[0].item()
        return int(series * (SUMMARY.itemsize + _SERIES.itemsize) + bins * BIN.itemsize + self._heads.nbytes)

    def doubt_by(self, learned: Callable[[Variables], Floats] | None) -> None:
        """Sets what gives the model's fences, so that readings are doubted here as they are in the window."""
        self._learned = learned
        self._ruled_kinds: Ints | None = None

    def rules(self) -> Records:
        """Returns each variable's RULE."""
        if self._ruled_kinds is not self._variables.kind:  # it is a new array whenever the variables change
            self._rules = rules_of(self._variables, self._learned(self._variables) if self._learned else None)
            self._ruled_kinds = self._variables.kind
        return self._rules

    def take(self, leaving: Records) -> None:
        """Applies LEAVING records in order."""
        if not (self.fading and len(leaving)):
            return
        self._have_slots(int(leaving["slot"].max()) + 1)
        while True:
            tables = self._heads, self._series, self.summaries, self._arena, self._used
            leaving = leaving[_take(*tables, leaving, self.rules(), self.fading, self._period, BLANK) :]
            if not len(leaving):
                return
            self._reserve()

    def series_of(self, slots: Ints) -> tuple[Ints, Ints]:
        """Returns where each slot's series start, and their places in `summaries`."""
        self._have_slots(int(slots.max(initial=-1)) + 1)
        return _listed(self._series, self._heads[slots])

    def dump(self, slots: Ints) -> tuple[Records, Ints]:
        """Returns these slots' MEMORY rows in turn, and how many each has."""
        start, places = self.series_of(slots)
        sizes = self._series["size"][places].astype(np.int64)
        bins = self._arena.take(ranges(self._series["start"][places], sizes))
        rows = as_rows(Histories(self.summaries.take(places), bins, sizes))
        return rows, np.diff(offsets(row_counts(sizes))[start])

    def load(self, rows: Records, counts: Ints) -> None:
        """Replaces everything with what `dump` gave for the slots from 0 on."""
        summaries, bins, sizes = histories_of(rows)
        start = offsets((rows["bins"] == 0).astype(np.int64))[offsets(counts)] + 1
        self.summaries: Records = np.concatenate([BLANK, summaries])
        self._arena: Records = bins
        self._series: Records = np.zeros(len(self.summaries), _SERIES)
        self._series["variable"] = self.summaries["variable"]
        self._series["start"][1:] = offsets(sizes)[:-1]
        self._series["size"][1:] = self._series["room"][1:] = sizes
        self._series["next"][1:] = np.arange(2, len(self._series) + 1)
        self._series["next"][start[1:] - 1] = _END
        self._heads: Ints = np.where(counts > 0, start[:-1], _END)  # by slot
        self._used: Records = np.array([(len(self._series), len(bins), _END)], _USED)

    def put(self, slot: int, rows: Records) -> None:
        """Merges MEMORY rows into a slot's history. What `dump` gave may come in several parts, in order."""
        if not self.fading:
            return
        self._have_slots(slot + 1)
        for place, variable in enumerate(rows["variable"].tolist()):
            row = rows[place : place + 1]
            self._reserve()
            at = _open(self._heads, self._series, self.summaries, self._used, slot, variable, BLANK)
            series = self._series[at]
            if row["bins"][0]:
                others = bins_of(row)
                bins = _with_room(series, self._arena, self._used, len(others))
                size = int(series["size"])
                series["size"] = join_bins(self.summaries[at], bins, size, others, self.fading, self._period)
            elif self.summaries["waiting_time"][at] == NEVER:
                self.summaries[at] = summaries_of(row)[0]
            else:
                join_summaries(self.summaries[at], summaries_of(row), self.rules()[variable], self.fading)

    def convert(self, slot: int, variable: int, factor: float, offset: float) -> None:
        """Makes one series' values `factor * value + offset`."""
        rows = self.dump(np.array([slot]))[0]
        self.drop(np.array([slot]))
        self.put(slot, converted(rows, variable, factor, offset, is_angle=bool(self._variables.turn[variable])))

    def drop(self, slots: Ints) -> None:
        """Forgets all of these slots' history."""
        closes = np.zeros(len(slots), LEAVING)
        closes["slot"] = slots
        closes["action"] = CLOSE
        closes["time"] = -NEVER
        self.take(closes)

    def recheck(self, variables: Ints, is_valid: Callable[[Records], Flags]) -> None:
        """Discounts the bins of these variables that `is_valid` refuses. It is given records of `variable` and `value`.

        A bin of several readings is judged by its mean. A counter's bins do not have its totals, so its history goes.
        """
        numbers = np.arange(len(self._variables))
        numbers[variables[self._variables.kind[variables] == COUNTER]] = -1
        self.renumber(numbers)
        places = self.series_of(np.arange(len(self._heads)))[1]
        places = places[np.isin(self._series["variable"][places], variables)]
        sizes = self._series["size"][places].astype(np.int64)
        bins = self._arena.take(ranges(self._series["start"][places], sizes))
        if not len(bins):
            return
        cells = np.empty(len(bins), [("variable", np.int32), ("value", np.float64)])
        cells["variable"] = self._series["variable"][places].repeat(sizes)
        # By way of its shortest decimal, so that a code such as 999.9 is equal to itself again.
        cells["value"] = np.nan_to_num(bins["value"]).astype(str).astype(np.float64)
        refused = ~is_valid(cells) & (bins["count"] > 0)
        edges = offsets(sizes)
        for index in np.unique(owners(sizes)[refused]).tolist():
            start, _, variable, size, _ = self._series[places[index]].item()
            flags = refused[edges[index] : edges[index + 1]]
            summary = self.summaries[places[index]]
            discount(summary, self._arena[start : start + size], flags, self.rules()[variable], self.fading, BLANK)

    def renumber(self, numbers: Ints) -> None:
        """Gives variables their new numbers, and forgets those whose number is -1."""
        _renumber(self._heads, self._series, self.summaries, self._used, numbers)

    def _have_slots(self, count: int) -> None:
        if count > len(self._heads):
            self._heads = np.pad(self._heads, (0, max(count - len(self._heads), len(self._heads) // 4)))

    def _reserve(self) -> None:
        """Makes room for one more series, and for any series to move to a larger stretch of the arena."""
        series, bins, _ = self._used[0].item()
        if series == len(self._series):
            self._series = with_room(self._series, series + 64)
            self.summaries = with_room(self.summaries, len(self._series))
        if bins + MAX_BINS > len(self._arena):
            needed = int(self._series["room"].sum())
            arena = np.empty(needed + needed // 3 + 4 * MAX_BINS, BIN)
            self._used["bins"] = _repack(self._series, self._arena, arena)
            self._arena = arena


@compiled
def _listed(series: Records, heads: Ints) -> tuple[Ints, Ints]:
    start = np.zeros(len(heads) + 1, np.int64)
    places = []
    for w in range(len(heads)):
        at = heads[w]
        while at != _END:
            places.append(at)
            at = series[at].next
        start[w + 1] = len(places)
    return start, np.array(places, np.int64)


@compiled
def _link(heads: Ints, series: Records, slot: int, before: int, at: int) -> None:
    """Makes `at` follow `before` in a slot's list, or begin the list if that is _END."""
    if before == _END:
        heads[slot] = at
    else:
        series[before].next = at


@compiled
def _open(heads: Ints, series: Records, summaries: Records, used: Records, slot: int, v: int, blank: Records) -> int:
    """Returns the place of a slot's series of a variable, which it adds at the end of the list if need be."""
    before = _END
    at = heads[slot]
    while at != _END and series[at].variable != v:
        before = at
        at = series[at].next
    if at != _END:
        return int(at)
    at = used[0].first_free
    if at == _END:
        at = used[0].series
        used[0].series += 1
    else:
        used[0].first_free = series[at].next
    summaries[at] = blank[0]
    summaries[at].variable = series[at].variable = v
    series[at].next = _END
    _link(heads, series, slot, before, at)
    return int(at)


@compiled
def _free(heads: Ints, series: Records, used: Records, slot: int, before: int, at: int) -> None:
    """Takes a series off its slot's list. It keeps its stretch of the arena, for the series that next has its place."""
    _link(heads, series, slot, before, series[at].next)
    series[at].size = 0
    series[at].next = used[0].first_free
    used[0].first_free = at


@compiled
def _move(one: Record, source: Records, target: Records, to: int) -> None:
    for i in range(one["size"]):
        target[to + i] = source[one["start"] + i]
    one["start"] = to


@compiled
def _with_room(one: Record, arena: Records, used: Records, more: int) -> Records:
    """Returns a series' stretch of the arena, with room for so many more bins, up to MAX_BINS in all."""
    if one["room"] < min(one["size"] + more, MAX_BINS):
        _move(one, arena, arena, used[0].bins)
        one["room"] = min(one["size"] + one["size"] // 2 + more + 3, MAX_BINS)
        used[0].bins += one["room"]
    return arena[one["start"] : one["start"] + one["room"]]


@compiled
def _repack(series: Records, source: Records, target: Records) -> int:
    used = 0
    for one in series:
        _move(one, source, target, used)
        used += one.room
    return used


@compiled
def _renumber(heads: Ints, series: Records, summaries: Records, used: Records, numbers: Ints) -> None:
    for slot in range(len(heads)):
        before = _END
        at = heads[slot]
        while at != _END:
            following = series[at].next
            series[at].variable = summaries[at].variable = numbers[series[at].variable]
            if series[at].variable < 0:
                _free(heads, series, used, slot, before, at)
            else:
                before = at
            at = following


@compiled
def _close(heads: Ints, series: Records, summaries: Records, arena: Records, used: Records, close: Record) -> None:
    """Frees each of a slot's series that reaches back to the close, so one in an archive leaves later ones alone."""
    slot = close["slot"]
    before = _END
    at = heads[slot]
    while at != _END:
        following = series[at].next
        began = arena[series[at].start].time if series[at].size else summaries[at].waiting_time
        if summaries[at].first != UNSEEN:
            began = min(began, summaries[at].first)
        if began <= close["time"]:
            _free(heads, series, used, slot, before, at)
        else:
            before = at
        at = following


@compiled
def _take(
    heads: Ints,
    series: Records,
    summaries: Records,
    arena: Records,
    used: Records,
    leaving: Records,
    rules: Records,
    fading: int,
    period: int,
    blank: Records,
) -> int:
    """Returns how many records were done. It stops early if a table may be too small for the next."""
    for done in range(len(leaving)):
        left = leaving[done]
        if left.action == CLOSE:
            _close(heads, series, summaries, arena, used, left)
            continue
        rule = rules[left.variable]
        if rule.kind == STATIC or (np.isnan(left.value) and heads[left.slot] == _END):
            continue
        if used[0].series == len(series) or used[0].bins + MAX_BINS > len(arena):
            return done
        at = _open(heads, series, summaries, used, left.slot, left.variable, blank)
        bins = _with_room(series[at], arena, used, 1)
        size = int(np.int64(series[at].size))
        series[at].size = take_reading(summaries[at], bins, size, left, rule, fading, period, blank)
    return len(leaving)
