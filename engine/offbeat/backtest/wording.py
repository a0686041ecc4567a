"""Figures as a person would say them."""

from math import floor, log10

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
    crossing = f"{'above' if rule.side > 0 else 'below'} {rule.threshold:g}{f' {unit}' if unit else ''}"
    readings = f" for {rule.readings} readings in a row" if rule.readings > 1 else ""
    chance = f"at least {rule.probability:.0%} likely to be within {duration(rule.within)}"
    return f"{rule.variable} is {crossing}{readings}, or is {chance}"


def _percent(ratio: float, fine: bool = False) -> str:
    size = 100 * abs(ratio - 1)
    return f"{size:,.{0 if size >= 5 and not fine else 1}f}"
