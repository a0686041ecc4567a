"""Which other journal partitions need a copy of a reading, for an entity whose neighbour or outside forecast it is."""

import numpy as np
import polars as pl

from offbeat.base.arrays import Flags, Ints, key_of, keys_of, places_in
from offbeat.intake.entity_table import EntityTable, panel_size
from offbeat.intake.journal import partitions_of
from offbeat.settings import Settings
from offbeat_connectors.readings import SET


class CopyRouter:
    def __init__(self, settings: Settings, partitions: int, table: EntityTable) -> None:
        self._ahead, self._partitions, self._idle_limit = settings.known_ahead, partitions, settings.forecast.idle_limit
        self._panel_size = 0 if table.placed else panel_size(settings)
        self._heard: dict[int, int] = {}  # arrival times, by key, of those that may be on the panel
        homes = partitions_of(table.rows["entity"].to_list(), partitions)
        sources = table.sources(table.keys, None)
        if default := settings.entities.ahead_from:
            sources, homes = np.append(sources, [key_of(default)] * partitions), np.append(homes, range(partitions))
        self._sources, self._neighbours = _needs(sources, homes, partitions), None
        if settings.neighbours and table.placed:
            near = table.nearest(table.keys, settings.neighbours.count).keys
            self._neighbours = _needs(near.ravel(), homes[: len(table)].repeat(near.shape[1]), partitions)

    def needed(self, rows: pl.DataFrame, arrival: int) -> Flags:
        """(rows, partitions)"""
        keys, needed = keys_of(rows["entity"].to_list()), np.zeros((len(rows), self._partitions), bool)
        ahead = rows["variable"].is_in(self._ahead).fill_null(False).to_numpy()
        for chosen, needs in ((ahead, self._sources), (~ahead, self._neighbours)):
            if needs is not None:
                needed[chosen] = needs[1][places_in(needs[0], keys[chosen])]
        if self._panel_size:
            panel = self._panel(keys[~ahead & (rows["action"].to_numpy() == SET)], arrival)
            needed[~ahead & np.isin(keys, panel)] = True
        return needed

    def _panel(self, keys: Ints, arrival: int) -> Ints:
        """Twice as many as an Engine uses, so that when one ends, the next has a window ready."""
        room = 2 * self._panel_size
        heard = self._heard | dict.fromkeys(np.unique(keys)[:room].tolist(), arrival)
        self._heard = dict(sorted(item for item in heard.items() if arrival - item[1] <= self._idle_limit)[:room])
        return np.fromiter(self._heard, np.int64)


def _needs(keys: Ints, homes: Ints, partitions: int) -> tuple[Ints, Flags]:
    """From pairs of a key and a partition that needs it: the distinct keys, and a row for each, then one for others."""
    distinct, place = np.unique(keys, return_inverse=True)
    needed = np.zeros((len(distinct) + 1, partitions), bool)
    needed[place, homes] = True
    return distinct, needed
