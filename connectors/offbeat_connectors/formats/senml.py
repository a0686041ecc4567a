"""SenML JSON (RFC 8428)."""

import re
from collections.abc import Iterator
from typing import Any

from offbeat_connectors.dialect import Dialect
from offbeat_connectors.formats.documents import load
from offbeat_connectors.formats.rows import Envelope, Row, Unreadable, outside, stamp_of
from offbeat_connectors.readings import Fault, Skip

VERSIONS = (*range(1, 11), 26)  # 26 adds secondary units (RFC 9100)
RELATIVE_BELOW = 2**28  # seconds
_TEXTS, _NUMBERS = ("bn", "bu", "n", "u"), ("bt", "bv", "bs", "bver", "t", "v", "s")
_DEVICE = re.compile(r"urn:(?:dev:(?:ow|mac)|uuid):[^:/_]+")
_OF_DEVICE = re.compile(rf"({_DEVICE.pattern})_([^:/]+)")
_LAST_PART = re.compile(r"(.+)[:/]([^:/]+)", re.DOTALL)


def parse(data: bytes, envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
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
        entity, variable = _split(base.get("bn", ""), record.get("n", ""))
        if dialect.entity:  # so a name with one part is a variable's
            variable = variable or (None if _DEVICE.fullmatch(entity) else entity)
            entity = outside(dialect.entity, envelope) or ""
        seconds, stamp = base.get("bt", 0) + record.get("t", 0), stamp_of(envelope)
        since = 0 if seconds >= RELATIVE_BELOW else stamp
        yield Row(entity, None if since is None else since + round(seconds * 1e6), variable or unit, value, unit)


def _split(base: str, own: str) -> tuple[str, str | None]:
    """Entity and variable. A name that is only a device's says nothing of the quantity."""
    if _DEVICE.fullmatch(name := base + own):
        return name, None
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
