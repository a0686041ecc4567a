"""HL7 v2: the results in ORU^R01, and ADT^A03 (discharge) as a close."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import hl7

from offbeat_connectors.dialect import HL7_FIELD, STAMP, Dialect
from offbeat_connectors.formats.json import is_number
from offbeat_connectors.formats.rows import (
    Envelope,
    Row,
    Unreadable,
    clipped,
    joined,
    outside,
    revision_of,
    stamp_of,
    without_clashes,
)
from offbeat_connectors.readings import CLOSE, OR, RETRACT, Fault, Skip

_SEGMENTS = ("MSH", "EVN", "PID", "PV1", "OBR", "OBX", "SPM")
_WITHDRAWN, _NO_RESULT = {"D", "W"}, {"X", "I", "N", "O"}  # OBX-11
_TEST_FLAGS, _DOUBT_FLAGS = {"DEMO", "TEST", "CAL"}, {"QUES", "INV", "NAV", "<", ">"}  # OBX-8
_CHANNEL_FIELDS = (4, 17, 18, 20)  # of OBX: sub-id, method, equipment and site
_PREFERRED_IDS = {"MR": 0, "PI": 1, "PT": 2}  # PID-3.5: medical record, internal and external numbers
_HEADER = re.compile(r"MSH([^\w\s])((?:(?!\1)[^\w\s]){4,5})\1")
_CHARACTER_SET = re.compile(rb"MSH([^\w\s])(?:(?:(?!\1)[^\r\n])*+\1){16}(?:8859/(\d\d?)|(BIG-5|GB 18030))")  # MSH-18
_TIME = re.compile(r"(\d{4})(\d\d)(\d\d)(?:(\d\d)(?:(\d\d)(\d\d(?:\.\d+)?)?)?)?([+-]\d{4})?")
_BREAKS = re.compile(r"[\r\n\x0b\x1c\ufeff]+")  # line ends, MLLP's frame and byte-order marks
# A specimen, or the start of a laboratory's own code, as in UGLU. Its "Glucose" is then not the blood's.
_OTHER_FLUID = re.compile(r"UR(?:$|[CTN]$|INE)|CSF|PLR|PRT|SNV|STL|BDY|FLU$|122575003|258450006", re.IGNORECASE)
_FLUID_CODE = re.compile(r"(U|CSF)[-_ ]?[A-Z]", re.IGNORECASE)


def parse(data: bytes, envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
    lines = [line for line in _BREAKS.split(_text(data, dialect)) if line.strip()]
    starts = [place for place, line in enumerate(lines) if line.startswith("MSH")]
    if not starts:
        raise Unreadable(Fault.BAD_MESSAGE)
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        header = _HEADER.match(lines[start])
        if header and len(set(header[2])) == len(header[2]):
            wanted = [line for line in lines[start:end] if line[:3] in _SEGMENTS]
            yield from _Message(hl7.parse("\r".join(wanted)), header[1] + header[2], envelope, dialect).rows()
        else:
            yield Row(reason=Fault.BAD_MESSAGE)


def _text(data: bytes, dialect: Dialect) -> str:
    """MSH-18 counts only for bytes that the dialect cannot read, since engines that recode a message leave it as it
    was.
    """
    with suppress(UnicodeDecodeError):
        return data.decode(dialect.encoding)
    if stated := _CHARACTER_SET.search(data[:2000]):
        with suppress(LookupError):
            return data.decode(
                f"iso8859-{stated[2].decode()}" if stated[2] else re.sub("[- ]", "", stated[3].decode()), "replace"
            )
    return data.decode(
        dialect.encoding, "replace"
    )  # a name or a note must not cost the readings; ids are checked later


def _iso(text: str, offset: str = "") -> str:
    if not (found := _TIME.fullmatch(text)):
        return f"?{text}"  # which no epoch or other form can match
    year, month, day, hour, minute, second, own = found.groups("")
    return f"{year}-{month}-{day}T{hour or '00'}:{minute or '00'}:{second or '00'}{own or offset}"


class _Message:
    def __init__(self, segments: Any, separators: str, envelope: Envelope, dialect: Dialect) -> None:
        self._segments, self._envelope, self._dialect = segments, envelope, dialect
        self._latest: dict[str, Any] = {"MSH": segments[0]}  # by kind, the segments that govern an OBX
        # The library's own unescaping logs the field, and repeats a character as often as the message asks.
        self._escape = re.compile("{0}([FSRET]){0}".format(re.escape(separators[3])))
        self._escaped = dict(zip("FSRET", separators, strict=False))
        sent = _TIME.fullmatch(self._get("MSH", 7))
        self._offset = (sent and sent[7]) or ""  # the default for every time in the message
        self._dated: dict[str, str] = {}  # under this OBR, the time of each row that may be a parent, by its sub-id
        self._who: tuple[str | None, str | None] | None = None

    def rows(self) -> list[Row]:
        if self._get("MSH", 11) in ("T", "D") and not self._dialect.keep_test_data:  # training, debugging
            return [Row(reason=Skip.TEST)]
        kind, rows, specimens = (self._get("MSH", 9), self._get("MSH", 9, 2)), [], self._specimens()
        for place, segment in enumerate(self._segments[1:], 1):
            name = str(segment[0])
            if name == "PID":
                self._latest = {kept: self._latest[kept] for kept in ("MSH", "EVN") if kept in self._latest}
            if name == "OBR" and place in specimens:
                self._latest["SPM"] = specimens[place]
            elif name == "OBR":
                self._latest.pop("SPM", None)
            if name != "OBX":
                self._dated, self._who = {}, None
            self._latest[name] = segment
            if name == "OBX" and kind[0] == "ORU":
                rows.append(self._result())
        if kind == ("ADT", "A03"):
            time = self._time(self._get("PV1", 45), self._get("EVN", 6), self._get("EVN", 2), self._get("MSH", 7))
            entity, authority = self._entity()
            return [Row(entity, time, action=CLOSE, authority=authority)]
        return without_clashes(rows, self._dialect) or [Row(reason=Skip.NO_READING)]

    def _specimens(self) -> dict[int, Any]:
        """By the place of its OBR, since an SPM comes after the results that it governs."""
        found, order = {}, 0
        for place, segment in enumerate(self._segments):
            order = place if (name := str(segment[0])) == "OBR" else order
            if name == "SPM":
                found[order] = segment
        return found

    def _result(self) -> Row:
        kind, status, observed = self._get("OBX", 2), self._get("OBX", 11), self._observed()
        flags = {self._get("OBX", 8, repeat=place) for place in range(self._repeats("OBX", 8))}
        if flags & _TEST_FLAGS and not self._dialect.keep_test_data:
            return Row(reason=Skip.TEST)
        channels = [self._get("OBX", field) for field in _CHANNEL_FIELDS]
        (entity, authority), variable, corrects = self._entity(), self._variable(channels), status == "C"
        if "\ufffd" in f"{entity}{variable}":
            return Row(reason=Fault.BAD_TEXT)
        if self._dialect.ignores(variable):
            return Row(reason=Skip.IGNORED)
        issued = _iso(self._get("OBR", 22) or self._get("MSH", 7), self._offset)
        channel = clipped(" ".join([self._get("OBX", 3), *channels, self._get("OBR", 4)]))
        row = Row(entity, self._time(observed, self._get("OBR", 7)), variable, channel=channel, authority=authority)
        withdrawal = row._replace(action=RETRACT, revision=revision_of(issued, corrects=True))
        value = self._get("OBX", 5, 2 if kind == "SN" else 1)
        numeric = kind in ("NM", "SN") and not self._get("OBX", 5, repeat=1)
        inexact = kind == "SN" and (self._get("OBX", 5) not in ("", "=") or self._get("OBX", 5, 3))
        doubtful = inexact or flags & _DOUBT_FLAGS
        # A result that is corrected to anything but a number no longer stands.
        if status in _WITHDRAWN or (corrects and (doubtful or not (numeric and value and is_number(value)))):
            return withdrawal
        if status in _NO_RESULT or not numeric:
            return Row(reason=Skip.NO_READING)
        if doubtful:
            return Row(reason=Skip.DOUBTFUL)
        if value == '""':  # HL7's way to erase
            return withdrawal
        return row._replace(value=value, unit=self._unit(), revision=revision_of(issued, corrects=corrects))

    def _observed(self) -> str:
        """OBX-14, or else that of the nearest row that contains this one: 1.5.1.0 or 1.5.1 contains 1.5.1.2."""
        path, own = self._get("OBX", 4), self._get("OBX", 14)
        if own not in ("", '""'):
            self._dated[re.sub(r"(\.0)+$", "", path)] = own
            return own
        parents = (path[: dot.start()] for dot in re.finditer(r"\.", path))
        return next(filter(None, map(self._dated.get, reversed(list(parents)))), "")

    def _variable(self, channels: list[str]) -> str:
        codes, texts = ([self._get("OBX", 3, component) for component in pair] for pair in ((1, 4), (2, 5)))
        on_channels = (f"{codes[0]}@{channel}" for channel in channels if channel)
        if variable := next(filter(self._dialect.knows, on_channels), None):
            return variable
        marked = _FLUID_CODE.match(codes[0])
        if marked and not texts[0].lower().startswith(marked[1].lower()):
            texts = []
        elif _OTHER_FLUID.match(fluid := self._get("OBR", 15) or self._get("SPM", 4)):
            # The same code may serve for every fluid. What is itself measured in urine, such as its volume, keeps its
            # name.
            name = self._dialect.choose(codes, texts)
            local = not re.fullmatch(r"\d+-\d", codes[0]) and "urine" not in name.lower()
            return f"{codes[0]}@{fluid}" if local and self._dialect.knows(name) else name
        return self._dialect.choose(codes, texts)

    def _unit(self) -> str | None:
        code, text, _, other_code, other_text = (self._get("OBX", 6, component) for component in range(1, 6))
        if code.lower() in ("10", "x10") and text[:1].isdigit():  # 10^9/L, sent with its caret unescaped
            code, text = f"{code}^{text}", ""
        return (
            OR.join(dict.fromkeys(one for one in (code, text, other_code, other_text) if one not in ("", '""'))) or None
        )

    def _entity(self) -> tuple[str | None, str | None]:
        """With the authority that assigned its id."""
        if self._who is None:
            sources, repeat = self._dialect.entities or ("PID-3",), self._patient_id()
            names = [self._named(source, repeat if "PID-3" in sources or len(sources) > 1 else 0) for source in sources]
            field = HL7_FIELD.fullmatch(sources[0]) if sources in (("PID-3",), ("PID-18",), ("PV1-19",)) else None
            authority = self._get(field[1], int(field[2]), 4, repeat if field[2] == "3" else 0) if field else ""
            self._who = joined(names), authority or None
        return self._who

    def _named(self, source: str, repeat: int) -> str | None:
        if not (found := HL7_FIELD.fullmatch(source)):
            return outside(source, self._envelope)
        place = repeat if (found[1], found[2]) == ("PID", "3") else 0
        return self._get(found[1], int(found[2]), int(found[3] or 1), place).replace('""', "")

    def _patient_id(self) -> int:
        """Which of PID-3's repetitions names the patient, whatever their order."""

        def rank(repeat: int) -> tuple[bool, int, bool, str, str]:
            number, authority, kind = (self._get("PID", 3, component, repeat) for component in (1, 4, 5))
            return number in ("", '""'), _PREFERRED_IDS.get(kind, len(_PREFERRED_IDS)), not authority, authority, number

        return min(range(min(self._repeats("PID", 3), 100)), key=rank, default=0)

    def _time(self, *texts: str) -> str | int | None:
        if self._dialect.time == (STAMP,):
            return stamp_of(self._envelope)
        return next((_iso(text, self._offset) for text in texts if text not in ("", '""')), None)

    def _repeats(self, kind: str, field: int) -> int:
        segment = self._latest.get(kind, ())
        return len(segment[field]) if len(segment) > field else 0

    def _get(self, kind: str, field: int, component: int = 1, repeat: int = 0) -> str:
        node = self._latest.get(kind, "")
        for place in (field, repeat, component - 1, 0):
            parts = [node] if isinstance(node, str) else node
            node = list.__getitem__(parts, place) if place < len(parts) else ""
        return self._escape.sub(lambda found: self._escaped[found[1]], clipped(node).strip()) if node else ""
