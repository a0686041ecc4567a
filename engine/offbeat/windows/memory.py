"""Long memory: a fixed-size summary, per entity and variable, of the readings that have left the window.

A reading joins it once it can no longer be corrected, or at once if it was archived. Each counts for less with age, by
a factor of e in half of `forecast.memory`. Sums commute, so history may come in any order.
"""

import numpy as np

from offbeat.base.arrays import Floats, Ints, Record, Records, offsets
from offbeat.base.durations import DAY
from offbeat.windows.thinning import thinning_period
from offbeat.windows.variables import AMOUNT, COUNTER, STATIC, Variables
from offbeat_connectors.readings import CLOSE
from offbeat_models.runtime.compiled import compiled

DAY_BINS, WEEK_BINS = 24, 28
RECENT = 4  # times as fast as the rest, at which `recent` forgets
WILD = 30.0  # mean distances from the mean, at which a level is cut off, so that a fault code is soon forgotten
FORGOTTEN = 6  # factors of e, past which a reading has no say at all, not even in where the sums are measured from
SETTLED = 8.0  # readings, before which that distance is not known
# Sums are of values less `reference`, each times its weight. `day` and `week` are sums (0) and weights (1) by the time
# of day and of the week. An angle has its cosines in `day`, and its sines in the place of `week`.
_SUMS = ("weight", "total", "spread", "moves", "positive", "recent", "recent_weight")
MEMORY = np.dtype(
    [
        ("first", np.int64),
        ("newest", np.int64),
        ("last", np.float64),
        *((name, np.float32) for name in ("reference", *_SUMS)),
        ("archived", np.int32),  # the thinning period of the last archived reading, in 31 bits
        ("variable", np.int32),
        ("day", np.float32, (2, DAY_BINS)),
        ("week", np.float32, (2, WEEK_BINS)),
    ]
)
UNSEEN = -1  # `first` of a row that has had no reading
BLANK = np.zeros(1, MEMORY)
BLANK["first"] = UNSEEN
# A reading that has left a window, or was too old for it and is `archived`; or a close.
LEAVING = np.dtype(
    [
        ("time", np.int64),
        ("value", np.float64),
        ("slot", np.int32),
        ("variable", np.int32),
        ("action", np.uint8),
        ("archived", np.bool_),
    ]
)
_LINK = np.dtype([("next", np.int32), ("variable", np.int16)])  # apart from the rows, so that a search stays in cache
_END = 0  # of a list. Row 0 is never used.


class MemoryStore:
    """One table for all entities, in which each one's rows are a linked list, and so are the free ones."""

    def __init__(self, remembered: int, lookback: int, variables: Variables) -> None:
        self.fading, self._period, self._variables = remembered // 2, thinning_period(lookback), variables
        self.table: Records = np.zeros(1, MEMORY)
        self._links: Records = np.zeros(1, _LINK)
        self._heads: Ints = np.zeros(0, np.int64)  # by slot
        self._free, self._used = _END, 1

    @property
    def nbytes(self) -> int:
        """Of rows that have been used. The system gives the others no memory until they are."""
        return self._used * (MEMORY.itemsize + _LINK.itemsize) + self._heads.nbytes

    def take(self, leaving: Records) -> None:
        """LEAVING records, in order."""
        if not (self.fading and len(leaving)):
            return
        self._have_slots(int(leaving["slot"].max()) + 1)
        rules = self._variables.kind, self._variables.turn, self.fading, self._period
        while len(leaving):
            lists = self._links, self._heads, self._free, self._used
            done, self._free, self._used = _take(self.table, *lists, leaving, BLANK, *rules)
            if len(leaving := leaving[done:]):
                self._have_rows(self._used + self._used // 2 + 64)

    def rows_of(self, slots: Ints) -> tuple[Ints, Ints]:
        """Where each slot's rows start, and their places in `table`."""
        self._have_slots(int(slots.max(initial=-1)) + 1)
        return _listed(self._links, self._heads[slots])

    def dump(self, slots: Ints) -> tuple[Records, Ints]:
        """These slots' rows in turn, and how many each has."""
        start, places = self.rows_of(slots)
        return self.table.take(places), np.diff(start)

    def load(self, rows: Records, counts: Ints) -> None:
        """Replaces everything with what `dump` gave for the slots from 0 on."""
        start = offsets(counts) + 1
        self.table, self._links = np.concatenate([BLANK, rows]), np.zeros(len(rows) + 1, _LINK)
        self._links["variable"], self._links["next"] = self.table["variable"], np.arange(1, len(rows) + 2)
        self._links["next"][start[1:] - 1] = _END
        self._heads, self._free, self._used = np.where(counts > 0, start[:-1], _END), _END, len(rows) + 1

    def put(self, slot: int, rows: Records) -> None:
        """Where it has a variable's already, the one that reaches further back stays."""
        self._have_slots(slot + 1)
        for row in rows if self.fading else ():
            own = self.rows_of(np.array([slot]))[1]
            if len(same := own[self.table["variable"][own] == row["variable"]]):
                if not UNSEEN != self.table["first"][same[0]] <= row["first"]:
                    self.table[same[0]] = row
                continue
            if (at := self._free) != _END:
                self._free = int(self._links["next"][at])
            else:
                if (at := self._used) == len(self.table):
                    self._have_rows(at + at // 2 + 64)
                self._used += 1
            self.table[at], self._links[at], self._heads[slot] = row, (self._heads[slot], row["variable"]), at

    def renumber(self, numbers: Ints) -> None:
        """Forgets the variables whose number is -1."""
        self._free = _renumber(self.table, self._links, self._heads, self._free, numbers)

    def _have_slots(self, count: int) -> None:
        if count > len(self._heads):
            self._heads = np.pad(self._heads, (0, max(count - len(self._heads), len(self._heads) // 4)))

    def _have_rows(self, count: int) -> None:
        table, links = np.zeros(count, MEMORY), np.zeros(count, _LINK)
        table.view(np.uint8)[: self.table.nbytes], links[: len(self._links)] = self.table.view(np.uint8), self._links
        self.table, self._links = table, links


@compiled
def place_in(time: int, cycle: int, bins: int) -> tuple[int, int, float]:
    """The two bins whose centres lie either side of a time, and the second one's share of it."""
    position = time % cycle * (bins / cycle)
    before = min(int(position), bins - 1)
    return before, (before + 1) % bins, position - before


@compiled
def scale_weights(row: Record, factor: float) -> None:
    row["weight"], row["total"], row["spread"] = factor * row["weight"], factor * row["total"], factor * row["spread"]
    row["moves"], row["positive"] = factor * row["moves"], factor * row["positive"]
    row["recent"], row["recent_weight"] = factor**RECENT * row["recent"], factor**RECENT * row["recent_weight"]
    for part in range(2):
        for place in range(DAY_BINS):
            row["day"][part, place] *= factor
        for place in range(WEEK_BINS):
            row["week"][part, place] *= factor


@compiled
def epoch(row: Record, fading: int) -> int:
    """The time at which a reading has a weight of 1. It moves in whole steps, so that few readings scale a row."""
    return int(row["newest"] // fading * fading)


@compiled
def remember(row: Record, time: int, value: float, kind: int, turn: float, fading: int, counted: bool) -> None:
    """An amount that is not `counted` adds to the reading before it, as thinning would have had it."""
    if row["first"] != UNSEEN and time < row["newest"] - FORGOTTEN * fading:
        return
    if row["first"] == UNSEEN or time > row["newest"] + FORGOTTEN * fading:
        scale_weights(row, 0.0)
        row["first"] = row["newest"] = time
        row["last"], row["reference"] = value, 0.0 if kind in (AMOUNT, COUNTER) else value
    previous, onward = row["last"], time > row["newest"]
    if onward:
        before = epoch(row, fading)
        row["newest"], row["last"] = time, value
        if epoch(row, fading) > before:
            scale_weights(row, np.exp((before - epoch(row, fading)) / fading))
    if kind == COUNTER:
        if not onward:
            return
        value = previous = max(value - previous, 0.0)
    row["first"], weight = min(row["first"], time), np.exp((time - epoch(row, fading)) / fading)
    count, known = weight if counted else 0.0, max(np.float64(row["weight"]), 1e-30)
    hour, next_hour, share = place_in(time, DAY, DAY_BINS)
    if turn:
        move, bearing = abs((value - previous + turn / 2) % turn - turn / 2), 2 * np.pi * value / turn
        row["week"][0, hour] += (1 - share) * weight * np.sin(bearing)
        row["week"][0, next_hour] += share * weight * np.sin(bearing)
        change, distance = np.cos(bearing), move
    else:
        mean, usual = row["total"] / known, row["spread"] / known
        reach = WILD * usual if usual and known >= SETTLED and kind not in (AMOUNT, COUNTER) else np.inf
        change = min(max(value - row["reference"], mean - reach), mean + reach)
        move, distance = min(abs(value - previous), reach), abs(change - mean)
        part, next_part, ahead = place_in(time, 7 * DAY, WEEK_BINS)
        for place, portion in ((part, 1 - ahead), (next_part, ahead)):
            row["week"][0, place] += portion * weight * change
            row["week"][1, place] += portion * count
    for place, portion in ((hour, 1 - share), (next_hour, share)):
        row["day"][0, place] += portion * weight * change
        row["day"][1, place] += portion * count
    row["moves"] += count * (move if onward else row["moves"] / known)
    row["weight"], row["total"] = row["weight"] + count, row["total"] + weight * change
    row["spread"], row["positive"] = row["spread"] + count * distance, row["positive"] + count * (value > 0)
    row["recent"] += weight**RECENT * change
    row["recent_weight"] += count**RECENT


@compiled
def recall(
    edges: Ints,
    cells: Records,
    since: Ints,
    table: Records,
    start: Ints,
    places: Ints,
    older: Records,
    begin: Ints,
    end: Ints,
    blank: Records,
    kind: Ints,
    turn: Floats,
    fading: int,
) -> tuple[Ints, Records]:
    """The memory of each window's variables, and where each window's starts. A reading at its `since` has weight 1.

    Window w has `cells` from `edges[w]`. Its rows so far are `table[places]` from `start[w]`, and have yet to take in
    `older[begin[w] : end[w]]`.
    """
    room = len(places) + np.minimum(end - begin, len(kind)).sum()
    rows, first, count = np.empty(room, blank.dtype), np.zeros(len(since) + 1, np.int64), 0
    shown, place = np.full(len(kind), -1), np.full(len(kind), -1)
    for w in range(len(since)):
        for i in range(edges[w], edges[w + 1] if start[w] < start[w + 1] or begin[w] < end[w] else 0):
            shown[cells[i].variable] = w
        for i in range(start[w], start[w + 1]):
            if shown[table[places[i]].variable] == w and table[places[i]].first != UNSEEN:
                rows[count], place[table[places[i]].variable] = table[places[i]], count
                count += 1
        for i in range(begin[w], end[w]):
            v = older[i].variable
            if shown[v] == w and kind[v] != STATIC:
                if place[v] < first[w]:
                    rows[count], place[v] = blank[0], count
                    rows[count].variable = v
                    count += 1
                remember(rows[place[v]], older[i].time, older[i].value, kind[v], turn[v], fading, True)
        for i in range(first[w], count):
            scale_weights(rows[i], np.exp(min((epoch(rows[i], fading) - since[w]) / fading, 1.0)))
        first[w + 1] = count
    return first, rows[:count]


@compiled
def _listed(links: Records, heads: Ints) -> tuple[Ints, Ints]:
    start, places = np.zeros(len(heads) + 1, np.int64), []
    for w in range(len(heads)):
        at = heads[w]
        while at != _END:
            places.append(at)
            at = links[at].next
        start[w + 1] = len(places)
    return start, np.array(places, np.int64)


@compiled
def _unlink(links: Records, heads: Ints, slot: int, before: int, at: int, free: int) -> int:
    """Returns the new first free row."""
    if before == _END:
        heads[slot] = links[at].next
    else:
        links[before].next = links[at].next
    links[at].next = free
    return at


@compiled
def _renumber(table: Records, links: Records, heads: Ints, free: int, numbers: Ints) -> int:
    for slot in range(len(heads)):
        before, at = _END, heads[slot]
        while at != _END:
            following = links[at].next
            links[at].variable = table[at].variable = numbers[table[at].variable]
            if table[at].variable < 0:
                free = _unlink(links, heads, slot, before, at, free)
            else:
                before = at
            at = following
    return free


@compiled
def _take(
    table: Records,
    links: Records,
    heads: Ints,
    free: int,
    used: int,
    leaving: Records,
    blank: Records,
    kind: Ints,
    turn: Floats,
    fading: int,
    period: int,
) -> tuple[int, int, int]:
    """Stops early if the table is full. Returns the records done, the first free row, and the table's used length."""
    for done in range(len(leaving)):
        left, before, at = leaving[done], _END, heads[leaving[done].slot]
        if left.action == CLOSE:  # one in an archive ends only what reaches back to it
            while at != _END:
                following = links[at].next
                if table[at].first <= left.time:
                    free = _unlink(links, heads, left.slot, before, at, free)
                else:
                    before = at
                at = following
            continue
        v = left.variable
        if kind[v] == STATIC:
            continue
        while at != _END and links[at].variable != v:
            at = links[at].next
        if at == _END:
            if free == _END and used == len(table):
                return done, free, used
            at, free, used = (used, free, used + 1) if free == _END else (free, links[free].next, used)
            table[at], links[at].next, heads[left.slot] = blank[0], heads[left.slot], at
            table[at].variable = links[at].variable = v
        counted = True
        if left.archived:
            number = left.time // period % 2**31
            counted, table[at].archived = number != table[at].archived, number
        if counted or kind[v] == AMOUNT:
            remember(table[at], left.time, left.value, kind[v], turn[v], fading, counted)
    return len(leaving), free, used
