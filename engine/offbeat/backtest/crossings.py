"""What one entity's readings did, whatever any alert made of them: when a rule watched it, and when they crossed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import isnan
from typing import NamedTuple

from offbeat.alerts.rule import Rule
from offbeat.alerts.series import Series
from offbeat.alerts.watch import Close, End, Outlook, Readings, Terms
from offbeat.backtest.recorder import Inputs
from offbeat.base.arrays import NEVER

QUIET_SPANS = 6  # a first onset has no crossing in this many times `within` before it
Intervals = list[tuple[int, int]]  # in order and apart, each from its start to its end


class Onset(NamedTuple):
    time: int
    first: bool


@dataclass
class Course:
    """Times are those at which readings were taken, in order."""

    watched: Intervals = field(default_factory=list)
    crossings: list[int] = field(default_factory=list)
    onsets: list[Onset] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)  # by which the other readings stayed short of the threshold


def course_of(rule: Rule, inputs: Inputs, since: int, until: int) -> Course:
    """Watched time and onsets count only from `since` to `until`."""
    course = Course(watched=_clipped(_watched(rule, inputs, until), since, until))
    if rule.settings.silent_for:
        return course
    for stay in _stays(rule, inputs):
        crossed = NEVER
        for place, (taken, margin) in enumerate(sorted(stay.items())):
            if margin is None:
                continue
            if margin >= 0:
                course.margins.append(margin)
                continue
            course.crossings.append(taken)
            # Nothing could warn of a stay's very first reading.
            if place and taken >= since and taken > crossed + rule.settings.span:
                course.onsets.append(Onset(taken, first=taken > crossed + QUIET_SPANS * rule.settings.span))
            crossed = taken
    course.crossings.sort()
    return course


def merged(intervals: Iterable[tuple[int, int]]) -> Intervals:
    """Joins those that touch or overlap."""
    result: Intervals = []
    for start, end in sorted(intervals):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(result[-1][1], end)
        else:
            result.append((start, end))
    return result


def common(some: Intervals, others: Intervals) -> Intervals:
    """Returns the time that is in both."""
    result = []
    one = other = 0
    while one < len(some) and other < len(others):
        start = max(some[one][0], others[other][0])
        end = min(some[one][1], others[other][1])
        if start < end:
            result.append((start, end))
        if some[one][1] < others[other][1]:
            one += 1
        else:
            other += 1
    return result


def length(intervals: Intervals) -> int:
    return sum(end - start for start, end in intervals)


def _clipped(intervals: Iterable[tuple[int, int]], since: int, until: int) -> Intervals:
    return common(merged(intervals), [(since, until)])


def _watched(rule: Rule, inputs: Inputs, until: int) -> Iterator[tuple[int, int]]:
    """Gives the stretches of a stay in which the rule covered the entity.

    A rule on silence watches until the stay is closed or forgotten. For any other, a stay lasts only while its variable
    is in the window and something is heard of the entity, so that a file with no discharges adds no empty days.
    """
    silence = bool(rule.settings.silent_for)
    covered = True
    previous = None  # the time of the stay's last input
    read = NEVER
    for time, given in inputs:
        heard = isinstance(given, Readings | Outlook | Terms | Close) and time <= read + rule.lookback
        if previous is not None and covered and (silence or heard):
            yield previous, time
        if isinstance(given, Terms):
            covered = given.covered
        if isinstance(given, Readings):
            read = until if rule.static else time
        if isinstance(given, Close | End):
            previous = None
        elif previous is not None or isinstance(given, Readings):
            previous = time
    if silence and covered and previous is not None:
        yield previous, until


def _stays(rule: Rule, inputs: Inputs) -> Iterator[dict[int, float | None]]:
    """Gives each stay's readings as they finally stood: by time, how far each was short of the entity's threshold.

    That is None where the rule did not cover the entity, or had too few readings to judge.
    """
    series = Series()
    margins: dict[int, float | None] = {}
    terms = Terms()
    for _, given in inputs:
        if isinstance(given, Terms):
            terms = given
        elif isinstance(given, Close | End):
            yield margins
            series = Series()
            margins = {}
        elif isinstance(given, Readings):
            for reading in given.readings:
                if reading.value is not None:
                    margins.setdefault(min(reading.time, reading.arrival), None)
                for revision in series.put(reading, rule):
                    judged = terms.covered and not isnan(revision.level)
                    margins[revision.taken] = rule.side * (terms.threshold - revision.level) if judged else None
            series.trim(rule)
    yield margins
