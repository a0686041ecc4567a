"""InfluxDB line protocol. A line becomes the object that Telegraf's JSON would be, so the same paths apply."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from offbeat_connectors.dialect import STAMP, Dialect
from offbeat_connectors.formats.json import mapped
from offbeat_connectors.formats.rows import Envelope, Row, Unreadable, clipped
from offbeat_connectors.readings import Fault

_NAME, _QUOTED = r"(?:\\.|[^\\,= ])++", r'"(?:\\.|[^\\"])*+"'
_PAIR = rf"({_NAME})=({_QUOTED}|{_NAME})"
_TAG = rf"({_NAME})=((?:\\.|[^\\, ])++)"
_LINE = re.compile(
    rf"(?P<name>(?:\\.|[^\\, ])++)(?P<tags>(?:,{_TAG})*+) ++(?P<fields>{_PAIR}(?:,{_PAIR})*+)(?: ++(?P<time>-?\d++))?"
)
_TAGS, _FIELDS = re.compile(f",{_TAG}"), re.compile(f"(?:^|,){_PAIR}")
_ESCAPE, _INTEGER = re.compile(r'\\([,= "\\])'), re.compile(r"(-?\d++)[iu]")


def parse(data: bytes, envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
    mapping, untimed = _mappings(dialect)
    for line in map(bytes.strip, data.removeprefix(b"\xef\xbb\xbf").splitlines()):
        if line and not line.startswith(b"#"):
            try:
                point = _point(line, dialect)
                yield from mapped((point,), envelope, mapping if point["timestamp"] else untimed)
            except Unreadable as fault:
                yield Row(reason=fault.args[0])


@lru_cache(64)
def _mappings(dialect: Dialect) -> tuple[Dialect, Dialect]:
    """For a line with a time, and for one without."""
    mapping = replace(dialect, entity=dialect.entity or "series", time=dialect.time or ("timestamp",), fields="fields")
    return mapping, replace(mapping, time=dialect.time or (STAMP,))


def _point(line: bytes, dialect: Dialect) -> dict[str, Any]:
    try:
        found = _LINE.fullmatch(line.decode())
    except UnicodeDecodeError:
        found = None
    if not found:
        raise Unreadable(Fault.BAD_MESSAGE)
    name = clipped(_plain(found["name"]))
    tags = {_plain(key): _plain(value) for key, value in sorted(_TAGS.findall(found["tags"]))}
    fields = {}
    for key, value in _FIELDS.findall(found["fields"]):
        field, integer = name if key == "value" else _plain(key), _INTEGER.fullmatch(value)
        variable = f"{name}.{field}" if dialect.knows(f"{name}.{field}") and not dialect.prefix else field
        fields[variable] = integer[1] if integer else value.strip('"')
    # Every tag counts, as in InfluxDB: leaving one out could merge two stations.
    series = (
        ",".join(f"{key}={value}" for key, value in tags.items()) if len(tags) > 1 else next(iter(tags.values()), name)
    )
    return {
        "name": name,
        "tags": tags,
        "fields": fields,
        "timestamp": found["time"],
        "series": tags.get("entity", series),
    }


def _plain(text: str) -> str:
    return _ESCAPE.sub(r"\1", text) if "\\" in text else text
