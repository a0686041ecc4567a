"""Columns of names as numbers."""

import numpy as np
import polars as pl

from offbeat.base.arrays import Ints

WORTH_A_QUERY = 2000  # rows


def distinct(names: pl.Series) -> tuple[list[str | None], Ints]:
    """The distinct ones in order of appearance, and each row's place among them. For a column that has few."""
    if len(names) >= WORTH_A_QUERY and not names.has_nulls():
        found = names.unique(maintain_order=True)
        return found.to_list(), names.cast(pl.Enum(found)).to_physical().to_numpy().astype(np.int64)
    listed = names.to_list()
    places = {name: place for place, name in enumerate(dict.fromkeys(listed))}
    return list(places), np.fromiter(map(places.__getitem__, listed), np.int64, len(listed))
