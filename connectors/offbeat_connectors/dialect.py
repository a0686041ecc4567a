"""How one source spells its readings. docs/formats.md describes each field."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Format = Literal["json", "influx", "senml", "hl7", "fhir"]
Epoch = Literal["s", "ms", "us", "ns"]
STAMP = "$arrival"
# The record's key; its topic, or its file's path less its suffixes; or one part of that.
OUTSIDE = re.compile(r"\$(key|(?:topic|file)(?:\[(-?\d{1,3})\])?)")
HL7_FIELD = re.compile(r"(MSH|PID|PV1|OBR)-([1-9]\d?)(?:\.([1-9]\d?))?")
_NEVER_READINGS = frozenset({"passkey", "password", "usunits"})  # weather stations send them beside their readings
_LOINC = re.compile(r"\d{1,7}-\d")


def folded(name: str) -> str:
    """Names that differ only in case, spaces and underscores are the same name."""
    return "".join(name.casefold().replace("_", " ").split())


@dataclass(frozen=True)
class Dialect:
    format: Format = "json"
    entity: str | None = None  # None is the format's own default
    time: tuple[str, ...] | None = None  # several are joined by spaces
    variable: str = "variable"
    value: str = "value"
    unit: str = "unit"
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
    max_bytes: int = 2**18
    known: frozenset[str] = frozenset()  # the declared variables' names and aliases, folded

    @property
    def plain(self) -> bool:
        """Whether it reads Offbeat's own JSON in the usual way."""
        paths = self.entity or "entity", self.time or ("time",), self.variable, self.value, self.unit
        unusual = self.fields or self.records or self.prefix or self.time_format or self.ignore
        return self.format == "json" and paths == ("entity", ("time",), "variable", "value", "unit") and not unusual

    def ignores(self, name: str) -> bool:
        return (key := folded(name)) in self.ignore or key in _NEVER_READINGS

    def knows(self, name: str) -> bool:
        return folded(name) in self.known

    def choose(self, codes: Sequence[str], texts: Sequence[str]) -> str:
        """The first that the settings know, or else the first. Beside a LOINC code, "Glucose" could be urine's."""
        names = [*filter(None, [*codes, *(() if any(map(_LOINC.fullmatch, codes)) else texts)]), ""]
        return next(filter(self.knows, names), names[0])
