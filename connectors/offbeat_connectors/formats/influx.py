"""InfluxDB line protocol. A line becomes the object that Telegraf's JSON would be, so the same paths apply."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from offbeat_connectors.dialect import STAMP, Dialect
from offbeat_connectors.formats.json import mapped
from offbeat_connectors.formats.rows import Envelope, Message, Row, Unreadable, clipped
from offbeat_connectors.readings import SET, Fault

_NAME, _QUOTED = r"(?:\\.|[^\\,= ])++", r'"(?:\\.|[^\\"])*+"'
_PAIR = rf"({_NAME})=({_QUOTED}|{_NAME})"
_TAG = rf"({_NAME})=((?:\\.|[^\\, ])++)"
_LINE = re.compile(
    rf"(?P<name>(?:\\.|[^\\, ])++)(?P<tags>(?:,{_TAG})*+) ++(?P<fields>{_PAIR}(?:,{_PAIR})*+)(?: ++(?P<time>-?\d++))?"
)
_TAGS, _FIELDS = re.compile(f",{_TAG}"), re.compile(f"(?:^|,){_PAIR}")
_ESCAPE, _INTEGER = re.compile(r'\\([,= "\\])'), re.compile(r"(-?\d++)[iu]")
# Nearly every line: plain numbers, a time, and nothing escaped.
_USUAL = re.compile(
    r'([^\\ #][^\\ ]{0,500}) ((?:[^\\,= "]{1,100}=-?[0-9]+(?:\.[0-9]+|i)?(?:,(?! )|(?= ))){1,64}) ([0-9]+)'
)


def parse(data: bytes, envelope: Envelope, dialect: Dialect) -> list[Row]:
    rows: list[Row] = []
    for line in map(bytes.strip, data.removeprefix(b"\xef\xbb\xbf").splitlines()):
        if line.isascii() and (usual := _USUAL.fullmatch(line.decode())):
            series, fields, time = usual.groups()
            parts = f"{fields},".replace("i,", ",").replace("=", ",").split(",")  # an integer ends in i
            if pattern := _pattern(series, tuple(parts[:-1:2]), dialect):
                for entity, variable, unit, reason, place in pattern:
                    rows.append(Row(entity, time, variable, float(parts[place]), unit, SET, reason))
                continue
        if line and not line.startswith(b"#"):
            try:
                point, (mapping, untimed) = _point(line, dialect), _mappings(dialect)
                rows += mapped((point,), envelope, mapping if point["timestamp"] else untimed)
            except Unreadable as fault:
                rows.append(Row(reason=fault.args[0]))
    return rows


def forget_names() -> None:
    _pattern.cache_clear()


@lru_cache(2**15)
def _pattern(series: str, keys: tuple[str, ...], dialect: Dialect) -> list[tuple[Any, ...]] | None:
    """The rows of any usual line of a series with these fields, and where each one's value is among its parts.

    They are found by the full rules, from a line whose values are those places. None if more rests on the values.
    """
    paths = *dialect.entities, dialect.prefix or "", dialect.unit, dialect.known_at
    if (
        dialect.time
        or "usUnits" in keys
        or dialect.cell
        or any(path.startswith(("$", "fields", "timestamp")) for path in paths)
    ):
        return None
    line = f"{series} {','.join(f'{key}={2 * place + 1}' for place, key in enumerate(keys))} 0"
    try:
        rows = mapped((_point(line.encode(), dialect),), Message(None), _mappings(dialect)[0])
    except Unreadable:
        return None
    return [(row.entity, row.variable, row.unit, row.reason, int(row.value or 1)) for row in rows]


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
