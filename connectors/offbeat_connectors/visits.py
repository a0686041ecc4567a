"""What a hospital's message says of its patient besides a name: the visit, and who issued the patient's number."""

from enum import IntEnum, StrEnum
from functools import lru_cache
from typing import NamedTuple, Self

import msgspec

from offbeat_connectors.readings import IN, OR


class Care(IntEnum):
    """The class of a visit. Where a patient has several at once, the monitors belong to the highest."""

    OUTPATIENT = 0
    EMERGENCY = 1
    INPATIENT = 2


class Step(StrEnum):
    """What a move is, where it is more than a change of bed."""

    BEGIN = "begin"  # an admission or a registration
    CHANGE_CLASS = "change_class"
    CANCEL_MOVE = "cancel_move"


class VisitNote(msgspec.Struct, frozen=True, omit_defaults=True):
    """A row's `visit`. It has a number only where the entity is a patient, who can have several visits."""

    number: str | None = None
    care: Care | None = None
    step: Step | None = None
    prior_number: str | None = None  # which this visit had until now
    several_ids: bool = False  # the message gives several record numbers, so a merge only says that they are aliases

    def text(self) -> str | None:
        return None if self == _NO_NOTE else msgspec.json.encode(self).decode()


_NO_NOTE = VisitNote()


@lru_cache(4096)
def visit_note(text: str | None) -> VisitNote:
    return msgspec.json.decode(text, type=VisitNote) if text else _NO_NOTE


class Authority(NamedTuple):
    """Who issued an id. HL7 gives a local name, a universal id such as an OID, or both."""

    name: str
    universal_id: str

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, universal_id = text.partition(IN)
        return cls(name, universal_id)

    def text(self) -> str:
        return f"{self.name}{IN}{self.universal_id}" if self.universal_id else self.name

    def is_same(self, other: "Authority") -> bool | None:
        """None if they have no part that can be compared. "Patient" is the same name as "Patient|system"."""
        if self.universal_id and other.universal_id:
            return self.universal_id == other.universal_id
        if not (self.name and other.name):
            return None
        shorter, longer = sorted((self.name, other.name), key=len)
        return f"{longer}{OR}".startswith(f"{shorter}{OR}")

    def completed_by(self, other: "Authority") -> "Authority":
        return Authority(max(self.name, other.name, key=len), self.universal_id or other.universal_id)
