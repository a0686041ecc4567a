"""What was known of past windows from outside them, as an Engine would have known it."""

from functools import partial

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Ints, Ragged, Records, places_in
from offbeat.features.neighbours import summarise
from offbeat.features.outside import Informants
from offbeat.intake.entity_table import NOBODY, EntityTable, panel_size
from offbeat.settings import Settings
from offbeat.windows.ahead import AHEAD, in_order
from offbeat.windows.grid import Windows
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
        self.settings = settings
        self.table = table
        self._variables = variables
        self.lives = lives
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

    def inform(self, windows: Windows, life: Ints, disturbing: np.random.Generator | None) -> Windows:
        """Returns the windows of these lives with what else was known. If `disturbing`, some neighbours are hidden."""
        # The network, which is all that is trained on disturbed windows, never sees the guides.
        issues = None if disturbing else self.issues
        informants = Informants(self.settings, self._variables, self.table, issues, self._panel, self._summaries)
        keys = self.lives.key[life]
        closed = self.lives.closed[life]
        if disturbing:
            return informants.inform(windows, keys, closed, seen_until=partial(_disturbed, disturbing, windows))
        return informants.inform(windows, keys, closed)

    def _panel(self, origins: Ints) -> Ints:
        lives = self.lives
        forgotten = lives.ended + self.settings.forecast.idle_limit
        return _lowest_living(lives.key, lives.born, forgotten, origins, panel_size(self.settings) + 1)

    def _summaries(self, keys: Ints, until: Ints) -> Ragged:
        lives = self.lives
        life = lives.at(keys, until)
        begin, end = lives.start[life] * (life >= 0), lives.start[life + 1] * (life >= 0)
        return summarise(lives.cells, begin, end, until, self._variables, self.settings.forecast, lives.delay)


def _disturbed(rng: np.random.Generator, windows: Windows, until: Ints) -> Ints:
    """Returns the times up to which neighbours are seen, with some yet to report and some missing."""
    newest = np.where(np.diff(windows.start), np.append(windows.cells["time"], 0)[windows.start[1:] - 1], NEVER)
    until = np.where(_some(rng, BEHIND_SHARE, until.shape), newest[:, None] - 1, until)
    return np.where(_some(rng, THINNED_SHARE, until.shape), NEVER, until)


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
