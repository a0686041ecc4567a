"""Which other journal partitions need a copy of a reading, for an entity whose neighbour or outside forecast it is."""

from typing import NamedTuple

import numpy as np
import polars as pl

from offbeat.base.arrays import Flags, Ints, key_of, keys_of, places_in
from offbeat.intake.entity_table import EntityTable, panel_size
from offbeat.intake.journal import ENTRIES, JournalBatch, Share, partitions_of
from offbeat.settings import Settings
from offbeat_connectors.readings import SET

SHARES_PER_BATCH = 100  # so that the windows which one batch asks for are a small part of a worker's memory


class _Needs(NamedTuple):
    keys: Ints  # in order
    needed: Flags  # (keys + 1, partitions), where the last row is for any other key

    def of(self, keys: Ints) -> Flags:
        return self.needed[places_in(self.keys, keys)]


class CopyRouter:
    def __init__(self, settings: Settings, partitions: int, table: EntityTable) -> None:
        self._ahead, self._partitions, self._idle_limit = settings.known_ahead, partitions, settings.forecast.idle_limit
        self._panel_size = 0 if table.placed else panel_size(settings)
        self._heard: dict[int, int] = {}  # arrival times, by key, of those that may be on the panel
        homes = partitions_of(table.rows["entity"].to_list(), partitions)
        sources = table.sources(table.keys, None)
        if default := settings.entities.ahead_from:
            sources, homes = np.append(sources, [key_of(default)] * partitions), np.append(homes, range(partitions))
        self._sources = _needs(sources, homes, partitions)
        self._neighbours = _neighbours_needed(settings, partitions, table)

    def needed(self, rows: pl.DataFrame, arrival: int) -> Flags:
        """(rows, partitions)"""
        keys, needed = keys_of(rows["entity"].to_list()), np.zeros((len(rows), self._partitions), bool)
        ahead = rows["variable"].is_in(self._ahead).fill_null(False).to_numpy()
        needed[ahead] = self._sources.of(keys[ahead])
        needed[~ahead] = self._neighbours.of(keys[~ahead])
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


def share_batches(
    settings: Settings, partitions: int, before: EntityTable, after: EntityTable, arrival: int
) -> list[tuple[int, JournalBatch]]:
    """Returns requests for the windows that a change of table makes other partitions need, each with their owner."""
    old, new = (_neighbours_needed(settings, partitions, table).of(after.keys) for table in (before, after))
    names = after.rows["entity"].to_list()
    homes = partitions_of(names, partitions)
    rows, targets = np.nonzero(new & ~old & (homes[:, None] != np.arange(partitions)))
    batches = []
    for home in np.unique(homes[rows]).tolist():
        chosen = homes[rows] == home
        shares = [Share(names[row], int(target)) for row, target in zip(rows[chosen], targets[chosen], strict=True)]
        for first in range(0, len(shares), SHARES_PER_BATCH):
            part = shares[first : first + SHARES_PER_BATCH]
            batches.append((home, JournalBatch(arrival, ENTRIES.to_frame(), shares=part)))
    return batches


def _neighbours_needed(settings: Settings, partitions: int, table: EntityTable) -> _Needs:
    """Returns which partitions have an entity that is near each, by the table's coordinates."""
    if not (settings.neighbours and table.placed):
        return _needs(np.empty(0, np.int64), np.empty(0, np.int64), partitions)
    near = table.nearest(table.keys, settings.neighbours.count).keys
    homes = partitions_of(table.rows["entity"].to_list(), partitions)
    return _needs(near.ravel(), homes.repeat(near.shape[1]), partitions)


def _needs(keys: Ints, homes: Ints, partitions: int) -> _Needs:
    """Gathers pairs of a key and a partition that needs it."""
    distinct, place = np.unique(keys, return_inverse=True)
    needed = np.zeros((len(distinct) + 1, partitions), bool)
    needed[place, homes] = True
    return _Needs(distinct, needed)
