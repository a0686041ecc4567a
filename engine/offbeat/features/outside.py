"""Gathers what windows are told from outside them, in one way for serving, training and backtests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from offbeat.base.arrays import Ints, Records
from offbeat.features.neighbours import Summariser, nearby, without_self
from offbeat.intake.entity_table import EntityTable, Neighbourhood
from offbeat.settings import Settings
from offbeat.windows.ahead import as_known
from offbeat.windows.grid import CONSTANTS, GUIDANCE, NEARBY, Windows
from offbeat.windows.variables import Variables


@dataclass(frozen=True)
class Informants:
    """Where it comes from: an Engine's present state, or a History."""

    settings: Settings
    variables: Variables
    table: EntityTable
    issues: Mapping[int, Records] | None  # AHEAD rows by entity key, or None to give no guides
    panel: Callable[[Ints], Ints]  # for each origin, the lowest keys then: the neighbours of those with no coordinates
    summaries: Summariser

    def inform(
        self,
        windows: Windows,
        keys: Ints,
        closed: Ints,
        *,
        live: bool = False,
        seen_until: Callable[[Ints], Ints] = lambda until: until,
    ) -> Windows:
        """Returns the windows with their guides, constants and neighbours.

        `keys` are their entities, and `closed` is when each was last closed. Unless `live`, no guide came after its
        window's origin. `seen_until` may change the time up to which each (window, neighbour) is seen.
        """
        settings = self.settings
        found = {}
        if settings.known_ahead and self.issues is not None:
            sources = self.table.sources(keys, settings.entities.ahead_from)
            found[GUIDANCE] = as_known(self.issues, keys, sources, windows.origin, closed, settings.forecast, live=live)
        if settings.entities.table or len(self.table):
            found[CONSTANTS] = self.table.constants(keys)
        if settings.neighbours:
            near = self._neighbourhood(keys, windows.origin, settings.neighbours.count)
            until = seen_until(np.repeat(windows.origin[:, None], near.keys.shape[1], axis=1))
            found[NEARBY] = nearby(windows, near, until, self.summaries, self.variables, settings.forecast)
        return replace(windows, outside=found)

    def _neighbourhood(self, keys: Ints, origins: Ints, count: int) -> Neighbourhood:
        return self.table.nearest(keys, count) if self.table.placed else without_self(self.panel(origins), keys)
