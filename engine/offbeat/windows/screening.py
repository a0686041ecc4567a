"""The rules by which a reading is set aside as wild, or as a counter's glitch. Windows and long memory share them."""

import numpy as np

from offbeat.base.arrays import Floats, Record, Records
from offbeat.base.durations import HOUR
from offbeat.intake.normaliser import MAX_MAGNITUDE
from offbeat.windows.variables import LEVEL, Variables
from offbeat_models.runtime.compiled import compiled

WILD = 20.0  # with no other fence, a reading is wild if it is this many times the size of the others
# A fall to at most this share of the total is a reset. A smaller fall is a rolling total slipping, or a correction.
RESET_SHARE = 0.5
# A total that is back within this share of where it was has not been reset: a reset would hardly land just there.
RETURN_SHARE = 0.1
# What long memory needs to know of a variable. `low` and `high` are its fence.
RULE = np.dtype([("kind", np.int64), *((name, np.float64) for name in ("turn", "max_rate", "low", "high"))])


def fences(variables: Variables, learned: Floats | None = None) -> Floats:
    """(variables, 2): the bounds outside which a reading needs a second. NaN where only its own series can say."""
    fence = np.tile([-np.inf, np.inf], (len(variables), 1)) if learned is None else learned.copy()
    # Real amounts differ a thousandfold, so only a model can fence them.
    unfenced = (fence[:, 1] >= MAX_MAGNITUDE) & (variables.kind == LEVEL)
    # A declared limit has had its say at Intake: what is inside it is possible, however rare.
    fence[np.isfinite(variables.low), 0] = -np.inf
    fence[np.isfinite(variables.high), 1] = np.inf
    fence[unfenced & np.isinf(variables.high)] = np.nan
    return fence


def rules_of(variables: Variables, learned: Floats | None = None) -> Records:
    """Returns each variable's RULE, given any fences that a model has learned."""
    rules = np.empty(len(variables), RULE)
    rules["kind"] = variables.kind
    rules["turn"] = variables.turn
    rules["max_rate"] = variables.max_rate
    rules["low"], rules["high"] = fences(variables, learned).T
    return rules


@compiled
def bears_out(neighbour: float, value: float, low: float, high: float) -> bool:
    """Whether it is far out on the same side: at least half way to the fence, and of the same order."""
    if np.isinf(low) or np.isinf(high):  # measured from zero, which is where a one-sided range mostly ends
        edge = high if value > high else low
        centre = edge - np.sign(value - edge) * abs(edge)
    else:
        centre = (low + high) / 2
    reach, side = (high - centre, 1.0) if value > high else (centre - low, -1.0)
    return bool(side * (neighbour - centre) >= max(reach / 2, abs(value - centre) / WILD))


@compiled
def is_believed(value: float, before: float, after: float, largest: float, rule: Record) -> bool:
    """Whether a value is inside its fence, or is borne out by a reading beside it. Those are NaN where unknown.

    `largest` is the size of the series' largest believed value, which makes the fence where the rule has none.
    """
    low = rule["low"]
    high = rule["high"]
    if np.isnan(low):
        size = abs(after) if abs(after) > largest else largest
        high = WILD * size if size else np.inf
        low = -high
    return low <= value <= high or bears_out(before, value, low, high) or bears_out(after, value, low, high)


@compiled
def counter_rise(base: float, total: float, following: float, elapsed: int, gap: int, max_rate: float) -> float:
    """Returns how far a counter has risen from its last trusted total, or NaN if this total is a glitch.

    `elapsed` is the time since the trusted total, and `gap` the time until the following one.
    """
    if following >= base and not base <= total <= following:
        before, after = (base, total) if total < base else (total, following)  # either side of the fall
        since_reset = following - total if total < base else total - base
        possible = since_reset <= max_rate * (elapsed + gap) / HOUR
        returned = following < (1 + RETURN_SHARE) * base
        if returned or after > RESET_SHARE * before or not possible:
            return np.nan
    amount = total - base if total >= base else total if total <= RESET_SHARE * base else 0.0
    return amount if amount <= max_rate * elapsed / HOUR else 0.0
