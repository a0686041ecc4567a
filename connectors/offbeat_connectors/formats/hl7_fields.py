"""HL7 v2's text: its character set, its segments' fields, and its times."""

import re
from contextlib import suppress
from functools import lru_cache

from offbeat_connectors.dialect import Dialect
from offbeat_connectors.formats.rows import clipped

Segment = list[str]  # its fields, each at its own number
FIELDS = 46  # a segment is padded to more than any that is read by a fixed number
BLANK: Segment = [""] * FIELDS
NO_VALUE = ("", '""')
TIME = re.compile(r"(\d{4})(\d\d)(\d\d)(?:(\d\d)(?:(\d\d)(\d\d(?:\.\d+)?)?)?)?([+-]\d{4})?")
_CHARACTER_SET = re.compile(rb"MSH([^\w\s])(?:(?:(?!\1)[^\r\n])*+\1){16}(?:8859/(\d\d?)|(BIG-5|GB 18030))")  # MSH-18


class Separators:
    """Those of one message: of fields, components, repetitions, escapes and subcomponents."""

    def __init__(self, marks: str) -> None:
        self.field, self.component, self.repeat, escape, self._sub = list(marks[:5])
        self._is_plain = re.compile(f"[^{re.escape(marks[1:5])}]{{0,300}}").fullmatch
        self._escape, self._escaped = (
            re.compile("{0}([FSRET]){0}".format(re.escape(escape))),
            dict(zip("FSRET", marks, strict=False)),
        )

    def get(self, field: str, component: int = 1, repeat: int = 0, subcomponent: int = 1) -> str:
        """A part of a field, unescaped."""
        if not field or self._is_plain(field):
            return field.strip() if component == subcomponent == 1 and not repeat else ""
        for mark, place in ((self.repeat, repeat), (self.component, component - 1), (self._sub, subcomponent - 1)):
            parts = field.split(mark, place + 1)
            field = parts[place] if place < len(parts) else ""
        return self._escape.sub(lambda found: self._escaped[found[1]], clipped(field).strip())


separators_of = lru_cache(64)(Separators)


def text_of(data: bytes, dialect: Dialect) -> str:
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


@lru_cache(4096)
def iso(text: str, offset: str = "") -> str:
    if not (found := TIME.fullmatch(text)):
        return f"?{text}"  # which no epoch or other form can match
    year, month, day, hour, minute, second, own = found.groups("")
    return f"{year}-{month}-{day}T{hour or '00'}:{minute or '00'}:{second or '00'}{own or offset}"
