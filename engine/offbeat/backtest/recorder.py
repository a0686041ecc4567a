"""Keeps what a backtest's alert rules were given, each input at the time when a service would have had it.

A backtest applies a whole stride of readings at once, so the Engine's own alerts are late by up to a stride, and it
misses any silence that is shorter. A backtest's alerts therefore come from going through this recording.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter

import polars as pl

from offbeat.alerts.series import Reading
from offbeat.alerts.watch import Close, Input, Outlook, Readings, Terms, Wake, Watch
from offbeat.base.arrays import NEVER
from offbeat.engine.engine import Engine
from offbeat_connectors.readings import TIME

CHANCES = pl.Schema({"entity": pl.String(), "origin": TIME, "rule": pl.String(), "chance": pl.Float64()})
Inputs = list[tuple[int, Input]]  # of one rule and entity, each with its wall time, in order


class Recording:
    """By rule and entity. Inputs are held pickled, in which form they take a fraction of the memory."""

    def __init__(self) -> None:
        self.since = NEVER  # what came before this only filled the windows
        self.until = NEVER  # when the last reading arrived
        self._parts: dict[str, dict[str, list[bytes]]] = {}

    def add(self, rule: str, entity: str, inputs: Inputs) -> None:
        self._parts.setdefault(rule, {}).setdefault(entity, []).append(pickle.dumps(inputs))

    def entities(self, rule: str) -> Iterator[tuple[str, Inputs]]:
        """Gives each entity that the rule watched, with its inputs."""
        for entity, parts in self._parts.get(rule, {}).items():
            yield entity, [timed for part in parts for timed in pickle.loads(part)]

    def chances(self) -> pl.DataFrame:
        """Returns each rule's chance, for every forecast of its variable."""
        frames = [CHANCES.to_frame()]
        for rule in self._parts:
            for entity, inputs in self.entities(rule):
                outlooks = (given for time, given in inputs if isinstance(given, Outlook) and time >= self.since)
                latest = {outlook.origin: outlook.chance for outlook in outlooks if outlook.chance is not None}
                rows = [(entity, origin, rule, chance) for origin, chance in latest.items()]
                frames.append(pl.DataFrame(rows, CHANCES, orient="row"))
        return pl.concat(frames).sort("rule", "origin", "entity")


class BacktestRecorder:
    """Listens to an Engine's alert rules. Call `begin_step` before each step, and `finish` after the last."""

    def __init__(self, engine: Engine) -> None:
        engine.alerts.on_input = self._note_input
        self._recording = Recording()
        self._settings = engine.settings
        self._terms: dict[tuple[str, str], Terms] = {}  # as last recorded, by rule and entity
        # The rest are of the present step.
        self._now = self._before = NEVER  # when its period ends, and when the last one did
        self._inputs: dict[tuple[str, str], Inputs] = defaultdict(list)
        self._arrivals: dict[str, tuple[int, int]] = {}  # each entity's first and last
        self._late: dict[tuple[str, str | None, int], int] = {}  # by entity, variable or None for any, and time

    def begin_step(self, rows: pl.DataFrame, now: int) -> None:
        """Takes the readings that are about to be applied, with their `arrival`."""
        if not self._settings.alerts:
            return
        self._end_step()
        if now != self._now:
            self._before = self._now
            self._now = now
            self._arrivals = {}
        rows = rows.select("entity", "variable", pl.col("time", "arrival").dt.epoch("us"))
        extents = rows.group_by("entity").agg(first=pl.min("arrival"), last=pl.max("arrival"))
        for entity, first, last in extents.iter_rows():
            self._arrivals[entity] = first, last
            self._recording.until = max(self._recording.until, last)
        self._late = {}
        for entity, variable, time, arrival in rows.filter(pl.col("arrival") != pl.col("time")).iter_rows():
            self._late[entity, variable, time] = self._late[entity, None, time] = arrival

    def _note_input(self, watch: Watch, given: Input, now: int) -> None:
        """Historic watches page no one, and a replay works out for itself when to wake a watch."""
        if watch.historic or isinstance(given, Wake):
            return
        key = watch.rule.name, watch.entity
        inputs = self._inputs[key]
        timed = self._timed(watch, given, now, inputs)
        if self._terms.get(key) != watch.terms:  # a watch is made with its first terms
            inputs.append((min(map(itemgetter(0), timed)), watch.terms))
        self._terms[key] = given if isinstance(given, Terms) else watch.terms
        inputs += timed

    def finish(self, since: int = NEVER) -> Recording:
        self._end_step()
        self._recording.since = since
        return self._recording

    def _end_step(self) -> None:
        for (rule, entity), inputs in self._inputs.items():
            self._recording.add(rule, entity, sorted(inputs, key=itemgetter(0)))
        self._inputs.clear()

    def _timed(self, watch: Watch, given: Input, now: int, earlier: Inputs) -> Inputs:
        """Gives an input its true time. Readings are taken apart, so that each has its own."""
        if isinstance(given, Readings) and not given.judged:
            arrivals = (self._arrival(watch, reading.time, now) for reading in given.readings)
            return [
                (arrival, Readings([Reading(reading.time, reading.value, arrival)]))
                for reading, arrival in zip(given.readings, arrivals, strict=True)
            ]
        if isinstance(given, Close):
            return [(self._arrival(watch, given.time, now), given)]
        first, last = self._arrivals.get(watch.entity, (now, now))
        # A service forecasts as soon as an entity's readings come. Those of its neighbours may have come later.
        if isinstance(given, Outlook):
            first = now if self._settings.neighbours else last
        return [(max([min(first, now), *map(itemgetter(0), earlier)]), given)]

    def _arrival(self, watch: Watch, time: int, now: int) -> int:
        """Returns when the reading or the close with this time arrived."""
        variable = watch.rule.variable
        derived = variable in self._settings.variables and self._settings.variables[variable].derive
        arrival = self._late.get((watch.entity, None if derived else variable, time))
        if arrival is not None:
            return arrival
        if time > self._before:
            return min(time, now)
        return min(self._arrivals.get(watch.entity, (now, now))[1], now)  # such as an old value that was derived again
