"""Windows' features as a Polars frame, in their variables' own units."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from offbeat.base.arrays import Ints
from offbeat.base.durations import HOUR
from offbeat.features.context import context_of
from offbeat.features.series import Series
from offbeat.windows.grid import NEARBY
from offbeat_connectors.readings import TIME

_LEVELS = ("last", "previous", "mean", "median", "lowest", "highest", "long_mean")
_SIZES = ("spread", "roughness", "slope", "long_spread", "above_neighbours")
FEATURE_TABLE = pl.Schema(
    {"entity": pl.String(), "origin": TIME, "variable": pl.String(), "last_seen": TIME, "count": pl.Int64()}
    | dict.fromkeys((*_LEVELS, *_SIZES), pl.Float64())
)


def feature_frame(entities: Sequence[str], origins: Ints, series: Series, timescale: int) -> pl.DataFrame:
    """A FEATURE_TABLE, with a row for each series. `timescale` is the one that they were described in."""
    own, variables, variable = series.features, series.variables, series.variable
    context = context_of(series, np.arange(len(own)), timescale).rows
    remembered, above = np.where(context["remembered"] > 0, 0, np.nan), np.full(len(own) + 1, np.nan)
    if nearby := series.outside.get(NEARBY):
        above[series.find(nearby.owners(), nearby.rows["variable"].astype(np.int64))] = np.median(
            nearby.rows["bias"], axis=1
        )
    changes = {name: own[name] for name in _LEVELS[1:-1]} | {"last": 0, "long_mean": context["long_mean"] + remembered}
    levels = {name: own["last"] + change for name, change in changes.items()}
    angle = variables.turn[variable] > 0
    columns = {name: np.where(angle, variables.confine(variable, level), level) for name, level in levels.items()} | {
        "entity": pl.Series(entities, dtype=pl.String).gather(series.window),
        "origin": origins[series.window],
        "variable": pl.Series(variables.names, dtype=pl.String).gather(variable),
        "last_seen": series.time[series.start[1:] - 1],
        **{name: own[name].copy() for name in ("count", "spread", "roughness")},
        "slope": own["slope"] * HOUR / timescale,
        "long_spread": context["long_spread"] + remembered,
        "above_neighbours": np.where(variables.is_amount(variable), np.nan, above[:-1]),
    }
    return pl.DataFrame(columns, nan_to_null=True).select(FEATURE_TABLE.names()).cast(FEATURE_TABLE)
