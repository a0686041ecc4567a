"""A watch for a rule on silence: nothing new has arrived for `silent_for`, by the wall clock."""

from offbeat.alerts.states import Event
from offbeat.alerts.watch import Readings, Watch
from offbeat.base.arrays import FOREVER, NEVER


class SilenceWatch(Watch, kw_only=True):
    newest: int = NEVER  # when its newest reading was taken

    def _read(self, given: Readings, now: int) -> None:
        """Only a newer reading counts, since a gateway that repeats its last one has nothing to say."""
        for reading in given.readings:
            taken = min(reading.time, reading.arrival)
            if reading.value is None or taken <= self.newest:
                continue
            self.newest = taken
            self.heard = max(self.heard, taken if given.judged else reading.arrival)
            if self.alert and self.heard + (self.rule.settings.silent_for or 0) > reading.arrival:
                self._end("recovered", self.heard, reading.arrival)

    def _close(self, time: int, now: int) -> None:
        if self.newest <= time:
            self._end("closed", time, now)
            self.heard = self.newest = NEVER

    def _silent_at(self) -> int:
        if self.alert or self.heard == NEVER or not self.terms.covered:
            return FOREVER
        return self.heard + (self.rule.settings.silent_for or 0)

    def _fall_silent(self, now: int) -> None:
        start = self._silent_at()
        self._step(Event.CROSSING, now, start=start, crossing_at=start, probability=1.0)
