"""How one source spells its readings. docs/formats.md describes each field."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

Format = Literal["json", "influx", "senml", "hl7", "fhir"]
Epoch = Literal["excel", "d", "h", "m", "s", "ms", "us", "ns"]
# These say what a record is, and are no readings.
OWN_FIELDS = ("retract", "close", "reopen", "merge_into", "move_to", "adt_note")
STAMP, SHEET = "$arrival", "$sheet"
# The record's key; its topic, or its file's path less its suffixes; or one part of that.
OUTSIDE = re.compile(r"\$(key|(?:topic|file)(?:\[(-?\d{1,3})\])?)")
HL7_FIELD = re.compile(r"(MSH|PID|PV1|OBR)-([1-9]\d?)(?:\.([1-9]\d?))?")
_NEVER_READINGS = frozenset({"passkey", "password", "usunits"})  # weather stations send them beside their readings
_LOINC = re.compile(r"\d{1,7}-\d")
# As in "Date Time, GMT-05:00", "valid (UTC)" and "dateutc".
_ZONE_IN_NAME = re.compile(r"(?:GMT|UTC) ?(?:([+-])(\d\d?)(?::?([0-5]\d))?)?[)\]]?$", re.IGNORECASE)


def folded(name: str) -> str:
    """Names that differ only in case, spaces and underscores are the same name."""
    return _remembered(name) if len(name) <= 300 else _remembered.__wrapped__(name)


@lru_cache(2**14)
def _remembered(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").split())


def without_zone(name: str) -> str:
    return _ZONE_IN_NAME.sub("", name.strip()).rstrip(" ,([_")


@dataclass(frozen=True, eq=False)  # by identity, so that one is cheap to compare and to use as a key
class Dialect:
    format: Format = "json"
    entity: str | tuple[str, ...] | None = None  # None is the format's own default; several are joined by slashes
    time: tuple[str, ...] | None = None  # several are joined by spaces
    variable: str = "variable"
    value: str = "value"
    unit: str = "unit"
    known_at: str = "known_at"
    fields: str | None = None
    records: str | None = None
    prefix: str | None = None
    ignore: frozenset[str] = frozenset()  # folded
    keep_test_data: bool = False
    timezone: str | None = None
    time_format: str | None = None
    epoch: Epoch | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    missing: tuple[float | str, ...] = ()
    cell: Mapping[str, str] = field(default_factory=dict)  # patterns by folded variable, and under "" for all others
    percent: Literal["percent", "ratio"] = "percent"
    separator: str | None = None
    header_line: int | None = None
    header_lines: int | None = None
    columns: tuple[str, ...] = ()
    sheet: str | None = None
    pad_rows: bool = False
    wordy: bool = False  # rows may have no numbers, so that none can be taken for the header's units
    max_bytes: int = 2**18
    # The declared variable for each folded name and alias, in order of preference.
    known: Mapping[str, str] = field(default_factory=dict)
    angles: frozenset[str] = frozenset()  # declared variables
    blanks: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # their codes for no value or no signal

    @cached_property
    def entities(self) -> tuple[str, ...]:
        return (self.entity,) if isinstance(self.entity, str) else self.entity or ()

    @cached_property
    def stated_offset(self) -> int | None:
        """Minutes east of UTC, if the name of the times says so. It then comes before `timezone`."""
        found = next(filter(None, (_ZONE_IN_NAME.search(name.strip()) for name in self.time or ())), None)
        return found and (-1 if found[1] == "-" else 1) * (60 * int(found[2] or 0) + int(found[3] or 0))

    @cached_property
    def keys(self) -> frozenset[str | None]:
        """The members of a wide record that are no readings."""
        named = *(self.entities or ["entity"]), *(self.time or ["time"]), self.prefix, self.known_at
        return frozenset({*named, *OWN_FIELDS, "move_to.ward", "move_to.bed"})

    @cached_property
    def arrays(self) -> frozenset[str]:
        """The paths of arrays in which a declared name is a position, as "obs" and "obs.0" are for "obs.0.7"."""
        return frozenset(name[: step.start()] for name in self.known for step in re.finditer(r"\.\d+(?=\.|$)", name))

    @cached_property
    def plain(self) -> bool:
        """Whether it reads Offbeat's own JSON in the usual way."""
        paths = *(self.entities or ["entity"]), *(self.time or ["time"]), self.variable, self.value, self.unit
        unusual = self.fields or self.records or self.prefix or self.time_format or self.ignore or self.cell
        usual = (*paths, self.known_at) == ("entity", "time", "variable", "value", "unit", "known_at")
        return self.format == "json" and usual and not unusual and self.words_alone_missing

    @cached_property
    def words_alone_missing(self) -> bool:
        return all(type(code) is str for code in self.missing)

    def ignores(self, name: str) -> bool:
        return (key := folded(name)) in self.ignore or key in _NEVER_READINGS

    def knows(self, name: str) -> bool:
        return folded(name) in self.known

    def choose(self, codes: Sequence[str], texts: Sequence[str]) -> str:
        """The first that the settings know, or else the first. Beside a LOINC code, "Glucose" could be urine's."""
        names = [*filter(None, [*codes, *(() if any(map(_LOINC.fullmatch, codes)) else texts)]), ""]
        return next(filter(self.knows, names), names[0])
