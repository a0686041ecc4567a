"""A watch for a rule on silence: nothing new has arrived for `silent_for`, by the wall clock."""

from offbeat.alerts.states import Event
from offbeat.alerts.watch import Readings, Terms, Watch
from offbeat.base.arrays import FOREVER, NEVER

KEPT_TIMES = 64


class SilenceWatch(Watch, kw_only=True):
    times: tuple[int, ...] = ()  # of its latest readings, by which a repeat is known
    # A monitor runs on for a moment after a discharge, and laboratory results come later still. So after a close, only
    # readings that have kept coming for `silent_for` are a new stay. This is when they began, or FOREVER.
    trailing: int | None = None

    @property
    def finished(self) -> bool:
        return super().finished and self.trailing is None

    @property
    def _patience(self) -> int:
        return self.rule.settings.silent_for or 0

    def _read(self, given: Readings, now: int) -> None:
        """A repeat does not count, since a gateway that keeps sending its last reading has nothing to say."""
        if given.judged:
            self.trailing = None
        for reading in given.readings:
            if reading.time not in self.times:
                self.times = (*self.times[1 - KEPT_TIMES :], reading.time)
            elif not given.judged:
                continue
            self._hear(reading.arrival)

    def _hear(self, arrival: int) -> None:
        if self.trailing is not None:
            if arrival - self.heard > self._patience:
                self.trailing = arrival
            elif arrival - self.trailing >= self._patience:
                self.trailing = None
        self.heard = max(self.heard, arrival)
        self._end("recovered", arrival, arrival)

    def _apply_terms(self, terms: Terms, now: int) -> None:
        """Silence counts from when the rule begins to cover the entity, which may only now be given a monitor."""
        if terms.covered and not self.terms.covered and self.heard != NEVER:
            self.heard = max(self.heard, now)
        super()._apply_terms(terms, now)

    def _close(self, time: int, now: int) -> None:
        if max(self.times, default=NEVER) - time < self._patience:  # or else it is of an earlier stay
            self._end("closed", time, now)
            self.heard = NEVER
            self.times = ()
            self.trailing = FOREVER

    def _silent_at(self) -> int:
        watching = self.heard != NEVER and self.trailing is None and self.terms.covered
        return self.heard + self._patience if watching and not self.alert else FOREVER

    def _fall_silent(self, now: int) -> None:
        start = self._silent_at()
        self._step(Event.CROSSING, now, start=start, crossing_at=start, probability=1.0)
