"""One entity's recent readings of a rule's variable, in the order in which they were taken.

A rule keeps its own, since the window leaves out readings that the clock rules doubt, and thins those of a fast feed.

No reading was taken later than it arrived, whatever its device's clock says. So readings are ordered by the earlier of
those two times, and one from a clock that has just been corrected still follows those from before.
"""

from array import array
from bisect import bisect_left, bisect_right
from math import nan
from typing import NamedTuple

import msgspec
import numpy as np

from offbeat.alerts.rule import Rule
from offbeat.base.arrays import NEVER
from offbeat.base.durations import SECOND
from offbeat.features.counters import rises

KEPT = 1024  # readings, besides those that make up one run
FAST = 60 * SECOND  # a clock that is further ahead than this gives some times again once it is corrected
BASELINE = 8  # totals before a counter's reading, among which a glitch can be told


class Reading(NamedTuple):
    time: int  # as its device stated it
    value: float | None  # None retracts it
    arrival: int


class Revision(NamedTuple):
    """A level that a reading has made or changed. NaN is no level."""

    taken: int
    before: float
    level: float
    amount: float  # the reading itself, or a counter's rise


class Series(msgspec.Struct, array_like=True):
    """Four columns. A reading's level is what a rule compares with its threshold.

    For a counter it is the rise. Where a rule asks for several readings in a row, it is the mildest of them.
    """

    taken: array = msgspec.field(default_factory=lambda: array("q"))  # type: ignore[type-arg]
    times: array = msgspec.field(default_factory=lambda: array("q"))  # type: ignore[type-arg]
    values: array = msgspec.field(default_factory=lambda: array("d"))  # type: ignore[type-arg]
    levels: array = msgspec.field(default_factory=lambda: array("d"))  # type: ignore[type-arg]
    ahead: int = 0  # the furthest that a reading has been dated past its arrival
    latest: int = NEVER  # the latest time that a reading has stated
    dropped: int = NEVER  # when the newest was taken, of the readings for which there was no room

    def __len__(self) -> int:
        return len(self.taken)

    @property
    def clock(self) -> int:
        """When its newest reading was taken."""
        return self.taken[-1] if self.taken else NEVER

    def put(self, reading: Reading, rule: Rule) -> list[Revision]:
        """Adds, corrects or retracts a reading. Returns the levels that changed, of which a repeat gives none."""
        place = self._find(reading)
        if reading.value is None:
            if place is None:
                return []
            gone = Revision(self.taken[place], self.levels[place], nan, nan)
            self._remove(slice(place, place + 1))
            return [gone, *self._revise(place, rule)]
        if place is None:
            taken = min(reading.time, reading.arrival)
            place = bisect_right(self.taken, taken)
            self.taken.insert(place, taken)
            self.times.insert(place, reading.time)
            self.values.insert(place, nan)
            self.levels.insert(place, nan)
            self.ahead = max(self.ahead, reading.time - taken)
            self.latest = max(self.latest, reading.time)
        self.values[place] = reading.value
        return self._revise(place, rule)

    def trim(self, rule: Rule) -> None:
        """Drops the readings that are older than the look-back, and those for which there is no room."""
        # A static variable's last reading stands, and a counter's next rise needs the last total.
        expired = min(bisect_right(self.taken, self.clock - rule.lookback), len(self) - 1)
        crowded = len(self) - KEPT - rule.settings.readings
        if crowded > max(expired, 0):
            self.dropped = max(self.dropped, self.taken[crowded - 1])
        self._remove(slice(max(expired, crowded, 0)))

    def drop_until(self, time: int, rule: Rule) -> None:
        self._remove(slice(bisect_right(self.taken, time)))
        self._revise(0, rule)

    def since(self, time: int) -> range:
        """Returns the places of the readings that were taken at or after a time."""
        return range(bisect_left(self.taken, time), len(self))

    def amounts(self, start: int, rule: Rule, stop: int | None = None) -> list[float]:
        """Returns the readings in these places, or for a counter their rises."""
        if not rule.counter:
            return self.values[start:stop].tolist()
        first = max(start - BASELINE, 0)
        until = None if stop is None else stop + 1  # the next total may show that one was a glitch
        times = np.array(self.times[first:until], np.int64)
        elapsed = np.abs(np.diff(times, prepend=times[:1])).clip(1).cumsum()
        risen = rises(elapsed, np.array(self.values[first:until], np.float64), rule.max_rate)
        return list(risen[start - first : None if stop is None else stop - first].tolist())

    def _find(self, reading: Reading) -> int | None:
        """Returns the place of the reading that this one repeats, corrects or retracts."""
        if reading.time > self.latest:
            return None
        place = bisect_right(self.taken, reading.time)
        while place and self.taken[place - 1] >= reading.time - self.ahead:
            place -= 1
            if self.times[place] != reading.time:
                continue
            early = reading.time - self.taken[place]
            on_time_now = early > FAST and abs(reading.arrival - reading.time) < early // 2
            if reading.value is None or not on_time_now:
                return place
        return None

    def _revise(self, place: int, rule: Rule) -> list[Revision]:
        """Works out again the levels that rest on the reading in a place. Returns those that changed."""
        run = rule.settings.readings
        reach = 2 * rule.counter  # a total bears on the rises either side of it
        start = max(place - reach, 0)
        stop = min(place + run + reach, len(self))
        first = max(start - run + 1, 0)
        amounts = self.amounts(first, rule, stop)
        revisions = []
        for at in range(start, stop):
            level = amount = amounts[at - first]
            if run > 1:
                level = _mildest(amounts[max(at - first - run + 1, 0) : at - first + 1], run, rule.side)
            before = self.levels[at]
            if level != before and (level == level or before == before):
                self.levels[at] = level
                revisions.append(Revision(self.taken[at], before, level, amount))
        return revisions

    def _remove(self, places: slice) -> None:
        for column in (self.taken, self.times, self.values, self.levels):
            del column[places]


def _mildest(amounts: list[float], needed: int, side: int) -> float:
    if len(amounts) < needed or any(amount != amount for amount in amounts):
        return nan
    return min(amounts) if side > 0 else max(amounts)
