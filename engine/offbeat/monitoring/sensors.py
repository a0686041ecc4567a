"""Finds stuck, silent and wild sensors, by each entity's own recent habits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Floats, Ints, Records
from offbeat.features.series import Series
from offbeat.windows.entities import Entities
from offbeat.windows.grid import Windows
from offbeat.windows.variables import ANGLE, LEVEL, STATIC, Variables
from offbeat_models.runtime.compiled import compiled

MIN_READINGS = 12  # to establish a habit, and to break one by repeating a value
LIVELY_SHARE = 0.8  # of readings that differ from the one before, in a sensor that could be called stuck
MIN_SILENT_GAPS = 8
SILENT_DEVIATIONS = 25  # of the gaps: random arrivals leave so long a gap about once in a billion
# A fault code repeats exactly, this many times a series' own range away from it. What rests at zero leaps further.
CODE_RANGES, CODE_RANGES_FROM_ZERO, READINGS_BEFORE_CODE = 20, 1000, 6
WHOLE_ENTITY = -1
FAULT = np.dtype(
    [("slot", np.int64), ("variable", np.int64), ("kind", "U6"), ("start", np.int64), ("value", np.float64)]
)


@dataclass(frozen=True)
class SensorChange:
    entity: str
    variable: str | None  # None when the whole entity is silent
    kind: str  # "stuck", "silent", "wild" or "bias"
    start: int
    end: int | None
    value: float = 0.0  # that a stuck or wild sensor is sending, or by which a biased one has moved
    for_good: bool = False  # it ends because the entity has, without ever coming back
    against: str | None = None  # what a biased one has moved away from


class Sensors:
    def __init__(self, entities: Entities, variables: Variables, shortest: int) -> None:
        """Nothing briefer than `shortest` is reported."""
        self._entities, self._variables, self._shortest = entities, variables, shortest
        # By slot, then variable: kind, start and, if stuck or wild, the value.
        self.open: dict[int, dict[int, tuple[str, int, float]]] = {}
        self.changes: list[SensorChange] = []

    def inspect(self, slots: Ints, series: Series, opens: Ints, closing: Flags, now: int) -> None:
        """Looks at windows at the end of a stride, in order within each entity. `opens` is when each stride did."""
        kind, last = self._variables.kind[series.variable], series.features["last"]
        at_limit = (last == self._variables.low[series.variable]) | (last == self._variables.high[series.variable])
        stuck = _stuck_since(series.start, series.time, series.value, self._shortest)
        stuck[~((kind == ANGLE) | ((kind == LEVEL) & ~at_limit))] = NEVER
        seen = series.time[series.start[1:] - 1]
        silent = series.features["age"] > _patience(series.start, series.time).clip(self._shortest)
        # A variable that began mid-window, like gusts in a squall, has no habit of always being there.
        lead_in = series.row[series.start[:-1]]
        silent &= (kind != STATIC) & (lead_in <= 3 * series.row[series.start[1:] - 1] / series.features["count"])
        wild, tamed, code = _fault_codes(series.start, series.time, series.value, opens[series.window])
        wild[(kind != LEVEL) | np.isfinite(self._variables.high - self._variables.low)[series.variable]] = NEVER

        edges = np.searchsorted(series.window, np.arange(len(slots) + 1))
        troubled = self.open.keys() | set(slots[series.window[silent | (stuck != NEVER) | (wild != NEVER)]].tolist())
        for window in np.flatnonzero(np.isin(slots, list(troubled))).tolist():
            slot, own = int(slots[window]), range(edges[window], edges[window + 1])
            places = {int(series.variable[place]): place for place in own}
            for variable, (fault, start, value) in list(self.open.get(slot, {}).items()):
                place = places.get(variable)
                if variable == WHOLE_ENTITY and series.newest[window] > start:
                    self._end(slot, variable, int(series.newest[window]))
                elif place is not None and fault == "wild" and wild[place] == start:
                    continue  # it is ended below, at the reading that ended it
                elif place is not None and (seen[place] > start if fault == "silent" else last[place] != value):
                    self._end(slot, variable, int(seen[place]))
            for variable, place in places.items():
                if wild[place] != NEVER:
                    self.begin(slot, variable, "wild", int(wild[place]), float(code[place]))
                    if tamed[place] != NEVER:
                        self._end(slot, variable, int(tamed[place]))
                elif silent[place]:
                    self.begin(slot, variable, "silent", int(seen[place]))
                elif stuck[place] != NEVER:
                    self.begin(slot, variable, "stuck", int(stuck[place]), float(last[place]))
            if closing[window]:
                for variable in list(self.open.get(slot, ())):
                    silence = max(now - int(self._entities.table["arrived"][slot]), 0) * (variable == WHOLE_ENTITY)
                    self._end(slot, variable, int(series.newest[window]) + silence, for_good=variable == WHOLE_ENTITY)

    def inspect_quiet(self, slots: Ints, windows: Windows, now: int) -> None:
        """Looks at entities from which nothing has arrived lately. `now` is arrival time."""
        rows = windows.row_starts()
        patience = _patience(rows.start, rows.cells["time"].copy()).clip(self._shortest)
        for place in np.flatnonzero(now - self._entities.table["arrived"][slots] > patience):
            self.begin(int(slots[place]), WHOLE_ENTITY, "silent", int(windows.origin[place]))

    def faults(self, slots: Iterable[int]) -> Records:
        """Returns these entities' open faults, as FAULT records."""
        rows = [(slot, variable, *fault) for slot in slots for variable, fault in self.open.get(slot, {}).items()]
        return np.array(rows, FAULT)

    def end_all_of(self, slots: Ints) -> None:
        for slot, variable, _, start, _ in self.faults(slots.tolist()).tolist():
            self._end(slot, variable, start, for_good=variable == WHOLE_ENTITY)

    def end_all_but(self, variables: Ints) -> None:
        kept = {WHOLE_ENTITY, *variables.tolist()}
        for slot, variable in [(slot, v) for slot, faults in self.open.items() for v in faults if v not in kept]:
            self._end(slot, variable, int(self._entities.table["clock"][slot]))

    def renumber(self, numbers: Ints) -> None:
        new = {WHOLE_ENTITY: WHOLE_ENTITY} | dict(enumerate(numbers.tolist()))
        self.open = {slot: {new[v]: fault for v, fault in faults.items()} for slot, faults in self.open.items()}

    def begin(self, slot: int, variable: int, kind: str, start: int, value: float = 0.0) -> None:
        if variable not in self.open.get(slot, ()):
            self.open.setdefault(slot, {})[variable] = kind, start, value
            self._report(slot, variable, kind, start, None, value)

    def _end(self, slot: int, variable: int, end: int, *, for_good: bool = False) -> None:
        kind, start, value = self.open[slot].pop(variable)
        if not self.open[slot]:
            del self.open[slot]
        self._report(slot, variable, kind, start, max(end, start), value, for_good)

    def _report(self, slot: int, variable: int, *rest: Any) -> None:
        name = None if variable == WHOLE_ENTITY else self._variables.names[variable]
        self.changes.append(SensorChange(self._entities.names[slot], name, *rest))


@compiled
def _patience(start: Ints, time: Ints) -> Floats:
    """For each run of times, the longest gap that is still in character. Infinite where there are too few."""
    patience = np.full(len(start) - 1, np.inf)
    for s in range(len(patience)):
        count = start[s + 1] - start[s] - 1
        if count >= MIN_READINGS - 1:
            mean, squares = (time[start[s + 1] - 1] - time[start[s]]) / count, 0.0
            for i in range(start[s] + 1, start[s + 1]):
                squares += (time[i] - time[i - 1] - mean) ** 2
            deviation = np.sqrt(squares / count) * (1 + 10 / count)  # few gaps tend to understate it
            patience[s] = max(MIN_SILENT_GAPS * mean, mean + SILENT_DEVIATIONS * deviation)
    return patience


@compiled
def _fault_codes(start: Ints, time: Ints, value: Floats, opens: Ints) -> tuple[Ints, Ints, Floats]:
    """Start, end and value of each series' last run of a fault code, from `opens` on. NEVER for none, or no end."""
    began, ended, codes = np.full(len(opens), NEVER), np.full(len(opens), NEVER), np.zeros(len(opens))
    for s in range(len(opens)):
        i, end = start[s], start[s + 1]
        low = high = value[i]
        while i < end:
            code, first = value[i], i
            i += 1
            if low <= code <= high:
                continue
            reach = max(high - low, abs(high) / 20) * (CODE_RANGES if low else CODE_RANGES_FROM_ZERO)
            if first - start[s] < READINGS_BEFORE_CODE or not 0 < reach < max(low - code, code - high):
                low, high = min(low, code), max(high, code)
                continue
            while i < end and value[i] == code:
                i += 1
            if i - first > 1 and time[i - 1] >= opens[s]:
                began[s], ended[s], codes[s] = time[first], time[i] if i < end else NEVER, code
    return began, ended, codes


@compiled
def _stuck_since(start: Ints, time: Ints, value: Floats, shortest: int) -> Ints:
    """When each series began repeating its last value, if it was lively until then; otherwise NEVER."""
    since = np.full(len(start) - 1, NEVER)
    for s in range(len(since)):
        first = last = start[s + 1] - 1
        while first > start[s] and value[first - 1] == value[last]:
            first -= 1
        earlier = first - start[s]
        lasting = min(earlier, last - first) >= MIN_READINGS and time[last] - time[first] >= shortest
        if lasting and (value[start[s] : first] != value[start[s] + 1 : first + 1]).sum() >= LIVELY_SHARE * earlier:
            since[s] = time[first]
    return since
