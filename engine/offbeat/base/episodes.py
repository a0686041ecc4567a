"""Something worth telling a person, with a start and perhaps an end: drift, a failed sensor, or a forecast alert."""

import hashlib
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import msgspec

from offbeat.base.durations import EPOCH, to_datetime

ENDED = "ended"
_OF_ALERTS = ("rule", "probability", "cause", "value", "unit", "chance")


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

    @property
    def id(self) -> str:
        return hashlib.sha256(
            repr((self.rule or self.kind, self.variable, self.entity, self.start)).encode()
        ).hexdigest()[:16]

    def message(self) -> dict[str, Any]:
        """An episode is published when it opens and when it ends, under one id."""
        times = {"start": to_datetime(self.start), "end": None if self.end is None else to_datetime(self.end)}
        fields = {name: own for name, own in vars(self).items() if self.rule or own or name not in _OF_ALERTS}
        return {"id": self.id, "state": "open" if self.end is None else "ended", **fields, **times}

    @classmethod
    def from_message(cls, data: bytes | None) -> "Episode | None":
        """None for what something else has written to the topic."""
        try:
            fields = msgspec.json.decode(data or b"", type=dict[str, Any])
            start, end = msgspec.convert([fields["start"], fields["end"]], tuple[datetime, datetime | None])
            times = {
                "start": (start - EPOCH) // timedelta.resolution,
                "end": end and (end - EPOCH) // timedelta.resolution,
            }
            return msgspec.convert(fields | times, cls)
        except (msgspec.MsgspecError, KeyError, TypeError, UnicodeDecodeError):
            return None
