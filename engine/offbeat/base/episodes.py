"""Something worth telling a person, with a start and perhaps an end: drift, a failed sensor, or a rule's alert."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import msgspec

from offbeat.base.durations import to_datetime, to_micros

ENDED = "ended"
Notice = Literal["opened", "crossed", "worse", "reminder", "moved", "acknowledged", "ended"]
Reason = Literal[
    "recovered",
    "unlikely",
    "silent",
    "corrected",
    "closed",
    "merged",
    "erased",
    "excluded",
    "rule_changed",
    "superseded",
]
_OF_ALL = ("kind", "variable", "entity", "start", "end", "description")
_TIMES = ("start", "end", "crossing_at", "issued_at", "silenced_until")


@dataclass(frozen=True)
class Episode:
    """docs/messages.md has the fields' meanings. From `rule` on, all but `cause` are only for a rule's alert."""

    kind: str
    variable: str | None
    entity: str | None
    start: int
    end: int | None
    description: str
    rule: str | None = None
    probability: float | None = None  # at which it opened
    cause: str | None = None  # for an alert, "reading", "forecast" or "silence"; for a silence that never broke, ENDED
    value: float | None = None  # the reading that is announced, or else the newest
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
    update: bool = False  # it was published before, and is still open
    notice: Notice | None = None
    reason: Reason | None = None  # for which it ended
    historic: bool = False  # its readings were older than the look-back when they arrived, so it pages no one
    sequence: int = 0  # of this message among those about the alert
    issued_at: int | None = None  # by the wall clock
    offset: int | None = None  # the journal position reflected
    worst: float | None = None  # the furthest reading past the threshold, in the whole alert
    worse_at: float | None = None  # a reading past this is announced as worse
    acknowledged_by: str | None = None
    silenced_until: int | None = None
    id: str = ""  # made from the rule or kind, the variable, the entity and the start, unless it is given

    def __post_init__(self) -> None:
        if not self.id:
            object.__setattr__(self, "id", short_hash(self.rule or self.kind, self.variable, self.entity, self.start))

    def message(self) -> dict[str, Any]:
        """Returns its published form. Every message about one episode has the same id."""
        fields = {name: value for name, value in vars(self).items() if self.rule or value or name in _OF_ALL}
        times = {name: to_datetime(fields[name]) for name in _TIMES if fields.get(name) is not None}
        return {"id": self.id, "state": "open" if self.end is None else "ended", **fields, **times}

    @classmethod
    def from_message(cls, data: bytes | None) -> "Episode | None":
        """Reads a published message. Returns None for what something else has written to the topic."""
        try:
            fields = msgspec.json.decode(data or b"", type=dict[str, Any])
            moments = msgspec.convert({name: fields.get(name) for name in _TIMES}, dict[str, datetime | None])
            times = {name: time and to_micros(time) for name, time in moments.items()}
            return msgspec.convert(fields | times, cls)
        except (msgspec.MsgspecError, KeyError, TypeError, UnicodeDecodeError):
            return None


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
