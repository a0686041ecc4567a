"""Inputs that follow either form's own, where the settings give them: a series' neighbours, and its entity's constants.

Each is zero where nothing is known, which is also how training shows some windows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from offbeat.base.arrays import Flags, Floats, Ints, Records, keys_of
from offbeat.features.neighbours import GROUPS, MEASURES
from offbeat.features.series import Series
from offbeat.forecasting.inputs.common import Inputs, compress
from offbeat.forecasting.inputs.relative import FURTHEST_LEAN
from offbeat.windows.grid import CONSTANTS, NEARBY
from offbeat_models.runtime import vector
from offbeat_models.runtime.compiled import compiled
from offbeat_models.runtime.vector import F

NEARBY_FEATURES, NEARBY_LEANS = GROUPS * (MEASURES + 1) + 1, GROUPS


@dataclass(frozen=True)
class Constant:
    """A column of the entity table, as training met it."""

    name: str
    centre: float
    scale: float


def with_neighbours(made: Inputs, series: Series, chosen: Ints, *, placed: bool) -> Inputs:
    """`placed` is whether the model learned from neighbours with coordinates."""
    features, leans = (np.zeros((len(chosen), width), np.float32) for width in (NEARBY_FEATURES, NEARBY_LEANS))
    if nearby := series.outside.get(NEARBY):
        row = np.full(len(series.window) + 1, -1)
        found = series.find(nearby.owners(), nearby.rows["variable"].astype(np.int64))
        row[found] = np.where(nearby.rows["placed"] == placed, np.arange(len(found)), -1)
        amount = series.variables.is_amount(series.variable[chosen])
        _scaled(nearby.rows, row[chosen], amount, made.scale, made.fields["step"], features, leans)
    return made.extended(features=features, leans=leans)


def with_constants(made: Inputs, series: Series, chosen: Ints, constants: Sequence[Constant]) -> Inputs:
    table = np.zeros((len(series.newest), len(constants)), np.float32)
    if given := series.outside.get(CONSTANTS):
        row, column = np.nonzero(given.rows["name"][:, None] == keys_of([own.name for own in constants]))
        centre, scale = np.array([(own.centre, own.scale) for own in constants])[column].T
        table[given.owners()[row], column] = np.arcsinh(((given.rows["value"][row] - centre) / scale).clip(-10, 10))
    return made.extended(features=table[series.window[chosen]])


@compiled
def _scaled(
    rows: Records,
    row: Ints,
    amount: Flags,
    scale: Floats,
    step: vector.Floats,
    inputs: vector.Floats,
    leans: vector.Floats,
) -> None:
    for s in range(len(row)):
        if row[s] < 0:
            continue
        own, unit = rows[row[s]], 0.5 if amount[s] else scale[s] * step[s]
        for g in range(GROUPS):
            for m in range(MEASURES):
                inputs[s, g * MEASURES + m] = compress(F(min(max(own.means[g, m] / unit, -100.0), 100.0)))
            inputs[s, GROUPS * MEASURES + g] = own.present[g]
            leans[s, g] = min(max(own.means[g, 0] / unit, -FURTHEST_LEAN), FURTHEST_LEAN) * step[s]
        inputs[s, NEARBY_FEATURES - 1] = 4 * own.age
