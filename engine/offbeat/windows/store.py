"""Every entity's window, updated in place.

All cells live in one arena. A slot (one entity) owns a stretch of it, sorted by time and variable, with room to
grow at the end. What a slot holds depends only on the changes written to it, in their order.

Cells leave one advance of the clock late, so that retracting a wrong time brings back what it pushed out. They
then go to the long memory, a whole thinning period at a time.
"""

from weakref import WeakSet

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Ints, Record, Records, offsets, ranges, with_room
from offbeat.windows.frozen import FrozenCells
from offbeat.windows.grid import CELL, Windows
from offbeat.windows.memory import LEAVING, MemoryStore
from offbeat.windows.summary import BLANK, recall
from offbeat.windows.thinning import is_summed, remove_cell, thin, thinning_period
from offbeat.windows.variables import AMOUNT, STATIC, Variables
from offbeat_connectors.readings import CLOSE, RETRACT, SET
from offbeat_models.runtime.compiled import compiled

# A CLOSE drops the cells up to its time. `before` and `clock` are the entity's clock before and after the change.
# One that is `past` is too old for the window: it is for training and, if it is `remembered`, for the long memory.
# `arrival` is when its row first arrived, or NEVER if no row made it.
CHANGE = np.dtype(
    [
        ("time", np.int64),
        ("value", np.float64),
        ("before", np.int64),
        ("clock", np.int64),
        ("arrival", np.int64),
        ("slot", np.int32),
        ("variable", np.int32),
        ("action", np.uint8),
        ("past", np.bool_),
        ("remembered", np.bool_),
        ("source", np.int32),
        ("record", np.int64),
    ]
)
_STRETCH = np.dtype([("start", np.int64), ("stop", np.int64), ("limit", np.int64)])


def as_changes(cells: Records, slots: Ints | int, clock: Ints | int = NEVER) -> Records:
    """That set these cells, and move no clock. With no clock, every cell stays."""
    changes = np.zeros(len(cells), CHANGE)
    changes["slot"], changes["action"], changes["clock"], changes["before"] = slots, SET, clock, clock
    changes["source"] = changes["record"] = -1
    changes["arrival"] = NEVER
    for column in ("time", "variable", "value"):
        changes[column] = cells[column]
    return changes


class WindowStore:
    def __init__(self, lookback: int, variables: Variables, most: int, remembered: int, beyond: int = 0) -> None:
        """No window grows past `most` cells. They are kept for `beyond` longer than the look-back."""
        self._lookback, self._period, self._most = lookback + beyond, thinning_period(lookback), most
        self._variables = variables
        self._arena: Records = np.empty(0, CELL)
        self._stretches: Records = np.zeros(0, _STRETCH)
        self._used = 0
        self.memory = MemoryStore(remembered, lookback, variables)
        self._leaving: Records = np.empty(4096, LEAVING)
        self._frozen = WeakSet[FrozenCells]()

    def __len__(self) -> int:
        """The number of cells held."""
        return int((self._stretches["stop"] - self._stretches["start"]).sum())

    @property
    def nbytes(self) -> int:
        return self._arena.nbytes + self._stretches.nbytes + self.memory.nbytes

    def write(self, changes: Records) -> tuple[int, Records]:
        """Applies CHANGE records in order. Returns how many readings were thinned, and those that found no room."""
        if len(changes):
            self._stretches = with_room(self._stretches, changes["slot"].max() + 1)
        for frozen in self._frozen:
            frozen.keep(changes["slot"].astype(np.int64))
        rules = self._variables.kind, self._lookback, self._period, self._most
        refused, done, thinned = np.zeros(len(changes), bool), 0, 0
        while True:
            more, self._used, dropped, left = _write(
                self._arena, self._stretches, self._used, changes[done:], refused[done:], self._leaving, *rules
            )
            self.memory.take(self._leaving[:left])
            done, thinned = done + more, thinned + dropped
            if done == len(changes):
                return thinned, changes.compress(refused)
            start, stop, _ = self._stretches[changes["slot"][done]].item()
            if left + stop - start + 2 > len(self._leaving):
                self._leaving = with_room(self._leaving, 2 * (stop - start + 2))
            else:
                self._compact()

    def reserve(self, sizes: Ints) -> None:
        """Gives the slots of an empty store room for that many cells each, so that loading moves none."""
        edges = offsets(_capacity(sizes))
        self._stretches, self._used = np.zeros(len(sizes), _STRETCH), int(edges[-1])
        self._stretches["start"] = self._stretches["stop"] = edges[:-1]
        self._stretches["limit"] = edges[1:]
        self._arena = np.empty(self._used + self._used // 3, CELL)

    def variables_in_use(self) -> Ints:
        return np.flatnonzero(np.bincount(self._arena["variable"][self._live()]))

    def renumber(self, numbers: Ints) -> None:
        """`numbers` must keep the variables' order, and have one for each in use."""
        for frozen in self._frozen:
            frozen.cells()
        live = self._live()
        self._arena["variable"][live] = numbers[self._arena["variable"][live]]
        self.memory.renumber(numbers)

    def clear(self, slots: Ints) -> None:
        self._stretches[slots[slots < len(self._stretches)]] = 0

    def sizes(self, slots: Ints) -> Ints:
        self._stretches = with_room(self._stretches, slots.max(initial=-1) + 1)
        sizes: Ints = self._stretches["stop"][slots] - self._stretches["start"][slots]
        return sizes

    def newest(self, slot: int) -> int:
        """The time of a slot's last cell, or NEVER."""
        start, stop, _ = self._stretches[slot].item()
        return int(self._arena["time"][stop - 1]) if stop > start else NEVER

    def cut(self, slots: Ints, origins: Ints) -> Windows:
        """A copy of each slot's window as seen from an origin at or after its clock."""
        cells, since = np.empty(self.sizes(slots).sum(), CELL), origins - self._lookback
        start, older = _cut(self._arena, self._stretches, slots, since, self._variables.kind, cells)
        if not self.memory.fading:
            return Windows(origins, start, cells[: start[-1]])
        stored = self.memory.summaries, *self.memory.series_of(slots)
        waiting = self._arena, self._stretches["start"][slots], older
        rules = self.memory.rules(), self.memory.fading
        memory_start, memory = recall(start, cells, since, *stored, *waiting, BLANK, *rules)
        return Windows(origins, start, cells[: start[-1]], memory, memory_start)

    def stretches(self, slots: Ints) -> tuple[Records, Ints, Ints]:
        """The arena itself, to be read at once, and where each slot's cells begin and end in it. Slot -1 has none."""
        sizes = self.sizes(slots.clip(0)) * (slots >= 0)
        begin = self._stretches["start"][slots.clip(0)]
        return self._arena, begin, begin + sizes

    def cells_of(self, slot: int) -> Records:
        """A copy of all that it holds."""
        arena, begin, end = self.stretches(np.array([slot]))
        return arena[begin[0] : end[0]].copy()

    def freeze(self, slots: Ints) -> FrozenCells:
        """Copies nothing yet."""
        sizes = self.sizes(slots)
        self._frozen.add(frozen := FrozenCells(self._arena, slots, self._stretches["start"][slots], sizes))
        return frozen

    def _live(self) -> Ints:
        return ranges(self._stretches["start"], self._stretches["stop"] - self._stretches["start"])

    def _compact(self) -> None:
        """Repacks into a new arena, with enough spare for the largest window to move once."""
        sizes = self._stretches["stop"] - self._stretches["start"]
        self._used = int(_capacity(sizes)[sizes > 0].sum())
        arena = np.empty(self._used + self._used // 3 + 2 * int(sizes.max()) + 4096, CELL)
        _repack(self._arena, arena, self._stretches)
        self._arena = arena


@compiled
def _capacity(size: Ints) -> Ints:
    return size + size // 4 + 8


@compiled
def _superseded(arena: Records, at: int, stop: int, variable: int, until: int) -> bool:
    """Whether the variable has a cell from `at` on, dated up to `until`."""
    while at < stop and arena[at].time <= until:
        if arena[at].variable == variable:
            return True
        at += 1
    return False


@compiled
def _cut(arena: Records, stretches: Records, slots: Ints, since: Ints, kind: Ints, cells: Records) -> tuple[Ints, Ints]:
    """Where each window starts in `cells`, and where in the arena the cells that are too old for it end."""
    start, older, size = np.zeros(len(slots) + 1, np.int64), np.empty(len(slots), np.int64), 0
    for w in range(len(slots)):
        at, stop = stretches[slots[w]].start, stretches[slots[w]].stop
        while at < stop and arena[at].time <= since[w]:
            if kind[arena[at].variable] == STATIC and not _superseded(
                arena, at + 1, stop, arena[at].variable, since[w]
            ):
                cells[size] = arena[at]
                size += 1
            at += 1
        for i in range(np.uint64(stop - at)):
            cells[np.uint64(size) + i] = arena[np.uint64(at) + i]
        start[w + 1] = size = size + stop - at
        older[w] = at
    return start, older


@compiled
def _move(source: Records, target: Records, stretch: Records, to: int) -> int:
    size = stretch["stop"] - stretch["start"]
    for i in range(size):
        target[to + i] = source[stretch["start"] + i]
    stretch["start"], stretch["stop"], stretch["limit"] = to, to + size, to + _capacity(size)
    return int(stretch["limit"])


@compiled
def _repack(source: Records, target: Records, stretches: Records) -> None:
    used = 0
    for stretch in stretches:
        if stretch.stop > stretch.start:
            used = _move(source, target, stretch, used)
        else:
            stretch.start = stretch.stop = stretch.limit = 0


@compiled
def _withdraw(arena: Records, stretch: Records, time: int, variable: int) -> bool:
    for at in range(stretch["stop"] - 1, stretch["start"] - 1, -1):
        if arena[at].time == time and arena[at].variable == variable:
            remove_cell(arena, stretch, at)
            return True
    return False


@compiled
def _note(left: Record, slot: int, time: int, variable: int, value: float, action: int) -> None:
    left["slot"] = slot
    left["time"] = time
    left["variable"] = variable
    left["value"] = np.nan if action == RETRACT else value
    left["action"] = action


@compiled
def _has_period(arena: Records, stretch: Records, time: int, variable: int, period: int) -> bool:
    """Whether the variable still has a cell in the thinning period of an old time."""
    opens = time // period * period
    for at in range(stretch["start"], stretch["stop"]):
        if arena[at].time >= opens + period:
            break
        if arena[at].time >= opens and arena[at].variable == variable:
            return True
    return False


@compiled
def _whole_periods(arena: Records, stretch: Records, cutoff: int, period: int) -> int:
    """Returns a cutoff, moved back if it would part the cells of one thinning period."""
    at = stretch["start"]
    while at < stretch["stop"] and arena[at].time <= cutoff:
        at += 1
    if stretch["start"] < at < stretch["stop"]:
        return int(min(cutoff, arena[at].time // period * period - 1))
    return cutoff


@compiled
def _expire(arena: Records, stretch: Records, cutoff: int, kind: Ints, keep_statics: bool) -> None:
    end = stretch["start"]
    while end < stretch["stop"] and arena[end].time <= cutoff:
        end += 1
    start = end
    for i in range(end - 1, stretch["start"] - 1, -1):
        survives = keep_statics and kind[arena[i].variable] == STATIC
        for later in range(start, end):
            survives = survives and arena[later].variable != arena[i].variable
        if survives:
            start -= 1
            arena[start] = arena[i]
    stretch["start"] = start


@compiled
def _write(
    arena: Records,
    stretches: Records,
    used: int,
    changes: Records,
    refused: Flags,
    leaving: Records,
    kind: Ints,
    lookback: int,
    period: int,
    most: int,
) -> tuple[int, int, int, int]:
    """Stops early if the arena or `leaving` is full.

    Returns the changes done, the arena's used length, the cells thinned, and the length of `leaving`.
    """
    thinned = left = 0
    for done in range(len(changes)):
        change = changes[done]
        stretch = stretches[change.slot]
        if left + stretch.stop - stretch.start + 2 > len(leaving):
            return done, used, thinned, left
        if change.past and change.action == SET and not change.remembered:
            continue
        # An old reading whose thinning period has yet to leave is applied here, where a repeat can be told.
        archived = change.past and not _has_period(arena, stretch, change.time, change.variable, period)
        if change.action == CLOSE or archived:
            if not change.past:
                _expire(arena, stretch, change.time, kind, False)
            _note(leaving[left], change.slot, change.time, change.variable, change.value, change.action)
            left += 1
            continue
        if stretch.stop == stretch.limit:
            if used + _capacity(stretch.stop - stretch.start) > len(arena):
                return done, used, thinned, left
            used = _move(arena, arena, stretch, used)
        at = stretch.stop  # most readings belong at the end
        while at > stretch.start and (arena[at - 1].time, arena[at - 1].variable) >= (change.time, change.variable):
            at -= 1
        present = at < stretch.stop and arena[at].time == change.time and arena[at].variable == change.variable
        if kind[change.variable] == AMOUNT and is_summed(arena, stretch, at, change.time, change.variable, period):
            thinned += change.action == SET
        elif change.action == RETRACT and present:
            remove_cell(arena, stretch, at)
        elif change.action == SET:
            old = change.time <= change.clock - lookback and not change.past  # only a static variable's can be
            if old and not present and _superseded(arena, at, stretch.stop, change.variable, change.clock):
                continue
            if not present:
                for i in range(stretch.stop, at, -1):
                    arena[i] = arena[i - 1]
                stretch.stop += 1
            arena[at].time, arena[at].variable, arena[at].value = change.time, change.variable, change.value
            dropped = thin(arena, stretch, at, period, kind[change.variable] == AMOUNT)
            thinned += dropped
            crowded = old or stretch.stop - stretch.start > most
            if crowded or change.clock != change.before:
                cutoff = (change.clock if crowded else min(change.before, change.clock)) - lookback
                if not crowded:
                    cutoff = _whole_periods(arena, stretch, cutoff, period)
                for i in range(stretch.start, stretch.stop):
                    if arena[i].time > cutoff:
                        break
                    _note(leaving[left], change.slot, arena[i].time, arena[i].variable, arena[i].value, SET)
                    left += 1
                _expire(arena, stretch, cutoff, kind, True)
            if stretch.stop - stretch.start > most and not (present or dropped):
                refused[done] = _withdraw(arena, stretch, change.time, change.variable)
    return len(changes), used, thinned, left
