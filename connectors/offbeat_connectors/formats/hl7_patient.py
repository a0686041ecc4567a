"""What the segments of an HL7 v2 message say of one patient: their ids, visit and bed."""

from typing import NamedTuple

from offbeat_connectors.dialect import HL7_FIELD, STAMP, Dialect
from offbeat_connectors.formats.hl7_fields import BLANK, NO_VALUE, TIME, Segment, Separators, iso
from offbeat_connectors.formats.rows import Envelope, Row, joined, location, outside, stamp_of
from offbeat_connectors.readings import MERGE, NAMESAKE
from offbeat_connectors.visits import Authority, Care, VisitNote

MAX_REPEATS = 100  # of PID-3 that are read
MAX_ALIASES = 8
_PREFERRED_IDS = {"MR": 0, "PI": 1, "PT": 2}  # PID-3.5: medical record, internal and external numbers
_VISIT_FIELDS = ("PV1-19", "PID-18")
# PV1-2. B is obstetrics, P a preadmission, and R a recurring patient.
_CARE = dict.fromkeys("IB", Care.INPATIENT) | {"E": Care.EMERGENCY} | dict.fromkeys("OPR", Care.OUTPATIENT)


class Identity(NamedTuple):
    entity: str | None
    authority: str | None

    def is_same(self, other: "Identity") -> bool:
        mine, theirs = Authority.parse(self.authority or ""), Authority.parse(other.authority or "")
        return self.entity == other.entity and mine.is_same(theirs) is not False

    def merged_into(self, survivor: "Identity", time: str | int | None, visit: str | None = None) -> Row:
        target = f"{survivor.entity}{NAMESAKE}{survivor.authority}" if survivor.authority else survivor.entity
        return Row(self.entity, time, action=MERGE, authority=self.authority, detail=target, visit=visit)


def alias_rows(identities: list[Identity], time: str | int | None) -> list[Row]:
    """Rows that make each of a patient's further record numbers stand for the first."""
    first, *others = identities
    return [other.merged_into(first, time, VisitNote(several_ids=True).text()) for other in others]


class Segments:
    """Reads fields from `latest`, which has the segment of each kind that governs a result or an event."""

    def __init__(self, header: Segment, marks: Separators, envelope: Envelope, dialect: Dialect) -> None:
        self.latest = {"MSH": header}
        self.marks = marks
        self.dialect = dialect
        self._envelope = envelope
        self._sources = dialect.entities or ("PID-3",)
        sent = TIME.fullmatch(self.get("MSH", 7))
        self.offset = (sent and sent[7]) or ""  # the default for every time in the message

    def get(self, kind: str, field: int, component: int = 1, repeat: int = 0, subcomponent: int = 1) -> str:
        segment = self.latest.get(kind, BLANK)
        return self.marks.get(segment[field], component, repeat, subcomponent) if field < len(segment) else ""

    def time(self, *texts: str) -> str | int | None:
        """The first of these that is given, unless records are dated by their envelopes."""
        if self.dialect.time == (STAMP,):
            return stamp_of(self._envelope)
        for text in texts:
            if text not in NO_VALUE:
                return iso(text, self.offset)
        return None

    def location(self) -> str | None:
        if not self.latest.get("PV1", BLANK)[3]:
            return None
        ward, *bed = (self.get("PV1", 3, component).replace('""', "") for component in (1, 2, 3))
        return location(ward, "-".join(filter(None, bed)))

    def entities_are_visits(self) -> bool:
        return any(source.partition(".")[0] in _VISIT_FIELDS for source in self._sources)

    def visit_number(self, kind: str = "PV1", field: int = 19) -> str | None:
        """None unless entities are patients: a visit has no other visits, and a bed has many patients'."""
        number = self.get(kind, field)
        if number in NO_VALUE or not all(source.startswith("PID-") for source in self._sources):
            return None
        return number

    def care(self) -> Care | None:
        return _CARE.get(self.get("PV1", 2))

    def identities(self) -> list[Identity]:
        """The entity, and then the same under each other medical record number in PID-3."""
        if "PID-3" not in self._sources and len(self._sources) == 1:
            return [self._identity(0)]
        count = self.latest.get("PID", BLANK)[3].count(self.marks.repeat) + 1
        if count == 1:
            return [self._identity(0)]
        first, *others = sorted(range(min(count, MAX_REPEATS)), key=self._rank)
        found = [self._identity(first)]
        # Other kinds of number may be shared, as a family's insurance or a placeholder is.
        records = [repeat for repeat in others if self._rank(repeat)[:2] == (False, _PREFERRED_IDS["MR"])]
        for identity in map(self._identity, records[:MAX_ALIASES]):
            if "\ufffd" not in (identity.entity or "") and not any(map(identity.is_same, found)):
                found.append(identity)
        return found

    def _rank(self, repeat: int) -> tuple[bool, int, bool, str, str, str]:
        """Orders PID-3's repetitions, so that the same one names the patient however the sender lists them."""
        number, issuer, kind = (self.get("PID", 3, component, repeat) for component in (1, 4, 5))
        preference = _PREFERRED_IDS.get(kind, len(_PREFERRED_IDS))
        return number in NO_VALUE, preference, not issuer, issuer, number, self.get("PID", 3, 4, repeat, 2)

    def _identity(self, repeat: int) -> Identity:
        entity = joined([self._named(source, repeat) for source in self._sources])
        if self._sources not in (("PID-3",), ("PID-18",), ("PV1-19",)):
            return Identity(entity, None)
        kind, field = self._sources[0].split("-")
        name = self.get(kind, int(field), 4, repeat)
        universal_id = self.get(kind, int(field), 4, repeat, 2).replace('""', "")
        return Identity(entity, Authority(name, universal_id).text() or None)

    def _named(self, source: str, repeat: int) -> str | None:
        if not (found := HL7_FIELD.fullmatch(source)):
            return outside(source, self._envelope)
        place = repeat if (found[1], found[2]) == ("PID", "3") else 0
        return self.get(found[1], int(found[2]), int(found[3] or 1), place).replace('""', "")
