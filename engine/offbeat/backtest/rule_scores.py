"""How each alert rule did in a backtest, from its alerts and the readings, beside plain thresholds."""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from offbeat.alerts.rule import Rule
from offbeat.backtest.crossings import QUIET_SPANS, Course, common, course_of, length, merged
from offbeat.backtest.recorder import Recording
from offbeat.backtest.replay import Raised, moved, replay, without_forecasts
from offbeat.base.arrays import FOREVER
from offbeat.base.durations import DAY, HOUR, SECOND
from offbeat.settings import Settings

Figures = dict[str, Any]

PROBABILITIES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
CALLING = ("opened", "crossed", "worse", "reminder")  # the notices that call for someone's attention
# An alert earns credit for an onset only this many times `within` after it opened, or one that is always open would
# earn it all. It is more than once, since a crossing shows only at the next reading.
CREDITED_SPANS = 2
# A plain threshold is tried at these quantiles of the readings' margins: first at every so many, and then between.
_QUANTILES = np.linspace(0, 1, 129) ** 2
_COARSE = 16


@dataclass
class _Tally:
    """Of one way of alerting, over all entities. Times are in microseconds."""

    alerts: list[Raised] = field(default_factory=list)
    notices: Counter[str] = field(default_factory=Counter)
    false_alerts: int = 0
    leads: list[int] = field(default_factory=list)  # of the onsets that were warned of
    first_leads: list[int] = field(default_factory=list)  # and of the first onsets among them
    open: int = 0
    open_before_crossings: int = 0


class RuleScores:
    """One rule's `alerts`, and with `figures`, its part of summary.json."""

    def __init__(self, name: str, settings: Settings, recording: Recording) -> None:
        self._settings = settings
        self._recording = recording
        self._rule = rule = Rule(name, settings)
        self._courses: dict[str, Course] = {}
        margins = [np.zeros(1)]
        for entity, inputs in recording.entities(name):
            self._courses[entity] = course = course_of(rule, inputs, recording.since, recording.until)
            margins.append(np.array(course.margins))
            course.margins.clear()
        self._distances = np.quantile(np.concatenate(margins), _QUANTILES, method="lower").tolist()
        courses = self._courses.values()
        self._watched = sum(length(course.watched) for course in courses)
        self._before_crossings = sum(length(self._time_before_crossings(course)) for course in courses)
        self._onsets = sum(len(course.onsets) for course in courses)
        self._first_onsets = sum(onset.first for course in courses for onset in course.onsets)
        self._plain: dict[float, Figures] = {}
        self._tally = self._replayed(rule)
        self.alerts = self._tally.alerts

    @property
    def watched_any(self) -> bool:
        return bool(self._courses)

    def figures(self) -> Figures:
        settings = self._rule.settings
        found: Figures = {"entity_days": self._watched / DAY, "rule": self._figures(self._tally)}
        if settings.silent_for:
            return found
        probabilities = []
        for probability in sorted({*PROBABILITIES, settings.probability}):
            row = found["rule"] if probability == settings.probability else self._at_probability(probability)
            probabilities.append({"probability": probability, **row, **self._rivals(row)})
        return found | {
            "onsets": self._onsets,
            "first_onsets": self._first_onsets,
            "quiet_hours": QUIET_SPANS * settings.span / HOUR,
            "credited_hours": CREDITED_SPANS * settings.span / HOUR,
            "threshold": self.plain_threshold(0.0),
            **self._rivals(found["rule"]),
            "probabilities": probabilities,
        }

    def plain_threshold(self, moved_by: float) -> Figures:
        """Returns the figures with no forecast, and with each entity's threshold crossed so much sooner."""
        if moved_by not in self._plain:
            level = {"at": moved(self._rule, self._rule.settings.threshold, moved_by), "moved_by": moved_by}
            self._plain[moved_by] = level | self._figures(self._replayed(self._rule, moved_by))
        return self._plain[moved_by]

    def _at_probability(self, probability: float) -> Figures:
        settings = self._rule.settings
        changes = {"probability": probability, "clear": settings.clear and min(settings.clear, probability)}
        return self._figures(self._replayed(Rule(self._rule.name, self._settings, settings.model_copy(update=changes))))

    def _rivals(self, figures: Figures) -> Figures:
        """A forecast joins alerts as well as opening them, so a match on alerts alone can flatter it."""
        return {
            "matched_threshold": self._matched("alerts", figures["alerts"]),
            "matched_by_notices": self._matched("notices", figures["notices"]),
        }

    def _matched(self, count: str, wanted: int) -> Figures:
        """Moves the plain threshold away from the rule's, until it first gives about so many alerts or notices.

        Further on they grow fewer again, as alerts stay open. If it never gives as many, this is where it gives most.
        """

        def at(place: int) -> Figures:
            return self.plain_threshold(self._distances[place])

        coarse = range(0, len(self._distances), _COARSE)
        enough = next((place for place in coarse if at(place)[count] >= wanted), None)
        if enough is None:
            return max(map(at, coarse), key=lambda figures: figures[count])
        between = range(max(enough - _COARSE, 0), enough)
        enough = between.start + bisect_left(between, True, key=lambda place: at(place)[count] >= wanted)
        return min(at(enough), at(max(enough - 1, 0)), key=lambda figures: abs(figures[count] - wanted))

    def _replayed(self, rule: Rule, moved_by: float | None = None) -> _Tally:
        """With `moved_by`, it is replayed as a plain threshold."""
        tally = _Tally()
        since = self._recording.since
        for entity, recorded in self._recording.entities(rule.name):
            inputs = recorded if moved_by is None else without_forecasts(rule, recorded, moved_by)
            alerts = replay(rule, entity, inputs, self._recording.until)
            self._count([alert for alert in alerts if alert.end is None or alert.end >= since], entity, tally)
        return tally

    def _count(self, alerts: list[Raised], entity: str, tally: _Tally) -> None:
        course = self._courses[entity]
        span = self._rule.settings.span
        starts = [start for start, _ in course.watched]
        tally.alerts += alerts
        for alert in alerts:
            for time, notice in alert.notices:
                stretch = bisect_right(starts, time) - 1
                watched = stretch >= 0 and time <= course.watched[stretch][1]
                if time >= self._recording.since and (watched or notice != "reminder"):
                    tally.notices[notice] += 1
            end = FOREVER if alert.end is None else alert.end
            following = bisect_left(course.crossings, alert.start)
            crossing = course.crossings[following] if following < len(course.crossings) else None
            # What follows a close is another stay.
            if crossing is None or crossing - end > (0 if alert.reason == "closed" else span):
                tally.false_alerts += 1
            elif crossing <= end and 0 < crossing - alert.opened_at <= CREDITED_SPANS * span:
                _credit(course, crossing, crossing - alert.opened_at, tally)
        opened = merged((alert.start, FOREVER if alert.end is None else alert.end) for alert in alerts)
        tally.open += length(common(opened, course.watched))
        tally.open_before_crossings += length(common(opened, self._time_before_crossings(course)))

    def _time_before_crossings(self, course: Course) -> list[tuple[int, int]]:
        span = self._rule.settings.span
        return common(merged((time - span, time) for time in course.crossings), course.watched)

    def _figures(self, tally: _Tally) -> Figures:
        days = self._watched / DAY
        notices = sum(tally.notices[notice] for notice in CALLING)
        burden = {
            "alerts": len(tally.alerts),
            "alerts_per_entity_day": _ratio(len(tally.alerts), days),
            "notices": notices,
            "notices_per_entity_day": _ratio(notices, days),
            "by_notice": dict(sorted(tally.notices.items())),
            "share_open": _ratio(tally.open, self._watched),
        }
        if self._rule.settings.silent_for:
            return burden
        return burden | {
            "false_alerts": tally.false_alerts,
            "false_alerts_per_entity_day": _ratio(tally.false_alerts, days),
            "warned": len(tally.leads),
            "onsets_warned": _ratio(len(tally.leads), self._onsets),
            "median_lead_minutes": _median_minutes(tally.leads),
            "first_warned": len(tally.first_leads),
            "first_onsets_warned": _ratio(len(tally.first_leads), self._first_onsets),
            "first_median_lead_minutes": _median_minutes(tally.first_leads),
            "precision": _ratio(tally.open_before_crossings, tally.open),
            "recall": _ratio(tally.open_before_crossings, self._before_crossings),
        }


def _credit(course: Course, crossing: int, lead: int, tally: _Tally) -> None:
    """Counts an alert's first crossing as warned of, if it is an onset. No later crossing is to its credit."""
    place = bisect_left(course.onsets, crossing, key=lambda onset: onset.time)
    if place < len(course.onsets) and course.onsets[place].time == crossing:
        tally.leads.append(lead)
        if course.onsets[place].first:
            tally.first_leads.append(lead)


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _median_minutes(leads: list[int]) -> float | None:
    return median(leads) / (60 * SECOND) if leads else None
