"""What a format takes and gives."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple, Protocol

import msgspec

from offbeat_connectors.dialect import OUTSIDE, Dialect, folded
from offbeat_connectors.readings import IN, SET, Fault, Skip

Payload = bytes | Fault | None  # a record, or the reason why it could not be unwrapped


class Envelope(Protocol):
    """What came with a record. Kafka's own records fit."""

    @property
    def key(self) -> bytes | None: ...
    @property
    def topic(self) -> str: ...
    @property
    def timestamp(self) -> int | None: ...  # milliseconds


class Message(NamedTuple):
    value: bytes | None
    topic: str = ""
    timestamp: int | None = None
    key: bytes | None = None


class Row(msgspec.Struct, frozen=True, gc=False):
    """A reading whose time and value are not yet understood. A time as an int is in microseconds."""

    entity: str | None = None
    time: str | int | None = None
    variable: str | None = None
    value: float | str | None = None
    unit: str | None = None
    action: int = SET
    reason: str | None = None
    revision: int | None = None
    channel: str | None = None
    authority: str | None = None
    known_at: str | None = None
    detail: str | None = None
    visit: str | None = None

    def but(self, **changes: object) -> "Row":
        return msgspec.structs.replace(self, **changes)


class Unreadable(Exception):
    """Its argument is the reason."""


def clipped(name: str) -> str:
    """Still too long to be accepted, but cheap to repeat in each of a record's rows."""
    return name if len(name) <= 300 else f"{name[:300]}..."


def joined(parts: Iterable[str | None]) -> str | None:
    """The name of an entity that takes several fields to tell apart. Some may be blank, as a room or a channel is."""
    names = [(part or "").strip() for part in parts]
    return clipped("/".join(names)) if any(names) else None


def location(ward: str | None, bed: str | None) -> str:
    """As a row's `detail`."""
    return IN.join((part or "").replace(IN, " ").strip()[:100] for part in (ward, bed))


def revision_of(issued: object, *, corrects: bool) -> int:
    """From a time in ISO 8601, if there is one. Only one sender's are ever compared, so any zone will do for it."""
    if type(issued) is not str:
        return int(corrects)
    try:
        time = datetime.fromisoformat(issued)
    except ValueError:
        return int(corrects)
    return 2 * max(round((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp() * 1e6), 0) + corrects


def without_clashes(rows: list[Row], dialect: Dialect) -> list[Row]:
    """Where one record gives a variable two values at one time, neither may replace the other unseen."""
    if len(rows) < 2 or _are_distinct(tuple([row.variable for row in rows[:65]]), dialect):
        return rows
    rivals = defaultdict(list)
    for place, row in enumerate(rows):
        if row.action == SET and not row.reason and not (row.revision or 0) % 2:
            variable = dialect.known.get(folded(row.variable or ""), row.variable)
            rivals[row.entity, row.authority, row.time, variable].append(place)
    for places in rivals.values():
        if len(places) > 1:
            _settle(rows, places, dialect)
    return rows


@lru_cache(1024)
def _are_distinct(names: tuple[str | None, ...], dialect: Dialect) -> bool:
    """Whether these are a whole record's, and no two stand for one variable."""
    given = [name for name in names if name]
    return len(names) <= 64 and len({dialect.known.get(folded(name), name) for name in given}) == len(given)


def _settle(rows: list[Row], places: list[int], dialect: Dialect) -> None:
    """A pulse from the oximeter gives way to the ECG's rate, whose name comes first. Equals are both refused."""
    names = {place: folded(rows[place].variable or "") for place in places if _is_reading(rows[place], dialect)}
    spellings = set(names.values())
    first = next(filter(spellings.__contains__, dialect.known)) if len(spellings) > 1 else next(iter(spellings), "")
    equals = [rows[place] for place in names if names[place] == first]
    clash = len({row.value for row in equals}) > 1 and len({row.channel for row in equals}) > 1
    for place in places if names else ():
        if names.get(place) != first:
            rows[place] = rows[place].but(reason=Skip.SECOND_SOURCE if place in names else Skip.MISSING)
        elif clash:
            rows[place] = rows[place].but(reason=Fault.TWO_CHANNELS)


def _is_reading(row: Row, dialect: Dialect) -> bool:
    try:
        return float(row.value) not in dialect.blanks.get(dialect.known.get(folded(row.variable or ""), ""), ())  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False


def stamp_of(envelope: Envelope) -> int | None:
    return envelope.timestamp * 1000 if envelope.timestamp is not None and envelope.timestamp > 0 else None


def outside(source: str, envelope: Envelope) -> str | None:
    """What a source such as "$key" or "$topic[1]" stands for."""
    found = OUTSIDE.fullmatch(source)
    if not found:
        return None
    if found[1] == "key":
        try:
            return clipped((envelope.key or b"").decode())
        except UnicodeDecodeError:
            raise Unreadable(Fault.BAD_FIELD) from None
    if found[2] is None:
        return clipped(envelope.topic)
    parts, place = (
        envelope.topic.split("/" if "/" in envelope.topic or found[1].startswith("file") else "."),
        int(found[2]),
    )
    return clipped(parts[place]) if -len(parts) <= place < len(parts) else None
