"""Gives a window to a partition whose entities have just gained it as a neighbour, so that its copy has a past."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from offbeat.base.arrays import owners
from offbeat.intake.journal import COPY_TO, ENTRIES, Share
from offbeat.windows.entities import Entities
from offbeat.windows.store import WindowStore
from offbeat.windows.variables import Variables
from offbeat_connectors.readings import SET


def shared_readings(
    shares: Sequence[Share], entities: Entities, store: WindowStore, variables: Variables
) -> pl.DataFrame:
    """Returns the readings in these entities' windows as journal rows, with the partition that each is for."""
    shares = [share for share in shares if entities.has_window(share.entity)]
    slots = np.array([entities.slots[share.entity] for share in shares], np.int64)
    windows = store.cut(slots, entities.table["clock"][slots])
    read = ~variables.derived[windows.cells["variable"]]
    cells = windows.cells.compress(read)
    share = owners(np.diff(windows.start))[read]
    rows = pl.DataFrame(
        {
            "entity": pl.Series([one.entity for one in shares], dtype=pl.String).gather(share),
            "time": cells["time"].copy(),
            "variable": pl.Series(variables.names, dtype=pl.String).gather(cells["variable"].astype(np.int64)),
            "value": cells["value"].copy(),
            COPY_TO: np.array([one.partition for one in shares], np.int64)[share],
        }
    )
    return rows.with_columns(action=SET, source=None, record=None).cast(ENTRIES)
