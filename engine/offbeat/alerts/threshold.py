"""A watch for a rule on a threshold, such as "MAP below 65, or likely to be within 2 hours".

Each reading is judged as it comes, so neither order nor batching can hide a crossing. An alert that readings have
borne out ends only on a forecast, once the chance is low and the readings have stayed clear for the rule's hold.
"""

from math import isnan
from typing import NamedTuple

import msgspec
import numpy as np

from offbeat.alerts.series import Reading, Revision, Series
from offbeat.alerts.states import Event, State
from offbeat.alerts.watch import Alert, Outlook, Readings, Terms, Watch
from offbeat.base.arrays import FOREVER, NEVER
from offbeat.base.episodes import Reason

CLEAR_READINGS = 4  # in a row, to end an alert that a reading has borne out, unless they take over twice `within`
TELLING_READINGS = 8  # with fewer, nothing is known of how a series moves
KEPT_ENDED = 64


class Ended(NamedTuple):
    """An earlier alert's first and last crossings, and how far it was announced to go."""

    first: int
    last: int
    worse_at: float


class ThresholdWatch(Watch, kw_only=True):
    series: Series = msgspec.field(default_factory=Series)
    outlook: Outlook = Outlook(NEVER)  # the latest
    likely: int = NEVER  # the latest origin at which the forecast reached the rule's probability
    # When the open alert's first and last crossings were taken. A late crossing counts as last from when it came.
    first_crossed: int = FOREVER
    last_crossed: int = NEVER
    step: float = 0.0  # the change that counts as clearly worse, or as clearly recovered
    ended: tuple[Ended, ...] = ()

    @property
    def newest(self) -> float | None:
        """The newest reading, or a counter's newest rise."""
        amounts = self.series.amounts(max(len(self.series) - 1, 0), self.rule)
        return amounts[0] if amounts and not isnan(amounts[0]) else None

    def is_past(self, level: float) -> bool:
        return self.rule.side * (level - self.terms.threshold) > 0

    def adopt(self, alert: Alert | None) -> None:
        crossed = alert is not None and alert.state is State.CROSSED
        if alert and crossed and self.state is State.RECOVERING:
            alert = msgspec.structs.replace(alert, state=State.RECOVERING)
        if alert and crossed:
            self.first_crossed = min(self.first_crossed, alert.crossing_at or alert.start)
            self.last_crossed = max(self.last_crossed, alert.crossing_at or alert.start)
            self.step = self.step or self._clear_step(alert.worst or self.terms.threshold)
        else:
            self._forget_crossings()
        if alert and not crossed:
            self.likely = max(self.likely, alert.start)
        super().adopt(alert)

    def _read(self, given: Readings, now: int) -> None:
        moved = []
        for reading in given.readings:
            self._end_if_apart(reading)
            clock = self.series.clock
            count = len(self.series)
            revisions = self.series.put(reading, self.rule)
            if revisions or len(self.series) > count:
                self.heard = max(self.heard, reading.arrival)
            if given.judged:
                moved += revisions
                continue
            for revision in revisions:
                self._judge(revision, reading.arrival, late=revision.taken < clock)
            if self.alert and any(self._mends(revision) for revision in revisions):
                self._count_again("corrected", reading.arrival)
            if self.alert and self.historic:  # no forecast follows an archive that is older than the window
                self._end_if_settled(self.series.clock, reading.arrival)
        if moved:
            self._judge_latest(now, among={revision.taken for revision in moved})
        self.series.trim(self.rule)

    def _end_if_apart(self, reading: Reading) -> None:
        """A reading that is a whole look-back from the others, as an archive's next stay is, starts afresh."""
        clock = self.series.clock
        apart = abs(min(reading.time, reading.arrival) - clock) >= self.rule.lookback
        if apart and clock != NEVER and reading.value is not None and not self.rule.static:
            self._end("silent", clock, reading.arrival)
            self._start_afresh()

    def _judge(self, revision: Revision, now: int, *, late: bool = False) -> None:
        if not self.terms.covered:
            return
        if self.is_past(revision.level):
            if not self._was_announced(revision):
                self._cross(revision, now, late=late)
        elif self.state is State.CROSSED and revision.taken - self.last_crossed >= self.rule.hold:
            self._improve(revision.amount, now)

    def _improve(self, amount: float, now: int) -> None:
        """Takes a reading on the safe side, a whole hold after the last crossing."""
        side = self.rule.side
        threshold = self.terms.threshold
        if side * (threshold - amount) >= self.step:
            self._step(Event.RECOVERY, now)
        elif self.alert and side * ((self.alert.worse_at or 0) - threshold) > 2 * self.step:
            # It may only be hovering, but a deep fall is over, and must not hide the next one.
            self.alert = msgspec.structs.replace(self.alert, worse_at=_rounded(threshold + side * self.step))

    def _was_announced(self, revision: Revision) -> bool:
        """A fast feed's reading may be a repeat of one that the series had no room to keep."""
        return revision.taken <= self.series.dropped and any(
            alert.first <= revision.taken <= alert.last and self.rule.side * (revision.level - alert.worse_at) <= 0
            for alert in self.ended
        )

    def _cross(self, revision: Revision, now: int, *, late: bool) -> None:
        alert = self.alert
        side = self.rule.side
        if alert and alert.worse_at is not None and side * (revision.level - alert.worse_at) > 0:
            event = Event.WORSENING
        elif alert and revision.taken <= self.last_crossed:  # it fills in a stretch that has been announced
            event = None
        elif alert and alert.silenced_until is not None and now < alert.silenced_until:
            event = Event.SILENCED_CROSSING
        else:
            event = Event.CROSSING
        worst = revision.level
        if alert and alert.worst is not None and side * (alert.worst - worst) > 0:
            worst = alert.worst
        if event and (self.state, event) != (State.CROSSED, Event.CROSSING):
            step = self._clear_step(revision.level)
            fields = {} if alert else {"start": revision.taken, "probability": 1.0}
            fields |= {"value": revision.amount, "taken": revision.taken, "worst": worst}
            if event is not Event.WORSENING:
                fields["crossing_at"] = revision.taken
            if self._step(event, now, **fields, worse_at=_rounded(revision.level + side * step)):
                self.step = step
        if self.alert and self.alert.worst != worst:
            self.alert = msgspec.structs.replace(self.alert, worst=worst)
        # The readings that follow a late crossing are known already, and must not end its alert before anyone sees it.
        held_from = max(self.series.clock, self.outlook.origin) if late and event else revision.taken
        self.first_crossed = min(self.first_crossed, revision.taken)
        self.last_crossed = max(self.last_crossed, held_from)

    def _clear_step(self, level: float) -> float:
        """Returns how much further a reading must go, to be clearly worse.

        A tenth of the threshold suits a pressure or a rate. It is too much for a fever and too little for a frost, so
        it is kept in proportion to how far the series' ordinary readings range from the threshold.
        """
        if self.rule.settings.worse_by:
            return self.rule.settings.worse_by
        threshold = self.terms.threshold
        step = abs(threshold) / 10
        levels = np.array(self.series.levels)
        clear = levels[self.rule.side * (levels - threshold) <= 0]
        if len(clear) >= TELLING_READINGS:
            extent = np.ptp([*np.quantile(clear, [0.1, 0.9]), threshold])
            noise = np.median(np.abs(np.diff(clear)))
            most = max(extent / 2, 4 * noise)
            least = max(extent / 8, 4 * noise if abs(threshold) < 2 * noise else 0)  # a tenth of zero is no guide
            step = float(np.clip(step, least, most)) or step
        return step or abs(level - threshold)

    def _mends(self, revision: Revision) -> bool:
        """Whether a crossing has been retracted, or corrected to something milder."""
        return self.is_past(revision.before) and not self.rule.side * (revision.level - revision.before) >= 0

    def _count_again(self, reason: Reason, now: int) -> None:
        """Ends the open alert if none of its crossings is left. Otherwise, measures `worse` from those that are."""
        alert = self.alert
        if alert is None or alert.state is State.FORESEEN or self.first_crossed <= self.series.dropped:
            return
        side = self.rule.side
        levels = [self.series.levels[place] for place in self.series.since(self.first_crossed)]
        left = [side * level for level in levels if self.is_past(level)]
        if not left:
            self._end(reason, max(self.series.clock, self.last_crossed), now)
            return
        worst = side * max(left)
        worse_at = _rounded(worst + side * self.step)
        if alert.worse_at is not None and side * (alert.worse_at - worse_at) < 0:
            worse_at = alert.worse_at
        self.alert = msgspec.structs.replace(alert, worst=worst, worse_at=worse_at)

    def _judge_latest(self, now: int, among: set[int] | None = None) -> None:
        """Judges readings that came before the rule applied to them, if they would still hold an alert open."""
        series = self.series
        by_count = max(len(series) - CLEAR_READINGS, series.since(series.clock - 2 * self.rule.settings.span).start)
        for place in range(min(by_count, series.since(series.clock - self.rule.hold).start), len(series)):
            taken = series.taken[place]
            if (among is None or taken in among) and self.is_past(level := series.levels[place]):
                (amount,) = series.amounts(place, self.rule, place + 1)
                self._judge(Revision(taken, np.nan, level, amount), now)

    def _apply_terms(self, terms: Terms, now: int) -> None:
        changed = (terms.covered, terms.threshold) != (self.terms.covered, self.terms.threshold)
        if terms.covered and self.alert and self.alert.terms.threshold != terms.threshold:
            self.terms = terms
            self._count_again("rule_changed", now)
        super()._apply_terms(terms, now)
        if changed:
            self._judge_latest(now)

    def _foresee(self, outlook: Outlook, now: int) -> None:
        self.outlook = outlook = outlook._replace(origin=min(outlook.origin, now))
        newest = self.newest
        if newest is None or not self.terms.covered:
            return
        # Where a rule waits for more readings, a forecast that follows the first of them must wait too.
        waiting = self.alert is None and self.is_past(newest)
        if (outlook.chance or 0) >= self.rule.settings.probability and not waiting:
            self.likely = outlook.origin
            probability = round(outlook.chance or 0, 3)
            self._step(Event.LIKELY, now, start=outlook.origin, probability=probability)
        elif self.alert:
            self._end_if_settled(outlook.origin, now)

    def _end_if_settled(self, time: int, now: int) -> None:
        settings = self.rule.settings
        held = time - max(self.last_crossed, self.likely) < self.rule.hold
        if held or (self.outlook.chance or 0) >= settings.clears_at:
            return
        if self.state is State.FORESEEN:
            if self.outlook.chance is not None:  # otherwise its variable is silent, which is no comfort
                self._end("unlikely", time, now)
            return
        latest = self.series.amounts(max(len(self.series) - CLEAR_READINGS, 0), self.rule)
        if self.is_past(latest[-1]):
            return
        since = self.series.since(self.last_crossed + 1)
        in_a_row = len(since) >= CLEAR_READINGS and not any(map(self.is_past, latest))
        if in_a_row or time - self.last_crossed >= 2 * settings.span:
            self._end("recovered", time, now)

    def _close(self, time: int, now: int) -> None:
        """Any readings after a close are of the next stay."""
        if self.alert and min(self.alert.start, self.first_crossed) <= time:
            self._end("closed", time, now)
        if not self.series.taken or self.series.taken[0] > time:
            return
        if self.series.clock <= time:
            self._end("closed", time, now)
            self._start_afresh()
            self.heard = NEVER
        else:
            self.series.drop_until(time, self.rule)
            self._judge_latest(now)

    def _silent_at(self) -> int:
        """An archive's readings say nothing of the wall clock, and a static variable's last reading stands."""
        return FOREVER if self.heard == NEVER or self.historic or self.rule.static else self.heard + self.rule.lookback

    def _fall_silent(self, now: int) -> None:
        self._end("silent", self._silent_at(), now)
        self._start_afresh()
        self.heard = NEVER

    def _end(self, reason: Reason, time: int, now: int) -> None:
        if self.alert and self.alert.worse_at is not None and reason in ("recovered", "closed"):
            ended = Ended(self.first_crossed, self.last_crossed, self.alert.worse_at)
            self.ended = (*self.ended[1 - KEPT_ENDED :], ended)
        super()._end(reason, time, now)
        self._forget_crossings()
        self.likely = NEVER

    def _forget_crossings(self) -> None:
        self.first_crossed = FOREVER
        self.last_crossed = NEVER

    def _start_afresh(self) -> None:
        self.series = Series()
        self.outlook = Outlook(NEVER)
        self.ended = ()


def _rounded(level: float) -> float:
    """To the digits that a message shows."""
    return float(f"{level:.7g}")
