"""Figures as a person would say them."""

from collections.abc import Mapping
from math import floor, log10
from typing import Any

from offbeat.backtest.scores import Ratio
from offbeat.base.durations import HOUR, SECOND, to_datetime
from offbeat.settings import AlertSettings

NOTHING_SCORED = "Nothing could be scored: no reading fell near a forecast's time."


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def amount(value: float, unit: str | None = None, beside: float | None = None) -> str:
    """With three digits, or as many as it takes to tell it from the number `beside` it."""
    digits = 3
    if value and beside not in (None, value):
        digits = min(max(digits, floor(log10(abs(value))) - floor(log10(abs(value - (beside or 0)))) + 2), 9)
    text = f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:,.{digits}g}"
    return text + (f"\N{NO-BREAK SPACE}{unit}" if unit else "")


def duration(micros: float) -> str:
    size, unit = (HOUR, "h") if micros >= HOUR else (60 * SECOND, "min") if micros >= 60 * SECOND else (SECOND, "s")
    return amount(micros / size, unit)


def when(micros: int, form: str = "%Y-%m-%d %H:%M") -> str:
    return to_datetime(int(micros)).strftime(form)


def change(ratio: float) -> str:
    """Such as "13% less"."""
    return f"{_percent(ratio)}% {'less' if ratio < 1 else 'more'}"


def bounds(own: Ratio) -> str:
    if own.low is None or own.high is None:
        return "too few entities and days to rule out luck"
    if not own.side():
        return f"{change(own.low)} to {change(own.high)}"
    near, far = (own.high, own.low) if own.side() < 0 else (own.low, own.high)
    fine = own.high - own.low < 0.02
    return f"{_percent(near, fine)} to {_percent(far, fine)}%"


def difference(own: Ratio, other: str) -> str:
    """Such as "13% less error than repeating the last value (10 to 16%)"."""
    return f"{change(own.ratio)} error than {other} ({bounds(own)})"


def rule_in_words(rule: AlertSettings, unit: str | None) -> str:
    where = f", where {rule.where}" if rule.where else ""
    if rule.silent_for:
        return f"no reading{f' of {rule.variable}' if rule.variable else ''} for {duration(rule.silent_for)}{where}"
    crossing = f"{'above' if rule.side > 0 else 'below'} {rule.threshold:g}{f' {unit}' if unit else ''}"
    readings = f" for {rule.readings} readings in a row" if rule.readings > 1 else ""
    chance = f"at least {rule.probability:.0%} likely to be within {duration(rule.span)}"
    return f"{rule.variable} is {crossing}{readings}, or is {chance}{where}"


def rule_results(subject: str, found: Mapping[str, Any]) -> list[str]:
    """Puts a rule's part of summary.json in sentences."""
    rule = found["rule"]
    cost = f"{subject} raised {counted(rule['alerts'], 'alert')} with {counted(rule['notices'], 'notice')}"
    if found["entity_days"]:
        rates = f"{rate(rule['alerts_per_entity_day'])} and {rate(rule['notices_per_entity_day'])} per entity-day"
        cost += f" ({rates}), and was open {share(rule['share_open'])} of the time"
    if "onsets" not in found:
        return [f"{cost}."]
    onsets = f"{rule['warned']:,} of {counted(found['onsets'], 'onset')}"
    first_onsets = f"{rule['first_warned']:,} of {counted(found['first_onsets'], 'first onset')}"
    plain = stronger_rival(found)
    plain_cost = f"{counted(plain['alerts'], 'alert')} and {counted(plain['notices'], 'notice')}"
    plain_warnings = f"{counted(plain['warned'], 'onset')} and {counted(plain['first_warned'], 'first onset')}"
    return [
        f"{cost}.",
        f"It warned of {onsets} and {first_onsets}, with {counted(rule['false_alerts'], 'false alert')}.",
        f"A plain threshold at {plain['at']:g}, with {plain_cost}, warned of {plain_warnings}.",
    ]


def stronger_rival(found: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of the plain thresholds with as many alerts and with as many notices, returns the one that warned of more."""
    rivals: list[Mapping[str, Any]] = [found["matched_threshold"], found["matched_by_notices"]]
    return max(rivals, key=lambda rival: (rival["first_warned"], rival["warned"]))


def rate(per_day: float | None) -> str:
    return "\N{EN DASH}" if per_day is None else amount(per_day) if per_day >= 10 else f"{per_day:#.2g}".rstrip(".")


def share(part: float | None) -> str:
    """Gives a percentage, with a decimal where it would otherwise pass for none."""
    return "\N{EN DASH}" if part is None else f"{part:.1%}" if 0 < part < 0.01 else f"{part:.0%}"


def _percent(ratio: float, fine: bool = False) -> str:
    size = 100 * abs(ratio - 1)
    return f"{size:,.{0 if size >= 5 and not fine else 1}f}"
