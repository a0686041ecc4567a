"""Something worth telling a person, with a start and perhaps an end: drift, a failed sensor, or a forecast alert."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from offbeat.base.durations import to_datetime, to_micros

ENDED = "ended"
_OF_ALL = ("kind", "variable", "entity", "start", "end", "description")
_TIMES = ("start", "end", "crossing_at")


@dataclass(frozen=True)
class Episode:
    kind: str
    variable: str | None
    entity: str | None
    start: int
    end: int | None
    description: str
    rule: str | None = None  # for a forecast alert
    probability: float | None = None  # at which it opened
    cause: str | None = None  # for an alert, "reading" or "forecast"; for a silence that never broke, ENDED
    value: float | None = None  # the variable's newest reading
    unit: str | None = None
    chance: float | None = None  # that the forecast gives the crossing
    severity: str | None = None
    below: float | None = None  # this entity's threshold
    above: float | None = None
    forecast: float | None = None  # the furthest that the variable is expected to go, that way, in the rule's span
    crossing_at: int | None = None  # when it crossed, or is likely to
    model: str | None = None
    label: str | None = None
    ward: str | None = None
    bed: str | None = None
    update: bool = False  # it was published before, and has since moved

    @property
    def id(self) -> str:
        return hashlib.sha256(
            repr((self.rule or self.kind, self.variable, self.entity, self.start)).encode()
        ).hexdigest()[:16]

    def message(self) -> dict[str, Any]:
        """An episode is published when it opens and when it ends, under one id."""
        fields = {name: own for name, own in vars(self).items() if self.rule or own or name in _OF_ALL}
        times = {name: to_datetime(fields[name]) for name in _TIMES if fields.get(name) is not None}
        return {"id": self.id, "state": "open" if self.end is None else "ended", **fields, **times}

    @classmethod
    def from_message(cls, data: bytes | None) -> "Episode | None":
        """None for what something else has written to the topic."""
        try:
            fields = msgspec.json.decode(data or b"", type=dict[str, Any])
            moments = msgspec.convert({name: fields.get(name) for name in _TIMES}, dict[str, datetime | None])
            times = {name: time and to_micros(time) for name, time in moments.items()}
            return msgspec.convert(fields | times, cls)
        except (msgspec.MsgspecError, KeyError, TypeError, UnicodeDecodeError):
            return None
