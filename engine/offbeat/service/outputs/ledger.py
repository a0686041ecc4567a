"""What delivery knows: which alerts are open, and what each receiver has been told and is still owed.

It does no I/O and reads no clock. A receiver is known by a key, which stands for its address. Once an alert has been
addressed to a receiver, that receiver is owed its end, whatever becomes of the rule.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import msgspec

from offbeat.base.durations import DAY
from offbeat.base.episodes import Episode, Notice, Reason

MQTT = "mqtt"  # the key of the retained rules topics
KEPT_ENDED = 10_000  # ids, by which repeats that come after an end are known
KEPT_ROUTES = 1000  # of rules that have gone
MAX_WAITING = 20_000  # messages for one receiver
MAX_WAIT = 7 * DAY  # for a message about an alert that has ended
ERASED = "The entity was erased."
PAGING = ("opened", "crossed", "worse", "reminder")
Erases = Callable[[Episode, int], bool]  # whether an erasure covers what was published at a time in milliseconds


class Message(msgspec.Struct, frozen=True):
    identity: str  # the same however often it is published or sent
    episode: Episode
    published: int  # milliseconds
    page: str | None = None  # the identity of the alert's latest message that calls for attention
    paged_as: Notice | None = None  # that message's notice
    erased: bool = False

    @property
    def entity(self) -> str:
        return self.episode.entity or ""

    @property
    def rule(self) -> str:
        return self.episode.rule or ""

    @property
    def ends(self) -> bool:
        return self.episode.end is not None

    def body(self) -> bytes:
        return msgspec.json.encode(self.episode.message())

    def without_values(self) -> "Message":
        """Returns it with only what a receiver needs to find the alert and end it."""
        full = self.episode
        kept = ("rule", "severity", "ward", "bed", "notice", "reason", "sequence", "offset", "id")
        fields = {name: getattr(full, name) for name in kept}
        bare = Episode(full.kind, full.variable, full.entity, full.start, full.end, ERASED, **fields)
        return msgspec.structs.replace(self, episode=bare, erased=True)


class Outbox(msgspec.Struct):
    """One receiver's part of the ledger."""

    waiting: dict[str, list[Message]] = {}  # by entity, in order
    addressed: set[str] = set()  # the ids of the open alerts that it has been told of, or is to be
    untried: set[str] = set()  # the ids of alerts of which nothing can have reached it yet
    taken: dict[str, Message] = {}  # by id, the last that it took, until it has taken the end

    def messages(self) -> Iterator[Message]:
        return (message for queue in self.waiting.values() for message in queue)

    def add(self, message: Message) -> None:
        alert = message.episode.id
        if message.ends:
            self.addressed.discard(alert)
        elif alert not in self.addressed:
            self.addressed.add(alert)
            self.untried.add(alert)
        self.waiting.setdefault(message.entity, []).append(message)

    def remove(self, message: Message, *, taken: bool) -> bool:
        """Takes a message out of its queue. Returns False if it was no longer there."""
        queue = self.waiting.get(message.entity, [])
        place = next((place for place, one in enumerate(queue) if one.identity == message.identity), None)
        if place is None:
            return False
        queued = queue.pop(place)
        if not queue:
            del self.waiting[message.entity]
        if taken or queued.ends:
            self.untried.discard(queued.episode.id)
        if queued.ends:
            self.taken.pop(queued.episode.id, None)
        elif taken:
            self.taken[queued.episode.id] = queued
        return True

    def erase(self, erases: Erases) -> None:
        """Leaves, of what an erasure covers, only bare ends of the alerts that the receiver may have heard of."""
        for entity, queue in list(self.waiting.items()):
            gone = {one.episode.id for one in queue if one.ends and erases(one.episode, one.published)}
            unheard = gone & self.untried
            kept = [one for one in queue if one.episode.id not in gone or (one.ends and one.episode.id not in unheard)]
            self.waiting[entity] = [one.without_values() if one.episode.id in gone else one for one in kept]
            if not kept:
                del self.waiting[entity]
            self.untried -= unheard
            for alert in gone & self.taken.keys():
                self.taken[alert] = self.taken[alert].without_values()

    def shed(self, now: int) -> list[Message]:
        """Keeps it bounded, and returns what that cost. An open alert's newest message always stays."""
        messages = sorted(self.messages(), key=lambda one: one.published)
        of_ended = [one for one in messages if one.episode.id not in self.addressed]
        lost = {one.identity: one for one in of_ended if now - 1000 * one.published > MAX_WAIT}
        if len(messages) > MAX_WAITING:
            newest = {one.episode.id: one for one in self.messages()}
            outdated = [one for one in messages if newest[one.episode.id] is not one]
            for one in (*outdated, *of_ended):
                if len(messages) - len(lost) <= MAX_WAITING:
                    break
                lost[one.identity] = one
        for one in lost.values():
            self.remove(one, taken=False)
        return list(lost.values())


class Ledger(msgspec.Struct):
    places: dict[int, int] = {}  # by partition of the alerts topic, the offset of the next record to read
    open: dict[str, Message] = {}  # by id, each live alert's latest
    ended: dict[str, None] = {}  # ids, oldest first
    routes: dict[str, str] = {}  # by rule, its webhook's key
    outboxes: dict[str, Outbox] = {}  # by key
    revision: int = 0  # counts changes to all but `places`

    def receivers_of(self, rule: str) -> list[str]:
        return [key for key in (self.routes.get(rule), MQTT) if key and key in self.outboxes]

    def route(self, webhooks: dict[str, str | None], *, mqtt: bool) -> None:
        """Takes on each rule's webhook, by its key. A receiver that is new to an open alert is sent its latest message.

        A rule that has gone keeps its route while another names that address, since its alerts may still be on the way.
        """
        present = {rule: key for rule, key in webhooks.items() if key}
        keys = {*present.values(), *([MQTT] if mqtt else [])}
        former = [(rule, key) for rule, key in self.routes.items() if rule not in webhooks and key in keys]
        routes = dict(former[-KEPT_ROUTES:]) | present
        if routes != self.routes or keys != self.outboxes.keys():
            self.revision += 1
        self.routes = routes
        self.outboxes = {key: self.outboxes.get(key) or Outbox() for key in keys}
        for message in self.open.values():
            for key in self.receivers_of(message.rule):
                self.introduce(message.episode.id, key)

    def introduce(self, alert: str, key: str) -> None:
        """Addresses an alert to a receiver, if it is open and that has not been done."""
        if alert in self.open and alert not in self.outboxes[key].addressed:
            self.outboxes[key].add(self.open[alert])
            self.revision += 1

    def take(self, episode: Episode, published: int, place: str, receivers: Collection[str]) -> Message | None:
        """Queues a message from the alerts topic, and returns it. None if it is a repeat, or is to page no one.

        `place` is its partition and offset, which stand in for a sequence in a message that has no notice.
        """
        last = self.open.get(episode.id)
        if not episode.rule or self._is_repeat(episode, last):
            return None
        if episode.historic and (last is None or episode.end is None):  # one that paged before an upgrade must end
            return None
        message = _following(last, episode, published, place)
        if message.ends:
            self._end(message)
        else:
            self.open[episode.id] = message
            for key in receivers:
                self.outboxes[key].add(message)
        self.revision += 1
        return message

    def settle(self, key: str, message: Message, *, taken: bool) -> bool:
        """Notes that a receiver took a message, or that it was given up. Returns False if it was no longer owed."""
        self.revision += 1
        return key in self.outboxes and self.outboxes[key].remove(message, taken=taken)

    def end(self, last: Message, reason: Reason, description: str) -> None:
        """Ends an open alert whose end no Engine will publish."""
        time = max(1000 * last.published, last.episode.start)
        ended = replace(last.episode, end=time, description=description, notice="ended", reason=reason, update=False)
        self._end(_following(last, ended, last.published, ""))
        self.revision += 1

    def erase(self, erases: Erases) -> None:
        for last in [one for one in self.open.values() if erases(one.episode, one.published)]:
            self.end(last, "erased", ERASED)
        for outbox in self.outboxes.values():
            outbox.erase(erases)
        self.revision += 1

    def shed(self, now: int) -> Counter[tuple[str, str]]:
        """Keeps every outbox bounded. Returns the messages lost, by receiver and rule."""
        lost = Counter((key, one.rule) for key, outbox in self.outboxes.items() for one in outbox.shed(now))
        self.revision += len(lost)
        return lost

    def _is_repeat(self, episode: Episode, last: Message | None) -> bool:
        if episode.notice is None:  # it has no sequence, and a stay that is reopened may use its id again
            return last is not None and episode.end is None and not episode.update
        if last is None:
            return episode.id in self.ended
        return episode.end is None and episode.sequence <= last.episode.sequence

    def _end(self, message: Message) -> None:
        alert = message.episode.id
        self.open.pop(alert, None)
        self.ended[alert] = None
        if len(self.ended) > KEPT_ENDED:
            del self.ended[next(iter(self.ended))]
        for outbox in self.outboxes.values():
            if alert in outbox.addressed:
                outbox.add(message)


def _following(last: Message | None, episode: Episode, published: int, place: str) -> Message:
    """Makes the message that comes after an alert's last."""
    if episode.notice is None:
        return Message(f"{episode.id}-{place}", episode, published)
    if last and episode.sequence <= last.episode.sequence:  # an end must never be taken for a repeat
        episode = replace(episode, sequence=last.episode.sequence + 1)
    identity = f"{episode.id}-{episode.sequence}"
    erased = episode.reason == "erased"
    if last is None or episode.notice in PAGING:
        return Message(identity, episode, published, identity, episode.notice, erased)
    return Message(identity, episode, published, last.page, last.paged_as, erased)
