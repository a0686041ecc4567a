"""The variables that an engine has met, numbered, with what the settings say about each."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import polars as pl

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.intake.names import distinct
from offbeat.settings import VariableSettings
from offbeat_connectors.readings import CLOSE
from offbeat_models.runtime.compiled import compiled

LEVEL, ANGLE, AMOUNT, COUNTER, STATIC = range(5)
KINDS = {"level": LEVEL, "angle": ANGLE, "amount": AMOUNT, "counter": COUNTER, "static": STATIC}
_COLUMNS = ("kind", "low", "high", "turn", "max_rate", "published", "ahead", "derived")


def shortest_arc(difference: Floats, turn: Floats) -> Floats:
    return (difference + turn / 2) % turn - turn / 2


@compiled
def confined(value: float, low: float, high: float, turn: float) -> float:
    value = low + (value - low) % turn if turn else value
    return low if value < low else high if value > high else value


@compiled
def _confine(values: Floats, low: Floats, high: Floats, turn: Floats) -> Floats:
    return np.array([confined(values[i], low[i], high[i], turn[i]) for i in range(len(values))])


class Variables:
    """Numbers are local to one instance: anything stored or sent uses names."""

    def __init__(self, declared: Mapping[str, VariableSettings], limit: int, names: Iterable[str] = ()) -> None:
        self._declared = declared
        self._limit = limit
        self._numbers: dict[str, int] = {}
        self.names: list[str] = []
        self.kind: Ints = np.empty(0, np.int64)
        self.low: Floats = np.empty(0)  # bounds of a forecast
        self.high: Floats = np.empty(0)
        self.turn: Floats = np.empty(0)  # an angle's full circle; 0 for other kinds
        self.max_rate: Floats = np.empty(0)  # a counter's fastest possible rise, per hour
        self.published: Flags = np.empty(0, bool)  # the others only inform these
        self.ahead: Flags = np.empty(0, bool)
        self.derived: Flags = np.empty(0, bool)
        self._add(dict.fromkeys([*names, *declared]))

    def __len__(self) -> int:
        return len(self.names)

    def admit(self, names: pl.Series) -> Ints:
        """Each name's number, adding new names in order of appearance. -1 for a null, or past the limit."""
        met, place = distinct(names)
        if new := [name for name in met if name is not None and name not in self._numbers]:
            self._add(new[: max(self._limit - len(self), 0)])
        return number_names(met, self._numbers)[place]

    def keep(self, wanted: Ints) -> Ints:
        """Forgets all but these and the declared ones. Returns each old number's new one, in the same order, or -1.

        A shallow copy made earlier keeps the old numbering.
        """
        kept = np.union1d(wanted, [self._numbers[name] for name in self._declared]).astype(np.int64)
        numbers = np.full(len(self), -1)
        numbers[kept] = np.arange(len(kept))
        self.names = [self.names[number] for number in kept]
        self._numbers = {name: number for number, name in enumerate(self.names)}
        vars(self).update({name: getattr(self, name)[kept] for name in _COLUMNS})
        return numbers

    def renamed(self, names: Sequence[str]) -> "Variables":
        """Others, under the same settings."""
        return Variables(self._declared, len(names), names)

    def find(self, names: pl.Series | Sequence[str]) -> Ints:
        return number_names(names, self._numbers)

    def unit(self, name: str) -> str | None:
        return self._declared[name].unit if name in self._declared else None

    def is_amount(self, variable: Ints) -> Flags:
        """A counter is forecast as the amounts by which it rises."""
        amounts: Flags = ((self.kind == AMOUNT) | (self.kind == COUNTER))[variable]
        return amounts

    def change(self, variable: Ints, start: Floats, end: Floats) -> Floats:
        """`end - start`, by the shortest arc for angles."""
        difference, turn = end - start, self.turn[variable]
        if (angular := turn > 0).any():
            difference[angular] = shortest_arc(difference[angular], turn[angular])
        return difference

    def confine(self, variable: Ints, values: Floats) -> Floats:
        """Brings forecasts into their variables' ranges: angles by wrapping, others by clipping."""
        return _confine(np.ascontiguousarray(values), self.low[variable], self.high[variable], self.turn[variable])

    def _add(self, names: Iterable[str]) -> None:
        described = []
        for name in names:
            self._numbers[name] = len(self.names)
            self.names.append(name)
            declared = self._declared.get(name, VariableSettings())
            kind = KINDS[declared.kind]
            low, high = declared.range or ((0, 360) if kind == ANGLE else (-np.inf, np.inf))
            if kind in (AMOUNT, COUNTER):
                low = 0 if kind == COUNTER else max(low, 0)  # a counter's forecasts are of its rises
            turn, roles = (
                high - low if kind == ANGLE else 0,
                (declared.published, declared.ahead, bool(declared.derive)),
            )
            described.append((kind, low, high, turn, declared.max_rate or np.inf, *roles))
        for name, column in zip(_COLUMNS, zip(*described, strict=True), strict=False):
            setattr(self, name, np.append(getattr(self, name), column))


def renumbered(rows: Records, numbers: Ints) -> Records:
    """A copy whose variables have their new `numbers`, without the rows for which that is -1. An event has none."""
    rows, closes = rows.copy(), rows["action"] >= CLOSE if "action" in (rows.dtype.names or ()) else False
    rows["variable"] = np.where(closes, 0, np.append(numbers, 0).take(rows["variable"], mode="clip"))
    return rows[rows["variable"] >= 0]


def number_names(names: pl.Series | Sequence[str | None], numbers: Mapping[Any, int]) -> Ints:
    """-1 where a name is absent."""
    listed = names.to_list() if isinstance(names, pl.Series) else names
    return np.fromiter(map(numbers.get, listed, repeat(-1)), np.int64, len(listed))
