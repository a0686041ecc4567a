"""Checks what a person gives in acknowledging an alert, by the page, the API or the command line."""

import re

from offbeat.base.durations import HOUR, format_duration, parse_duration, to_datetime
from offbeat.base.episodes import Episode
from offbeat.base.errors import UsageError
from offbeat.intake.journal import Acknowledgement

MAX_BY_CHARACTERS = 100
LONGEST_SILENCE = 24 * HOUR  # so that a silence always lapses


class UnknownAlert(UsageError):
    """No rule's alert with that id is open, and none is known to have ended."""

    def __init__(self) -> None:
        super().__init__("no open alert of a rule has that id; `offbeat alerts` lists them")


class EndedAlert(UsageError):
    """The alert needs no acknowledging any more."""

    def __init__(self, ended: Episode) -> None:
        when = to_datetime(ended.issued_at or ended.end or ended.start)
        reason = f", with the reason {ended.reason}" if ended.reason else ""
        super().__init__(f"that alert ended at {when:%Y-%m-%d %H:%M:%S} UTC{reason}")


def checked_acknowledgement(alert: str, by: str | None, silence: str | None) -> Acknowledgement:
    """Raises UsageError unless `by` is a name, and `silence` is None or a duration such as "30m"."""
    name = (by or "").strip()
    if not name:
        raise UsageError("by: say who acknowledges the alert")
    if len(name) > MAX_BY_CHARACTERS:
        raise UsageError(f"by: use at most {MAX_BY_CHARACTERS} characters")
    if re.search("[\ud800-\udfff]", name):  # a terminal's stray bytes, which no message could carry
        raise UsageError("by: expected UTF-8 text")
    micros = None if silence is None else _silence(silence)
    if not re.fullmatch("[0-9a-f]{1,64}", alert):
        raise UnknownAlert
    return Acknowledgement(alert, name, micros)


def _silence(text: str) -> int:
    try:
        micros = parse_duration(text)
    except ValueError as error:
        raise UsageError(f"for: {error}") from None
    if not 0 < micros <= LONGEST_SILENCE:
        raise UsageError(f"for: a silence must be longer than 0, and at most {format_duration(LONGEST_SILENCE)}")
    return micros
