"""What the Learner has found about each variable and horizon, in the form that a Forecaster applies."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Records
from offbeat.settings import AlertSettings
from offbeat.windows.variables import Variables, number_names
from offbeat_models.runtime.compiled import compiled

BASELINE, PRETRAINED = BUILT_IN = ("baseline", "pretrained")  # the names of what serves with no training
EXPERTS = 4  # the model (or the baseline, for a variable that it does not know) and the three rivals
CHANCE_EDGES = np.array([0.01, 0.03, 0.06, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9])
CHANCE_PRIOR = 20  # a raw chance counts for this many outcomes in its bin
RULE_LOG_ODDS = np.arange(-5.0, 5.0)

CALIBRATED = np.dtype(
    [
        ("weights", np.float64, EXPERTS),
        ("stretch", np.float64),  # multiplies both halves of the interval
        ("floor", np.float64),  # least half-width before stretching, in the variable's unit
        ("trials", np.float64, len(CHANCE_EDGES) + 1),  # per bin of raw chance
        ("wet", np.float64, len(CHANCE_EDGES) + 1),
    ]
)


def span_key(variable: str, span: str, horizon: int) -> str:
    return f"{span} {horizon} {variable}"


def rule_key(rule: AlertSettings, past: bool) -> str:
    """Names what is asked, so a changed rule starts afresh. `past`: the last reading is past its threshold."""
    return f"{rule.side} {rule.threshold} {rule.within} {past} {rule.variable}"


def uncalibrated(shape: tuple[int, ...]) -> Records:
    table = np.zeros(shape, CALIBRATED)
    table["weights"][..., 0] = table["stretch"] = 1
    return table


ADJUSTMENT = np.dtype(
    [("weights", np.float64, EXPERTS), *((name, np.float64) for name in ("stretch", "floor", "chance"))]
)


@dataclass(frozen=True)
class Calibration:
    variables: list[str] = field(default_factory=list)
    horizons: tuple[int, ...] = (1,)
    table: Records = field(default_factory=lambda: uncalibrated((0, 2, 1)))  # variable, whether modelled, horizon
    # By `span_key`: what a span's interval is stretched by, on top of the table's stretch.
    stretches: dict[str, float] = field(default_factory=dict)
    # By `rule_key`: the log-odds that each of RULE_LOG_ODDS stands for.
    log_odds: dict[str, list[float]] = field(default_factory=dict)

    @cached_property
    def _lookup(self) -> tuple[dict[str, int], Records]:
        """The table's extra last row, number -1, serves unknown variables."""
        numbers = {name: number for number, name in enumerate(self.variables)}
        return numbers, np.concatenate([self.table, uncalibrated((1, *self.table.shape[1:]))])

    def adjust(self, variables: Variables, variable: Ints, modelled: Flags, lead: Ints, chance: Floats) -> Records:
        """An ADJUSTMENT per query, between the horizons either side of its lead. `chance` is the raw one, or NaN."""
        (numbers, table), adjusted = self._lookup, np.empty(len(variable), ADJUSTMENT)
        position = np.interp(lead, self.horizons, np.arange(len(self.horizons)))
        _interpolate(table, number_names(variables.names, numbers)[variable], modelled, position, chance, adjusted)
        return adjusted


@compiled
def _interpolate(table: Records, own: Ints, modelled: Flags, position: Floats, chance: Floats, out: Records) -> None:
    for q in range(len(out)):
        below, share, adjusted = int(position[q]), position[q] - int(position[q]), out[q]
        first, second = table[own[q], int(modelled[q]), below], table[own[q], int(modelled[q]), below + (share > 0)]
        for k in range(EXPERTS):
            adjusted.weights[k] = first.weights[k] * (1 - share) + second.weights[k] * share
        adjusted.stretch = first.stretch * (1 - share) + second.stretch * share
        adjusted.floor, adjusted.chance = first.floor * (1 - share) + second.floor * share, chance[q]
        if not np.isnan(chance[q]):
            place = 0
            while place < len(CHANCE_EDGES) and CHANCE_EDGES[place] < chance[q]:
                place += 1
            wet = first.wet[place] * (1 - share) + second.wet[place] * share
            trials = first.trials[place] * (1 - share) + second.trials[place] * share
            adjusted.chance = (wet + CHANCE_PRIOR * chance[q]) / (trials + CHANCE_PRIOR)
