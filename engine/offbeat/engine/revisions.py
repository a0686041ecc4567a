"""How today's settings differ from those that a snapshot was made under, and what that outdates."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from offbeat.base.arrays import Flags, Records
from offbeat.intake.normaliser import Normaliser
from offbeat.settings import Settings

_OF_A_VARIABLE = {"kind", "range", "missing", "no_signal", "max_rate", "derive", "over", "max_age"}


def terms_of(settings: Settings) -> dict[str, Any]:
    """Returns the settings that the state depends on."""
    terms: dict[str, Any] = {
        "forecast.lookback": settings.forecast.lookback,
        "forecast.horizons": list(settings.forecast.horizons),
        "input.only_declared": settings.input.only_declared,
        "limits.entity_readings": settings.limits.entity_readings,
    }
    for name, table in settings.variables.items():
        terms[f"variables.{name}"] = table.model_dump_json(exclude_defaults=True, include=_OF_A_VARIABLE)
    return terms


def derivations_of(settings: Settings) -> dict[str, str]:
    return {derivation.variable: repr(derivation) for derivation in settings.derivations()}


def with_derived(settings: Settings, variables: Collection[str]) -> set[str]:
    """Returns these variables, and all that are derived from them."""
    found = set(variables)
    for derivation in settings.derivations():  # each comes after its inputs
        if not found.isdisjoint(derivation.inputs):
            found.add(derivation.variable)
    return found


def _kind(terms: Mapping[str, Any], variable: str) -> str:
    return str(json.loads(terms.get(f"variables.{variable}", "{}")).get("kind", "level"))


class Revision:
    def __init__(self, settings: Settings, terms: Mapping[str, Any], derivations: Mapping[str, str]) -> None:
        """`terms` and `derivations` are what `terms_of` and `derivations_of` gave then."""
        today = terms_of(settings)
        self._settings = settings
        self.changed = sorted(key for key in terms.keys() | today.keys() if terms.get(key) != today.get(key))
        self.forecast_changed = any(key.startswith("forecast.") for key in self.changed)
        self.lookback_ratio: float = terms["forecast.lookback"] / settings.forecast.lookback  # then to now
        self.derived_then = list(derivations)
        self.derivations_changed = derivations != derivations_of(settings)
        variables = [key.removeprefix("variables.") for key in self.changed if key.startswith("variables.")]
        self._outdated = with_derived(settings, variables)
        derived = {*derivations, *derivations_of(settings)}
        other_kind = {name for name in variables if _kind(terms, name) != _kind(today, name)}
        self._redefined = self._outdated & (derived | other_kind)

    def outdates(self, variables: Sequence[str]) -> Flags:
        """Marks the variables whose settings have changed, or whose inputs' have."""
        return np.array([name in self._outdated for name in variables], bool)

    def redefines(self, variables: Sequence[str]) -> Flags:
        """Marks those of the outdated variables whose old values cannot simply be checked again."""
        return np.array([name in self._redefined for name in variables], bool)

    def accepts(self, readings: Records, variables: Sequence[str]) -> Flags:
        """Marks the readings that Intake would accept today. They are in their variables' units already."""
        if not (self.changed and len(readings)):
            return np.ones(len(readings), bool)
        declared = self._settings.variables
        numbers = readings["variable"].copy()
        names = pl.Series(variables, dtype=pl.String).gather(numbers)
        units = pl.Series([declared[name].unit if name in declared else None for name in variables], dtype=pl.String)
        found = Normaliser(self._settings).understand(names, readings["value"].copy(), units.gather(numbers))
        return ~(found.ignored | found.missing | found.no_signal | found.outside)
