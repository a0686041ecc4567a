"""Durations as users write them ("90m", "1h30m"), and as the engine counts them and times (microseconds)."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": 60 * SECOND, "s": SECOND, "ms": 1000, "us": 1}
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
LONGEST = 3660 * DAY
_PART = r"(\d{1,15}(?:\.\d{1,15})?) ?(ms|us|w|d|h|m|s) ?"
_WORDS = re.compile(r"(?<![a-z])(?:week|day|hour|hr|minute|min|second|sec)s?(?![a-z])", re.IGNORECASE)


def parse_duration(text: object) -> int:
    text = _WORDS.sub(lambda word: word[0][0].lower(), text) if isinstance(text, str) else None
    if text is None or not re.fullmatch(f"(?:{_PART})+", text.strip()):
        raise ValueError('expected a duration with a unit (ms, s, m, h, d or w), such as "90m" or "1h30m"')
    total = int(sum(Decimal(number) * UNITS[unit] for number, unit in re.findall(_PART, text)))
    if total > LONGEST:
        raise ValueError("a duration may be ten years at most")
    return total


def format_duration(micros: int) -> str:
    """In the largest unit, up to hours, that gives a whole number."""
    unit = next(unit for unit in ("h", "m", "s", "ms", "us") if micros % UNITS[unit] == 0)
    return f"{micros // UNITS[unit]}{unit}"


def to_micros(time: datetime) -> int:
    return (time - EPOCH) // timedelta.resolution


def to_datetime(micros: int) -> datetime:
    return EPOCH + timedelta(microseconds=micros)
