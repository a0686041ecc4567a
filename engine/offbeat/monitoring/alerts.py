"""Alert rules, such as "MAP below 65, or likely to be within 2 hours": when each opens, and when it ends.

Readings are watched as they are applied, so that none is missed between two forecasts. Forecasts add the chance.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol
from weakref import proxy

import numpy as np

from offbeat.base.arrays import NEVER, Flags, Floats, Ints, Record, Records, with_room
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
        self._adopted: list[Episode] = []  # since news was last taken: a snapshot's, which the topic may have lost
        # By rule and entity, since news was last taken: each crossing's time and value, and each close's time and None.
        self._events: defaultdict[tuple[str, str], list[tuple[int, float | None]]] = defaultdict(list)

    def see(self, changes: Records) -> Ints:
        """Takes CHANGE records. Returns the slots to `recount`, where a reading came late, changed or went."""
        unsure = np.zeros(len(self._entities.names), bool)
        for name, rule in self.rules.items():
            number, counter = self._variable(name, COUNTER)
            thresholds = self._host.thresholds(name, changes["slot"])
            terms = number, counter, rule.side, thresholds, rule.readings, self._lookback
            events, acts = _watch(changes, self._table(name), *terms, unsure)
            found = changes.compress(events)[["slot", "action", "time", "before", "value"]].tolist()
            for (slot, action, time, before, value), act in zip(found, acts[events].tolist(), strict=True):
                entity, closes = self._entities.names[slot], action == CLOSE
                self._events[name, entity].append((min(time, before), None) if closes else (time, value))
                if act and closes:
                    self._end(name, entity, before)
                elif act:
                    self._begin(name, slot, time, "reading", value)
        return np.flatnonzero(unsure)

    def recount(self, slots: Ints, windows: Windows, *, opening: bool = True) -> None:
        """Takes the state of these entities' readings from their windows."""
        for name, rule in self.rules.items():
            (number, counter), table = self._variable(name, COUNTER), self._table(name)
            max_rate = self._variables.max_rate[number] if counter else np.nan
            thresholds = self._host.thresholds(name, slots)
            _recount(windows.start, windows.cells, slots, table, number, max_rate, rule.side, thresholds)
            for slot in slots[(table["run"][slots] >= rule.readings) & opening].tolist():
                time, value, start = table[slot][["time", "value", "start"]].item()
                self._events[name, self._entities.names[slot]].append((time, value))
                if start == NEVER:
                    table["start"][slot] = time
                    self._begin(name, slot, time, "reading", value)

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
        """Takes on what has been published, given in order. Alerts whose rule or entity has gone are ended.

        Catching up on the journal opens again what has been published, and knows nothing of the forecasts that opened
        and ended alerts. So its news is dropped, and its crossings and closes are gone through again from there on.
        """
        published: defaultdict[tuple[str, str], list[Episode]] = defaultdict(list)
        self._adopted += episodes
        for one in {one.id: one for one in self._adopted if one.rule}.values():
            published[one.rule or "", one.entity or ""].append(one)
        moved = {one.entity or "" for one in self._news if one.update}
        self._news = [one for one in self._news if (one.rule, one.entity) not in published]
        for (name, entity), own in published.items():
            still_open = sorted((one for one in own if one.end is None), key=lambda one: one.start)
            known = name in self.rules and entity in self._entities.slots
            standing = still_open.pop() if known and still_open else None
            self._news += [replace(one, end=one.start) for one in still_open]
            if known:
                self._go_on_from(name, entity, standing, max(one.end or one.start for one in own))
        for entity in sorted(moved):
            self.relocate(entity)

    def _go_on_from(self, name: str, entity: str, standing: Episode | None, told_until: int) -> None:
        alerts, slot = self._open[name], self._entities.slots[entity]
        alerts.pop(entity, None)
        alerts |= {entity: standing} if standing else {}
        for time, value in self._events.pop((name, entity), ()):
            if value is None and entity in alerts and time >= alerts[entity].start:
                self._end(name, entity, time)
                told_until = min(told_until, time - 1)  # a reopening may bring its last crossing back
            elif value is not None and entity not in alerts and time > told_until:
                self._begin(name, slot, time, "reading", value)
        if entity in alerts and not self._entities.has_window(entity):
            self._end(name, entity, NEVER)
        self._table(name)["start"][slot] = alerts[entity].start if entity in alerts else NEVER

    def relocate(self, entity: str) -> None:
        """Its open alerts are published again, so that whoever answers them goes to the right bed."""
        for alerts in (alerts for alerts in self._open.values() if entity in alerts):
            known = self._host.description(entity)
            alerts[entity] = replace(self._present(alerts[entity]), ward=known.ward, bed=known.bed)
            self._news.append(replace(alerts[entity], update=True))

    def repeat(self, before: int) -> None:
        """Those that began before then, and that a webhook follows, are published again."""
        lasting = (one for one in self.opened() if one.start < before and self.rules[one.rule or ""].webhook)
        self._news += [replace(self._present(one), update=True) for one in lasting]

    def take_news(self) -> list[Episode]:
        """The alerts that have opened or ended. One that a reading opened gets the chance of the forecast after it."""
        news, self._news = self._news, []
        self._events.clear()
        self._adopted = []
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
) -> tuple[Flags, Flags]:
    """Which changes are crossings or closes, and which of those open or end an alert."""
    events, acts = np.zeros(len(changes), np.bool_), np.zeros(len(changes), np.bool_)
    for i in range(len(changes)):
        change, watch = changes[i], table[changes[i].slot]
        if change.action == CLOSE:
            events[i] = change.time > change.before - lookback or change.clock == NEVER
            if watch.start != NEVER and events[i] and (watch.start <= change.time or change.clock == NEVER):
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
            events[i] = watch.run >= needed
            if events[i] and watch.start == NEVER:
                acts[i], watch.start = True, change.time
    return events, acts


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
