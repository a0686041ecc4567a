"""How one source spells its readings. docs/formats.md describes each field."""

import re
from dataclasses import dataclass
from typing import Literal

Format = Literal["json", "influx", "senml", "hl7", "fhir"]
Epoch = Literal["s", "ms", "us", "ns"]
STAMP = "$arrival"
# The record's key; its topic or its file's name; or one part of that, between slashes or else dots.
OUTSIDE = re.compile(r"\$(key|(?:topic|file)(?:\[(-?\d{1,3})\])?)")
HL7_FIELD = re.compile(r"(MSH|PID|PV1|OBR)-([1-9]\d?)(?:\.([1-9]\d?))?")
_SECRETS = frozenset({"passkey", "password"})  # weather stations send them beside their readings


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
        return (key := folded(name)) in self.ignore or key in _SECRETS

    def knows(self, name: str) -> bool:
        return folded(name) in self.known

    def choose(self, *names: str) -> str:
        """The first that the settings know, or else the first."""
        return next(filter(self.knows, names), names[0])
