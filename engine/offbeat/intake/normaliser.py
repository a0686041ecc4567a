"""What the settings say of each name that a feed may use: its variable, its unit, and which values are believable."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl

from offbeat.base.arrays import Flags, Floats, Ints
from offbeat.base.errors import UsageError
from offbeat.intake.names import distinct
from offbeat.intake.units import conversion, is_unit, spellings_of
from offbeat.settings import Settings, VariableSettings
from offbeat_connectors.dialect import folded

MAX_NAME_BYTES = 256
MAX_MAGNITUDE = 1e30  # squares and sums of such values stay finite
_UNDECLARED = VariableSettings()
_UNIT_IN_NAME = re.compile(r"[(\[]([^()\[\]]{1,20})[)\]]$|, ([^\s()]{1,20})(?: \(|$)")  # "Temp (°F)" and "Temp, °F"


class Term(NamedTuple):
    """The meaning of one name in one unit."""

    variable: str | None
    unit: str | None  # that the reading states, where its variable declares none
    ignored: bool
    too_long: bool
    ahead: bool
    derived: bool
    factor: float  # NaN where the unit cannot be converted
    offset: float
    low: float
    high: float
    missing: tuple[float, ...]
    no_signal: tuple[float, ...]


class Understood(NamedTuple):
    """One per reading. `variable`, `unit` and `value` are None where nothing changed."""

    variable: pl.Series | None
    unit: pl.Series | None
    value: Floats | None
    ignored: Flags
    too_long: Flags
    ahead: Flags
    derived: Flags
    missing: Flags
    no_signal: Flags
    bad_unit: Flags
    outside: Flags


class Normaliser:
    def __init__(self, settings: Settings) -> None:
        self._declared, self._only_declared = settings.variables, settings.input.only_declared
        self._exact = settings.spellings()
        self._folded = {folded(name): name for name in self._exact}
        self._term = lru_cache(2**14)(self._look_up)

    def check_units(self) -> None:
        """Raises UsageError now for what would otherwise reject every reading that comes under some name."""
        for name, own in self._declared.items():
            for alias, unit in own.sent_in.items():
                if np.isnan(self._term(alias, None).factor):
                    raise UsageError(f'variables.{name}.sent_in: cannot convert from "{unit}" to "{own.unit}"')

    def variable(self, name: str) -> str:
        return self._exact.get(name if name in self._exact else self._folded.get(folded(name), ""), name)

    def understand(self, names: pl.Series, values: Floats, units: pl.Series | None) -> Understood:
        """Codes are sought before conversion, and ranges checked after it."""
        stated = units is not None and units.null_count() < len(units)
        (spellings, place), spelt = distinct(names), list[tuple[str | None, str | None]]()
        if units is not None and stated:
            given, unit_place = distinct(units)
            pairs, place = np.unique(place * len(given) + unit_place, return_inverse=True)
            spelt = [(spellings[pair // len(given)], given[pair % len(given)]) for pair in pairs.tolist()]
        spelt = spelt or [(name, None) for name in spellings]
        # A name that is too long is cut, so that the cache stays small.
        terms = [self._term(name and name[: MAX_NAME_BYTES + 1], unit and unit[:99]) for name, unit in spelt]
        columns = np.array([term[2:-2] for term in terms]).reshape(-1, 8).T
        ignored, too_long, ahead, derived, factor, offset, low, high = columns
        missing = ~np.isfinite(values) | _coded(values, place, [term.missing for term in terms])
        no_signal = _coded(values, place, [term.no_signal for term in terms])
        converted = None
        if (changed := (factor != 1) | (offset != 0)).any():
            with np.errstate(all="ignore"):  # rounded, so that 98.6 °F is exactly 37 °C
                converted = np.where(changed[place], (values * factor[place] + offset[place]).round(10), values)
        final = values if converted is None else converted
        renamed = any(term.variable != name for term, (name, _) in zip(terms, spelt, strict=True))
        variables = (
            pl.Series("variable", [term.variable for term in terms], pl.String).gather(place) if renamed else None
        )
        marks = (ignored > 0)[place], (too_long > 0)[place], (ahead > 0)[place], (derived > 0)[place]
        flags = *marks, missing, no_signal, np.isnan(factor)[place]
        kept = pl.Series("unit", [term.unit for term in terms], pl.String).gather(place) if stated else None
        return Understood(variables, kept, converted, *flags, (final < low[place]) | (final > high[place]))

    def _look_up(self, name: str | None, unit: str | None) -> Term:
        if name is None:
            return Term(None, None, False, False, False, False, 1, 0, -np.inf, np.inf, (), ())
        variable, stated = self.variable(name), spellings_of(unit)
        own = self._declared.get(variable, _UNDECLARED)
        implied = own.sent_in.get(name if name in self._exact else self._folded.get(folded(name), ""))
        factor, offset = _conversion(name, stated, implied, own)
        kept = (
            None
            if own.unit or not stated
            else stated[0]
            if len(stated) == 1
            else next(filter(is_unit, stated), stated[0])
        )
        low, high = own.range or (-np.inf, np.inf)
        low = max(low, 0 if own.kind in ("amount", "counter") else -MAX_MAGNITUDE)
        ignored, too_long = self._only_declared and own is _UNDECLARED, len(name.encode()) > MAX_NAME_BYTES
        missing = tuple(code for code in own.missing if not isinstance(code, str))
        marks = ignored, too_long, own.ahead, bool(own.derive)
        return Term(variable, kept, *marks, factor, offset, low, min(high, MAX_MAGNITUDE), missing, own.no_signal)


def _conversion(name: str, stated: list[str], implied: str | None, own: VariableSettings) -> tuple[float, float]:
    """By the first stated spelling that converts. If none is a unit at all, by what the reading's name implies."""
    if not own.unit:
        return 1.0, 0.0

    def of(sent: str) -> tuple[float, float] | None:
        if folded(sent) in map(folded, own.unit_aliases):
            return 1.0, 0.0
        return conversion(sent, own.unit or "", own.molar_mass, water=own.kind in ("amount", "counter"))

    if found := next(filter(None, map(of, stated)), None):
        return found
    if implied and not any(map(is_unit, stated)):
        return of(implied) or (np.nan, 0.0)
    in_name = _UNIT_IN_NAME.search(name)
    return (np.nan, 0.0) if stated else (in_name and of(in_name[1] or in_name[2])) or (1.0, 0.0)


def _coded(values: Floats, place: Ints, codes: list[tuple[float, ...]]) -> Flags:
    """Which values are one of the codes of the term at their `place`."""
    found = np.zeros(len(values), bool)
    for code in {code for own in codes for code in own}:
        found |= np.array([code in own for own in codes])[place] & (abs(values - code) <= 1e-7 * abs(code))
    return found
