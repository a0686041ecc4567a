"""What was known of past windows from outside them, as an Engine would have known it."""

from collections.abc import Mapping

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Ints, Ragged, Records, places_in
from offbeat.features.neighbours import nearby, summarise, without_self
from offbeat.intake.entity_table import NOBODY, EntityTable, Neighbourhood, panel_size
from offbeat.settings import Settings
from offbeat.windows.ahead import AHEAD, as_known, in_order
from offbeat.windows.grid import CONSTANTS, GUIDANCE, NEARBY, Windows
from offbeat.windows.variables import Variables
from offbeat_connectors.readings import SET
from offbeat_models.runtime.compiled import compiled

# Shares of training windows, each of which loses a random part of its neighbours, or has them yet to report.
THINNED_SHARE, BEHIND_SHARE = 0.15, 0.2


class Lives:
    """Of a History: each one's entity's key, its cells, and when that entity was last closed before it."""

    def __init__(self, key: Ints, start: Ints, cells: Records, closed: Ints, delay: Ints | None) -> None:
        self.key, self.start, self.cells, self.closed, self.delay = key, start, cells, closed, delay
        self.born, self.ended = cells["time"][start[:-1]], cells["time"][start[1:] - 1]
        self.keys, first = np.unique(key, return_index=True)
        self.first = np.append(first, len(key))  # of each of `keys`

    def at(self, keys: Ints, times: Ints) -> Ints:
        """The latest of each entity's that had begun, or -1."""
        return _latest(self.born, self.first, places_in(self.keys, keys), times)


class Surroundings:
    def __init__(
        self, settings: Settings, table: EntityTable, variables: Variables, lives: Lives, ahead: Records
    ) -> None:
        """`ahead` are LOGGED, in order of arrival."""
        self.settings, self.table, self._variables, self.lives = settings, table, variables, lives
        rows = np.zeros(len(ahead), AHEAD)
        rows["time"], rows["variable"], rows["known"] = ahead["time"], ahead["variable"], ahead["time"] + ahead["delay"]
        rows["value"], order = (
            np.where(ahead["action"] == SET, ahead["value"], np.nan),
            np.argsort(ahead["entity"], kind="stable"),
        )
        keys, first = np.unique(ahead["entity"][order], return_index=True)
        self.issues = {
            key: in_order(rows.take(own)) for key, own in zip(keys.tolist(), np.split(order, first[1:]), strict=False)
        }
        self._near = None
        if settings.neighbours and table.placed:
            self._near = table.nearest(lives.keys, settings.neighbours.count)

    def of(self, windows: Windows, life: Ints, disturbing: np.random.Generator | None) -> Mapping[str, Ragged]:
        settings, keys, found = self.settings, self.lives.key[life], {}
        # The network, which is all that is trained on disturbed windows, never sees the guides.
        if settings.known_ahead and not disturbing:
            sources, closed = self.table.sources(keys, settings.entities.ahead_from), self.lives.closed[life]
            found[GUIDANCE] = as_known(
                self.issues, keys, sources, windows.origin, closed, settings.forecast, live=False
            )
        if len(self.table):
            found[CONSTANTS] = self.table.constants(keys)
        if settings.neighbours:
            near = self._neighbourhood(keys, windows.origin)
            until = np.repeat(windows.origin[:, None], near.keys.shape[1], axis=1)
            if disturbing:
                newest = np.where(
                    np.diff(windows.start), np.append(windows.cells["time"], 0)[windows.start[1:] - 1], NEVER
                )
                until = np.where(_some(disturbing, BEHIND_SHARE, until.shape), newest[:, None] - 1, until)
                until = np.where(_some(disturbing, THINNED_SHARE, until.shape), NEVER, until)
            found[NEARBY] = nearby(windows, near, until, self._summaries, self._variables, settings.forecast)
        return found

    def _neighbourhood(self, keys: Ints, origins: Ints) -> Neighbourhood:
        lives = self.lives
        if self._near and self._near.offsets is not None:
            place = places_in(lives.keys, keys)
            return Neighbourhood(self._near.keys[place], self._near.offsets[place])
        size, patience = panel_size(self.settings) + 1, self.settings.forecast.idle_limit
        return without_self(_lowest_living(lives.key, lives.born, lives.ended + patience, origins, size), keys)

    def _summaries(self, keys: Ints, until: Ints) -> Ragged:
        lives = self.lives
        life = lives.at(keys, until)
        begin, end = lives.start[life] * (life >= 0), lives.start[life + 1] * (life >= 0)
        return summarise(lives.cells, begin, end, until, self._variables, self.settings.forecast, lives.delay)


def _some(rng: np.random.Generator, share: float, shape: tuple[int, ...]) -> Flags:
    """In that share of the rows, a random part, and often all."""
    return rng.random(shape) < 1.3 * rng.random((shape[0], 1)) * (rng.random((shape[0], 1)) < share)


@compiled
def _latest(born: Ints, first: Ints, entity: Ints, times: Ints) -> Ints:
    found = np.full(len(times), -1)
    for i in range(len(times)):
        if entity[i] >= 0:
            begun = np.searchsorted(born[first[entity[i]] : first[entity[i] + 1]], times[i], side="right")
            found[i] = first[entity[i]] + begun - 1 if begun else -1
    return found


@compiled
def _lowest_living(key: Ints, born: Ints, ended: Ints, origins: Ints, size: int) -> Ints:
    found = np.full((len(origins), size), NOBODY)
    for w in range(len(origins)):
        count = 0
        for life in range(len(key)):
            if born[life] <= origins[w] <= ended[life] and not (count and found[w, count - 1] == key[life]):
                found[w, count], count = key[life], count + 1
                if count == size:
                    break
    return found
