"""Answers questions about an Engine's entities, and changes nothing."""

import numpy as np
import polars as pl

from offbeat.base.arrays import NEVER
from offbeat.engine.stores import Stores
from offbeat.features.frame import FEATURE_TABLE, feature_frame
from offbeat.features.series import Queries
from offbeat.forecasting.forecaster import BESIDE
from offbeat.forecasting.forecasts import number_columns, table_schema
from offbeat.windows.variables import number_names


def answer(stores: Stores, queries: pl.DataFrame, *, beside: bool) -> pl.DataFrame:
    """Adds a forecast's numbers to (entity, origin, variable, time)."""
    forecaster = stores.forecaster
    asked = queries.select("entity", "origin").unique(maintain_order=True).with_row_index("window")
    window = queries.join(asked, ["entity", "origin"], maintain_order="left")["window"].to_numpy().astype(np.int64)
    slots = number_names(asked["entity"], stores.entities.slots)
    origins = asked["origin"].dt.epoch("us").to_numpy()
    known = slots >= 0
    if (origins[known] < stores.entities.table["clock"][slots[known]]).any():
        raise ValueError("a query's origin is before its entity's newest reading, which it must not see")
    slots[~known] = len(stores.entities.names)  # an unused slot, whose window is empty
    # The model may know variables that this engine has not met. Numbering them in a copy leaves the state alone.
    variables = stores.variables.renamed([*stores.variables.names, *queries["variable"].unique(maintain_order=True)])
    everything = Queries(window, variables.find(queries["variable"]), queries["time"].dt.epoch("us").to_numpy())
    schema = table_schema(forecaster.spans, BESIDE if beside else ())
    columns = {name: np.empty(len(queries)) for name in schema.names()[4:]}
    for part in stores.agenda.passes(slots):
        inside = (part.start <= window) & (window < part.stop)
        kept = everything.keep(inside)
        chosen = Queries(kept.window - part.start, kept.variable, kept.time)
        windows = stores.outside.around(stores.store.cut(slots[part], origins[part]), slots[part])
        series = forecaster.describe(windows, variables)
        answers = forecaster.answer(series, chosen, spanned=len(chosen.time))
        more = forecaster.beside(series, chosen, answers) if beside else {}
        for name, column in (number_columns(answers, forecaster.spans) | more).items():
            columns[name][inside] = np.where(variables.published[chosen.variable], column, np.nan)
    return queries.with_columns(**columns).fill_nan(None).select(schema.names())


def features(stores: Stores, entity: str | None) -> pl.DataFrame:
    """Returns a row for each variable in each entity's window, or in one's."""
    entities = stores.entities
    slots = entities.used() if entity is None else number_names([entity], entities.slots)
    slots = slots[slots >= 0]
    slots = slots[entities.table["clock"][slots] != NEVER]
    frames = [FEATURE_TABLE.to_frame()]
    for part in stores.agenda.passes(slots):
        names = [entities.names[slot] for slot in slots[part]]
        windows = stores.outside.around(stores.windows(slots[part]), slots[part])
        series = stores.forecaster.describe(windows, stores.variables)
        frames.append(feature_frame(names, windows.origin, series, stores.forecaster.timescale))
    return pl.concat(frames).sort("entity", "variable")
