"""What an alert rule asks of a forecast, and whether it, or a derived variable, could ever have a value."""

import difflib
from collections.abc import Collection

import numpy as np

from offbeat.settings import AlertSettings, Settings, VariableSettings
from offbeat_connectors.dialect import folded

ALIKE = 1.3  # of 2: MPA and MAP have 1.7, and temperature and pressure 1.2


def resolved(settings: Settings) -> dict[str, AlertSettings]:
    """Returns the rules on thresholds, with their variables' own names."""
    return {
        name: rule.model_copy(update={"variable": settings.variable(rule.variable or "")})
        for name, rule in settings.threshold_rules.items()
    }


def unable_to_fire(settings: Settings, read: Collection[str] | None) -> dict[str, str]:
    """Why, for each rule that cannot. `read` are the variables that have arrived, or None if it is too soon to say."""
    reasons = {}
    for name, rule in settings.alerts.items():
        if rule.variable is None:
            continue
        variable = settings.variable(rule.variable)
        declared = settings.variables.get(variable, VariableSettings())
        low, high = declared.range or (-np.inf, np.inf)
        low = max(low, 0) if declared.kind == "amount" else 0 if declared.kind == "counter" else low
        out_of_range = rule.threshold >= high if rule.side > 0 else rule.threshold <= low
        if out_of_range and not rule.silent_for:
            side = "above" if rule.side > 0 else "below"
            reasons[name] = f"no reading of {variable} can be {side} {rule.threshold:g}; check its range and unit"
        elif settings.input.only_declared and variable not in settings.variables:
            reasons[name] = f"input.only_declared leaves out {variable}{_nearest(variable, settings.variables)}"
        elif read is not None and variable not in read:
            nearest = _nearest(variable, {*read, *settings.variables} - {variable})
            reasons[name] = f"no reading of {variable} has arrived{nearest}"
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
