"""Makes quantiles own up to what a model cannot know: levels and cadences that it has not met, and old readings.

This works on the quantiles alone, so it holds for any model, plug-ins and stored ones included.
"""

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Record, Records
from offbeat.features.series import Series
from offbeat.windows.variables import STATIC
from offbeat_models import QUANTILES
from offbeat_models.runtime.compiled import compiled

MEDIAN = QUANTILES.index(0.5)
HABIT_READINGS = 4  # to tell a series' usual gap
MODEST_SIZE = 30.0
STALE_GAPS = 4
AGEING = 1 / 3  # intervals grow with this power of the time: slower than a random walk, since most things come back

# Each pair is where an effect begins, and where it is whole. A step is persistence's mean error in training.
STRANGE = (-1.0, 0.5)  # steps beyond the familiar levels
BEYOND, SUDDEN = (2.0, 4.0), (4.0, 8.0)  # steps beyond the levels seen, and from the rest of the window
REMOTE = (0.75, 1.5)  # widths of the familiar levels, beyond those seen
AGREEING = (2.0, 5.0)  # the distance beyond those seen, over that between the last readings
OTHER_CADENCE = (1.0, 3.0)  # doublings or halvings of the gap, beyond those seen in training
CADENCE_LEAN = 0.6  # short of 1, since the model still knows the time of day
WIDENING = 0.2
# Shares that are added to each half of the interval: of the change forecast, and of the distance beyond the familiar.
CHANGE_DOUBT, LEVEL_DOUBT = 0.25, 0.3
SCARCE_ORIGINS = 4000  # of experience. Training disturbs its inputs at full strength up to this, too.
FICKLE_STEPS = 5  # a variable that crosses its familiar levels in so few steps soon comes back from anywhere
MARGIN = 0.3  # of its half-width, by which the interval passes a strange level and the window's median
# What a model has met of one variable: see its Scaler.
EXPERIENCE = np.dtype(
    [
        (name, np.float64)
        for name in ("step", "low", "high", "lowest", "highest", "shortest_gap", "longest_gap", "origins")
    ]
)


def stale(series: Series, silence: Ints, longest: int) -> Flags:
    """Per series, given how long ago each was last read: whether its next reading is long overdue."""
    count, gap = series.features["count"], series.features["extent"] / (series.features["count"] - 1).clip(1)
    patience = np.where(count >= HABIT_READINGS, np.minimum(STALE_GAPS * gap, np.maximum(longest, 2 * gap)), longest)
    overdue: Flags = (silence > patience) & (series.variables.kind[series.variable] != STATIC)
    return overdue


def bound_guesses(quantiles: Floats, plain: Floats, features: Records) -> Floats:
    """For series whose windows alone give a model their scale. `plain` are the baseline's quantiles.

    The first readings give next to none, least of all near zero, so the interval is at least the baseline's for a
    value of modest size. A series that never moves gives none at all, and its interval closes as the baseline's does.
    """
    median, young = quantiles[:, MEDIAN, None], (features["count"] < HABIT_READINGS)[:, None]
    own, other = abs(quantiles - median), abs(plain - plain[:, MEDIAN, None])
    modest = MODEST_SIZE / np.maximum(abs(features["last"]), MODEST_SIZE)[:, None]
    still = ~young & (features["roughness"] == 0)[:, None]
    size = np.where(young, np.maximum(own, other * modest), np.where(still, np.minimum(own, other), own))
    bounded: Floats = np.where(still, plain[:, MEDIAN, None], median) + np.sign(np.array(QUANTILES) - 0.5) * size
    return bounded


@compiled
def _ramp(value: float, ends: tuple[float, float]) -> float:
    return min(max((value - ends[0]) / (ends[1] - ends[0]), 0.0), 1.0)


@compiled
def _belief(own: Record, known: Record) -> float:
    """From 0 to 1: how clearly the readings have settled at a level of which the model knows nothing."""
    step, width = known["step"], max(known["high"] - known["low"], 4 * known["step"])
    outside = max(known["lowest"] - own["last"], own["last"] - known["highest"])
    departure = max(abs(own["mean"]), abs(own["median"])) / step
    sudden = min(_ramp(outside / step, BEYOND), _ramp(departure, SUDDEN)) * own["steady"]
    # What rests at zero, like rain that nobody declared, is remote in every shower, and goes back.
    remote = _ramp(outside / width, REMOTE) if own["steady"] or known["low"] != 0 else 0.0
    wobble = (
        max(own["scatter"], abs(own["level"])) if own["steady"] else max(abs(own["previous"]), abs(own["confirmed"]))
    )
    return float(max(sudden, remote) * (_ramp(outside / wobble, AGREEING) if wobble else min(own["count"] - 1, 1.0)))


@compiled
def widen_for_novelty(
    quantiles: Floats,
    plain: Floats,
    features: Records,
    found: Ints,
    lead: Ints,
    modelled: Flags,
    variable: Ints,
    amount: Flags,
    turn: Floats,
    experience: Records,
    reach: int,
) -> None:
    """Changes `quantiles` in place. `plain` are the baseline's, and `reach` the longest lead that a model is given.

    `amount`, `turn` and `experience` are by variable. The rest are by query, with `found` as its series.
    """
    for q in range(len(found)):
        if found[q] < 0:
            continue
        own, v, median, ahead = features[found[q]], variable[q], quantiles[q, MEDIAN], max(lead[q], 0)
        gap, habitual = own.extent / max(own.count - 1, 1.0), own.count >= HABIT_READINGS and not amount[v]
        overdue = max(own.age - 2 * gap, 0.0) / (ahead + gap) if habitual else 0.0
        ageing = (1 + overdue) * (max(ahead / reach, 1.0) if modelled[q] and not amount[v] else 1.0)
        strange = other_cadence = lean = outside = 0.0
        moving, back = own.moving, own.median
        if modelled[q]:
            known = experience[v]
            if habitual and not known.shortest_gap <= gap <= known.longest_gap:
                other_cadence = _ramp(np.log2(max(known.shortest_gap / gap, gap / known.longest_gap)), OTHER_CADENCE)
            if not turn[v]:
                outside = own.last - known.high if amount[v] else max(known.low - own.last, own.last - known.high)
                # Where the familiar levels lie close together, only what is outside them is strange.
                near = min(known.step, (known.high - known.low) / 4)
                strange = _ramp(outside / near, STRANGE) if near > 0 else _ramp(outside / known.step, (0.0, 1.0))
            if outside > 0 and not amount[v]:
                lean = _belief(own, known) / (1 + overdue + 4 * own.age / reach)
            if outside > 0 and own.count < HABIT_READINGS and not amount[v]:
                # So short a window cannot say where it would go back to. The variable's habits in training can.
                fickle = min(FICKLE_STEPS * known.step / max(known.high - known.low, known.step), 1.0) ** 2
                homeward = fickle * ((known.low + known.high) / 2 - own.last)
                moving, back = max(moving, fickle), homeward if abs(homeward) > abs(back) else back
                # Unless the model has met many such, it is no evidence for going further out either, nor that a slow
                # variable will move at all.
                outward = (median - own.last) * (2 * own.last - known.low - known.high) > 0
                lean = max(lean, strange * (1.0 if outward else 1 - fickle) * min(SCARCE_ORIGINS / known.origins, 1.0))
        if ageing == 1 and not (strange or other_cadence):
            continue
        centre, ageing = median + max(lean, CADENCE_LEAN * other_cadence) * (own.last - median), ageing**AGEING
        doubt = strange * (CHANGE_DOUBT * abs(own.last - median) + LEVEL_DOUBT * max(outside, 0.0) * moving)
        for k in range(len(QUANTILES)):
            offset, side = abs(quantiles[q, k] - median), np.sign(QUANTILES[k] - 0.5)
            share = abs(QUANTILES[k] - 0.5) / 0.45  # 1 at the ends of a 90% interval
            size = offset * (1 + WIDENING * max(strange, other_cadence)) + doubt * share
            size += other_cadence * max(abs(plain[q, k] - plain[q, MEDIAN]) - size, 0.0)
            # A strange level may hold, or go back to where the window was, whatever the model has seen others do.
            furthest = max(side * (own.last - centre), side * (own.last + back - centre))
            size += strange * max(furthest * share + MARGIN * offset - size, 0.0)
            quantiles[q, k] = centre + side * size * ageing
