"""What an alert rule asks of a forecast, and whether it, or a derived variable, could ever have a value."""

import difflib
from collections.abc import Collection

import numpy as np

from offbeat.settings import AlertSettings, Settings, VariableSettings
from offbeat_connectors.dialect import folded

ALIKE = 1.3  # of 2: MPA and MAP have 1.7, and temperature and pressure 1.2


def resolved(settings: Settings) -> dict[str, AlertSettings]:
    """The rules, with their variables' own names."""
    return {
        name: rule.model_copy(update={"variable": settings.variable(rule.variable)})
        for name, rule in settings.alerts.items()
    }


def unable_to_fire(settings: Settings, read: Collection[str] | None) -> dict[str, str]:
    """Why, for each rule that cannot. `read` are the variables that have arrived, or None if it is too soon to say."""
    reasons = {}
    for name, rule in resolved(settings).items():
        own = settings.variables.get(rule.variable, VariableSettings())
        low, high = own.range or (-np.inf, np.inf)
        low = max(low, 0) if own.kind == "amount" else 0 if own.kind == "counter" else low
        if rule.threshold >= high if rule.side > 0 else rule.threshold <= low:
            side = "above" if rule.side > 0 else "below"
            reasons[name] = f"no reading of {rule.variable} can be {side} {rule.threshold:g}; check its range and unit"
        elif settings.input.only_declared and rule.variable not in settings.variables:
            nearest = _nearest(rule.variable, settings.variables)
            reasons[name] = f"input.only_declared leaves out {rule.variable}{nearest}"
        elif read is not None and rule.variable not in read:
            nearest = _nearest(rule.variable, {*read, *settings.variables} - {rule.variable})
            reasons[name] = f"no reading of {rule.variable} has arrived{nearest}"
    return reasons


def with_derived(settings: Settings, read: Collection[str]) -> set[str]:
    found = set(read)
    for own in settings.derivations():
        found |= {own.variable} if found.intersection(own.inputs) else set()
    return found


def unread_inputs(settings: Settings, read: Collection[str]) -> list[str]:
    """A sentence for each undeclared name in an expression, of which no reading has arrived."""
    return [
        f"{own.variable} is derived from {name}, of which no reading has arrived{_nearest(name, read)}"
        for own in settings.derivations()
        for name in own.inputs
        if name not in settings.variables and name not in read
    ]


def _nearest(name: str, others: Collection[str]) -> str:
    def likeness(other: str) -> tuple[float, str]:
        matcher = difflib.SequenceMatcher(None, folded(name), folded(other))
        return matcher.ratio() + matcher.quick_ratio(), other  # the second forgives swapped letters

    score, nearest = max(map(likeness, others), default=(0.0, ""))
    return f"; the nearest name is {nearest}" if score >= ALIKE else ""
