"""JSON text as Python objects, and paths into them. Shared by the formats that are written in JSON."""

import re
from collections.abc import Container
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

import msgspec
import numpy as np

from offbeat_connectors.dialect import folded
from offbeat_connectors.formats.rows import Unreadable, clipped
from offbeat_connectors.readings import MAX_DEPTH, Fault

Scopes = tuple[Any, ...]  # an item, and then the objects around it, innermost first
ABSENT: Any = object()
UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
BROKEN: dict[str, Any] = {}  # stands for one line of several that is not JSON
FORM = re.compile(rb"(?:\S{0,200}\?)?([\w.%+-]{1,100}=[^&\r\n]*+&[^\r\n]*+)\s*")  # a form's body, or a query string
_DECODER = msgspec.json.Decoder()
_LENIENT = msgspec.json.Decoder(float_hook=float)  # which takes 1e999 for infinity
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
# Python's and Jackson's writers emit bare NaN and Infinity. Strings match too, so that their insides are passed over.
_NON_FINITE = re.compile(rb"(%s)|-?Infinity|NaN" % _STRING.pattern, re.DOTALL)
_STEPS, _NOT_STRUCTURE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff"), bytes(set(range(256)) - set(b'[{]}"'))


def load(data: bytes) -> list[dict[str, Any]]:
    """The objects in a record: one, an array of them, one to a line, or the fields of a form."""
    if data[0] in (0, 1):
        raise Unreadable(Fault.FRAMED)
    if too_deep(data):
        raise Unreadable(Fault.TOO_DEEP)
    try:
        values = _DECODER.decode_lines(data)
    except UNDECODABLE:
        values = _salvage(data.removeprefix(b"\xef\xbb\xbf"))
    if len(values) == 1 and type(values[0]) is dict:
        return values
    objects = [item for value in values for item in (value if type(value) is list else [value])]
    if not values or (objects and dict not in map(type, objects)):
        raise Unreadable(Fault.BAD_JSON)
    return [item if type(item) is dict else {} for item in objects]


def _salvage(data: bytes) -> list[Any]:
    if data.lstrip()[:1] not in b"{[" and (form := FORM.fullmatch(data)):
        return [dict(parse_qsl(form[1].decode(errors="replace"), keep_blank_values=True))]
    mended = _NON_FINITE.sub(lambda found: found[1] or b"null", data)
    with suppress(*UNDECODABLE):
        return _LENIENT.decode_lines(mended)
    lines = [_line(line) for line in data.splitlines() if line.strip()]
    # Otherwise it is one broken document, a few of whose lines happen to be JSON.
    return lines if 2 * sum(line is not BROKEN for line in lines) >= len(lines) else []


def _line(line: bytes) -> Any:
    with suppress(*UNDECODABLE):
        if line.startswith(b"{"):
            return _LENIENT.decode(_NON_FINITE.sub(lambda found: found[1] or b"null", line))
    return BROKEN


def too_deep(data: bytes) -> bool:
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    steps = b"".join(unescaped.translate(_STEPS, _NOT_STRUCTURE).split(b'"')[::2])
    return bool(np.frombuffer(steps, np.int8).cumsum().max(initial=0) > MAX_DEPTH)


def at(node: Any, path: str) -> Any:
    """Follows a path such as "tags.host" or "coding.0.code". A name may itself hold dots. Or gives ABSENT."""
    while True:
        if type(node) is dict:
            if path in node:
                return node[path]
            step, _, rest = path.partition(".")
            if not (rest and step in node):
                break
            node, path = node[step], rest
        elif type(node) is list:
            step, _, rest = path.partition(".")
            if not (step.isdecimal() and len(step) < 9 and int(step) < len(node)):
                break
            node, path = node[int(step)], rest or "."
        else:
            break
    return node if path == "." else ABSENT


def leaves(node: dict[str, Any] | list[Any], prefix: str = "", opened: Container[str] = ()) -> dict[str, Any]:
    """By path. An array is a leaf unless its folded path is among those `opened`."""
    found: dict[str, Any] = {}
    for name, value in node.items() if isinstance(node, dict) else enumerate(node):
        if len(prefix) > 1024:  # or a long name would be copied for everything under it
            raise Unreadable(Fault.BAD_FIELD)
        path = f"{prefix}{name}"
        if type(value) is dict or (type(value) is list and folded(path) in opened):
            found |= leaves(value, f"{path}.", opened)
        else:
            found[path] = value
    return found


def items(document: dict[str, Any], path: str | None) -> list[Scopes]:
    """The items of the array at a path, in which * stands for each item of an outer array. With none, the document."""
    found: list[Scopes] = [(document,)]
    for step in path.removesuffix(".*").split(".*.") if path else ():
        found = [
            (item if type(item) in (dict, list) else {}, *scopes) if item is not ABSENT else scopes
            for scopes in found
            for item in _array(at(scopes[0], step))
        ]
    return found


def _array(node: Any) -> list[Any]:
    """An object of arrays of one length, as {"time": [...], "temperature": [...]}, is an array of objects."""
    columns = {name: own for name, own in node.items() if type(own) is list} if type(node) is dict else {}
    if len(set(map(len, columns.values()))) == 1:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return node if type(node) is list else [ABSENT]


def inherited(scopes: Scopes, path: str) -> Any:
    """From an item, or else from the nearest of the objects around it."""
    for scope in scopes:
        if (found := at(scope, path)) is not ABSENT:
            return found
    return ABSENT


def as_name(value: Any) -> str | None:
    if type(value) is str and len(value) <= 300:
        return value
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
