"""Posts what one webhook is owed, in order within each entity.

First attempts and further attempts take turns of their own, each with a pause that grows while they fail. So a dead
receiver gets a few requests however many alerts wait, and a message that it will not take holds up no other entity's.
"""

import asyncio
import hashlib
import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from offbeat.base.errors import UsageError
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.outputs import alertmanager
from offbeat.service.outputs.ledger import Erases, Ledger, Message
from offbeat.settings import AlertSettings, Settings
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.tls import tls_context
from offbeat_connectors.webhook import Refused, Webhook, signing_key

FIRST_PAUSE_SECONDS = 0.25
LAST_PAUSE_SECONDS = 15.0
ANSWERING_PAUSE_SECONDS = 1.0  # the most that a first attempt waits, while the receiver is there to refuse
GIVE_WAY_SECONDS = 5.0  # of refusals, after which the entity's later messages are tried too
GIVE_UP_SECONDS = 3600.0  # of refusals, by a receiver that has taken other messages meanwhile
REMIND_SECONDS = 60.0


def webhook_for(name: str, rule: AlertSettings) -> Webhook:
    """Reads its secret and its certificates."""
    assert rule.webhook
    key = (secret := rule.secret("webhook_secret")) and signing_key(secret, f"alerts.{name}.webhook_secret")
    tls = tls_context(f"alerts.{name}", rule.webhook_cafile, None, None, authority="webhook_cafile")
    return Webhook(rule.webhook.get_secret_value(), key or None, tls, "it")


def with_webhooks(settings: Settings) -> dict[str, AlertSettings]:
    return {name: rule for name, rule in settings.alerts.items() if rule.webhook}


def key_of(rule: AlertSettings) -> str | None:
    """Returns what stands for a rule's receiver: its form and its address, whatever the user name and password."""
    if not rule.webhook:
        return None
    address = re.sub(r"(?<=://)[^/?#]*@", "", rule.webhook.get_secret_value(), count=1)
    form = rule.webhook_format or ("alertmanager" if re.search(r"/api/v2/alerts/?(\?|$)", address) else "offbeat")
    return f"{form}:{hashlib.sha256(address.encode()).hexdigest()}"


def _pause(failures: int, longest: float = LAST_PAUSE_SECONDS) -> float:
    return min(FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 16), longest)


@dataclass
class _Turn:
    """The pace of first attempts, or of further ones."""

    failures: int = 0  # in a row
    next_at: float = 0.0
    woken: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Trouble:
    """An entity whose first waiting message has failed."""

    failures: Counter[str] = field(default_factory=Counter)  # by message
    next_at: float = 0.0
    refused_since: float | None = None


class Courier:
    def __init__(self, context: Context, ledger: Ledger, key: str) -> None:
        self._context = context
        self._ledger = ledger
        self._key = key
        self._outbox = ledger.outboxes[key]
        self._manager = alertmanager.Alertmanager(self._outbox) if key.startswith("alertmanager") else None
        self._first = _Turn()
        self._further = _Turn()
        self._troubles: dict[str, _Trouble] = {}  # by entity
        self._taken_at = -1.0  # when the receiver last took a message
        self._told_at = -REMIND_SECONDS
        self._clients: dict[object, Webhook] = {}  # by the credentials that they use
        self._closing = AsyncExitStack()

    def wake(self) -> None:
        self._first.woken.set()

    def erase(self, erases: Erases) -> None:
        if self._manager:
            self._manager.erase(erases)

    async def run(self) -> None:
        async with self._closing, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._take_turns(self._first, self._untroubled))
            tasks.create_task(self._take_turns(self._further, self._least_tried))
            if self._manager:
                tasks.create_task(self._refresh(self._manager))

    async def _take_turns(self, turn: _Turn, choose: Callable[[], str | None]) -> None:
        while True:
            turn.woken.clear()
            entity = choose() if time.monotonic() >= turn.next_at else None
            if entity is not None:
                await self._attempt(entity, turn)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(FIRST_PAUSE_SECONDS / 2 if self._outbox.waiting else 1):
                    await turn.woken.wait()

    def _untroubled(self) -> str | None:
        """The entity that has waited longest; while attempts fail, the newest, which the failures say least about."""
        waiting = reversed(self._outbox.waiting) if self._first.failures else iter(self._outbox.waiting)
        return next((entity for entity in waiting if entity not in self._troubles), None)

    def _least_tried(self) -> str | None:
        waiting = self._outbox.waiting
        now = time.monotonic()
        self._troubles = {entity: trouble for entity, trouble in self._troubles.items() if entity in waiting}
        due = (entity for entity, trouble in self._troubles.items() if trouble.next_at <= now)
        return min(due, key=lambda entity: self._troubles[entity].failures[waiting[entity][-1].identity], default=None)

    async def _attempt(self, entity: str, turn: _Turn) -> None:
        message = self._outbox.waiting[entity][0]
        error = await self._send(message)
        if error is None:
            self._troubles.pop(entity, None)
            return
        now = time.monotonic()
        refused = isinstance(error, Refused)
        turn.failures += 1
        longest = ANSWERING_PAUSE_SECONDS if refused and turn is self._first else LAST_PAUSE_SECONDS
        turn.next_at = now + _pause(turn.failures, longest)
        trouble = self._troubles.setdefault(entity, _Trouble())
        trouble.failures[message.identity] += 1
        trouble.next_at = now + _pause(trouble.failures[message.identity])
        if not refused:
            trouble.refused_since = None
        elif trouble.refused_since is None:
            trouble.refused_since = now
        elif now - trouble.refused_since >= GIVE_UP_SECONDS and self._taken_at > trouble.refused_since:
            self._give_up([message])
        elif now - trouble.refused_since >= GIVE_WAY_SECONDS:
            await self._try_later_one(entity, trouble)

    async def _try_later_one(self, entity: str, trouble: _Trouble) -> None:
        """If the receiver takes a later message, the fault was in those before it, which are given up."""
        queue = list(self._outbox.waiting.get(entity, ()))
        place = min(range(1, len(queue)), key=lambda place: trouble.failures[queue[place].identity], default=None)
        if place is None:
            return
        error = await self._send(queue[place])
        if error is None:
            self._give_up(queue[:place])
        elif isinstance(error, Refused):
            trouble.failures[queue[place].identity] += 1

    def _give_up(self, messages: list[Message]) -> None:
        """Drops some messages of one entity."""
        for message in messages:
            if self._ledger.settle(self._key, message, taken=False):
                self._context.metrics.webhook_refused.labels(message.rule).inc()
                log.error("a message of %s was given up, since its webhook refuses it and takes others", message.rule)
        self._troubles.pop(messages[0].entity, None)

    async def _send(self, message: Message) -> ConnectorError | UsageError | None:
        """Posts a message, and returns what went wrong."""
        self._outbox.untried.discard(message.episode.id)
        try:
            if self._manager:
                async with self._manager.turn:
                    await self._post(message.rule, message.identity, self._manager.body(message, wall_clock()))
                    self._manager.note_taken(message, wall_clock())
            else:
                await self._post(message.rule, message.identity, message.body())
        except (ConnectorError, UsageError) as error:
            self._failed(message.rule, error)
            return error
        self._ledger.settle(self._key, message, taken=True)
        self._context.metrics.webhook_sent.labels(message.rule).inc()
        self._taken_at = time.monotonic()
        for turn in (self._first, self._further):
            turn.failures = 0
            turn.next_at = 0.0
        return None

    async def _refresh(self, manager: alertmanager.Alertmanager) -> None:
        while True:
            for rule, messages in manager.to_repeat(wall_clock()):
                try:
                    async with manager.turn:
                        now = wall_clock()
                        await self._post(rule, f"refresh-{now}", manager.repeated(messages, now))
                except (ConnectorError, UsageError) as error:
                    self._failed(rule, error)
                    if not isinstance(error, Refused):
                        break
            await asyncio.sleep(alertmanager.REFRESH_SECONDS)

    async def _post(self, name: str, identity: str, body: bytes) -> None:
        """Uses that rule's credentials, or if it no longer names this receiver, those of a rule that does."""
        rules = {name: rule for name, rule in self._context.settings.alerts.items() if key_of(rule) == self._key}
        if not rules:
            raise UsageError("the settings no longer name it")
        if name not in rules:
            name = next(iter(rules))
        rule = rules[name]
        credentials = rule.webhook, rule.secret("webhook_secret"), rule.webhook_cafile
        if credentials not in self._clients:
            self._clients[credentials] = await self._closing.enter_async_context(webhook_for(name, rule))
        await self._clients[credentials].post(identity, body)

    def _failed(self, rule: str, error: Exception) -> None:
        self._context.metrics.webhook_failures.labels(rule).inc()
        if time.monotonic() - self._told_at >= REMIND_SECONDS:
            self._told_at = time.monotonic()
            log.error("the webhook of %s has not taken an alert: %s", rule, error)
