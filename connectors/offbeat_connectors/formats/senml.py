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
        name = base.get("bn", "") + record.get("n", "")
        # A name that is only a device's says nothing of the quantity, which its unit then stands for.
        parts = None if _DEVICE.fullmatch(name) else _LAST_PART.fullmatch(name[:1024])
        entity, variable = parts.groups() if parts else (name, unit)
        if dialect.entity:
            entity, variable = outside(dialect.entity, envelope), variable if parts or _DEVICE.fullmatch(name) else name
        seconds, stamp = base.get("bt", 0) + record.get("t", 0), stamp_of(envelope)
        since = 0 if seconds >= RELATIVE_BELOW else stamp
        yield Row(entity, None if since is None else since + round(seconds * 1e6), variable, value, unit)


def _is_sound(record: dict[str, Any]) -> bool:
    texts, numbers = ([record[label] for label in labels if label in record] for labels in (_TEXTS, _NUMBERS))
    return (
        bool(record)
        and all(type(text) is str and len(text) <= 512 for text in texts)
        and all(type(number) in (int, float) and abs(number) < 1e100 for number in numbers)
        and record.get("bver", 10) in VERSIONS
        and not any(label.endswith("_") for label in record)  # an extension that must be understood
    )
