"""From MQTT to the journal, and from the forecasts and alerts topics back to MQTT.

The worker that reads the first partition of the input topic does this for the whole group. A message is acknowledged
once it is in the journal, and a forecast's offset is committed once the MQTT broker has acknowledged it.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from itertools import groupby

from offbeat.service.context import Context, log, wall_clock
from offbeat.service.ingest.journal_writer import Delivery, JournalWriter
from offbeat.service.ingest.sources import Sources, mqtt_access
from offbeat.service.outputs.mqtt_output import MqttOutput
from offbeat.settings import MqttSettings
from offbeat_connectors.mqtt.client import MqttClient
from offbeat_connectors.mqtt.publisher import Publisher
from offbeat_connectors.mqtt.subscriber import Subscriber
from offbeat_connectors.readings import Skip

BATCH = 2000
WATCH_SECONDS, REMIND_SECONDS = 0.2, 60.0


class MqttBridge:
    def __init__(
        self,
        context: Context,
        mqtt: MqttSettings,
        journal_writer: JournalWriter,
        leading: Callable[[], bool | None],
        output: MqttOutput,
    ) -> None:
        """`leading` gives None during a rebalance."""
        self._context, self._mqtt, self._journal_writer, self._leading = context, mqtt, journal_writer, leading
        self._sources = Sources(context.settings)
        self.output = output

    async def run(self) -> None:
        filters, name = (
            [wanted for wanted, _ in self._sources.filters],
            self._mqtt.client_id or self._context.kafka.group,
        )
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if not self._leading():
                continue
            async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
                access, clients, work = mqtt_access(self._mqtt), list[MqttClient](), []
                if filters:
                    clients.append(subscriber := await stack.enter_async_context(Subscriber(access, filters, name)))
                    work.append(tasks.create_task(self._receive(subscriber)))
                if self._mqtt.prefixes:
                    clients.append(publisher := await stack.enter_async_context(Publisher(access, f"{name}-out")))
                    work.append(tasks.create_task(self.output.run(publisher)))
                await self._watch(clients)
                for task in work:
                    task.cancel()

    async def _watch(self, clients: list[MqttClient]) -> None:
        gauge, told, told_at = self._context.metrics.mqtt_down, None, 0.0
        try:
            while self._leading() is not False:
                await asyncio.sleep(WATCH_SECONDS)
                ready = all(client.ready for client in clients)
                gauge.set(not ready)
                news = "connected to MQTT" if ready else next(filter(None, (one.problem for one in clients)), None)
                if news and (news != told or (not ready and time.monotonic() - told_at >= REMIND_SECONDS)):
                    told, told_at = news, time.monotonic()
                    (log.info if ready else log.error)("%s", news)
        finally:
            gauge.set(0)

    async def _receive(self, subscriber: Subscriber) -> None:
        while True:
            received = await subscriber.receive(BATCH)
            while await self._journal_writer.backlogged():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            runs = groupby((one.message for one in received), lambda message: self._sources.of_mqtt(message.topic))
            if deliveries := [Delivery("mqtt", dialect, list(run)) for dialect, run in runs if dialect]:
                await self._journal_writer.admit(deliveries, wall_clock())
            unread = len(received) - sum(len(delivery.records) for delivery in deliveries)
            self._context.metrics.count_set_aside({}, {Skip.NO_READING: unread})
            subscriber.acknowledge(received)
