"""HL7 v2: the results in ORU^R01, and the moves, discharges, cancellations and merges in ADT."""

import re
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from offbeat_connectors.dialect import HL7_FIELD, STAMP, Dialect
from offbeat_connectors.formats.hl7_fields import FIELDS, TIME, Segment, Separators, iso, separators_of, text_of
from offbeat_connectors.formats.json import is_number
from offbeat_connectors.formats.rows import (
    Envelope,
    Row,
    Unreadable,
    clipped,
    joined,
    location,
    outside,
    revision_of,
    stamp_of,
    without_clashes,
)
from offbeat_connectors.readings import CLOSE, MERGE, MOVE, NAMESAKE, OR, REOPEN, RETRACT, SET, Fault, Skip

_SEGMENTS = frozenset({"MSH", "EVN", "PID", "MRG", "PV1", "OBR", "OBX", "SPM"})
_EVENTS = {"A03": CLOSE, "A11": CLOSE, "A13": REOPEN}
_EVENTS |= dict.fromkeys(("A01", "A02", "A04", "A06", "A07", "A12", "A17"), MOVE)
_EVENTS |= dict.fromkeys(("A18", "A34", "A36", "A40", "A41", "A42", "A47", "A49", "A50"), MERGE)
_PRIOR = {("PID", 3): 1, ("PID", 18): 3, ("PV1", 19): 5}  # the field of MRG that has what each used to be
_VISITS, _DATE_ALONE = ("PV1-19", "PID-18"), re.compile(r"\d{8}([+-]\d{4})?")
_WITHDRAWN, _NO_RESULT = {"D", "W"}, {"X", "I", "N", "O"}  # OBX-11
_TEST_FLAGS, _DOUBT_FLAGS = {"DEMO", "TEST", "CAL"}, {"QUES", "INV", "NAV", "<", ">"}  # OBX-8
# Of OBX: type, identifier, unit, flags and status; then the channel's sub-id, method, equipment and site.
_DESCRIBING = itemgetter(2, 3, 6, 8, 11, 4, 17, 18, 20)
_PREFERRED_IDS = {"MR": 0, "PI": 1, "PT": 2}  # PID-3.5: medical record, internal and external numbers
_HEADER = re.compile(r"MSH([^\w\s])((?:(?!\1)[^\w\s]){4,5})\1")
_BREAKS = str.maketrans(dict.fromkeys("\n\x0b\x1c\ufeff", "\r"))  # line ends, MLLP's frame and byte-order marks
_BLANK, _NONE = [""] * FIELDS, ("", '""')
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
            segments = [line.split(header[1]) + _BLANK for line in lines[start:end]]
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
    return OR.join(dict.fromkeys(one for one in (code, text, other_code, other_text) if one not in _NONE)) or None


class _Order(NamedTuple):
    """What the segments before some results say of them all."""

    entity: str | None
    authority: str | None
    code: str
    fluid: str
    observed: str
    location: str | None
    revision: int  # of a result that corrects none
    dated: dict[str, str]  # so far, the time of each result that may be a parent, by its `path`


class _Message:
    def __init__(self, segments: list[Segment], marks: Separators, envelope: Envelope, dialect: Dialect) -> None:
        self._segments, self._marks, self._envelope, self._dialect = segments, marks, envelope, dialect
        self._latest = {"MSH": segments[0]}  # by kind, the segments that govern an OBX
        sent = TIME.fullmatch(self._get("MSH", 7))
        self._offset = (sent and sent[7]) or ""  # the default for every time in the message

    def rows(self) -> list[Row]:
        if self._get("MSH", 11) in ("T", "D") and not self._dialect.keep_test_data:  # training, debugging
            return [Row(reason=Skip.TEST)]
        if (kind := self._get("MSH", 9)) == "ADT":
            return self._events() or [Row(reason=Skip.NO_READING)]
        rows, specimens, order = [], self._specimens(), None
        for place, segment in enumerate(self._segments[1:], 1):
            if (name := segment[0]) == "OBX":
                if kind == "ORU":
                    order = order or self._order()
                    rows.append(self._result(segment, order))
                continue
            if name == "PID":
                self._latest = {kept: self._latest[kept] for kept in ("MSH", "EVN") if kept in self._latest}
            elif name == "OBR":
                self._latest["SPM"] = specimens.get(place, _BLANK)
            self._latest[name], order = segment, None
        return without_clashes(rows, self._dialect) or [Row(reason=Skip.NO_READING)]

    def _events(self) -> list[Row]:
        """One for each patient, of which a swap has two, and a merge any number."""
        patients, shared = list[dict[str, Segment]](), dict(self._latest)
        for segment in self._segments[1:]:
            if segment[0] == "PID" or (not patients and segment[0] != "EVN"):
                patients.append({})
            (patients[-1] if patients else shared)[segment[0]] = segment
        self._latest = shared
        trigger = self._get("MSH", 9, 2) or self._get("EVN", 1)
        if (action := _EVENTS.get(trigger)) is None:
            return []
        rows = []
        for own in patients or [{}]:
            self._latest = shared | own
            time = self._event_time(trigger)
            (entity, authority), place = self._entity(), self._location()
            if "\ufffd" in (entity or ""):
                rows.append(Row(reason=Fault.BAD_TEXT))
            elif action == MERGE:
                rows += self._merge(entity, authority, time)
            elif place or action != MOVE:
                rows.append(Row(entity, time, action=action, authority=authority, detail=place))
        return rows

    def _event_time(self, trigger: str) -> str | int | None:
        """A visit ends when its discharge is recorded, since clerks backdate those and monitors run on meanwhile.

        A patient's or a bed's readings after the time of discharge may be of the next visit, and must stand.
        """
        occurred, recorded = self._get("EVN", 6), (self._get("EVN", 2), self._get("MSH", 7))
        if trigger not in ("A03", "A11"):
            return self._time(occurred, *recorded)
        stated = (self._get("PV1", 45) if trigger == "A03" else ""), occurred
        if any(source.partition(".")[0] in _VISITS for source in self._dialect.entities):
            return self._time(*recorded, *stated)
        return self._time(*(text for text in stated if not _DATE_ALONE.fullmatch(text)), *recorded, *stated)

    def _merge(self, survivor: str | None, authority: str | None, time: str | int | None) -> list[Row]:
        """None if it is of an id that does not name entities here, such as a visit's where they are patients."""
        if "MRG" not in self._latest:
            return [Row(reason=Fault.MISSING_FIELD)]
        for (kind, field), place in _PRIOR.items():
            if (prior := self._latest["MRG"][place]) not in _NONE:
                now = self._latest.get(kind, _BLANK)
                self._latest[kind] = [*now[:field], prior, *now[field + 1 :]]
        entity, issuer = self._entity()
        if entity == survivor and (issuer == authority or not (issuer and authority)):
            return []
        if not survivor:
            return [Row(reason=Fault.MISSING_FIELD)]
        target = f"{survivor}{NAMESAKE}{authority}" if authority else survivor
        return [Row(entity, time, action=MERGE, authority=issuer, detail=target)]

    def _location(self) -> str | None:
        if not self._latest.get("PV1", _BLANK)[3]:
            return None
        ward, *bed = (self._get("PV1", 3, component).replace('""', "") for component in (1, 2, 3))
        return location(ward, "-".join(filter(None, bed)))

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
        issued = iso(self._get("OBR", 22) or self._get("MSH", 7), self._offset)
        about = self._get("OBR", 4), self._get("OBR", 15) or self._get("SPM", 4), self._get("OBR", 7)
        return _Order(*self._entity(), *about, self._location(), revision_of(issued, corrects=False), {})

    def _result(self, segment: Segment, order: _Order) -> Row:
        fields, get = _DESCRIBING(segment), self._marks.get
        describe = _remembered_measure if sum(map(len, fields)) < 1000 else _measure
        own = describe(fields, order.code, order.fluid, self._marks, self._dialect)
        if (observed := get(segment[14])) not in _NONE:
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
        numeric = numeric and not (self._marks.repeat in cell and get(cell, repeat=1))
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
        time, revision = self._time(observed, order.observed), order.revision + (corrects or action == RETRACT)
        notes = revision, own.channel, order.authority, None, order.location
        return Row(order.entity, time, own.variable, reading, unit, action, None, *notes)

    def _entity(self) -> tuple[str | None, str | None]:
        """With the authority that assigned its id."""
        sources, repeat = self._dialect.entities or ("PID-3",), self._patient_id()
        names = [self._named(source, repeat if "PID-3" in sources or len(sources) > 1 else 0) for source in sources]
        field = HL7_FIELD.fullmatch(sources[0]) if sources in (("PID-3",), ("PID-18",), ("PV1-19",)) else None
        authority = self._get(field[1], int(field[2]), 4, repeat if field[2] == "3" else 0) if field else ""
        return joined(names), authority or None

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

        repeats = self._latest.get("PID", _BLANK)[3].count(self._marks.repeat)
        return min(range(min(repeats + 1, 100)), key=rank) if repeats else 0

    def _time(self, *texts: str) -> str | int | None:
        if self._dialect.time == (STAMP,):
            return stamp_of(self._envelope)
        for text in texts:
            if text not in _NONE:
                return iso(text, self._offset)
        return None

    def _get(self, kind: str, field: int, component: int = 1, repeat: int = 0) -> str:
        segment = self._latest.get(kind, _BLANK)
        return self._marks.get(segment[field], component, repeat) if field < len(segment) else ""
