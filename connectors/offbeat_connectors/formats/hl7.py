"""HL7 v2: its messages, and the results in ORU^R01."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from offbeat_connectors.dialect import Dialect
from offbeat_connectors.formats.hl7_adt import events
from offbeat_connectors.formats.hl7_fields import BLANK, NO_VALUE, Segment, Separators, iso, separators_of, text_of
from offbeat_connectors.formats.hl7_patient import Identity, Segments, alias_rows
from offbeat_connectors.formats.json import is_number
from offbeat_connectors.formats.rows import Envelope, Row, Unreadable, clipped, revision_of, without_clashes
from offbeat_connectors.readings import OR, RETRACT, SET, Fault, Skip
from offbeat_connectors.visits import VisitNote

_SEGMENTS = frozenset({"MSH", "EVN", "PID", "MRG", "PV1", "OBR", "OBX", "SPM"})
_WITHDRAWN, _NO_RESULT = {"D", "W"}, {"X", "I", "N", "O"}  # OBX-11
_TEST_FLAGS, _DOUBT_FLAGS = {"DEMO", "TEST", "CAL"}, {"QUES", "INV", "NAV", "<", ">"}  # OBX-8
# Of OBX: type, identifier, unit, flags and status; then the channel's sub-id, method, equipment and site.
_DESCRIBING = itemgetter(2, 3, 6, 8, 11, 4, 17, 18, 20)
_HEADER = re.compile(r"MSH([^\w\s])((?:(?!\1)[^\w\s]){4,5})\1")
_BREAKS = str.maketrans(dict.fromkeys("\n\x0b\x1c\ufeff", "\r"))  # line ends, MLLP's frame and byte-order marks
# A specimen, or the start of a laboratory's own code, as in UGLU. Its "Glucose" is then not the blood's.
_OTHER_FLUID = re.compile(r"UR(?:$|[CTN]$|INE)|CSF|PLR|PRT|SNV|STL|BDY|FLU$|122575003|258450006", re.IGNORECASE)
_FLUID_CODE = re.compile(r"(U|CSF)[-_ ]?[A-Z]", re.IGNORECASE)


def parse(data: bytes, envelope: Envelope, dialect: Dialect) -> Iterator[Row]:
    lines = [line for line in text_of(data, dialect).translate(_BREAKS).split("\r") if line[:3] in _SEGMENTS]
    starts = [place for place, line in enumerate(lines) if line.startswith("MSH")]
    if not starts:
        raise Unreadable(Fault.BAD_MESSAGE)
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        header = _HEADER.match(lines[start])
        if header and len(set(header[2])) == len(header[2]):
            segments = [line.split(header[1]) + BLANK for line in lines[start:end]]
            segments[0].insert(1, header[1])  # MSH-1 is the separator itself
            yield from _Message(segments, separators_of(header[1] + header[2]), envelope, dialect).rows()
        else:
            yield Row(reason=Fault.BAD_MESSAGE)


class _Measure(NamedTuple):
    """What an OBX says but for its value and its time. A monitor says the same every few seconds."""

    kind: str
    status: str
    test: bool
    doubtful: bool
    variable: str
    ignored: bool
    unit: str | None
    path: str  # its sub-id
    parents: tuple[str, ...]  # the sub-ids that contain it, nearest first: 1.5.1.0 or 1.5.1 contains 1.5.1.2
    channel: str


def _measure(fields: tuple[str, ...], order: str, fluid: str, marks: Separators, dialect: Dialect) -> _Measure:
    (kind, identifier, unit, flagged, status), get = fields[:5], marks.get
    flags, channels = set(map(get, flagged.split(marks.repeat))), list(map(get, fields[5:]))
    codes, texts = ([get(identifier, component) for component in pair] for pair in ((1, 4), (2, 5)))
    variable, path = _variable(codes, texts, channels, fluid, dialect), channels[0]
    return _Measure(
        get(kind),
        get(status),
        bool(flags & _TEST_FLAGS) and not dialect.keep_test_data,
        bool(flags & _DOUBT_FLAGS),
        variable,
        dialect.ignores(variable),
        _unit(*(get(unit, component) for component in (1, 2, 4, 5))),
        re.sub(r"(\.0)+$", "", path),
        tuple(reversed([path[: dot.start()] for dot in re.finditer(r"\.", path)])),
        clipped(" ".join([codes[0], *channels, order])),
    )


_remembered_measure = lru_cache(4096)(_measure)


def _variable(codes: list[str], texts: list[str], channels: list[str], fluid: str, dialect: Dialect) -> str:
    on_channels = (f"{codes[0]}@{channel}" for channel in channels if channel)
    if variable := next(filter(dialect.knows, on_channels), None):
        return variable
    marked = _FLUID_CODE.match(codes[0])
    if marked and not texts[0].lower().startswith(marked[1].lower()):
        texts = []
    elif _OTHER_FLUID.match(fluid):
        # The same code may serve for every fluid. What is itself measured in urine, such as its volume, keeps its name.
        name = dialect.choose(codes, texts)
        local = not re.fullmatch(r"\d+-\d", codes[0]) and "urine" not in name.lower()
        return f"{codes[0]}@{fluid}" if local and dialect.knows(name) else name
    return dialect.choose(codes, texts)


def _unit(code: str, text: str, other_code: str, other_text: str) -> str | None:
    if code.lower() in ("10", "x10") and text[:1].isdigit():  # 10^9/L, sent with its caret unescaped
        code, text = f"{code}^{text}", ""
    return OR.join(dict.fromkeys(one for one in (code, text, other_code, other_text) if one not in NO_VALUE)) or None


class _Order(NamedTuple):
    """What the segments before some results say of them all."""

    entity: str | None
    authority: str | None
    identities: list[Identity]  # that, and the patient's other record numbers
    visit: str | None
    code: str
    fluid: str
    observed: str
    location: str | None
    revision: int  # of a result that corrects none
    dated: dict[str, str]  # so far, the time of each result that may be a parent, by its `path`


class _Message(Segments):
    def __init__(self, segments: list[Segment], marks: Separators, envelope: Envelope, dialect: Dialect) -> None:
        super().__init__(segments[0], marks, envelope, dialect)
        self._segments = segments

    def rows(self) -> list[Row]:
        if self.get("MSH", 11) in ("T", "D") and not self.dialect.keep_test_data:  # training, debugging
            return [Row(reason=Skip.TEST)]
        if (kind := self.get("MSH", 9)) == "ADT":
            return events(self, self._segments[1:]) or [Row(reason=Skip.NO_READING)]
        rows, specimens, order = [], self._specimens(), None
        aliases: dict[Identity, list[Row]] = {}
        for place, segment in enumerate(self._segments[1:], 1):
            if (name := segment[0]) == "OBX":
                if kind == "ORU":
                    order = order or self._order()
                    row = self._result(segment, order)
                    rows.append(row)
                    if len(order.identities) > 1 and not row.reason and order.identities[0] not in aliases:
                        aliases[order.identities[0]] = alias_rows(order.identities, row.time)
                continue
            if name == "PID":
                self.latest = {kept: self.latest[kept] for kept in ("MSH", "EVN") if kept in self.latest}
            elif name == "OBR":
                self.latest["SPM"] = specimens.get(place, BLANK)
            self.latest[name], order = segment, None
        return [*without_clashes(rows, self.dialect), *chain.from_iterable(aliases.values())] or [
            Row(reason=Skip.NO_READING)
        ]

    def _specimens(self) -> dict[int, Segment]:
        """By the place of its OBR, since an SPM comes after the results that it governs."""
        found, order = {}, 0
        for place, segment in enumerate(self._segments):
            if segment[0] == "OBR":
                order = place
            elif segment[0] == "SPM":
                found[order] = segment
        return found

    def _order(self) -> _Order:
        issued = iso(self.get("OBR", 22) or self.get("MSH", 7), self.offset)
        about = self.get("OBR", 4), self.get("OBR", 15) or self.get("SPM", 4), self.get("OBR", 7)
        identities = self.identities()
        number = self.visit_number()
        visit = VisitNote(number, self.care()).text() if number else None
        revision = revision_of(issued, corrects=False)
        return _Order(*identities[0], identities, visit, *about, self.location(), revision, {})

    def _result(self, segment: Segment, order: _Order) -> Row:
        fields = _DESCRIBING(segment)
        get = self.marks.get
        describe = _remembered_measure if sum(map(len, fields)) < 1000 else _measure
        own = describe(fields, order.code, order.fluid, self.marks, self.dialect)
        if (observed := get(segment[14])) not in NO_VALUE:
            order.dated[own.path] = observed
        else:
            observed = next(filter(None, map(order.dated.get, own.parents)), "") if order.dated else ""
        if own.test:
            return Row(reason=Skip.TEST)
        if "\ufffd" in own.variable or "\ufffd" in (order.entity or ""):
            return Row(reason=Fault.BAD_TEXT)
        if own.ignored:
            return Row(reason=Skip.IGNORED)
        cell, corrects, action = segment[5], own.status == "C", SET
        value, numeric = get(cell, 2 if own.kind == "SN" else 1), own.kind in ("NM", "SN")
        numeric = numeric and not (self.marks.repeat in cell and get(cell, repeat=1))
        doubtful = own.doubtful or (own.kind == "SN" and (get(cell) not in ("", "=") or get(cell, 3)))
        # A result that is corrected to anything but a number no longer stands.
        if own.status in _WITHDRAWN or (corrects and (doubtful or not (numeric and value and is_number(value)))):
            action = RETRACT
        elif own.status in _NO_RESULT or not numeric:
            return Row(reason=Skip.NO_READING)
        elif doubtful:
            return Row(reason=Skip.DOUBTFUL)
        elif value == '""':  # HL7's way to erase
            action = RETRACT
        reading, unit = (value, own.unit) if action == SET else (None, None)
        time = self.time(observed, order.observed)
        revision = order.revision + (corrects or action == RETRACT)
        notes = revision, own.channel, order.authority, None, order.location, order.visit
        return Row(order.entity, time, own.variable, reading, unit, action, None, *notes)
