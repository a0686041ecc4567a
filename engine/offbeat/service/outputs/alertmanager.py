"""Alerts in the form of Alertmanager's API.

Alertmanager tells alerts apart by their labels, notifies only of one that is new to it, and forgets one that is not
sent again. So each message that calls for attention has labels of its own, and takes the place of the one before.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from offbeat.base.durations import SECOND, to_datetime
from offbeat.service.outputs.ledger import Erases, Message, Outbox

REFRESH_SECONDS = 60.0
LAPSE = 600 * SECOND  # so that an alert outlasts a restart of Offbeat, and not its death
# Alertmanager ignores an end that is still ahead by its own clock, so ends are dated this far back.
BACKDATED = 60 * SECOND
ENDS_REPEATED_FOR = 300 * SECOND
KEPT_ENDS = 10_000
AT_ONCE = 500
_LABELS = ("entity", "severity", "variable", "ward", "bed")
_NOTES = (
    *("id", "notice", "reason", "label", "cause", "value", "unit", "below", "above", "worst", "forecast", "chance"),
    *("crossing_at", "model", "start", "end", "acknowledged_by", "silenced_until"),
)


class End(NamedTuple):
    shown: Message  # whose labels are resolved
    cause: Message  # the alert's end, or the message that took its place
    time: int


class Alertmanager:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._ends: deque[End] = deque(maxlen=KEPT_ENDS)  # that are being repeated
        self.turn = asyncio.Lock()  # so that a repeat cannot overtake an end

    def body(self, message: Message, now: int) -> bytes:
        alerts = [] if message.ends else [_firing(message, now)]
        if end := self._end_by(message, now):
            alerts.append(_resolved(end))
        return msgspec.json.encode(alerts)

    def note_taken(self, message: Message, now: int) -> None:
        if end := self._end_by(message, now):
            self._ends.append(end._replace(shown=end.shown.without_values()))
        if not message.ends and message.page is None:  # its labels may be those of an alert that has ended
            labels = _labels(message)
            self._ends = deque((end for end in self._ends if _labels(end.shown) != labels), KEPT_ENDS)

    def erase(self, erases: Erases) -> None:
        for place, end in enumerate(list(self._ends)):
            if erases(end.cause.episode, end.cause.published):
                self._ends[place] = end._replace(cause=end.cause.without_values())

    def to_repeat(self, now: int) -> Iterator[tuple[str, list[str | End]]]:
        """Gives the ids of the alerts that are firing, and the recent ends, by rule and a request's worth at a time."""
        while self._ends and now - self._ends[0].time > ENDS_REPEATED_FOR:
            self._ends.popleft()
        by_rule: defaultdict[str, list[str | End]] = defaultdict(list)
        for end in self._ends:
            by_rule[end.shown.rule].append(end)
        for alert, message in self._outbox.taken.items():
            by_rule[message.rule].append(alert)
        for rule, due in by_rule.items():
            for first in range(0, len(due), AT_ONCE):
                yield rule, due[first : first + AT_ONCE]

    def repeated(self, due: list[str | End], now: int) -> bytes:
        """Returns the body that repeats them, less the alerts that have ended since they were listed."""
        outbox = self._outbox
        alerts = [_resolved(one) for one in due if isinstance(one, End)]
        firing = (one for one in due if isinstance(one, str) and one in outbox.addressed and one in outbox.taken)
        alerts += [_firing(outbox.taken[alert], now) for alert in firing]
        return msgspec.json.encode(alerts)

    def _end_by(self, message: Message, now: int) -> End | None:
        shown = self._outbox.taken.get(message.episode.id)
        if message.ends:
            return End(shown or message, message, now)
        if shown and _labels(shown) != _labels(message):
            return End(shown, message, now)
        return None


def _labels(message: Message) -> dict[str, str]:
    labels = {name: getattr(message.episode, name) for name in _LABELS}
    labels |= {"alertname": message.rule, "notice": message.paged_as, "page": message.page}
    return {name: value for name, value in labels.items() if value}


def _annotations(message: Message, preface: str = "") -> dict[str, str]:
    episode = message.episode
    fields = msgspec.to_builtins(episode.message())
    who = ", ".join(filter(None, (episode.label or episode.entity, episode.ward, episode.bed and f"bed {episode.bed}")))
    notes = {name: str(fields[name]) for name in _NOTES if fields.get(name) is not None}
    return {"summary": f"{who}: {preface}{episode.description}"} | notes


def _start(message: Message, now: int) -> int:
    """Early enough that a backdated end still comes after it."""
    return min(message.episode.start, min(1000 * message.published, now) - BACKDATED - SECOND)


def _firing(message: Message, now: int) -> dict[str, Any]:
    return {
        "labels": _labels(message),
        "annotations": _annotations(message),
        "startsAt": to_datetime(_start(message, now)),
        "endsAt": to_datetime(now + LAPSE),
    }


def _resolved(end: End) -> dict[str, Any]:
    reason = end.cause.episode.reason
    if not end.cause.ends:
        annotations = _annotations(end.cause, "Still open, as a newer alert. ") | {"reason": "replaced"}
    else:
        annotations = _annotations(end.cause, f"Ended ({reason}). " if reason else "Ended. ")
    return {
        "labels": _labels(end.shown),
        "annotations": annotations,
        "startsAt": to_datetime(_start(end.shown, end.time)),
        "endsAt": to_datetime(end.time - BACKDATED),
    }
