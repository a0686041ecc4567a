"""From the forecasts and alerts topics to MQTT. An offset is committed once the broker has answered for its record."""

import asyncio
import time
from collections.abc import Iterable
from urllib.parse import quote

from offbeat.base.episodes import Episode
from offbeat.service.alerts import TAIL
from offbeat.service.context import Context, log, wall_clock
from offbeat.settings import MqttSettings
from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.log.interface import OffsetsGone, Partition, Reader, Record
from offbeat_connectors.mqtt.publisher import Publisher

BATCH = 500
COMMIT_SECONDS, REMIND_SECONDS = 1.0, 60.0
BEHIND_MS = 60_000  # a forecast that has waited longer is sent only if it is still its entity's newest


class MqttOutput:
    def __init__(self, context: Context, mqtt: MqttSettings) -> None:
        self._context, self._group, self._told_at = context, context.kafka.own("mqtt"), -REMIND_SECONDS
        prefixes = {context.kafka.alerts_topic: mqtt.alerts, context.kafka.output: mqtt.output}
        self._prefixes = {topic: prefix for topic, prefix in prefixes.items() if prefix}
        self._ends: dict[Partition, int] = {}

    async def note_ends(self) -> None:
        """Before this worker forecasts anything. If output is new, it starts here and leaves the past unsent."""
        cluster = self._context.cluster
        if partitions := [part for topic in self._prefixes for part in await cluster.partitions(topic)]:
            async with cluster.consumer() as reader:
                self._ends = await reader.end_offsets(partitions)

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

    async def _publish(self, publisher: Publisher, records: Iterable[Record]) -> None:
        # Escaped, so that a name cannot add levels or wildcards.
        messages = [
            (f"{self._prefixes[one.topic]}/{quote(one.key or b'', safe=':@=,')}", one.value or b"") for one in records
        ]
        self._context.metrics.mqtt_refused.inc(refused := await publisher.publish(messages))
        if refused and time.monotonic() - self._told_at >= REMIND_SECONDS:
            self._told_at = time.monotonic()
            log.warning(
                "the MQTT broker refused a message, which was skipped; check its size limit and its access rules"
            )
