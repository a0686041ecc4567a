"""HL7 v2: the results in ORU^R01, and ADT^A03 (discharge) as a close."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import hl7

from offbeat_connectors.dialect import HL7_FIELD, STAMP, Dialect
from offbeat_connectors.formats.rows import Envelope, Row, Unreadable, clipped, outside, stamp_of
from offbeat_connectors.readings import CLOSE, RETRACT, SET, Fault, Skip

_WITHDRAWN, _NO_RESULT = {"D", "W"}, {"X", "I", "N", "O"}  # OBX-11
_TEST_FLAGS, _DOUBT_FLAGS = {"DEMO", "TEST", "CAL"}, {"QUES", "INV", "NAV", "<", ">"}  # OBX-8
_HEADER = re.compile(r"MSH([^\w\s])((?:(?!\1)[^\w\s]){4,5})\1")
_TIME = re.compile(r"(\d{4})(\d\d)(\d\d)(?:(\d\d)(?:(\d\d)(\d\d(?:\.\d+)?)?)?)?([+-]\d{4})?")
_BREAKS = re.compile(r"[\r\n\x0b\x1c\ufeff]+")  # line ends, MLLP's frame and byte-order marks


def parse(data: bytes, envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
    # A name or a note in another encoding must not cost the readings. Ids and codes are checked below.
    lines = [line for line in _BREAKS.split(data.decode(dialect.encoding, "replace")) if line.strip()]
    starts = [place for place, line in enumerate(lines) if line.startswith("MSH")]
    if not starts:
        raise Unreadable(Fault.BAD_MESSAGE)
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        header = _HEADER.match(lines[start])
        if header and len(set(header[2])) == len(header[2]):
            wanted = [line for line in lines[start:end] if line[:3] in ("MSH", "EVN", "PID", "PV1", "OBR", "OBX")]
            yield from _Message(hl7.parse("\r".join(wanted)), header[1] + header[2], envelope, dialect).rows()
        else:
            yield Row(reason=Fault.BAD_MESSAGE)


class _Message:
    def __init__(self, segments: Any, separators: str, envelope: Envelope, dialect: Dialect) -> None:
        self._segments, self._envelope, self._dialect = segments, envelope, dialect
        self._latest: dict[str, Any] = {"MSH": segments[0]}  # by kind, the segments that govern an OBX
        # The library's own unescaping logs the field, and repeats a character as often as the message asks.
        self._escape = re.compile("{0}([FSRET]){0}".format(re.escape(separators[3])))
        self._escaped = dict(zip("FSRET", separators, strict=False))

    def rows(self) -> list[Row]:
        if self._get("MSH", 11) in ("T", "D") and not self._dialect.keep_test_data:  # training, debugging
            return [Row(reason=Skip.TEST)]
        kind, results = (self._get("MSH", 9), self._get("MSH", 9, 2)), []
        for segment in self._segments[1:]:
            name = str(segment[0])
            if name == "PID":
                self._latest = {kept: self._latest[kept] for kept in ("MSH", "EVN") if kept in self._latest}
            self._latest[name] = segment
            if name == "OBX" and kind[0] == "ORU":
                results.append((self._get("OBX", 4), self._result()))
        if kind == ("ADT", "A03"):
            time = self._time(self._get("PV1", 45), self._get("EVN", 6), self._get("EVN", 2), self._get("MSH", 7))
            return [Row(self._entity(), time, action=CLOSE)]
        seen = defaultdict(set)
        for channel, row in results:
            if row.action == SET and not row.reason:
                seen[row[:3]].add((channel, row.value))
        clashes = {key for key, found in seen.items() if all(len(set(part)) > 1 for part in zip(*found, strict=True))}
        rows = [row._replace(reason=Fault.TWO_CHANNELS) if row[:3] in clashes else row for _, row in results]
        return rows or [Row(reason=Skip.NO_READING)]

    def _result(self) -> Row:
        kind, status, segment = self._get("OBX", 2), self._get("OBX", 11), self._latest["OBX"]
        flags = {self._get("OBX", 8, repeat=place) for place in range(len(segment[8]) if len(segment) > 8 else 0)}
        if flags & _TEST_FLAGS and not self._dialect.keep_test_data:
            return Row(reason=Skip.TEST)
        codes, texts = ([self._get("OBX", 3, component) for component in pair] for pair in ((1, 4), (2, 5)))
        on_channel = f"{codes[0]}@{self._get('OBX', 4)}"
        variable = on_channel if self._dialect.knows(on_channel) else self._dialect.choose(codes, texts)
        row = Row(self._entity(), self._time(self._get("OBX", 14), self._get("OBR", 7)), variable)
        if "\ufffd" in f"{row.entity}{variable}":
            return Row(reason=Fault.BAD_FIELD)
        if self._dialect.ignores(variable):
            return Row(reason=Skip.IGNORED)
        if status in _WITHDRAWN:
            return row._replace(action=RETRACT)
        if status in _NO_RESULT or kind not in ("NM", "SN") or self._get("OBX", 5, repeat=1):
            return Row(reason=Skip.NO_READING)
        value = self._get("OBX", 5, 2 if kind == "SN" else 1)
        inexact = kind == "SN" and (self._get("OBX", 5) not in ("", "=") or self._get("OBX", 5, 3))
        if inexact or flags & _DOUBT_FLAGS:
            return row._replace(action=RETRACT) if status == "C" else Row(reason=Skip.DOUBTFUL)
        if value == '""':  # HL7's way to erase
            return row._replace(action=RETRACT)
        unit = self._get("OBX", 6)
        # IEEE 11073 gives a number first, and its name second.
        return row._replace(value=value, unit=(unit.isdecimal() and self._get("OBX", 6, 2)) or unit or None)

    def _entity(self) -> str | None:
        source = self._dialect.entity or "PID-3"
        found = HL7_FIELD.fullmatch(source)
        entity = self._get(found[1], int(found[2]), int(found[3] or 1)) if found else outside(source, self._envelope)
        return None if entity == '""' else entity

    def _time(self, *texts: str) -> str | int | None:
        if self._dialect.time == (STAMP,):
            return stamp_of(self._envelope)
        text = next(filter(None, texts), None)
        if text is None or not (found := _TIME.fullmatch(text)):
            return text and f"?{text}"  # which no epoch or other form can match
        year, month, day, hour, minute, second, offset = found.groups("")
        return f"{year}-{month}-{day}T{hour or '00'}:{minute or '00'}:{second or '00'}{offset}"

    def _get(self, kind: str, field: int, component: int = 1, repeat: int = 0) -> str:
        node = self._latest.get(kind, "")
        for place in (field, repeat, component - 1, 0):
            parts = [node] if isinstance(node, str) else node
            node = list.__getitem__(parts, place) if place < len(parts) else ""
        return self._escape.sub(lambda found: self._escaped[found[1]], clipped(node).strip())
