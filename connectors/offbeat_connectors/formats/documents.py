"""JSON text as Python objects, and paths into them. Shared by the formats that are written in JSON."""

import re
from typing import Any

import msgspec
import numpy as np

from offbeat_connectors.formats.rows import Unreadable, clipped
from offbeat_connectors.readings import MAX_DEPTH, Fault

ABSENT: Any = object()
UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_DECODER = msgspec.json.Decoder()
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
# Python's and Jackson's writers emit bare NaN and Infinity. Strings match too, so that their insides are passed over.
_NON_FINITE = re.compile(rb"(%s)|-?Infinity|NaN" % _STRING.pattern, re.DOTALL)


def load(data: bytes) -> list[dict[str, Any]]:
    """The objects in a record: one, an array of them, or one to a line."""
    if data[0] in (0, 1):
        raise Unreadable(Fault.FRAMED)
    if too_deep(data):
        raise Unreadable(Fault.TOO_DEEP)
    try:
        values = _DECODER.decode_lines(data)
    except UNDECODABLE:
        try:
            mended = _NON_FINITE.sub(lambda found: found[1] or b"null", data.removeprefix(b"\xef\xbb\xbf"))
            values = _DECODER.decode_lines(mended)
        except UNDECODABLE:
            raise Unreadable(Fault.BAD_JSON) from None
    objects = [item for value in values for item in (value if type(value) is list else [value])]
    if not values or (objects and dict not in map(type, objects)):
        raise Unreadable(Fault.BAD_JSON)
    return [item if type(item) is dict else {} for item in objects]


def too_deep(data: bytes) -> bool:
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    bare = np.frombuffer(_STRING.sub(b"", data), np.uint8)
    return bool((np.isin(bare, list(b"[{")).cumsum() - np.isin(bare, list(b"]}")).cumsum() > MAX_DEPTH).any())


def at(node: Any, path: str) -> Any:
    """Follows a path such as "tags.host" or "coding.0.code". A name may itself hold dots. Or gives ABSENT."""
    if type(node) is dict and path in node:
        return node[path]
    step, _, rest = path.partition(".")
    if type(node) is list and step.isdecimal() and int(step) < len(node):
        return at(node[int(step)], rest) if rest else node[int(step)]
    if type(node) is dict and step in node and rest:
        return at(node[step], rest)
    return node if path == "." else ABSENT


def leaves(node: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By path. Arrays are leaves."""
    found: dict[str, Any] = {}
    for name, value in node.items():
        if len(prefix) > 1024:  # or a long name would be copied for everything under it
            raise Unreadable(Fault.BAD_FIELD)
        found |= leaves(value, f"{prefix}{name}.") if type(value) is dict else {prefix + name: value}
    return found


def as_name(value: Any) -> str | None:
    if value is ABSENT or value is None:
        return None
    if type(value) not in (str, int):
        raise Unreadable(Fault.BAD_FIELD)
    return clipped(str(value))


def as_value(value: Any) -> float | str | None:
    """Whole numbers go as text, since they may be too large for a float."""
    if type(value) not in (float, int, str, type(None)):
        raise Unreadable(Fault.BAD_VALUE)
    return str(value) if type(value) is int else value
