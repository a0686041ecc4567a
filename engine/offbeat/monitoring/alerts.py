"""Alert rules, such as "MAP below 65, or likely to be within 2 hours": when each opens, and when it ends.

Readings are watched as they are applied, so that none is missed between two forecasts. Forecasts add the chance.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol
from weakref import proxy

import numpy as np

from offbeat.base.arrays import FOREVER, NEVER, Flags, Floats, Ints, Record, Records, with_room
from offbeat.base.durations import format_duration
from offbeat.base.episodes import Episode
from offbeat.features.counters import rises
from offbeat.forecasting.forecaster import Forecaster
from offbeat.forecasting.forecasts import Description
from offbeat.monitoring.chances import LEADS
from offbeat.monitoring.rules import resolved
from offbeat.settings import Settings
from offbeat.windows.entities import Entities
from offbeat.windows.grid import Windows
from offbeat.windows.variables import COUNTER, STATIC, Variables
from offbeat_connectors.readings import CLOSE, SET
from offbeat_models.runtime.compiled import compiled

CLEAR_READINGS = 4  # in a row, to end an alert that a reading has borne out, unless they take over twice `within`
# One rule's view of one entity. Times are event times.
WATCH = np.dtype(
    [
        ("time", np.int64),  # of the variable's newest reading
        ("value", np.float64),
        ("run", np.int64),  # readings in a row past the threshold; negative, of those that are not
        ("crossed", np.int64),  # time of the latest reading past the threshold
        ("likely", np.int64),  # the latest origin at which the forecast reached the rule's probability
        ("chance", np.float64),  # this and the next two are the latest OUTLOOK
        ("extreme", np.float64),
        ("crossing", np.int64),
        ("start", np.int64),  # of the open alert
    ]
)
_UNWATCHED = np.array((NEVER, np.nan, 0, NEVER, NEVER, np.nan, np.nan, NEVER, NEVER), WATCH)


class Host(Protocol):
    """What alerts ask of their Engine."""

    @property
    def forecaster(self) -> Forecaster: ...
    def description(self, entity: str) -> Description: ...
    def thresholds(self, rule: str, slots: Ints) -> Floats: ...
    def windows(self, slots: Ints) -> Windows: ...


class AlertTracker:
    def __init__(self, settings: Settings, entities: Entities, variables: Variables, host: Host) -> None:
        self.rules, self._host = resolved(settings), proxy(host)  # an Engine that is dropped is then freed at once
        self._entities, self._variables, self._lookback = entities, variables, settings.forecast.lookback
        self._watches: dict[str, Records] = {name: np.empty(0, WATCH) for name in self.rules}
        self._open: dict[str, dict[str, Episode]] = {name: {} for name in self.rules}  # by rule, then entity
        self._news: list[Episode] = []

    def see(self, changes: Records) -> Ints:
        """Takes CHANGE records. Returns the slots to `recount`, where a reading came late, changed or went."""
        unsure = np.zeros(len(self._entities.names), bool)
        for name, rule in self.rules.items():
            number, counter = self._variable(name, COUNTER)
            thresholds = self._host.thresholds(name, changes["slot"])
            terms = number, counter, rule.side, thresholds, rule.readings, self._lookback
            for change in changes.compress(_watch(changes, self._table(name), *terms, unsure)):
                if change["action"] == CLOSE:
                    self._end(name, self._entities.names[change["slot"]], int(change["before"]))
                else:
                    self._begin(name, int(change["slot"]), int(change["time"]), "reading", float(change["value"]))
        return np.flatnonzero(unsure)

    def recount(self, slots: Ints, windows: Windows, *, opening: bool = True) -> None:
        """Takes the state of these entities' readings from their windows."""
        for name, rule in self.rules.items():
            (number, counter), table = self._variable(name, COUNTER), self._table(name)
            max_rate = self._variables.max_rate[number] if counter else np.nan
            thresholds = self._host.thresholds(name, slots)
            _recount(windows.start, windows.cells, slots, table, number, max_rate, rule.side, thresholds)
            for slot in slots[(table["run"][slots] >= rule.readings) & (table["start"][slots] == NEVER) & opening]:
                table["start"][slot] = time = table["time"][slot]
                self._begin(name, int(slot), int(time), "reading", float(table["value"][slot]))

    def judge(self, name: str, slots: Ints, origins: Ints, outlooks: Records) -> tuple[Flags, Floats]:
        """Opens and ends one rule's alerts, given each entity's OUTLOOK. Gives which stand, and the readings."""
        rule, table = self.rules[name], self._table(name)
        for field in outlooks.dtype.names or ():
            table[field][slots] = outlooks[field]
        own, chances = table.take(slots), outlooks["chance"]
        was, run = own["start"] != NEVER, own["run"]
        present = (own["time"] > origins - self._lookback) | (self._variable(name, STATIC)[1] & (run != 0))
        fact = run >= rule.readings
        # Where a rule waits for more readings, a forecast that follows the first of them must wait too.
        likely = (chances >= rule.probability) & (was | (run <= 0) | fact)
        table["likely"][slots[likely]] = origins[likely]
        crossed = np.where(own["crossed"] >= own["start"], own["crossed"], NEVER)
        settling = origins - rule.within // LEADS < np.maximum(crossed, own["likely"])
        settling |= (run > -CLEAR_READINGS) & (origins - 2 * rule.within < crossed)
        now: Flags = present & (fact | likely | (was & (settling | (chances >= rule.clears_at))))
        for place in np.flatnonzero(now != was).tolist():
            slot, origin = int(slots[place]), int(origins[place])
            if now[place]:
                table["start"][slot] = start = int(own["time"][place]) if fact[place] else origin
                self._begin(name, slot, start, "reading" if fact[place] else "forecast", float(own["value"][place]))
            else:
                table["start"][slot] = NEVER
                self._end(name, self._entities.names[slot], origin)
        return now, own["value"]

    def adopt_published(self, episodes: Iterable[Episode]) -> None:
        """Takes on what has been published. Alerts whose rule or entity has gone are ended."""
        told = sorted((one for one in episodes if one.rule), key=lambda one: one.end is not None)
        standing = {one.id: one for one in told}.values()
        # Catching up on the journal opens again what has been published, and knows nothing of the forecasts that ended
        # it.
        covered: dict[tuple[str | None, str | None], int] = {}
        for one in standing:
            key = one.rule, one.entity
            covered[key] = max(covered.get(key, NEVER), FOREVER if one.end is None else one.end)
        repeats = [
            one for one in self._news if one.end is None and one.start <= covered.get((one.rule, one.entity), NEVER)
        ]
        ids = {one.id for one in repeats}
        self._news = [one for one in self._news if one.id not in ids]
        withdrawn = []
        for episode in (*repeats, *(one for one in standing if one.end is not None)):
            alerts, entity = self._open.get(episode.rule or "", {}), episode.entity or ""
            if entity in alerts and alerts[entity].id == episode.id:
                self._table(episode.rule or "")["start"][self._entities.slots[entity]] = NEVER
                del alerts[entity]
                withdrawn.append((episode.rule or "", entity))
        ended = {one.id for one in self._news if one.end is not None}
        for episode in (one for one in standing if one.end is None and one.id not in ended):
            name, entity = episode.rule or "", episode.entity or ""
            if name in self.rules and self._entities.has_window(entity):
                self._open[name][entity] = episode
                self._table(name)["start"][self._entities.slots[entity]] = episode.start
            else:
                self._news.append(replace(episode, end=episode.start))
        for name, entity in withdrawn:
            if entity not in self._open[name]:
                self._open_at_first_crossing(name, self._entities.slots[entity], covered[name, entity])

    def _open_at_first_crossing(self, name: str, slot: int, after: int) -> None:
        """Of those that the catch-up took for part of an alert which had in fact ended."""
        rule, (number, counter), slots = self.rules[name], self._variable(name, COUNTER), np.array([slot])
        cells = self._host.windows(slots).cells
        time, value = (cells[column][cells["variable"] == number] for column in ("time", "value"))
        if counter and len(time):
            time, value = time[1:], rises(time, value, self._variables.max_rate[number])[1:]
        past = rule.side * (value - self._host.thresholds(name, slots)) > 0
        run = (count := past.cumsum()) - np.maximum.accumulate(np.where(past, 0, count))
        for first in np.flatnonzero((run >= rule.readings) & (time > after))[:1]:
            self._table(name)["start"][slot] = time[first]
            self._begin(name, slot, int(time[first]), "reading", float(value[first]))

    def relocate(self, entity: str) -> None:
        """Its open alerts are published again, so that whoever answers them goes to the right bed."""
        for alerts in (alerts for alerts in self._open.values() if entity in alerts):
            known = self._host.description(entity)
            alerts[entity] = replace(self._present(alerts[entity]), ward=known.ward, bed=known.bed)
            self._news.append(replace(alerts[entity], update=True))

    def take_news(self) -> list[Episode]:
        """The alerts that have opened or ended. One that a reading opened gets the chance of the forecast after it."""
        news, self._news = self._news, []
        for place, one in enumerate(news):
            alerts = self._open.get(one.rule or "", {})
            if one.chance is None and alerts.get(entity := one.entity or "") is one:
                now = self._present(one)
                news[place] = alerts[entity] = replace(one, chance=now.chance, forecast=now.forecast)
        return news

    def opened(self) -> list[Episode]:
        """The open alerts, as they were when they opened."""
        return [episode for alerts in self._open.values() for episode in alerts.values()]

    def episodes(self, entity: str | None = None) -> list[Episode]:
        """The open alerts, or one entity's, with their present cause, value and chance."""
        if entity is None:
            return list(map(self._present, self.opened()))
        own = (alerts[entity] for alerts in self._open.values() if entity in alerts)
        return list(map(self._present, own))

    def open_count(self, name: str) -> int:
        return len(self._open[name])

    def _variable(self, name: str, kind: int) -> tuple[int, bool]:
        """A rule's variable's number, or -1, and whether it is of that kind."""
        (number,) = self._variables.find([self.rules[name].variable]).tolist()
        return number, number >= 0 and bool(self._variables.kind[number] == kind)

    def _table(self, name: str) -> Records:
        if (known := len(self._watches[name])) < len(self._entities.names):
            self._watches[name] = with_room(self._watches[name], len(self._entities.names))
            self._watches[name][known:] = _UNWATCHED
        return self._watches[name]

    def _present(self, episode: Episode) -> Episode:
        name, rule = episode.rule or "", self.rules[episode.rule or ""]
        watch = self._table(name)[self._entities.slots[episode.entity or ""]]
        value, run, crossed, chance = watch[["value", "run", "crossed", "chance"]].item()
        if not run or (np.isnan(chance) and crossed < episode.start):  # restored, and not yet judged again
            return episode
        on_reading = run >= rule.readings or (crossed >= episode.start and not chance >= rule.clears_at)
        return self._stated(episode, "reading" if on_reading else "forecast", value, chance)

    def _stated(self, episode: Episode, cause: str, value: float, chance: float) -> Episode:
        name, rule, entity = episode.rule or "", self.rules[episode.rule or ""], episode.entity or ""
        slot, about, side = (
            self._entities.slots[entity],
            self._host.description(entity),
            "above" if rule.side > 0 else "below",
        )
        unit, watch = self._variables.unit(rule.variable) or about.units.get(rule.variable), self._table(name)[slot]
        crossing = f"{side} {(threshold := float(self._host.thresholds(name, np.array([slot]))[0])):g}"
        if cause == "forecast":
            outlook = f"and {chance:.0%} likely to be {crossing} within {format_duration(rule.within)}"
        else:
            outlook = crossing if rule.side * (value - threshold) > 0 else f"and was lately {crossing}"
        description = f"{rule.variable} is {value:g}{f' {unit}' if unit else ''}, {outlook}."
        judged, crossed = not np.isnan(chance), episode.crossing_at if episode.cause == "reading" else None
        time = int(watch["crossing"]) if cause == "forecast" else crossed or max(int(watch["crossed"]), episode.start)
        return replace(
            episode,
            **{"description": description, "cause": cause, "value": value, "unit": unit, side: threshold},  # type: ignore[arg-type]
            chance=round(chance, 3) if judged else None,
            forecast=float(f"{watch['extreme']:.5g}") if judged and np.isfinite(watch["extreme"]) else None,
            crossing_at=None if time == NEVER else time,
            severity=rule.severity,
            model=self._host.forecaster.name,
            label=about.label,
            ward=about.ward,
            bed=about.bed,
        )

    def _begin(self, name: str, slot: int, time: int, cause: str, value: float) -> None:
        entity, chance = self._entities.names[slot], float(self._watches[name]["chance"][slot])
        probability = 1.0 if cause == "reading" else round(chance, 3)
        episode = Episode("forecast", self.rules[name].variable, entity, time, None, "", name, probability, cause)
        episode = replace(episode, crossing_at=time)
        self._open[name][entity] = self._stated(episode, cause, value, np.nan if cause == "reading" else chance)
        self._news.append(self._open[name][entity])

    def _end(self, name: str, entity: str, time: int) -> None:
        episode = self._open[name].pop(entity)
        self._news.append(replace(episode, end=max(time, episode.start)))


@compiled
def _read(watch: Record, time: int, value: float, side: int, threshold: float) -> None:
    past = side * (value - threshold) > 0
    watch["time"], watch["value"] = time, value
    watch["run"] = max(watch["run"], 0) + 1 if past else min(watch["run"], 0) - 1
    watch["crossed"] = time if past else watch["crossed"]


@compiled
def _unread(watch: Record) -> None:
    watch["time"] = watch["crossed"] = watch["likely"] = NEVER
    watch["value"], watch["run"] = np.nan, 0


@compiled
def _watch(
    changes: Records,
    table: Records,
    variable: int,
    counter: bool,
    side: int,
    thresholds: Floats,
    needed: int,
    lookback: int,
    unsure: Flags,
) -> Flags:
    """Which changes open an alert, or as closes end one."""
    acts = np.zeros(len(changes), np.bool_)
    for i in range(len(changes)):
        change, watch = changes[i], table[changes[i].slot]
        if change.action == CLOSE:
            within = watch.start <= change.time and change.time > change.before - lookback
            if watch.start != NEVER and (within or change.clock == NEVER):
                acts[i], watch.start = True, NEVER
            if watch.time <= change.time:
                _unread(watch)
                watch.chance = np.nan
            elif change.time > change.before - lookback:
                unsure[change.slot] = True
        elif change.variable == variable:
            if change.action != SET or change.time <= watch.time or counter:
                unsure[change.slot] = True
                continue
            if change.time - watch.time >= lookback:  # a run does not reach across a whole window
                _unread(watch)
            _read(watch, change.time, change.value, side, thresholds[i])
            if watch.run >= needed and watch.start == NEVER:
                acts[i], watch.start = True, change.time
    return acts


@compiled
def _recount(
    edges: Ints,
    cells: Records,
    slots: Ints,
    table: Records,
    variable: int,
    max_rate: float,
    side: int,
    thresholds: Floats,
) -> None:
    """`max_rate` is NaN unless the variable is a counter, whose rules are about its rises."""
    for w in range(len(slots)):
        own = [i for i in range(edges[w], edges[w + 1]) if cells[i].variable == variable]
        time, value = np.array([cells[i].time for i in own]), np.array([cells[i].value for i in own])
        if not np.isnan(max_rate) and len(own):
            time, value = time[1:], rises(time, value, max_rate)[1:]
        _unread(table[slots[w]])
        for i in range(len(time)):
            _read(table[slots[w]], time[i], value[i], side, thresholds[w])
