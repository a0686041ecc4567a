"""What a model knows of one variable: from its own training data, or as a prior that came with the pretrained one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from offbeat.base.arrays import Floats, Ints, Records
from offbeat.features.series import Series
from offbeat.intake.units import same_unit
from offbeat.windows.variables import Variables
from offbeat_connectors.dialect import folded
from offbeat_models.runtime.compiled import compiled

FENCE_WIDTHS = 3  # beyond the bulk of a variable's values, in widths of that bulk
NO_FENCE = (-1e30, 1e30)
# "Temp" could be anything. Beside "HR" and "MAP", it is a patient's.
QUORUM = 3  # of a preset's variables, in one window or declared


@dataclass(frozen=True)
class Scaler:
    """What a model knows of one variable, in the variable's unit."""

    variable: str
    kind: int
    centre: float
    scale: float  # a typical distance from the centre
    step: float  # persistence's mean error
    fence: tuple[float, float]  # far outside everything seen in training
    trace: float  # for an amount, half a small real one: less than this is forecast as none
    unit: str | None
    familiar: tuple[float, float]  # the levels of which it has seen plenty
    seen: tuple[float, float]  # and of which it has seen more than a few
    cadence: tuple[float, float] | None  # the shortest and longest usual gap that it has seen, in microseconds


@dataclass(frozen=True)
class Prior:
    """One of a preset's variables, as pretraining met it. Numbers are as in Scaler, in the preset's unit."""

    preset: str
    names: tuple[str, ...]  # folded
    unit: str | None
    angle: bool
    centre: float
    scale: float
    step: float
    seen: tuple[float, float]


class Priors:
    """Numbers them from 1, since 0 stands for none."""

    def __init__(self, priors: Sequence[Prior]) -> None:
        self._priors, self._presets = priors, sorted({prior.preset for prior in priors})
        self._named = {(prior.preset, name): number for number, prior in enumerate(priors, 1) for name in prior.names}
        self.table = np.array(
            [(0, 1, 1, 0, 0), *((own.centre, own.scale, own.step, *own.seen) for own in priors)], float
        )
        self._candidates = lru_cache(16)(self._look_up)

    def of(self, series: Series) -> Ints:
        """Each one's prior. It has none unless its name, its unit, its companions and its values all fit."""
        if not self._priors:
            return np.zeros(len(series.window), np.int64)
        variables = series.variables
        candidates, declared = self._candidates(variables, tuple(variables.names))
        return _choose(candidates, declared, self.table, series.window, series.variable, series.features)

    def _look_up(self, variables: Variables, names: tuple[str, ...]) -> tuple[Ints, Ints]:
        """By preset: each variable's prior, and how many of those have a declared unit."""
        candidates, declared = np.zeros((len(self._presets), len(names)), np.int64), np.zeros(len(self._presets), int)
        for row, preset in enumerate(self._presets):
            for column, name in enumerate(names):
                if number := self._named.get((preset, folded(name)), 0):
                    prior, unit = self._priors[number - 1], variables.unit(name)
                    if same_unit(prior.unit, unit) and prior.angle == bool(variables.turn[column]):
                        candidates[row, column] = number
                        declared[row] += unit is not None
        return candidates, declared


@compiled
def _choose(candidates: Ints, declared: Ints, table: Floats, window: Ints, variable: Ints, features: Records) -> Ints:
    chosen, votes = np.zeros(len(window), np.int64), np.zeros((window.max() + 1 if len(window) else 0, len(declared)))
    for s in range(len(window)):
        for preset in range(len(declared)):
            votes[window[s], preset] += candidates[preset, variable[s]] > 0
    for s in range(len(window)):
        most, last, median = QUORUM - 1.0, features[s].last, features[s].last + features[s].median
        for preset in range(len(declared)):
            number, support = candidates[preset, variable[s]], max(votes[window[s], preset], declared[preset])
            low, high = table[number, 3], table[number, 4]
            if number and support > most and (low <= last <= high or low <= median <= high):
                chosen[s], most = number, support
    return chosen
