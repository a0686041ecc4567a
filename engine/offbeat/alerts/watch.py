"""One rule's view of one entity: it takes inputs, drives the table in `states`, and gives the notices that follow.

This file has what every alert does: it opens, reminds, is acknowledged, moves and ends. `threshold` and `silence` say
what makes one open and end. A watch is plain data, so that all of it survives a restart, and it reads no clock.
"""

from typing import Any, NamedTuple

import msgspec

from offbeat.alerts.rule import Rule
from offbeat.alerts.series import Reading
from offbeat.alerts.states import TRANSITIONS, Event, State
from offbeat.base.arrays import FOREVER, NEVER
from offbeat.base.episodes import Notice, Reason, short_hash
from offbeat.intake.journal import Acknowledgement


class Readings(NamedTuple):
    """In order of arrival, and of time where they arrived together."""

    readings: list[Reading]
    judged: bool = False  # already, under another name or rule, so that only a crossing that still stands is news


class Outlook(NamedTuple):
    """What a forecast says of the rule. Its chance is None if the variable is not in the window."""

    origin: int
    chance: float | None = None
    extreme: float | None = None
    crossing_at: int | None = None


class Terms(NamedTuple):
    """Whether and how the rule applies to the entity, and where the entity is."""

    covered: bool = True  # by the rule's `where`
    threshold: float = 0.0
    ward: str | None = None
    bed: str | None = None


class Close(NamedTuple):
    time: int  # at which the stay ended


class End(NamedTuple):
    reason: Reason


class Wake(NamedTuple):
    """Time has passed."""


class Reissue(NamedTuple):
    """Another worker has published a message about the open alert."""

    sequence: int
    ended: bool


Input = Readings | Outlook | Terms | Close | End | Wake | Acknowledgement | Reissue


class Alert(msgspec.Struct, frozen=True, omit_defaults=True):
    """An alert, as of its latest notice. Fields mean what they do in an Episode."""

    id: str
    state: State
    start: int
    notice: Notice = "opened"
    sequence: int = 0
    issued_at: int = NEVER
    terms: Terms = Terms()
    probability: float | None = None
    value: float | None = None  # the reading that a notice is about, if it is about one
    taken: int | None = None  # when that was
    crossing_at: int | None = None
    worst: float | None = None
    worse_at: float | None = None
    acknowledged_by: str | None = None
    silenced_until: int | None = None
    end: int | None = None
    reason: Reason | None = None


class Watch(msgspec.Struct, tag=True, omit_defaults=True, kw_only=True):
    rule: Rule
    entity: str
    historic: bool = False  # it is given only readings that were older than the look-back when they arrived
    terms: Terms = Terms()
    heard: int = NEVER  # when the last new reading arrived
    alert: Alert | None = None  # while one is open
    # These two keep ids apart: how often the Engine's rules had changed when it was made, and its alerts so far.
    generation: int = 0
    opened: int = 0
    notices: list[Alert] = []  # empty between inputs

    @property
    def state(self) -> State:
        return self.alert.state if self.alert else State.CLEAR

    def take(self, given: Input, now: int) -> list[Alert]:
        """Applies one input at a wall time. Returns the alert as of each notice that it causes."""
        match given:
            case Readings():
                self._read(given, now)
            case Outlook():
                self._foresee(given, now)
            case Terms():
                self._apply_terms(given, now)
            case Close():
                self._close(given.time, now)
            case End():
                self._end(given.reason, now, now)
            case Wake():
                self._wake(now)
            case Acknowledgement():
                until = now + given.silence if given.silence else None
                self._step(Event.ACKNOWLEDGEMENT, now, acknowledged_by=given.by, silenced_until=until)
            case Reissue():
                self._reissue(given, now)
        notices = self.notices
        self.notices = []
        return notices

    def next_due(self) -> int:
        """Returns the wall time at which a Wake next has something to do, or FOREVER."""
        return min(self._reminder_due(), self._silent_at())

    def adopt(self, alert: Alert | None) -> None:
        """Goes on from an alert that was published before a crash, or from its end."""
        if alert and not (self.alert and self.alert.id == alert.id):
            self.opened += 1
        self.alert = alert

    @property
    def finished(self) -> bool:
        """Whether it holds nothing worth keeping."""
        return self.alert is None and self.heard == NEVER

    def _read(self, given: Readings, now: int) -> None:
        raise NotImplementedError

    def _close(self, time: int, now: int) -> None:
        raise NotImplementedError

    def _silent_at(self) -> int:
        """Returns the wall time at which silence will open or end an alert, or FOREVER."""
        raise NotImplementedError

    def _fall_silent(self, now: int) -> None:
        raise NotImplementedError

    def _foresee(self, outlook: Outlook, now: int) -> None:
        """A forecast means nothing to most rules."""

    def _apply_terms(self, terms: Terms, now: int) -> None:
        self.terms = terms
        if not terms.covered:
            self._end("excluded", now, now)
        elif self.alert and (self.alert.terms.ward, self.alert.terms.bed) != (terms.ward, terms.bed):
            self._step(Event.MOVE, now)

    def _wake(self, now: int) -> None:
        if self._silent_at() <= now:
            self._fall_silent(now)
        if self._reminder_due() <= now:
            self._step(Event.REMINDER, now)

    def _reissue(self, given: Reissue, now: int) -> None:
        """Counts on from the other's message. If that ended the alert, it goes on as a new one."""
        assert self.alert
        if not given.ended:
            self.alert = msgspec.structs.replace(self.alert, sequence=given.sequence)
            return
        identity = self._new_id(self.alert.start, now)
        self.alert = msgspec.structs.replace(self.alert, id=identity, notice="opened", sequence=0, issued_at=now)
        self.notices.append(self.alert)

    def _new_id(self, start: int, now: int) -> str:
        self.opened += 1
        return short_hash(self.rule.name, self.entity, start, now, self.generation, self.opened)

    def _reminder_due(self) -> int:
        if self.alert is None or self.historic:
            return FOREVER
        if self.alert.silenced_until is not None:
            return self.alert.silenced_until
        every = self.rule.settings.reminds_every
        return self.alert.issued_at + every if every and self.alert.acknowledged_by is None else FOREVER

    def _end(self, reason: Reason, time: int, now: int) -> None:
        if self.alert:
            self._step(Event.END, now, end=max(time, self.alert.start), reason=reason)

    def _step(self, event: Event, now: int, **fields: Any) -> Notice | None:
        """Follows the table. If that gives a notice, the alert takes on the fields, and the notice is returned.

        An event that opens an alert must give its `start`.
        """
        if event not in TRANSITIONS[self.state]:
            return None
        state, notice = TRANSITIONS[self.state][event]
        if self.alert:
            alert = msgspec.structs.replace(self.alert, state=state)
        else:
            alert = Alert(self._new_id(fields["start"], now), state, fields["start"], sequence=-1)
        if notice:
            changes = {"value": None, "taken": None} | fields
            if notice in ("crossed", "worse", "reminder"):  # someone must answer it afresh
                changes |= {"acknowledged_by": None, "silenced_until": None}
            changes |= {"notice": notice, "sequence": alert.sequence + 1, "issued_at": now, "terms": self.terms}
            alert = msgspec.structs.replace(alert, **changes)
            self.notices.append(alert)
        self.alert = None if state is State.CLEAR else alert
        return notice
