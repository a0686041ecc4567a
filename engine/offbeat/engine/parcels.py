"""One entity's state, apart from any Engine: kept in case its close is undone, or on its way to another entity."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from offbeat.base.arrays import Records

BYTES = np.dtype(np.uint8)  # the layout of a part that encodes its state itself


class Parcel(msgspec.Struct, frozen=True):
    newest: int  # the time of its newest reading, or NEVER
    variables: list[str]  # rows number their variables by place in this
    units: dict[str, str]  # of the variables that declare none
    parts: dict[str, bytes]  # the rows that each part gave, by the part's name

    @classmethod
    def of(cls, newest: int, names: Sequence[str], units: dict[str, str], parts: Mapping[str, Records]) -> Self:
        """Packs rows whose variables are numbered as in `names`. It lists only the names that they use."""
        parts = {name: rows.copy() for name, rows in parts.items() if len(rows)}
        numbered = [rows for rows in parts.values() if has_variables(rows.dtype)]
        used = np.unique(np.concatenate([np.empty(0, np.int64), *(rows["variable"] for rows in numbered)]))
        for rows in numbered:
            rows["variable"] = np.searchsorted(used, rows["variable"])
        packed = {name: rows.tobytes() for name, rows in parts.items()}
        return cls(newest, [names[number] for number in used], units, packed)

    def rows(self, part: str, layout: np.dtype[Any]) -> Records:
        return np.frombuffer(self.parts.get(part, b""), layout)


def has_variables(layout: np.dtype[Any]) -> bool:
    return "variable" in (layout.names or ())


def encoded(value: Any) -> Records:
    """Returns plain data as rows of BYTES, or no rows for None."""
    return np.frombuffer(b"" if value is None else msgspec.msgpack.encode(value), BYTES)
