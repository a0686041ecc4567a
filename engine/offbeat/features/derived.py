"""Works out a derived variable from its inputs, for a whole batch of entities in one Polars query."""

import numpy as np
import polars as pl

from offbeat.base.arrays import NEVER, Flags, Floats, Ints, Records
from offbeat.features.counters import rises
from offbeat.intake.normaliser import MAX_MAGNITUDE
from offbeat.settings.expressions import Derivation
from offbeat.windows.variables import COUNTER, STATIC, Variables
from offbeat_models.runtime.compiled import compiled


def derive(derivation: Derivation, owner: Ints, cells: Records, variables: Variables) -> tuple[Ints, Floats]:
    """At each time that an input was read: the last cell of that time, and the value, which is NaN if there is none.

    `cells` are of the inputs, ordered by `owner` and time.
    """
    inputs, (number,) = variables.find(derivation.inputs), variables.find([derivation.variable])
    time, value, column = cells["time"].copy(), cells["value"].copy(), np.zeros(len(variables), np.int64)
    column[inputs] = np.arange(len(inputs))
    for counter in inputs[variables.kind[inputs] == COUNTER]:
        own = np.flatnonzero(cells["variable"] == counter)
        for run in np.split(own, np.flatnonzero(np.diff(owner[own])) + 1):
            value[run] = rises(time[run], value[run], variables.max_rate[counter])
    lasting = np.where(variables.kind[inputs] == STATIC, -NEVER, 0 if derivation.over else derivation.max_age)
    ends = np.append((np.diff(owner) != 0) | (np.diff(time) != 0), True)[: len(time)]
    table, last = _aligned(owner, time, column[cells["variable"]], value, ends, lasting), np.flatnonzero(ends)
    rows = pl.DataFrame({f"c{place}": own for place, own in enumerate(table)}, nan_to_null=True)
    if derivation.over and len(rows):
        rows = rows.with_columns(owner=owner[last], time=time[last])
        spans = rows.rolling("time", period=f"{derivation.over}i", group_by="owner")
        found = spans.agg(out=derivation.expression).sort("owner", "time")["out"]
    else:
        found = rows.with_columns(out=derivation.expression)["out"]
    result = found.cast(pl.Float64).to_numpy()
    low, high, turn = variables.low[number], variables.high[number], variables.turn[number]
    with np.errstate(invalid="ignore"):
        result = low + (result - low) % turn if turn else result
    return last, np.where((max(low, -MAX_MAGNITUDE) <= result) & (result <= min(high, MAX_MAGNITUDE)), result, np.nan)


@compiled
def _aligned(owner: Ints, time: Ints, column: Ints, value: Floats, ends: Flags, lasting: Ints) -> Floats:
    """(inputs, times): each one's newest value, or NaN where it is older than it lasts."""
    table, row = np.full((len(lasting), ends.sum()), np.nan), 0
    newest = np.full(len(lasting), -1)
    for i in range(len(time)):
        newest[column[i]] = i
        if ends[i]:
            for k in range(len(lasting)):
                if newest[k] >= 0 and owner[newest[k]] == owner[i] and time[i] - time[newest[k]] <= lasting[k]:
                    table[k, row] = value[newest[k]]
            row += 1
    return table
