"""What the Learner has found about each variable and horizon, in the form that a Forecaster applies."""

from dataclasses import dataclass, field

import numpy as np

from offbeat.arrays import Flags, Floats, Ints, Records
from offbeat.variables import Variables

EXPERTS = 4  # the model (or the baseline, for a variable that it does not know) and the three rivals
CHANCE_EDGES = np.array([0.01, 0.03, 0.06, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9])
CHANCE_PRIOR = 20  # a raw chance counts for this many outcomes in its bin

TUNED = np.dtype(
    [
        ("weights", np.float64, EXPERTS),
        ("stretch", np.float64),  # multiplies both halves of the interval
        ("floor", np.float64),  # least half-width before stretching, in the variable's unit
        ("trials", np.float64, len(CHANCE_EDGES) + 1),  # per bin of raw chance
        ("wet", np.float64, len(CHANCE_EDGES) + 1),
    ]
)


def untuned(shape: tuple[int, ...]) -> Records:
    table = np.zeros(shape, TUNED)
    table["weights"][..., 0] = table["stretch"] = 1
    return table


@dataclass(frozen=True)
class Adjustment:
    """One row per query."""

    weights: Floats
    stretch: Floats
    floor: Floats
    chance: Floats


@dataclass(frozen=True)
class Tuning:
    variables: list[str] = field(default_factory=list)
    horizons: tuple[int, ...] = (1,)
    table: Records = field(default_factory=lambda: untuned((0, 2, 1)))  # variable, whether modelled, horizon

    def adjust(self, variables: Variables, variable: Ints, modelled: Flags, lead: Ints, chance: Floats) -> Adjustment:
        """Interpolated between the horizons either side of each lead. `chance` is the raw one, or NaN."""
        numbers = {name: number for number, name in enumerate(self.variables)}
        own = np.array([numbers.get(name, len(numbers)) for name in variables.names], np.int64)[variable]
        table = np.concatenate([self.table, untuned((1, *self.table.shape[1:]))]).ravel()
        position = np.interp(lead, self.horizons, np.arange(len(self.horizons)))
        below = position.astype(np.int64)
        share, first = position - below, (2 * own + modelled) * len(self.horizons) + below
        second = first + (share > 0)

        def between(column: Floats) -> Floats:
            mixed: Floats = (column[first].T * (1 - share) + column[second].T * share).T
            return mixed

        if np.isfinite(chance).any():
            bins = np.searchsorted(CHANCE_EDGES, np.nan_to_num(chance))[:, None]
            wet, trials = (np.take_along_axis(between(table[name]), bins, 1)[:, 0] for name in ("wet", "trials"))
            chance = (wet + CHANCE_PRIOR * chance) / (trials + CHANCE_PRIOR)
        return Adjustment(between(table["weights"]), between(table["stretch"]), between(table["floor"]), chance)
