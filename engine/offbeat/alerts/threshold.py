"""A watch for a rule on a threshold, such as "MAP below 65, or likely to be within 2 hours".

Each reading is judged as it comes, so neither order nor batching can hide a crossing. An alert that readings have
borne out ends only on a forecast, once the chance is low and the readings have stayed clear for the rule's hold.
"""

from math import isnan
from typing import NamedTuple

import msgspec
import numpy as np

from offbeat.alerts.series import Reading, Revision, Series
from offbeat.alerts.states import TRANSITIONS, Event, State
from offbeat.alerts.watch import Alert, Outlook, Readings, Terms, Watch
from offbeat.base.arrays import FOREVER, NEVER
from offbeat.base.episodes import Reason

CLEAR_READINGS = 4  # in a row, to end an alert that a reading has borne out, unless they take over twice `within`
TELLING_READINGS = 4  # with fewer, nothing is known of how a series moves
RANGE_STEPS = 40  # in a declared range, at least: 0.05 of a pH, 2.5 points of saturation, or 0.8 degrees of fever
KEPT_ENDED = 64


class Ended(NamedTuple):
    """An earlier alert's first and last crossings, and how far it was announced to go."""

    first: int
    last: int
    worse_at: float


class ThresholdWatch(Watch, kw_only=True):
    series: Series = msgspec.field(default_factory=Series)
    stragglers: Series | None = None  # the latest run of readings that are older than all that `series` has room for
    outlook: Outlook = Outlook(NEVER)  # the latest
    likely: int = NEVER  # the latest origin at which the forecast reached the rule's probability
    first_crossed: int = FOREVER  # when the open alert's first crossing was taken
    last_crossed: int = NEVER  # and its last
    held_from: int = NEVER  # the same, but a late crossing counts from when it came, so that someone sees it
    announced: float | None = None  # the level that the open alert last announced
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
            self.held_from = max(self.held_from, self.last_crossed)
            self.announced = alert.worst if self.announced is None else self.announced
            self.step = self.step or self._clear_step(alert.worst or self.terms.threshold)
        else:
            self._forget_crossings()
        if alert and not crossed:
            self.likely = max(self.likely, alert.start)
        super().adopt(alert)

    def _read(self, given: Readings, now: int) -> None:
        moved = []
        # In a backlog, a crossing that newer readings have long overtaken is late, though it is judged before them.
        newest = NEVER if self.historic else max(min(reading.time, reading.arrival) for reading in given.readings)
        for reading in given.readings:
            self._end_if_apart(reading)
            revisions = self._put(reading)
            if given.judged:
                moved += revisions
                continue
            for revision in revisions:
                self._judge(revision, reading.arrival, max(newest, self.series.clock))
            if self.alert and any(self._mends(revision) for revision in revisions):
                self._count_again("corrected", reading.arrival)
            if self.alert and self.alert.worst is not None and revisions:
                self._follow_improvement(reading.arrival)
            if self.alert and self.historic:  # no forecast follows an archive that is older than the window
                self._end_if_settled(self.series.clock, reading.arrival)
        if moved:
            self._judge_latest(now, among={revision.taken for revision in moved})
        self.series.trim(self.rule)
        if self.stragglers:
            self.stragglers.trim(self.rule)

    def _put(self, reading: Reading) -> list[Revision]:
        series = self.series
        if reading.time <= series.dropped:  # so its neighbours are not among those that are kept
            if not self.stragglers or abs(reading.time - self.stragglers.clock) > self.rule.hold:
                self.stragglers = Series()
            series = self.stragglers
        count = len(series)
        revisions = series.put(reading, self.rule)
        if revisions or len(series) > count:
            self.heard = max(self.heard, reading.arrival)
        return revisions

    def _end_if_apart(self, reading: Reading) -> None:
        """A reading that is a whole look-back from the others, as an archive's next stay is, starts afresh."""
        clock = self.series.clock
        apart = abs(min(reading.time, reading.arrival) - clock) >= self.rule.lookback
        if apart and clock != NEVER and reading.value is not None and not self.rule.static:
            self._end("silent", clock, reading.arrival)
            self._start_afresh()

    def _judge(self, revision: Revision, now: int, clock: int) -> None:
        """`clock` is when the newest reading that has arrived was taken."""
        if self.terms.covered and self.is_past(revision.level) and not self._was_announced(revision):
            self._cross(revision, now, clock)

    def _follow_improvement(self, now: int) -> None:
        """Notes a clear recovery, and measures `worse` from the latest readings once a deep fall is over."""
        assert self.alert
        series = self.series
        side = self.rule.side
        threshold = self.terms.threshold
        newest = self.newest
        well_clear = newest is not None and side * (threshold - newest) >= self.step
        if well_clear and series.clock - self.last_crossed >= self.rule.hold:
            self._step(Event.RECOVERY, now)
        if self.alert.worse_at is None or side * (self.alert.worse_at - threshold) <= 2 * self.step:
            return
        first = min(series.since(series.clock - self.rule.hold).start, max(len(series) - CLEAR_READINGS, 0))
        depth = np.nanmax(side * (np.array(series.levels[first:]) - threshold), initial=0)
        worse_at = threshold + side * (float(depth) + self.step)
        if side * (self.alert.worse_at - worse_at) > self.step:  # any less may only be noise
            self.alert = msgspec.structs.replace(self.alert, worse_at=_rounded(worse_at))

    def _was_announced(self, revision: Revision) -> bool:
        """A fast feed's reading may be a repeat of one that the series had no room to keep."""
        return revision.taken <= self.series.dropped and any(
            alert.first <= revision.taken <= alert.last and self.rule.side * (revision.level - alert.worse_at) <= 0
            for alert in self.ended
        )

    def _cross(self, revision: Revision, now: int, clock: int) -> None:
        alert = self.alert
        side = self.rule.side
        level = revision.level
        late = clock - revision.taken >= max(self.rule.hold, 1)
        event = self._event_of(revision, now, late=late)
        worst = level if alert is None or alert.worst is None else side * max(side * level, side * alert.worst)
        if event and event in TRANSITIONS[self.state]:
            step = self._clear_step(level)
            worse_at = _rounded(level + side * step)
            if late:  # it says nothing of the present, from which a fall must still be announced
                standing = alert.worse_at if alert else None
                worse_at = _rounded(self.terms.threshold + side * step) if standing is None else standing
            fields = {"value": revision.amount, "taken": revision.taken, "worst": worst, "worse_at": worse_at}
            if alert is None:
                fields |= {"start": revision.taken, "probability": 1.0}
            if event is not Event.WORSENING:
                fields["crossing_at"] = revision.taken
            if self._step(event, now, **fields):
                self.step = step
                self.announced = level
                self.held_from = max(self.held_from, clock, self.outlook.origin if late else NEVER)
        if self.alert and self.alert.worst != worst:
            self.alert = msgspec.structs.replace(self.alert, worst=worst)
        self.first_crossed = min(self.first_crossed, revision.taken)
        self.last_crossed = max(self.last_crossed, revision.taken)
        self.held_from = max(self.held_from, revision.taken)

    def _event_of(self, revision: Revision, now: int, *, late: bool) -> Event | None:
        """Returns what a crossing is to the alert, or None if it only fills in a stretch that has been announced."""
        alert = self.alert
        side = self.rule.side
        if alert is None:
            return Event.CROSSING
        deeper = self.announced is not None and side * (revision.level - self.announced) > self.step
        if late and self.announced is not None:
            return Event.WORSENING if deeper else None
        silenced = alert.silenced_until is not None and now < alert.silenced_until
        anew = revision.taken > self.last_crossed
        if anew and self.state is State.RECOVERING and not (deeper or silenced):
            return Event.CROSSING
        if alert.worse_at is not None and side * (revision.level - alert.worse_at) > 0:
            return Event.WORSENING
        if not anew:
            return None
        return Event.SILENCED_CROSSING if silenced else Event.CROSSING

    def _clear_step(self, level: float) -> float:
        """Returns how much further a reading must go, to be clearly worse.

        A tenth of the threshold suits a pressure or a rate. It is too much for a fever and too little for a frost, so
        it is kept in proportion to the variable's range, and to how far the series' ordinary readings lie from the
        threshold.
        """
        if self.rule.settings.worse_by:
            return self.rule.settings.worse_by
        threshold = self.terms.threshold
        step = min(abs(threshold) / 10, self.rule.extent / RANGE_STEPS)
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
        self.announced = worst
        self.alert = msgspec.structs.replace(alert, worst=worst, worse_at=worse_at)

    def _judge_latest(self, now: int, among: set[int] | None = None) -> None:
        """Judges readings that came before the rule applied to them, if they would still hold an alert open."""
        series = self.series
        by_count = max(len(series) - CLEAR_READINGS, series.since(series.clock - 2 * self.rule.settings.span).start)
        for place in range(min(by_count, series.since(series.clock - self.rule.hold).start), len(series)):
            taken = series.taken[place]
            if (among is None or taken in among) and self.is_past(level := series.levels[place]):
                (amount,) = series.amounts(place, self.rule, place + 1)
                self._judge(Revision(taken, np.nan, level, amount), now, series.clock)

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
        held = time - max(self.held_from, self.likely) < self.rule.hold
        if held or (self.outlook.chance or 0) >= settings.clears_at:
            return
        if self.state is State.FORESEEN:
            if self.outlook.chance is not None:  # otherwise its variable is silent, which is no comfort
                self._end("unlikely", time, now)
            return
        latest = self.series.amounts(max(len(self.series) - CLEAR_READINGS, 0), self.rule)
        if self.is_past(latest[-1]):
            return
        since = self.series.since(self.held_from + 1)
        in_a_row = len(since) >= CLEAR_READINGS and not any(map(self.is_past, latest))
        if in_a_row or time - self.held_from >= 2 * settings.span:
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
        if self.alert and self.alert.worst is not None and reason in ("recovered", "closed"):
            ended = Ended(self.first_crossed, self.last_crossed, self.alert.worst + self.rule.side * self.step)
            self.ended = (*self.ended[1 - KEPT_ENDED :], ended)
        super()._end(reason, time, now)
        self._forget_crossings()
        self.likely = NEVER

    def _forget_crossings(self) -> None:
        self.first_crossed = FOREVER
        self.last_crossed = self.held_from = NEVER
        self.announced = None

    def _start_afresh(self) -> None:
        self.series = Series()
        self.stragglers = None
        self.outlook = Outlook(NEVER)
        self.ended = ()


def _rounded(level: float) -> float:
    """To the digits that a message shows."""
    return float(f"{level:.7g}")
