"""All of an Engine's watches: it gives each its inputs, wakes each when it is due, and collects their notices.

An entity has up to two watches for a rule. Readings that were older than the look-back when they arrived go to the
historic one, so that an archive can neither page anyone nor hide the present.

Forecasts and the wall clock are not in the journal, so going through the journal again after a crash cannot tell what
they did to an alert. Each message therefore has the alert's whole state, and the journal offset that it reflects, and a
restored Engine takes on what was published as it reaches each of those offsets.
"""

import heapq
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from offbeat.alerts.coverage import fault_of, terms_of
from offbeat.alerts.messages import alert_of, bare_end, episode_of
from offbeat.alerts.rule import Rule, rules_of
from offbeat.alerts.series import Reading
from offbeat.alerts.silence import SilenceWatch
from offbeat.alerts.threshold import ThresholdWatch
from offbeat.alerts.watch import Alert, Close, End, Input, Outlook, Readings, Reissue, Wake, Watch
from offbeat.base.arrays import FOREVER, NEVER, Records
from offbeat.base.episodes import Episode, Notice, Reason
from offbeat.forecasting.forecasts import Description
from offbeat.intake.entity_table import EntityTable
from offbeat.intake.journal import Acknowledgement
from offbeat.settings import Settings
from offbeat.windows.entities import Entities
from offbeat.windows.variables import Variables
from offbeat_connectors.readings import CLOSE, SET

Describe = Callable[[Sequence[str]], Mapping[str, Description]]
OnInput = Callable[[Watch, Input, int], None]


class Key(NamedTuple):
    entity: str
    rule: str
    historic: bool


class _Notice(NamedTuple):
    """It becomes a message when it is taken, so that it has the chance from the forecast after its reading."""

    watch: Watch
    alert: Alert
    about: Description


class AlertTracker:
    def __init__(self, settings: Settings, entities: Entities, variables: Variables, describe: Describe) -> None:
        self._entities = entities
        self._variables = variables
        self._describe = describe
        self._rules = rules_of(settings)
        self.rules = {name: rule.settings for name, rule in self._rules.items()}  # with their variables' own names
        self.lookback = settings.forecast.lookback
        self.table = EntityTable()
        self.model: str | None = None  # for messages
        self.offset = -1  # likewise
        self.on_input: OnInput | None = None  # is told of each input, with its wall time, before the watch takes it
        self._generation = 0  # how often a rule has been added, or replaced by another
        self._watches: dict[Key, Watch] = {}
        self._open: dict[str, Watch] = {}  # by the id of its alert
        self._alarms: list[tuple[int, Key]] = []  # a heap, in which only the entries that match `_alarm_of` count
        self._alarm_of: dict[Key, int] = {}
        self._news: list[_Notice | Episode] = []
        self._published: dict[int, list[Episode]] = {}  # by offset, until the Engine has reached it

    # Inputs

    def read(self, changes: Records, *, judged: bool = False, rules: Iterable[str] | None = None) -> None:
        """Takes CHANGE records that set or retract readings, whether or not they enter a window."""
        changes = changes.compress(changes["action"] < CLOSE)
        for rule in map(self._rules.__getitem__, self._rules if rules is None else rules):
            by_watch = self._readings_for(rule, changes)
            self._add_watches(rule, [key for key in by_watch if key not in self._watches])
            for key, readings in by_watch.items():
                now = readings[-1].arrival
                if not key.historic and not judged:
                    self._give(key._replace(historic=True), End("superseded"), now)
                self._give(key, Readings(readings, judged), now)

    def foresee(self, rule: str, entity: str, outlook: Outlook, now: int) -> None:
        """Gives a forecast to the entity's live watch, or else to its historic one."""
        live = Key(entity, rule, False)
        self._give(live if live in self._watches else Key(entity, rule, True), outlook, now)

    def close(self, entity: str, time: int, now: int) -> None:
        for key in self._keys_of(entity):
            self._give(key, Close(time), now)

    def drop(self, entity: str, reason: Reason, now: int) -> None:
        """Ends the entity's alerts, and forgets it."""
        for key in self._keys_of(entity):
            self._give(key, End(reason), now)
            self._forget(key)

    def erase(self, entities: Collection[str], now: int) -> None:
        """Drops them, and leaves nothing of them in the news but the bare ends of their alerts."""
        for entity in entities:
            self.drop(entity, "erased", now)
        theirs = [self._as_episode(news) for news in self._news if _key_of(news).entity in entities]
        self._news = [news for news in self._news if _key_of(news).entity not in entities]
        self._news += [bare_end(episode, "erased", now) for episode in theirs if episode.end is not None]
        self._rebuild_alarms()  # those that no longer count have their names too

    def acknowledge(self, acknowledgement: Acknowledgement, now: int) -> None:
        if watch := self._open.get(acknowledgement.alert):
            self._give(_key_of(watch), acknowledgement, now)

    def review(self, now: int, entity: str | None = None) -> None:
        """Works out again the terms of one entity's watches, or of all, after a move or a change of rules or table."""
        by_rule = defaultdict(list)
        for key in self._watches if entity is None else self._keys_of(entity):
            by_rule[key.rule].append(key)
        for name, keys in by_rule.items():
            entities = [key.entity for key in keys]
            found = terms_of(self._rules[name], entities, self._describe(entities), self.table)
            for key, terms in zip(keys, found, strict=True):
                if terms != self._watches[key].terms:
                    self._give(key, terms, now)

    def use_table(self, table: EntityTable, now: int) -> None:
        """Takes on the entity table. An alert that only the old one opened is dropped, if no one has heard of it."""
        self.table = table
        earlier = len(self._news)
        self.review(now)
        unheard = {_id_of(news) for news in self._news[:earlier] if _notice_of(news) == "opened"}
        void = unheard & {_id_of(news) for news in self._news[earlier:] if _notice_of(news) == "ended"}
        self._news = [news for news in self._news if _id_of(news) not in void]

    def use_rules(self, settings: Settings, now: int) -> list[str]:
        """Takes on the settings' rules. Returns the names of those that are new, which have no readings yet."""
        before = self._rules
        self._rules = rules_of(settings)
        self.rules = {name: rule.settings for name, rule in self._rules.items()}
        kept = {name for name, rule in self._rules.items() if name in before and before[name].subject == rule.subject}
        for key, watch in list(self._watches.items()):
            if key.rule in kept:
                watch.rule = self._rules[key.rule]
                self._set_alarm(key)
            else:
                self._give(key, End("rule_changed"), now)
                self._forget(key)
        return self._go_on_with(kept, now)

    def _go_on_with(self, kept: Collection[str], now: int) -> list[str]:
        """Reviews the watches of the rules that were kept. Returns the names of the others."""
        self.review(now)
        new = [name for name in self._rules if name not in kept]
        self._generation += bool(new)
        return new

    # Time

    def next_due(self) -> int | None:
        """Returns the wall time at which `wake` may next have something to do."""
        return self._alarms[0][0] if self._alarms else None

    def wake(self, now: int) -> None:
        """Gives the reminders, and opens and ends the alerts, that the wall clock has made due."""
        while self._alarms and self._alarms[0][0] <= now:
            due, key = heapq.heappop(self._alarms)
            if self._alarm_of.get(key) == due:
                del self._alarm_of[key]
                self._give(key, Wake(), now)

    # Outputs

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    def take_news(self) -> list[Episode]:
        """Returns the notices since the last call, the live ones first. They must be published all or none."""
        episodes = sorted(map(self._as_episode, self._news), key=lambda episode: episode.historic)
        self._news = []
        return [replace(episode, offset=self.offset) for episode in episodes]

    def episodes(self, entity: str | None = None) -> list[Episode]:
        """Returns the open alerts, or one entity's, with their present figures."""
        if not self._open:
            return []
        watches = self._open.values() if entity is None else map(self._watches.__getitem__, self._keys_of(entity))
        alerts = [(watch, watch.alert) for watch in watches if watch.alert]
        about = self._describe([watch.entity for watch, _ in alerts]) if alerts else {}
        episodes = []
        for watch, alert in alerts:
            present = msgspec.structs.replace(alert, value=None, taken=None, terms=watch.terms)
            episodes.append(episode_of(watch, present, about.get(watch.entity, Description()), self.model))
        return episodes

    def open_count(self, rule: str) -> int:
        return sum(watch.rule.name == rule and not watch.historic for watch in self._open.values())

    def threshold(self, rule: str, entity: str) -> float | None:
        """Returns an entity's threshold, or None if the rule has none or does not cover it."""
        (terms,) = terms_of(self._rules[rule], [entity], self._describe([entity]), self.table)
        return terms.threshold if terms.covered and not self.rules[rule].silent_for else None

    def faulty_conditions(self) -> dict[str, str]:
        """Says, by rule, why a `where` cannot be worked out."""
        conditions = {name: rule.condition for name, rule in self.rules.items()}
        faults = {name: fault_of(condition, self.table) for name, condition in conditions.items() if condition}
        return {name: fault for name, fault in faults.items() if fault}

    # Restarts

    def dump(self) -> bytes:
        watches = defaultdict(list)
        for key, watch in self._watches.items():
            watches[key.rule].append(watch)
        stored = _Stored(
            subjects={name: rule.subject for name, rule in self._rules.items()},
            watches={name: msgspec.msgpack.encode(watches[name], enc_hook=_encoded) for name in self._rules},
            generation=self._generation,
            alerts=self.episodes(),
            news=list(map(self._as_episode, self._news)),
        )
        return msgspec.msgpack.encode(stored)

    def load(self, data: bytes, now: int) -> list[str]:
        """Takes on a dump, made under any rules. Returns the names of the rules that are new, as `use_rules` does."""

        def decoded(kind: type, stored: Any) -> Any:
            return self._rules[stored] if kind is Rule else array(*stored)

        stored = msgspec.msgpack.decode(data, type=_Stored)
        kept = [name for name, rule in self._rules.items() if stored.subjects.get(name) == rule.subject]
        self._news += stored.news
        self._news += [bare_end(alert, "rule_changed", now) for alert in stored.alerts if alert.rule not in kept]
        decode = msgspec.msgpack.Decoder(list[ThresholdWatch | SilenceWatch], dec_hook=decoded).decode
        for watch in (watch for name in kept for watch in decode(stored.watches[name])):
            self._watches[_key_of(watch)] = watch
            self._note(_key_of(watch), None)
        self._generation = stored.generation
        return self._go_on_with(kept, now)

    def adopt(self, published: Iterable[Episode]) -> None:
        """Takes the messages that were published since the snapshot, in order. Call it before catching up."""
        published = list(published)
        unknown = {one.id for one in published if one.reason == "superseded" and not one.historic}  # see `overhear`
        for episode in (one for one in published if one.id not in unknown):
            self._published.setdefault(self.offset if episode.offset is None else episode.offset, []).append(episode)
        self.reach(self.offset, NEVER)

    def overhear(self, episode: Episode, now: int) -> None:
        """Takes a message that a stalled worker published after this Engine had taken over from it."""
        watch = self._open.get(episode.id)
        if watch is None or (before := watch.alert) is None:
            if episode.end is None and episode.id not in map(_id_of, self._news):
                self._news.append(bare_end(episode, "superseded", now))
        elif episode.end is not None or episode.sequence > before.sequence:
            # Receivers drop what follows an end, or repeats a sequence.
            self._give(_key_of(watch), Reissue(episode.sequence, ended=episode.end is not None), now)

    def awaits(self, offset: int) -> bool:
        """Whether `reach` must be called at this offset, before any later batch is applied."""
        return bool(self._published) and min(self._published) <= offset

    def reach(self, offset: int, now: int) -> None:
        """Notes that the Engine has applied the journal up to an offset."""
        self.offset = offset
        while self.awaits(offset):
            latest = {_key_of(episode): episode for episode in self._published.pop(min(self._published))}
            self._news = [news for news in self._news if not self._is_told(news, latest.get(_key_of(news)))]
            for key, episode in latest.items():
                self._go_on_from(key, episode, max(now, episode.issued_at or NEVER))

    def _is_told(self, news: _Notice | Episode, published: Episode | None) -> bool:
        """Whether catching up has only made again what a message, or one before it, has told."""
        return published is not None and (published.id == _id_of(news) or _is_of(self._rules, published))

    def _go_on_from(self, key: Key, episode: Episode, now: int) -> None:
        watch = self._watches.get(key) if _is_of(self._rules, episode) else None
        if watch is None:
            if episode.end is None:
                reason: Reason = "silent" if _is_of(self._rules, episode) else "rule_changed"
                self._news.append(bare_end(episode, reason, now))
            return
        before = watch.alert
        if not (before and (before.id, before.sequence) == (episode.id, episode.sequence) and episode.end is None):
            watch.adopt(alert_of(episode) if episode.end is None else None)
        self._note(key, before)
        self._give(key, watch.terms, now)  # which may have changed with the settings

    # The watches

    def _readings_for(self, rule: Rule, changes: Records) -> dict[Key, list[Reading]]:
        """Sorts the readings that a rule is about by their watch, the historic watches first."""
        if rule.variable is None:
            chosen = changes.compress(~self._variables.derived[changes["variable"]])
        else:
            chosen = changes.compress(changes["variable"] == self._variables.find([rule.variable])[0])
        if not len(chosen):
            return {}
        historic = chosen["time"] <= chosen["arrival"] - rule.lookback
        order = np.lexsort((chosen["time"], chosen["arrival"], chosen["slot"], ~historic))
        if rule.settings.silent_for:
            order = order[(~historic & (chosen["action"] == SET))[order]]
            columns = [chosen[name][order] for name in ("slot", "arrival", "time")]
            repeated = np.all([np.diff(column) == 0 for column in columns], axis=0)  # by another variable
            order = order[~np.append(repeated, False)[: len(order)]]
        by_watch = defaultdict(list)
        rows = chosen.take(order)[["slot", "time", "value", "action", "arrival"]].tolist()
        for (slot, time, value, action, arrival), old in zip(rows, historic[order].tolist(), strict=True):
            key = Key(self._entities.names[slot], rule.name, old)
            by_watch[key].append(Reading(time, value if action == SET else None, arrival))
        return by_watch

    def _add_watches(self, rule: Rule, keys: list[Key]) -> None:
        if not keys:
            return
        kind = SilenceWatch if rule.settings.silent_for else ThresholdWatch
        entities = [key.entity for key in keys]
        for key, terms in zip(keys, terms_of(rule, entities, self._describe(entities), self.table), strict=True):
            self._watches[key] = kind(
                rule=rule, entity=key.entity, historic=key.historic, terms=terms, generation=self._generation
            )

    def _keys_of(self, entity: str) -> list[Key]:
        keys = (Key(entity, rule, historic) for rule in self._rules for historic in (False, True))
        return [key for key in keys if key in self._watches]

    def _give(self, key: Key, given: Input, now: int) -> None:
        if (watch := self._watches.get(key)) is None:
            return
        if self.on_input:
            self.on_input(watch, given, now)
        before = watch.alert
        if notices := watch.take(given, now):
            about = self._describe([key.entity]).get(key.entity, Description())
            self._news += [_Notice(watch, alert, about) for alert in notices]
        self._note(key, before)

    def _note(self, key: Key, before: Alert | None) -> None:
        """Keeps the list of open alerts, and the alarms, in step with a watch that may have changed."""
        watch = self._watches[key]
        if before:
            del self._open[before.id]
        if watch.alert:
            self._open[watch.alert.id] = watch
        if watch.finished:
            self._forget(key)
        else:
            self._set_alarm(key)

    def _set_alarm(self, key: Key) -> None:
        """An alarm that has become too early is left, and is set again when it goes off."""
        due = self._watches[key].next_due()
        if due < self._alarm_of.get(key, FOREVER):
            self._alarm_of[key] = due
            heapq.heappush(self._alarms, (due, key))
        if len(self._alarms) > 2 * len(self._alarm_of) + 64:
            self._rebuild_alarms()

    def _rebuild_alarms(self) -> None:
        self._alarms = sorted((due, key) for key, due in self._alarm_of.items())

    def _forget(self, key: Key) -> None:
        self._watches.pop(key, None)
        self._alarm_of.pop(key, None)

    def _as_episode(self, news: _Notice | Episode) -> Episode:
        return news if isinstance(news, Episode) else episode_of(news.watch, news.alert, news.about, self.model)


class _Stored(msgspec.Struct):
    subjects: dict[str, str]  # by rule
    watches: dict[str, bytes]  # likewise
    generation: int
    alerts: list[Episode]  # those that are open, so that they can be ended if their rule has gone
    news: list[Episode]


def _encoded(part: Rule | array) -> Any:  # type: ignore[type-arg]
    return part.name if isinstance(part, Rule) else (part.typecode, part.tobytes())


def _key_of(item: Watch | _Notice | Episode) -> Key:
    if isinstance(item, Episode):
        return Key(item.entity or "", item.rule or "", item.historic)
    watch = item.watch if isinstance(item, _Notice) else item
    return Key(watch.entity, watch.rule.name, watch.historic)


def _id_of(news: _Notice | Episode) -> str:
    return news.id if isinstance(news, Episode) else news.alert.id


def _notice_of(news: _Notice | Episode) -> Notice | None:
    return news.notice if isinstance(news, Episode) else news.alert.notice


def _is_of(rules: Mapping[str, Rule], episode: Episode) -> bool:
    """Whether a message is about what the rule of its name is about today."""
    rule = rules.get(episode.rule or "")
    if rule is None or episode.variable != rule.variable:
        return False
    if (episode.kind == "silence") != bool(rule.settings.silent_for):
        return False
    return (episode.above if rule.side < 0 else episode.below) is None
