"""From the forecasts and alerts topics to MQTT. An offset is committed once the broker has answered for its record."""

import asyncio
import time
from collections.abc import Collection, Iterable

from offbeat.base.episodes import Episode
from offbeat.service import alerts
from offbeat.service.alerts import TAIL
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.outputs.mqtt_messages import MqttMessages
from offbeat.settings import MqttSettings
from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.log.interface import OffsetsGone, Partition, Reader, Record
from offbeat_connectors.mqtt.publisher import Outgoing, Publisher

BATCH = 500
COMMIT_SECONDS, REMIND_SECONDS = 1.0, 60.0
BEHIND_MS = 60_000  # a forecast that has waited longer is sent only if it is still its entity's newest
CLEAR_SECONDS = 10.0  # that an erasure waits for the broker


class MqttOutput:
    def __init__(self, context: Context, mqtt: MqttSettings) -> None:
        self._context, self._group, self._told_at = context, context.kafka.own("mqtt"), -REMIND_SECONDS
        wanted = {context.kafka.alerts_topic: mqtt.alerts or mqtt.rules, context.kafka.output: mqtt.output}
        self._topics, self._messages = list(filter(wanted.get, wanted)), MqttMessages(context.settings, mqtt)
        self._to_clear: list[tuple[Collection[str], set[str], asyncio.Future[bool]]] = []
        self._cleared: dict[str, int] = {}  # when, in milliseconds, for those whose receipts are still to come
        self._ends: dict[Partition, int] = {}

    async def note_ends(self) -> None:
        """Before this worker forecasts anything. If output is new, it starts here and leaves the past unsent."""
        cluster = self._context.cluster
        if partitions := [part for topic in self._topics for part in await cluster.partitions(topic)]:
            async with cluster.consumer() as reader:
                self._ends = await reader.end_offsets(partitions)

    async def clear(self, entities: Collection[str]) -> bool:
        """Takes their retained messages away, once the broker is there. Says whether it agreed in time."""
        done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        rules = {episode.rule for episode in await alerts.latest(self._context) if episode.rule}
        self._to_clear.append((entities, rules, done))
        await asyncio.wait([done], timeout=CLEAR_SECONDS)
        return done.done() and done.result()

    async def run(self, publisher: Publisher) -> None:
        while True:
            try:
                async with self._context.cluster.consumer(self._group) as reader:
                    await self._start(reader, publisher)
                    await self._forward(reader, publisher)
            except Outage:
                raise
            except ConnectorError as refusal:
                log.error("nothing is sent to MQTT, since %s", refusal)
                await asyncio.sleep(REMIND_SECONDS)

    async def _start(self, reader: Reader, publisher: Publisher) -> None:
        cluster = self._context.cluster
        reader.assign(list(self._ends))
        marks = await cluster.committed(self._group, list(self._ends))
        for partition, end in self._ends.items():
            reader.seek(partition, marks[partition].offset if partition in marks else end)
            if partition not in marks and partition.topic == self._context.kafka.alerts_topic:
                latest = {one.key: one async for one in cluster.read_all(partition, -TAIL) if one.offset < end}
                episodes = ((Episode.from_message(one.value), one) for one in latest.values())
                await self._publish(publisher, (one for episode, one in episodes if episode and episode.end is None))
        if fresh := {partition: end for partition, end in self._ends.items() if partition not in marks}:
            await reader.commit(fresh)

    async def _forward(self, reader: Reader, publisher: Publisher) -> None:
        context, committed_at = self._context, 0.0
        read: dict[Partition, int] = {}
        newest: dict[
            bytes | None, list[Record]
        ] = {}  # by entity, while catching up; a large forecast has several parts
        while True:
            await self._clear(publisher)
            try:
                polled = await reader.poll(0.5, BATCH)
            except OffsetsGone as gone:
                for partition, first in (await reader.beginning_offsets(list(gone.positions))).items():
                    if partition.topic != context.kafka.output:
                        context.report_gap(partition, min(gone.positions[partition], first), first)
                    reader.seek(partition, first)
                continue
            now, due, behind = wall_clock() // 1000, list[Record](), False
            for record in (record for records in polled.values() for record in records):
                if record.topic == context.kafka.output and now - record.timestamp >= BEHIND_MS:
                    parts = [one for one in newest.get(record.key, ()) if one.timestamp == record.timestamp]
                    newest[record.key], behind = [*parts, record], True
                else:
                    newest.pop(record.key if record.topic == context.kafka.output else b"", None)
                    due.append(record)
            if not behind:
                since = now - context.settings.forecast.longest // 1000  # before which all its horizons have passed
                due, newest = due + [one for parts in newest.values() for one in parts if one.timestamp > since], {}
            await self._publish(publisher, sorted(due, key=lambda record: record.topic == context.kafka.output))
            read |= {partition: records[-1].offset + 1 for partition, records in polled.items()}
            if read and not newest and time.monotonic() - committed_at >= COMMIT_SECONDS:
                await reader.commit(read)
                read, committed_at = {}, time.monotonic()

    async def _clear(self, publisher: Publisher) -> None:
        erased, now = self._context.erased, wall_clock() // 1000
        self._cleared = {name: time for name, time in self._cleared.items() if not erased.hides(name, time)}
        while self._to_clear:
            entities, rules, done = self._to_clear[0]
            self._cleared |= dict.fromkeys(entities, now)
            messages = [one for entity in entities for one in self._messages.clearing(entity, rules)]
            done.set_result(not await publisher.publish(messages))
            del self._to_clear[0]

    async def _publish(self, publisher: Publisher, records: Iterable[Record]) -> None:
        messages, context = list[Outgoing](), self._context
        for record in records:
            alert = record.topic == context.kafka.alerts_topic
            episode = Episode.from_message(record.value) if alert else None
            entity = episode.entity if episode else (record.key or b"").decode(errors="replace")
            if record.timestamp > self._cleared.get(entity or "", -1) and not context.erased.hides(
                entity, record.timestamp
            ):
                messages += self._messages.of_alert(record, episode) if alert else self._messages.of_forecast(record)
        context.metrics.mqtt_refused.inc(refused := await publisher.publish(messages))
        if refused and time.monotonic() - self._told_at >= REMIND_SECONDS:
            self._told_at = time.monotonic()
            log.warning(
                "the MQTT broker refused a message, which was skipped; check its size limit and its access rules"
            )
