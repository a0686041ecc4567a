"""Past readings laid out so that a training window can be cut at any origin, with the targets that followed it.

`log` has them as plain records, `events` follows merges and reopenings, and `surroundings` has what else was known.
It may use `features` and the folders above.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from offbeat.base.arrays import NEVER, Floats, Ints, Records, offsets, owners, ranges
from offbeat.base.fairness import fair_weights
from offbeat.features.counters import rises
from offbeat.features.series import HIGHEST, LOWEST, TOTAL, Queries
from offbeat.history.log import ARCHIVED, is_ahead, lives, logged, settle
from offbeat.history.surroundings import Lives, Surroundings
from offbeat.intake.entity_table import EntityTable, entity_file
from offbeat.settings import ForecastSettings, Settings
from offbeat.windows.grid import CELL, Windows
from offbeat.windows.screening import rules_of
from offbeat.windows.summary import BLANK, advance, recall
from offbeat.windows.variables import COUNTER, LEVEL, STATIC, Variables
from offbeat_connectors.readings import CLOSE
from offbeat_models.runtime.compiled import compiled

MAX_TARGETS = 256  # per window, so that a fast feed costs no more than a slow one
CHECKPOINT_READINGS = 64  # per variable, between copies of the long memory


def origin_gap(forecast: ForecastSettings) -> int:
    """The time in which one entity gives one more origin's worth to learn from."""
    return max(forecast.timescale // 4, 1)


@dataclass(frozen=True)
class Examples:
    windows: Windows
    life: Ints  # per window
    queries: Queries
    actual: Floats


class History:
    """A close ends one life of an entity: no window or target reaches across it."""

    def __init__(
        self,
        log: Records,
        variables: Variables,
        settings: Settings,
        table: EntityTable | None = None,
        *,
        fair: bool = False,
    ) -> None:
        """If `fair`, as for what a stream has sent, no entity counts for more by sending more than all the others."""
        self.variables, self.forecast, self._fair = variables, (forecast := settings.forecast), fair
        ahead = is_ahead(log, variables)
        issued, log = (
            log.compress(ahead),
            settle(log.compress(~ahead) if ahead.any() else log, variables, forecast.lookback),
        )
        closes = log["action"] == CLOSE
        closed = np.where(
            np.roll(closes, 1) & (np.roll(log["entity"], 1) == log["entity"]), np.roll(log["time"], 1), NEVER
        )
        closed[:1] = NEVER
        life, log, closed = lives(log), log.compress(~closes), closed[~closes]
        self.start = offsets(np.bincount(life))
        self.entity: Ints = np.unique(log["entity"][self.start[:-1]], return_inverse=True)[1]  # per life, from 0
        self.cells: Records = np.empty(len(log), CELL)
        for column in ("time", "value", "variable"):
            self.cells[column] = log[column]
        self._cycle, self._delay = log["cycle"], log["delay"].copy() if log["delay"].any() else None
        own = Lives(log["entity"][self.start[:-1]], self.start, self.cells, closed[self.start[:-1]], self._delay)
        self.keys, self.surroundings = own.keys, Surroundings(settings, table or EntityTable(), variables, own, issued)
        self._statics = np.flatnonzero(variables.kind[log["variable"]] == STATIC)
        self.quantity = self._quantities(life)
        self._rules = rules_of(variables)

        # An origin lies between a row and the next, within a horizon of each.
        gap = np.where(np.diff(life) == 0, np.diff(log["time"]), 0)
        rows = np.flatnonzero((gap > 0) & (gap < 2 * forecast.longest))
        self._row_life, self._row_time, self.row_cycle = life[rows], log["time"][rows], log["cycle"][rows]
        self._earliest = (gap[rows] - forecast.longest).clip(0)
        self._duration = gap[rows].clip(max=forecast.longest) - self._earliest

    @classmethod
    def of(cls, readings: pl.DataFrame, settings: Settings) -> Self:
        """From a checked readings frame, in order of arrival. It reads any entity table that the settings name."""
        variables = Variables(settings.variables, settings.limits.variables)
        table = EntityTable(file.rows) if (file := entity_file(settings)) else None
        return cls(logged(readings, variables, settings), variables, settings, table)

    def doubt_by(self, learned: Floats) -> None:
        """Has long memory doubt readings by a model's fences, as it does when that model serves."""
        self._rules = rules_of(self.variables, learned)
        vars(self).pop("_checkpoints", None)

    def origins(self, since: int = ARCHIVED) -> float:
        """How much there is to learn from, from a cycle on: one origin per entity and `origin_gap`."""
        return float(self._spread((self.row_cycle >= since).astype(float)).sum()) / origin_gap(self.forecast)

    def chances(self, weights: Floats | float = 1.0) -> Floats:
        """For `draw`: origins spread evenly over time, or in proportion to `weights` (one per `row_cycle`)."""
        totals: Floats = np.cumsum(self._spread(weights))
        return totals / float(totals[-1])

    def recent(self, rng: np.random.Generator, cycle: int, windows: int, cells: int) -> tuple[int, Floats]:
        """For a sample of origins from a cycle on: its size, within so many windows and cells, and its `chances`."""
        chances = self.chances((self.row_cycle >= cycle).astype(float))
        each = len(self.draw(rng, 8, chances).windows.cells) / 8
        return int(np.clip(cells / (each + 1), 32, min(windows, 32 + 2 * self.origins(cycle)))), chances

    def moments(self, rng: np.random.Generator, count: int, chances: Floats) -> tuple[Ints, Ints]:
        """Lives, and an origin in each."""
        rows = np.searchsorted(chances, rng.random(count), side="right")
        return self._row_life[rows], self._row_time[rows] + self._earliest[rows] + rng.integers(self._duration[rows])

    def draw(
        self,
        rng: np.random.Generator,
        count: int,
        chances: Floats,
        since: int = ARCHIVED,
        most: int = MAX_TARGETS,
        *,
        disturbed: bool = False,
    ) -> Examples:
        """Targets are only readings from the cycle `since` on, and at `most` so many in a window.

        If `disturbed`, as to train a network, some neighbours are late or missing.
        """
        life, origin = self.moments(rng, count, chances)
        reach = np.stack([origin, origin + self.forecast.longest], axis=1)
        middle, end = _search(self.cells, self.start[life], self.start[life + 1], reach).T
        available = end - middle
        taken = available.clip(max=most)
        window, place = owners(taken), ranges(np.zeros_like(taken), taken)
        cell = middle[window] + np.where(available[window] > most, rng.integers(available[window]), place)
        variable = self.cells["variable"][cell].astype(np.int64)
        usable = np.isfinite(self.quantity[cell]) & (self._cycle[cell] >= since)
        usable &= (self.variables.kind[variable] != STATIC) & self.variables.published[variable]
        queries = Queries(window, variable, self.cells["time"][cell]).keep(usable)
        return Examples(
            self.windows(life, origin, rng if disturbed else None), life, queries, self.quantity[cell[usable]]
        )

    def windows(self, life: Ints, origin: Ints, disturbing: np.random.Generator | None = None) -> Windows:
        return self.surroundings.inform(self._own_windows(life, origin), life, disturbing)

    def _own_windows(self, life: Ints, origin: Ints) -> Windows:
        born = self.start[life]
        first, end = _search(
            self.cells, born, self.start[life + 1], np.stack([origin - self.forecast.lookback, origin], axis=1)
        ).T
        shown, start = _with_statics(self.cells, self._statics, born, first, end, len(self.variables))
        if self._delay is not None:
            known = self.cells["time"][shown] + self._delay[shown] <= origin[owners(np.diff(start))]
            shown, start = shown[known], offsets(known.astype(np.int64))[start]
        cells, fading, width = self.cells.take(shown), self.forecast.remembered // 2, len(self.variables)
        if not fading:
            return Windows(origin, start, cells)
        every = CHECKPOINT_READINGS * width
        begin = np.maximum(first // every * every, born)
        rows = width * (begin > born)
        stored = self._checkpoints, offsets(rows), ranges(first // every * width, rows)
        rules = self._rules, fading
        since = origin - self.forecast.lookback
        memory_start, memory = recall(start, cells, since, *stored, self.cells, begin, first, BLANK, *rules)
        return Windows(origin, start, cells, memory, memory_start)

    def spans(self, life: Ints, origin: Ints, until: Ints) -> tuple[Queries, Floats]:
        """For each window whose life goes on `until` then: every span of its readings after `origin`.

        With no such reading, there is no lowest or highest, and an amount's total is 0.
        """
        first, end = _search(self.cells, self.start[life], self.start[life + 1], np.stack([origin, until], axis=1)).T
        complete, width = self.cells["time"][self.start[life + 1] - 1] >= until, len(self.variables)
        cell = ranges(first, (end - first) * complete)
        key, values = owners((end - first) * complete) * width + self.cells["variable"][cell], self.quantity[cell]
        key, values = key[np.isfinite(values)], values[np.isfinite(values)]
        table = np.array([np.inf, -np.inf, 0]).repeat(len(life) * width).reshape(3, -1)
        for row, way in zip(table, (np.minimum, np.maximum, np.add), strict=True):
            way.at(row, key, values)
        amount, actual = self.variables.is_amount(np.arange(width)), table.reshape(3, len(life), width)
        ordered = amount | (self.variables.kind[:width] == LEVEL)
        usable = (
            np.isfinite(actual)
            & complete[:, None]
            & (np.stack([ordered, ordered, amount]) & self.variables.published[:width])[:, None]
        )
        span, window, variable = np.nonzero(usable)
        return Queries(window, variable, until[window], np.array([LOWEST, HIGHEST, TOTAL])[span]), actual[usable]

    @cached_property
    def _checkpoints(self) -> Records:
        """A row per variable for every so many cells: the memory of the life that goes on there, up to that cell."""
        blank = BLANK.repeat(len(self.variables))
        blank["variable"] = np.arange(len(blank))
        rules = self._rules, self.forecast.remembered // 2
        return _checkpoints(self.cells, self.start, blank, CHECKPOINT_READINGS * len(blank), *rules)

    def _spread(self, weights: Floats | float) -> Floats:
        spread: Floats = self._duration * weights
        if self._fair:
            lives, shares = (
                np.bincount(self._row_life, spread, len(self.entity)).astype(float),
                np.ones(len(self.entity)),
            )
            shares[lives > 0] = fair_weights(self.entity[lives > 0], lives[lives > 0])
            spread *= shares[self._row_life]
        return spread

    def _quantities(self, life: Ints) -> Floats:
        """What is forecast of each cell: its value, or a counter's rise."""
        quantity: Floats = self.cells["value"].copy()
        for counter in np.flatnonzero(self.variables.kind == COUNTER):
            own = np.flatnonzero(self.cells["variable"] == counter)
            for run in np.split(own, np.flatnonzero(np.diff(life[own])) + 1):
                quantity[run] = rises(self.cells["time"][run], quantity[run], self.variables.max_rate[counter])
        return quantity


@compiled
def _checkpoints(cells: Records, start: Ints, blank: Records, every: int, rules: Records, fading: int) -> Records:
    width = len(blank)
    table, rows = np.empty((len(cells) // every + 1) * width, blank.dtype), blank.copy()
    for life in range(len(start) - 1):
        last = start[life + 1] // every * every
        for v in range(width if last > start[life] else 0):
            rows[v] = blank[v]
        for i in range(start[life], last):
            v = cells[i].variable
            if rules[v].kind != STATIC:
                advance(rows[v], cells[i].time, cells[i].value, rules[v], fading)
            for v in range(0 if (i + 1) % every else width):
                table[(i + 1) // every * width + v] = rows[v]
    return table


@compiled
def _search(cells: Records, begin: Ints, end: Ints, times: Ints) -> Ints:
    """For each of `times` (ranges, k), the first cell after it within that range."""
    found = np.empty_like(times)
    for r in range(len(times)):
        for k in range(times.shape[1]):
            low, high = begin[r], end[r]
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if cells[middle].time <= times[r, k] else (low, middle)
            found[r, k] = low
    return found


@compiled
def _with_statics(cells: Records, statics: Ints, born: Ints, first: Ints, end: Ints, width: int) -> tuple[Ints, Ints]:
    """Cells first to end for each window, after the newest earlier cell of each static variable; and the offsets."""
    shown = np.empty((end - first).sum() + len(first) * min(width, len(statics)), np.int64)
    start, newest = np.zeros(len(first) + 1, np.int64), np.zeros(width, np.int64)
    size = 0
    for w in range(len(first)):
        earlier = statics[np.searchsorted(statics, born[w]) : np.searchsorted(statics, first[w])]
        for i in earlier:
            newest[cells[i].variable] = i
        for i in earlier:
            if newest[cells[i].variable] == i:
                shown[size] = i
                size += 1
        for i in range(first[w], end[w]):
            shown[size] = i
            size += 1
        start[w + 1] = size
    return shown[:size], start
