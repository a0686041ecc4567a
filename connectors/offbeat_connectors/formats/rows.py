"""What a format takes and gives."""

from typing import NamedTuple, Protocol

from offbeat_connectors.dialect import OUTSIDE
from offbeat_connectors.readings import SET, Fault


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


class Row(NamedTuple):
    """A reading whose time and value are not yet understood. A time as an int is in microseconds."""

    entity: str | None = None
    time: str | int | None = None
    variable: str | None = None
    value: float | str | None = None
    unit: str | None = None
    action: int = SET
    reason: str | None = None


class Unreadable(Exception):
    """Its argument is the reason."""


def clipped(name: str) -> str:
    """Still too long to be accepted, but cheap to repeat in each of a record's rows."""
    return name if len(name) <= 300 else f"{name[:300]}..."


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
