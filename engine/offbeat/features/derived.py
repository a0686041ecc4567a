"""Works out a derived variable from its inputs, for a whole batch of entities in one Polars query."""

from typing import NamedTuple

import numpy as np
import polars as pl

from offbeat.base.arrays import FOREVER, Flags, Floats, Ints, Records
from offbeat.features.counters import rises
from offbeat.intake.normaliser import MAX_MAGNITUDE
from offbeat.settings.expressions import Derivation
from offbeat.windows.variables import COUNTER, STATIC, Variables
from offbeat_models.runtime.compiled import compiled


class Derived(NamedTuple):
    """A derived variable's values, in order of entity and time."""

    cell: Ints  # the place of the entity's last input cell at or before that time
    time: Ints
    value: Floats
    lapse: Flags  # no input was read then: one had just grown older than `max_age`, and that changed the value


def derive(derivation: Derivation, owner: Ints, cells: Records, variables: Variables) -> Derived:
    """Returns a value for each time at which an input was read or lapsed, where the expression gives one.

    `cells` are of the inputs, ordered by `owner` and time. Lapses after an entity's last cell are included.
    """
    inputs = variables.find(derivation.inputs)
    time = cells["time"].copy()
    value = cells["value"].copy()
    for counter in inputs[(inputs >= 0) & (variables.kind[inputs] == COUNTER)]:
        places = np.flatnonzero(cells["variable"] == counter)
        for run in np.split(places, np.flatnonzero(np.diff(owner[places])) + 1):
            value[run] = rises(time[run], value[run], variables.max_rate[counter])
    column = np.zeros(len(variables) + 1, np.int64)  # the last is for inputs that have never been read
    column[inputs] = np.arange(len(inputs))
    lasting = np.where(variables.kind[inputs] == STATIC, FOREVER, 0 if derivation.over else derivation.max_age)
    table, cell, row_time = _aligned(owner, time, column[cells["variable"]], value, lasting, not derivation.over)

    (number,) = variables.find([derivation.variable])
    low = variables.low[number]
    result = _evaluated(derivation, table, owner[cell], row_time)
    if turn := variables.turn[number]:
        with np.errstate(invalid="ignore"):
            result = low + (result - low) % turn
    kept = (max(low, -MAX_MAGNITUDE) <= result) & (result <= min(variables.high[number], MAX_MAGNITUDE))
    lapse = row_time != time[cell]
    kept[1:] &= ~lapse[1:] | (result[1:] != result[:-1])
    return Derived(cell[kept], row_time[kept], result[kept], lapse[kept])


def _evaluated(derivation: Derivation, table: Floats, owner: Ints, time: Ints) -> Floats:
    """Returns the expression's result at each time. It is NaN for an entity on whose readings the query fails."""
    if not len(time):
        return np.empty(0)
    rows = pl.DataFrame({f"c{place}": column for place, column in enumerate(table)}, nan_to_null=True)
    try:
        if derivation.over:
            rows = rows.with_columns(owner=owner, time=time)
            spans = rows.rolling("time", period=f"{derivation.over}i", group_by="owner")
            found = spans.agg(out=derivation.expression).sort("owner", "time")["out"]
        else:
            found = rows.with_columns(out=derivation.expression)["out"]
        return found.cast(pl.Float64).to_numpy()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        starts = np.flatnonzero(np.diff(owner)) + 1
        if not len(starts):
            return np.full(len(time), np.nan)
        halves = slice(starts[len(starts) // 2]), slice(starts[len(starts) // 2], None)
        return np.concatenate([_evaluated(derivation, table[:, half], owner[half], time[half]) for half in halves])


@compiled
def _aligned(
    owner: Ints, time: Ints, column: Ints, value: Floats, lasting: Ints, with_lapses: bool
) -> tuple[Floats, Ints, Ints]:
    """Returns (inputs, times) of each input's newest value, or NaN where that is older than it lasts.

    With it come each time's last cell, and the time itself.
    """
    room = 2 * len(time) if with_lapses else len(time)  # each cell lapses at most once
    table = np.empty((len(lasting), room))
    cell = np.empty(room, np.int64)
    row_time = np.empty(room, np.int64)
    newest = np.full(len(lasting), -1)
    row = 0
    for i in range(len(time)):
        if i and owner[i] != owner[i - 1]:
            newest[:] = -1
        newest[column[i]] = i
        next_read = time[i + 1] if i + 1 < len(time) and owner[i + 1] == owner[i] else FOREVER
        now = time[i]
        while now < next_read:
            next_lapse = FOREVER
            for k in range(len(lasting)):
                standing = newest[k] >= 0 and now - time[newest[k]] <= lasting[k]
                table[k, row] = value[newest[k]] if standing else np.nan
                if standing and with_lapses and lasting[k] != FOREVER:
                    next_lapse = min(next_lapse, time[newest[k]] + lasting[k] + 1)
            cell[row] = i
            row_time[row] = now
            row += 1
            now = next_lapse
    return table[:, :row], cell[:row], row_time[:row]
