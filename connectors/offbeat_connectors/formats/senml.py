"""SenML JSON (RFC 8428)."""

import re
from collections.abc import Iterator
from typing import Any

from offbeat_connectors.dialect import Dialect
from offbeat_connectors.formats.documents import load
from offbeat_connectors.formats.rows import Envelope, Row, Unreadable, joined, outside, stamp_of, without_clashes
from offbeat_connectors.readings import Fault, Skip

VERSIONS = (*range(1, 11), 26)  # 26 adds secondary units (RFC 9100)
RELATIVE_BELOW = 2**28  # seconds
_TEXTS, _NUMBERS = ("bn", "bu", "n", "u"), ("bt", "bv", "bs", "bver", "t", "v", "s")
_DEVICE = re.compile(r"urn:(?:dev:(?:ow|mac)|uuid):[^:/_]+")
_OF_DEVICE = re.compile(rf"({_DEVICE.pattern})_([^:/]+)")
_LWM2M = re.compile(
    r"(?:(.*?)(?:/|:(?=\d+/\d+/\d+$)))??(\d{1,5}/\d{1,5}/\d{1,5}(?:/\d{1,5})?)", re.DOTALL
)  # object, instance, resource
_LAST_PART = re.compile(r"(.+)[:/]([^:/]+)", re.DOTALL)


def parse(data: bytes, envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
    yield from without_clashes(list(_resolved(data, envelope, dialect)), dialect)


def _resolved(data: bytes, envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
    """A malformed record spoils its pack, since those after it may rest on its base fields."""
    base: dict[str, Any] = {}
    for record in load(data):
        if not _is_sound(record):
            raise Unreadable(Fault.BAD_MESSAGE)
        base |= {label: record[label] for label in ("bn", "bt", "bu", "bv", "bs") if label in record}
        if not record.keys() & {"v", "s"}:
            yield Row(reason=Skip.NO_READING)
            continue
        label = "v" if "v" in record else "s"
        value, unit = float(base.get(f"b{label}", 0) + record[label]), record.get("u", base.get("bu"))
        named, variable = _split(base.get("bn", ""), record.get("n", ""))
        # An LwM2M path names no device, so the record's key or topic must.
        entity = named or (variable and (outside("$key", envelope) or envelope.topic))
        if dialect.entity:  # so a name with one part is a variable's
            variable = variable or (None if _DEVICE.fullmatch(named) else named)
            entity = joined(outside(source, envelope) for source in dialect.entities) or ""
        seconds, stamp = base.get("bt", 0) + record.get("t", 0), stamp_of(envelope)
        since = 0 if seconds >= RELATIVE_BELOW else stamp
        time, ratio = (
            None if since is None else since + round(seconds * 1e6),
            unit == "%" and dialect.percent == "ratio",
        )
        yield Row(entity, time, variable or unit, value, "/" if ratio else unit, channel=f"{named} {unit}")


def _split(base: str, own: str) -> tuple[str, str | None]:
    """Entity and variable. A name that is only a device's says nothing of the quantity."""
    if _DEVICE.fullmatch(name := base + own):
        return name, None
    if parts := _LWM2M.fullmatch(name):
        return (parts[1] or "").rstrip(":/"), parts[2]
    if parts := _OF_DEVICE.fullmatch(name) or _LAST_PART.fullmatch(name):
        return parts[1], parts[2]
    return (base.rstrip("._-"), own) if base and own else (name, None)


def _is_sound(record: dict[str, Any]) -> bool:
    texts, numbers = ([record[label] for label in labels if label in record] for labels in (_TEXTS, _NUMBERS))
    return (
        bool(record)
        and all(type(text) is str and len(text) <= 512 for text in texts)
        and all(type(number) in (int, float) and abs(number) < 1e100 for number in numbers)
        and record.get("bver", 10) in VERSIONS
        and not any(label.endswith("_") for label in record)  # an extension that must be understood
    )
