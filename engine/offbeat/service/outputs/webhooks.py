"""From the alerts topic to each rule's webhook, one alert at a time.

The topic is the queue, and each rule has a place of its own in it, which moves on once the receiver has answered. So a
dead receiver holds up nothing else, and costs no memory.
"""

import asyncio
import hashlib
import re
import time

import msgspec

from offbeat.base.durations import SECOND
from offbeat.base.episodes import Episode
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.outputs import alertmanager
from offbeat.settings import AlertSettings, Settings
from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.log.interface import Mark, OffsetsGone, Partition, Reader, Record
from offbeat_connectors.tls import tls_context
from offbeat_connectors.webhook import Webhook, signing_key

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS, REMIND_SECONDS = 0.25, 15.0, 60.0
STRIKES = 3  # times that a receiver must call an alert invalid, before it is skipped
BATCH, REFRESHED_AT_ONCE = 100, 500
NEW = "new"  # in a mark: the alerts that were open at that place have yet to be sent


def webhook_for(name: str, rule: AlertSettings) -> Webhook:
    """Reads its secret and its certificates."""
    assert rule.webhook
    key = (secret := rule.secret("webhook_secret")) and signing_key(secret, f"alerts.{name}.webhook_secret")
    tls = tls_context(f"alerts.{name}", rule.webhook_cafile, None, None, authority="webhook_cafile")
    return Webhook(rule.webhook.get_secret_value(), key or None, tls, f"the webhook of {name}")


def with_webhooks(settings: Settings) -> dict[str, AlertSettings]:
    return {name: rule for name, rule in settings.alerts.items() if rule.webhook}


class Courier:
    def __init__(self, context: Context, name: str, rule: AlertSettings) -> None:
        assert rule.webhook
        self._context, self._name, self._rule = context, name, rule
        plain = re.fullmatch(r"[\w-]{1,100}", name, re.ASCII)
        self._group = context.kafka.own(f"webhook.{name if plain else hashlib.sha256(name.encode()).hexdigest()[:16]}")
        usual = re.search(r"/api/v2/alerts/?(\?|$)", rule.webhook.get_secret_value())
        self._managed = rule.webhook_format == "alertmanager" or bool(usual and not rule.webhook_format)
        self._told_at = -REMIND_SECONDS

    async def take_place(self) -> None:
        """Before this worker forecasts anything. A new webhook starts here, and is spared the past."""
        cluster = self._context.cluster
        partitions = await cluster.partitions(self._context.kafka.alerts_topic)
        if new := set(partitions) - (await cluster.committed(self._group, partitions)).keys():
            async with cluster.consumer(self._group) as reader:
                reader.assign(partitions)
                await reader.commit({part: (end, NEW) for part, end in (await reader.end_offsets(new)).items()})

    async def run(self) -> None:
        cluster = self._context.cluster
        await self.take_place()
        try:
            async with webhook_for(self._name, self._rule) as self._webhook, cluster.consumer(self._group) as reader:
                partitions = await cluster.partitions(self._context.kafka.alerts_topic)
                reader.assign(partitions)
                await self._resume(reader, await cluster.committed(self._group, partitions))
                await self._forward(reader)
        finally:
            self._context.metrics.webhook_delay.labels(self._name).set(0)

    async def _resume(self, reader: Reader, marks: dict[Partition, Mark]) -> None:
        self._manager = alertmanager.Alertmanager()  # it knows which are open, whatever the receiver's form
        for partition, (offset, state) in marks.items():
            reader.seek(partition, offset)
            standing: dict[str, tuple[Episode, Record]] = {}
            async for record in self._context.cluster.read_all(partition, 0, offset):
                if episode := self._own(record):
                    standing.pop(episode.id, None)
                    standing |= {episode.id: (episode, record)} if episode.end is None else {}
            for episode, record in standing.values():
                if state == NEW:
                    await self._deliver(episode, record)
                else:
                    self._manager.note(episode, record.timestamp)
        await reader.commit({partition: mark.offset for partition, mark in marks.items()})

    async def _forward(self, reader: Reader) -> None:
        refreshed, receipt = 0, None
        while True:
            try:
                polled = await reader.poll(0.5, BATCH)
            except OffsetsGone as gone:
                for partition, first in (await reader.beginning_offsets(list(gone.positions))).items():
                    self._context.report_gap(partition, min(gone.positions[partition], first), first)
                    reader.seek(partition, first)
                continue
            for partition, records in polled.items():
                for record in records:
                    if episode := self._own(record):
                        await self._deliver(episode, record)
                    if episode or record is records[-1]:
                        await reader.commit({partition: record.offset + 1})
            if receipt != (newest := next(reversed(self._context.erased.receipts), None)) and not polled:
                receipt = newest
                await self._end_erased()
            if self._managed and wall_clock() - refreshed >= alertmanager.REFRESH:
                refreshed = wall_clock()
                await self._refresh()

    def _own(self, record: Record) -> Episode | None:
        """An erased entity's alerts are not opened, but those that were are ended."""
        episode = Episode.from_message(record.value)
        if episode is None or episode.rule != self._name:
            return None
        return None if episode.end is None and self._context.erased.hides(episode.entity, record.timestamp) else episode

    async def _deliver(self, episode: Episode, record: Record) -> None:
        metrics, identity = self._context.metrics, f"{episode.id}-{record.partition}-{record.offset}"
        noted = self._manager.note(episode, record.timestamp)
        alerts = noted if self._managed else None
        pause, strikes = FIRST_RETRY_SECONDS, 0
        while alerts != [] and strikes < STRIKES and self._own(record):
            try:
                body = alertmanager.body(alerts, wall_clock()) if alerts else record.value or b""
                if await self._webhook.post(identity, body):
                    metrics.webhook_sent.labels(self._name).inc()
                    break
                strikes += 1
                self._failed(ConnectorError(f"the webhook of {self._name} called an alert invalid"))
            except Outage as error:
                self._failed(error)
            metrics.webhook_delay.labels(self._name).set(wall_clock() / SECOND - record.timestamp / 1000)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LAST_RETRY_SECONDS)
        metrics.webhook_refused.labels(self._name).inc(strikes == STRIKES)
        metrics.webhook_delay.labels(self._name).set(0)

    async def _end_erased(self) -> None:
        """On the embedded journal an erasure deletes the queued end of an alert, which the receiver is still owed."""
        for episode, published in list(self._manager.open.values()):
            if self._context.erased.hides(episode.entity, published):
                end, about = max(wall_clock(), episode.start), (episode.kind, episode.variable, episode.entity)
                ended = Episode(*about, episode.start, end, "Its entity was erased.", episode.rule)
                data, now = msgspec.json.encode(ended.message()), wall_clock() // 1000
                await self._deliver(ended, Record(self._context.kafka.alerts_topic, 0, -1, now, None, data, []))

    async def _refresh(self) -> None:
        erased, standing = self._context.erased, self._manager.open.values()
        alerts = [(episode, True) for episode, published in standing if not erased.hides(episode.entity, published)]
        try:
            for first in range(0, len(alerts), REFRESHED_AT_ONCE):
                body = alertmanager.body(alerts[first : first + REFRESHED_AT_ONCE], now := wall_clock())
                await self._webhook.post(f"refresh-{now}", body)
        except Outage as error:
            self._failed(error)

    def _failed(self, error: ConnectorError) -> None:
        self._context.metrics.webhook_failures.labels(self._name).inc()
        if time.monotonic() - self._told_at >= REMIND_SECONDS:
            self._told_at = time.monotonic()
            log.error("%s", error)
