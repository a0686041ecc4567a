"""The whole engine, on a ward where everything goes wrong, against a reference that knows only what was true.

Times are in seconds from the start, which is shortly before the clocks go back in London.
"""

import json
import random
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from helpers import make_settings
from offbeat import Engine, Intake, snapshot
from offbeat.base.durations import SECOND, to_micros
from offbeat.intake.journal import ENTRIES, JournalBatch
from offbeat.service.outputs.ledger import Ledger

START = datetime(2026, 10, 24, 23, tzinfo=UTC)
MINUTE, HOUR, MONTH = 60, 3600, 30 * 86_400
LENGTH = 5 * HOUR
THRESHOLD, CLEARLY = 65, 6.5
RULES = {name: {"variable": name, "below": THRESHOLD, "within": "1h"} for name in ("MAP", "any_map")}
SETTINGS = make_settings(preset="icu", input={"timezone": "Europe/London"}, alerts=RULES).without_learning()
PAGES = ("opened", "crossed", "worse")


@dataclass(frozen=True)
class Sent:
    """A record, with what is true of it."""

    due: int
    patient: int
    time: int
    fields: tuple = ()  # of an event
    value: float | None = None
    stated: int | None = None  # by its device's clock

    def encoded(self, name):
        time = START + timedelta(seconds=self.time if self.stated is None else self.stated)
        if self.value is None:
            return json.dumps({"entity": name, "time": time.isoformat(), **dict(self.fields)}).encode()
        # A local time that comes twice can be settled only for a reading that is sent soon, and once.
        if self.fields:
            time = time.astimezone(ZoneInfo("Europe/London")).replace(tzinfo=None)
        return json.dumps({"entity": name, "time": time.isoformat(), "variable": "MAP", "value": self.value}).encode()


def script(rng):
    """Returns all that three patients' devices and the hospital send."""
    sent = []
    for patient in range(3):
        level, fast_until = 82, rng.choice([0, rng.randrange(LENGTH)])
        local = not fast_until and rng.random() < 0.7
        offset, backlog_until = rng.choice([-7, 0, 7]) * MINUTE, 0
        for time in range(0, LENGTH, 5 * MINUTE):
            if rng.random() < (0.08 if level > 70 else 0.3):
                level = rng.choice([82, 82, 82, 95, 65, 62, 52, 38])
            if rng.random() < 0.03:
                backlog_until = time + rng.randrange(2 * HOUR)
            readings = [(time, time + 20 * MINUTE * (time < fast_until))]
            if time % (15 * MINUTE) == 0:  # the second device
                readings.append((time + 70, time + 70 + offset))
            for true, stated in readings:
                value = round(level + rng.uniform(-2, 2), 3)
                due = max(true, backlog_until + rng.randrange(10 * MINUTE) * (true < backlog_until))
                if stated > true < due:  # a late reading with another's time could only be taken for its correction
                    stated += 1
                again = [due + rng.randrange(HOUR)] if stated == true and rng.random() < 0.1 else []
                form = ("local",) if local and due == true and not again else ()
                sent += [Sent(when, patient, true, form, value, stated) for when in (due, *again)]
        for time in rng.sample(range(0, LENGTH, MINUTE), 4):
            sent.append(Sent(time, patient, time, (("move_to", {"ward": "ICU", "bed": f"{patient}-{time}"}),)))
        for kind in ("merge_into", "erase"):
            if rng.random() < 0.4:
                sent.append(Sent(time := rng.randrange(LENGTH), patient, time, ((kind, f"new-{patient}"),)))
        archived = rng.randrange(LENGTH)
        for time in range(-MONTH, -MONTH + 3 * HOUR, 20 * MINUTE):
            sent.append(Sent(archived, patient, time, (), rng.choice([21.0, 80.0, 81.0])))
        sent.append(Sent(LENGTH + 4 * HOUR, patient, LENGTH + 4 * HOUR, (("close", True),)))
    return sorted(sent, key=lambda one: one.due)


def micros(seconds):
    return to_micros(START) + seconds * SECOND


class Worker:
    """An Engine with its journal and its alerts topic, which can crash at any step."""

    def __init__(self, rng):
        self.rng, self.intake, self.engine = rng, Intake(SETTINGS), Engine(SETTINGS)
        self.journal, self.topic, self.saved = [], [], snapshot.dump(self.engine)

    def step(self, records, erased, now):
        """Returns the messages that it publishes."""
        before, checked = len(self.topic), self.intake.check(self.intake.decode(records), now)
        assert not len(checked.rejected)
        batches = [JournalBatch(now, ENTRIES.to_frame(), erase=erased)] if erased else []
        batches.append(self.intake.route(checked.readings, now)[0])
        while batches:
            self.journal += batches
            batches = [self.intake.route(rows, now)[0] for rows in self.engine.apply(batches).transfers]
        news = self._news(now)
        if self.rng.random() < 0.1:
            self.topic += self.rng.choice([news, []])
            news = self._recover(now)
        self.topic += news
        if erased or self.rng.random() < 0.2:
            self.saved = snapshot.dump(self.engine)
        return [one.message() for one in self.topic[before:]]

    def _recover(self, now):
        self.engine = snapshot.load(self.saved, SETTINGS)
        self.engine.alerts.adopt(one for one in self.topic if one.offset >= self.engine.offset)
        self.engine.apply(self.journal[self.engine.offset + 1 :])
        return self._news(now)

    def _news(self, now):
        while self.engine.forecast(now):
            pass
        return self.engine.alerts.take_news()


@dataclass
class Patient:
    """What the reference knows."""

    names: list
    bed: str | None = None
    known: dict = field(default_factory=dict)  # the readings that have arrived, by their true times
    open: dict = field(default_factory=lambda: defaultdict(dict))  # by rule and id, the latest message
    announced: dict = field(default_factory=dict)  # by id, the reading that was last paged


class Reference:
    def __init__(self):
        self.patients = [Patient([f"stay-{number}"]) for number in range(3)]
        self.ended, self.seen, self.counts = set(), set(), defaultdict(int)

    def check(self, sent, messages):
        for number, patient in enumerate(self.patients):
            theirs = [one for one in messages if one["entity"] in patient.names]
            self._check_patient(patient, [one for one in sent if one.patient == number], theirs)

    def _check_patient(self, patient, sent, messages):
        events = {name: value for one in sent if one.value is None for name, value in one.fields}
        new = {one.time: one.value for one in sent if one.value and one.time >= 0 and one.time not in patient.known}
        crossings = [value for value in new.values() if value < THRESHOLD]
        patient.known |= new
        for rule in RULES:
            standing = [] if "erase" in events else list(patient.open[rule])
            levels = [patient.announced[one] - CLEARLY for one in standing if one in patient.announced]
            for message in (one for one in messages if one["rule"] == rule and self._is_news(one)):
                if (value := self._check_message(patient, message, events, crossings)) is not None:
                    levels.append(value - CLEARLY)
            for value in crossings:
                assert any(level <= value for level in levels), f"{value} was not announced by {rule}"
            assert len(patient.open[rule]) <= 1
            for message in patient.open[rule].values():
                assert message["bed"] == patient.bed

    def _is_news(self, message):
        """A crash may repeat a message, but nothing else follows an end."""
        key = message["id"], message.get("sequence"), message["state"], message["bed"]
        if key in self.seen:
            return False
        self.seen.add(key)
        assert message["id"] not in self.ended
        if message["state"] == "ended":
            self.ended.add(message["id"])
        return True

    def _check_message(self, patient, message, events, crossings):
        """Returns the reading that it pages someone about, if it does."""
        identity, alerts = message["id"], patient.open[message["rule"]]
        notice = message.get("notice") or ("moved" if message["update"] else "opened")
        self.counts[message.get("reason") or notice] += 1
        is_old = message["start"] < START - timedelta(days=1)
        assert message.get("historic", False) == is_old
        if is_old:
            self.counts["historic"] += 1
            return None
        assert (identity in alerts) == (notice != "opened" or message["state"] == "ended")
        alerts[identity] = message
        if message["state"] == "ended":
            del alerts[identity]
            self._check_end(patient, message.get("reason"), events)
        elif notice in PAGES and message["cause"] == "reading":
            assert message["value"] in patient.known.values()
            assert message["value"] in crossings or "merge_into" in events, "an old crossing was announced again"
            patient.announced[identity] = message["value"]
            return message["value"]
        return None

    def _check_end(self, patient, reason, events):
        causes = {"closed": "close", "merged": "merge_into", "erased": "erase"}
        if reason in causes:
            assert causes[reason] in events
        elif reason:
            assert reason in ("recovered", "unlikely")
            lately = [value for time, value in patient.known.items() if time >= max(patient.known) - 7 * MINUTE]
            assert max(lately) >= THRESHOLD


def run(seed):
    rng = random.Random(seed)
    waiting, worker, reference, now = script(rng), Worker(rng), Reference(), 0
    while waiting:
        now = max(now + rng.choice([1, 5, 5, 15]) * MINUTE, waiting[0].due)
        sent = [one for one in waiting if one.due <= now]
        waiting = waiting[len(sent) :]
        readings = [one for one in sent if one.value is not None]
        events = [one for one in sent if one.value is None]
        rng.shuffle(readings)
        records, erased = [], []
        for one in sorted(events, key=lambda one: one.fields[0][0] != "erase"):
            patient, (kind, detail) = reference.patients[one.patient], one.fields[0]
            if kind == "erase":
                erased += patient.names
                patient.known, patient.bed = {}, None
                patient.names.append(patient.names[-1])  # so that nothing more is sent under a name that was merged
                continue
            records.append(one.encoded(patient.names[-1]))
            if kind == "merge_into":
                patient.names.append(detail)
            elif kind == "move_to":
                patient.bed = detail["bed"]
        records += [one.encoded(rng.choice(reference.patients[one.patient].names[-2:])) for one in readings]
        reference.check(sent, worker.step(records, erased, micros(now)))
    assert {one.id for one in worker.topic} == reference.ended
    check_webhook(worker.topic)
    return reference.counts


def check_webhook(topic):
    """It is sent every live message once, in order, and nothing of the archives."""
    ledger = Ledger()
    ledger.route(dict.fromkeys(RULES, "pager"), mqtt=False)
    for place, episode in enumerate(topic):
        ledger.take(episode, 0, str(place), ["pager"])
    sent = defaultdict(list)
    for message in ledger.outboxes["pager"].messages():
        sent[message.episode.id].append(message.episode)
    assert sent.keys() == {one.id for one in topic if one.start > micros(-HOUR)}
    for messages in sent.values():
        assert [one.sequence for one in messages] == list(range(len(messages)))
        assert [one.notice == "ended" for one in messages] == [False] * (len(messages) - 1) + [True]


@pytest.mark.parametrize("first", range(0, 24, 8))
def test_every_crossing_is_announced_and_every_alert_ends_once(first):
    counts = [run(seed) for seed in range(first, first + 8)]
    happened = {kind for one in counts for kind in one}
    assert happened >= {*PAGES, "moved", "historic", "recovered", "closed", "merged", "erased"}
