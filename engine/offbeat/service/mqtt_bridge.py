"""From MQTT to the journal, and from the forecasts and alerts topics back to MQTT.

The worker that reads the first partition of the input topic does this for the whole group. A message is acknowledged
once it is in the journal, and a forecast's offset is committed once the MQTT broker has acknowledged it.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from urllib.parse import quote

from aiokafka import TopicPartition, errors

from offbeat.service.context import Context, log, wall_clock
from offbeat.service.doorway import Delivery, Doorway
from offbeat.service.sources import Sources, mqtt_access
from offbeat.settings import MqttSettings
from offbeat_connectors.mqtt import Link
from offbeat_connectors.readings import Skip

BATCH = 500
WATCH_SECONDS, REMIND_SECONDS, COMMIT_SECONDS = 0.2, 60.0, 1.0


class MqttBridge:
    def __init__(
        self, context: Context, mqtt: MqttSettings, doorway: Doorway, leading: Callable[[], bool | None]
    ) -> None:
        """`leading` gives None during a rebalance."""
        self._context, self._mqtt, self._doorway, self._leading = context, mqtt, doorway, leading
        self._sources = Sources(context.settings)

    async def run(self) -> None:
        context, filters = self._context, [wanted for wanted, _ in self._sources.filters]
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if self._leading():
                link = Link(mqtt_access(self._mqtt), filters, session=self._mqtt.client_id or context.kafka.group)
                async with link, asyncio.TaskGroup() as tasks:
                    work = [tasks.create_task(self._receive(link)), tasks.create_task(self._forward(link))]
                    await self._watch(link)
                    for task in work:
                        task.cancel()

    async def _watch(self, link: Link) -> None:
        gauge, told, told_at = self._context.metrics.mqtt_down, None, 0.0
        try:
            while self._leading() is not False:
                await asyncio.sleep(WATCH_SECONDS)
                gauge.set(not link.ready)
                news = "connected to MQTT" if link.ready else link.problem
                if news and (news != told or (not link.ready and time.monotonic() - told_at >= REMIND_SECONDS)):
                    told, told_at = news, time.monotonic()
                    (log.info if link.ready else log.error)("%s", news)
        finally:
            gauge.set(0)

    async def _receive(self, link: Link) -> None:
        while True:
            received = await link.receive(BATCH)
            while await self._doorway.backlogged():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            runs = groupby((one.message for one in received), lambda message: self._sources.of_mqtt(message.topic))
            if deliveries := [Delivery("mqtt", dialect, list(run)) for dialect, run in runs if dialect]:
                await self._doorway.admit(deliveries, wall_clock())
            unread = len(received) - sum(len(delivery.records) for delivery in deliveries)
            self._context.metrics.count_set_aside({}, {Skip.NO_READING: unread})
            link.acknowledge(received)

    async def _forward(self, link: Link) -> None:
        context, kafka = self._context, self._context.kafka
        prefixes = {kafka.output: self._mqtt.output, kafka.alerts_topic: self._mqtt.alerts}
        partitions = [part for topic in prefixes if prefixes[topic] for part in await context.cluster.partitions(topic)]
        if not partitions:
            return
        async with context.cluster.consumer(kafka.own("mqtt")) as reader:
            reader.assign(partitions)
            marks, committed_at = await context.cluster.committed(kafka.own("mqtt"), partitions), 0.0
            for partition, first in (await reader.beginning_offsets(partitions)).items():
                reader.seek(partition, marks[partition].offset if partition in marks else first)
            sent: dict[TopicPartition, int] = {}
            while True:
                try:
                    polled = await reader.getmany(timeout_ms=500, max_records=BATCH)
                except errors.OffsetOutOfRangeError as error:
                    for partition, first in (await reader.beginning_offsets(list(error.args[0]))).items():
                        context.report_gap(partition, min(error.args[0][partition], first), first)
                        reader.seek(partition, first)
                    continue
                # Escaped, so that a name cannot add levels or wildcards.
                found = (record for records in polled.values() for record in records)
                await link.publish(
                    [(f"{prefixes[r.topic]}/{quote(r.key or b'', safe=':@=,')}", r.value) for r in found]
                )
                sent |= {partition: records[-1].offset + 1 for partition, records in polled.items()}
                if sent and time.monotonic() - committed_at >= COMMIT_SECONDS:
                    with suppress(errors.CommitFailedError):
                        await reader.commit(sent)
                    sent, committed_at = {}, time.monotonic()
