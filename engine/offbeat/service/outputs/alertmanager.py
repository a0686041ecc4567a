"""Alerts in the form of Alertmanager's API, which forgets an alert that is not sent again."""

from typing import Any

import msgspec

from offbeat.base.durations import SECOND, to_datetime
from offbeat.base.episodes import Episode

REFRESH = 60 * SECOND
LAPSE = 10 * REFRESH  # so that an alert outlasts a restart of Offbeat, and not its death
_LABELS = ("entity", "severity", "variable", "ward", "bed")
_NOTES = (
    "id",
    "label",
    "cause",
    "value",
    "unit",
    "below",
    "above",
    "forecast",
    "chance",
    "crossing_at",
    "model",
    "start",
)


class Alertmanager:
    """Of one rule. It tells alerts apart by their labels, so a move to another bed ends one and starts another."""

    def __init__(self) -> None:
        self.open: dict[str | None, tuple[Episode, int]] = {}  # by entity, with when it was published, in milliseconds

    def note(self, episode: Episode, published: int) -> list[tuple[Episode, bool]]:
        """What to send for it, each with whether it is open."""
        known = self.open.get(episode.entity, (None,))[0]
        if episode.end is not None:
            if known and known.id != episode.id:  # a repeat, of the end of an earlier one
                return []
            self.open.pop(episode.entity, None)
            return [(known or episode, False)]
        self.open[episode.entity] = episode, published
        return [*([(known, False)] if known and _labels(known) != _labels(episode) else []), (episode, True)]


def body(alerts: list[tuple[Episode, bool]], now: int) -> bytes:
    return msgspec.json.encode([_alert(episode, now + LAPSE * stands, now) for episode, stands in alerts])


def _labels(episode: Episode) -> dict[str, Any]:
    return {"alertname": episode.rule} | {name: own for name in _LABELS if (own := getattr(episode, name))}


def _alert(episode: Episode, until: int, now: int) -> dict[str, Any]:
    fields = msgspec.to_builtins(episode.message())
    who = ", ".join(filter(None, (episode.label or episode.entity, episode.ward, episode.bed and f"bed {episode.bed}")))
    notes = {name: str(fields[name]) for name in _NOTES if fields.get(name) is not None}
    return {
        "labels": _labels(episode),
        "annotations": {"summary": f"{who}: {episode.description}"} | notes,
        "startsAt": to_datetime(min(episode.start, now - SECOND)),
        "endsAt": to_datetime(until),
    }
