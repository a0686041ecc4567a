"""Which of a patient's visits their stay is, so that the events of the others leave it alone.

| The visit being followed | Gives way to |
|---|---|
| None, or it has ended, or nothing has named it for a week | Any other, bar a monitored patient's outpatient visit |
| Of a lower class | Any event but a close, and any reading |
| Of the same class | One that began later: as it begins, or at its next event once readings have named it |
| Of a higher class | Only its own change of class or of number |
"""

from collections.abc import Callable

import msgspec

from offbeat.base.arrays import NEVER
from offbeat.base.durations import DAY, HOUR
from offbeat_connectors.readings import CLOSE, REOPEN
from offbeat_connectors.visits import Care, Step, VisitNote

MAX_VISITS = 16  # per patient; the first seen is forgotten
LAPSES_AFTER = 7 * DAY  # since its discharge may never have been sent
MONITORED_FOR = 6 * HOUR  # after a reading
LastReading = Callable[[], int]  # gives the time of the newest since any close, or NEVER


class _Visit(msgspec.Struct, omit_defaults=True):
    care: Care
    began: int  # the time of the first message that named it
    heard: int  # and of the latest
    announced: bool = False  # an event has given its class
    read: bool = False  # a reading has named it
    ended: bool = False


class Visits(msgspec.Struct, omit_defaults=True):
    """One patient's, by number."""

    known: dict[str, _Visit] = {}
    followed: str | None = None
    discharged: str | None = None  # the last whose close ended any readings, and so the one that can be reopened

    def see_reading(self, number: str, care: Care | None, time: int, last_reading: LastReading) -> None:
        visit = self._note(number, care, time)
        visit.read = True
        if number == self.followed or visit.ended:
            return
        present = self._present(time)
        if _outclasses(visit, present) if present else _may_be_first(visit, time, last_reading):
            self.followed = number

    def see_event(self, note: VisitNote, action: int, time: int, last_reading: LastReading) -> bool:
        """Says whether it is of the visit that is followed, as one that names no visit is."""
        number = note.number or self.followed
        if number is None:
            return True
        self._renumber(note, number, time)
        visit = self._note(number, note.care, time)
        if note.care is not None and (not visit.announced or note.step in (Step.BEGIN, Step.CHANGE_CLASS)):
            visit.care = note.care
            visit.announced = True
        if action == REOPEN and note.number and self.discharged not in (None, number):
            return False
        if number != self.followed and self._takes_over(visit, note, action, time, last_reading):
            self.followed = number
        if action == REOPEN or (note.step == Step.BEGIN and time == visit.heard):
            visit.ended = False
        elif action == CLOSE and time > visit.began - LAPSES_AFTER:
            visit.ended = True
            if number == self.followed and last_reading() != NEVER:
                self.discharged = number
        return number == self.followed

    def _takes_over(self, visit: _Visit, note: VisitNote, action: int, time: int, last_reading: LastReading) -> bool:
        if visit.ended and action != REOPEN and note.step != Step.BEGIN:
            return False
        present = self._present(time)
        if present is None:
            return _may_be_first(visit, time, last_reading)
        if visit.care == present.care:
            begins = note.step in (Step.BEGIN, Step.CHANGE_CLASS)
            return visit.began >= present.began and (begins or visit.read)
        return action != CLOSE and _outclasses(visit, present)

    def _present(self, time: int) -> _Visit | None:
        visit = self.known.get(self.followed or "")
        return None if visit is None or visit.ended or time - visit.heard > LAPSES_AFTER else visit

    def _renumber(self, note: VisitNote, number: str, time: int) -> None:
        """Follows a visit to its new number. An inpatient who becomes an outpatient may get one unannounced."""
        prior = note.prior_number
        if prior is None and note.step == Step.CHANGE_CLASS and note.care != Care.INPATIENT:
            prior = self.followed
        visit = self.known.get(prior or "")
        if visit is None or prior == number or time < visit.began - DAY:
            return
        self._remember(number, msgspec.structs.replace(visit))
        visit.ended = True  # so that a monitor which keeps the old number does not bring it back
        if self.followed == prior:
            self.followed = number
        if self.discharged == prior:
            self.discharged = number

    def _note(self, number: str, care: Care | None, time: int) -> _Visit:
        if (visit := self.known.get(number)) is None:
            visit = _Visit(Care.INPATIENT if care is None else care, time, time)
            self._remember(number, visit)
        visit.heard = max(visit.heard, time)
        return visit

    def _remember(self, number: str, visit: _Visit) -> None:
        self.known[number] = visit
        if len(self.known) > MAX_VISITS:
            del self.known[next(other for other in self.known if other != self.followed)]


def _may_be_first(visit: _Visit, time: int, last_reading: LastReading) -> bool:
    """A patient who is being monitored is on some visit, even if its admission was never seen."""
    return visit.care > Care.OUTPATIENT or last_reading() < time - MONITORED_FOR


def _outclasses(visit: _Visit, present: _Visit) -> bool:
    """An admission that comes a few hours late counts, and last month's does not."""
    return visit.care > present.care and visit.heard >= present.began - DAY
