"""To MQTT: the forecasts and alerts topics as they are, and from the ledger, each rule's state for each entity.

An offset is committed, or a message settled, once the broker has answered for it.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from offbeat.base.episodes import Episode
from offbeat.service import alerts, audit
from offbeat.service.alerts import TAIL
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.erasures import Cut
from offbeat.service.outputs.delivery import Delivery
from offbeat.service.outputs.ledger import MQTT
from offbeat.service.outputs.mqtt_messages import MqttMessages
from offbeat.service.signing import is_foreign
from offbeat.settings import MqttSettings
from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.log.interface import OffsetsGone, Partition, Reader, Record
from offbeat_connectors.mqtt.publisher import Outgoing, Publisher

BATCH = 500
COMMIT_SECONDS, REMIND_SECONDS = 1.0, 60.0
BEHIND_MS = 60_000  # a forecast that has waited longer is sent only if it is still its entity's newest
SENDING_MS = 2000  # by which a forecast that follows a cut may be stamped before the cut's time
CLEAR_SECONDS = 10.0  # that an erasure waits for the broker


class _Clearing(NamedTuple):
    cuts: Mapping[str, Cut]  # by entity
    since: int  # the time of the cuts, in milliseconds
    rules: set[str]
    done: asyncio.Future[bool]


class MqttOutput:
    def __init__(self, context: Context, mqtt: MqttSettings, delivery: Delivery) -> None:
        self._delivery = delivery
        self._turn = asyncio.Lock()  # at the publisher
        self._context, self._group, self._told_at = context, context.kafka.own("mqtt"), -REMIND_SECONDS
        wanted = {context.kafka.alerts_topic: mqtt.alerts, context.kafka.output: mqtt.output}
        self._topics, self._messages = list(filter(wanted.get, wanted)), MqttMessages(context.settings, mqtt)
        self._to_clear: list[_Clearing] = []
        self._cleared: dict[str, Cut] = {}  # of the entities whose receipts are still to come
        self._ends: dict[Partition, int] = {}

    async def note_ends(self) -> None:
        """Before this worker forecasts anything. If output is new, it starts here and leaves the past unsent."""
        cluster = self._context.cluster
        if partitions := [part for topic in self._topics for part in await cluster.partitions(topic)]:
            async with cluster.consumer() as reader:
                self._ends = await reader.end_offsets(partitions)

    async def clear(self, cuts: Mapping[str, Cut], since: int) -> bool:
        """Takes entities' retained messages away, once the broker is there. Says whether it agreed in time."""
        done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        rules = {episode.rule for episode in await alerts.latest(self._context) if episode.rule}
        self._to_clear.append(_Clearing(cuts, since, rules, done))
        await asyncio.wait([done], timeout=CLEAR_SECONDS)
        return done.done() and done.result()

    async def run(self, publisher: Publisher) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._forward_rules(publisher))
            tasks.create_task(self._forward_topics(publisher))

    async def _forward_rules(self, publisher: Publisher) -> None:
        delivery = self._delivery
        while True:
            await delivery.news.wait()
            delivery.news.clear()
            async with self._turn:
                await self._clear(publisher)
                ledger = delivery.ledger
                if ledger is None or MQTT not in ledger.outboxes:
                    continue
                due = list(islice(ledger.outboxes[MQTT].messages(), BATCH))
                ledger.outboxes[MQTT].untried -= {message.episode.id for message in due}
                await self._send(publisher, [one for message in due for one in self._messages.of_rule(message)])
                for message in due:
                    ledger.settle(MQTT, message, taken=True)
            if due:
                delivery.news.set()

    async def _forward_topics(self, publisher: Publisher) -> None:
        if not self._topics:
            return
        while self._delivery.ledger is None:  # noqa: ASYNC110  (a first ledger starts from this group's place)
            await asyncio.sleep(0.05)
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
                if is_foreign(context.kafka, record):
                    continue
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
        """Clears what erasures have asked for, and puts back what has come since under the same names."""
        erased = self._context.erased
        self._cleared = {name: cut for name, cut in self._cleared.items() if not erased.hides(name, cut.time)}
        while self._to_clear:
            cuts, since, rules, done = self._to_clear[0]
            self._cleared |= cuts
            messages = [one for entity in cuts for one in self._messages.clearing(entity, rules)]
            refused = await publisher.publish(messages)
            await self._send(publisher, await self._published_since(cuts, since))
            done.set_result(not refused)
            del self._to_clear[0]

    async def _published_since(self, cuts: Mapping[str, Cut], since: int) -> list[Outgoing]:
        """Returns these entities' newest forecasts and open alerts, of those that came after their erasure."""
        context = self._context
        keys = {name.encode() for name in cuts}
        newest: dict[bytes | None, Record] = {}
        for partition in (partition for partition in self._ends if partition.topic == context.kafka.output):
            start = await context.cluster.offset_at(partition, since - SENDING_MS)
            async for record in context.cluster.read_all(partition, start):
                if record.key in keys and not is_foreign(context.kafka, record):
                    newest[record.key] = record
        messages = [one for record in newest.values() for one in self._of_record(record)]
        if (ledger := self._delivery.ledger) and MQTT in ledger.outboxes:
            shown = (one for one in ledger.outboxes[MQTT].taken.values() if one.entity in cuts and not one.erased)
            messages += [one for message in shown for one in self._messages.of_rule(message)]
        return messages

    def _of_record(self, record: Record) -> Iterable[Outgoing]:
        """Returns what a forecast or an alert becomes: nothing, if it is from before its entity's erasure."""
        context = self._context
        is_alert = record.topic == context.kafka.alerts_topic
        for entity in audit.entities_of(context.kafka, record) or ():
            cut = self._cleared.get(entity)
            if cut and cut.covers(record.timestamp, audit.journal_offset(context.kafka, record)):
                return ()
            if audit.is_hidden(context.kafka, context.erased, entity, record):
                return ()
        return self._messages.of_alert(record) if is_alert else self._messages.of_forecast(record)

    async def _publish(self, publisher: Publisher, records: Iterable[Record]) -> None:
        async with self._turn:
            self._messages.use(self._context.settings)
            await self._send(publisher, [one for record in records for one in self._of_record(record)])

    async def _send(self, publisher: Publisher, messages: list[Outgoing]) -> None:
        refused = await publisher.publish(messages)
        self._context.metrics.mqtt_refused.inc(refused)
        if refused and time.monotonic() - self._told_at >= REMIND_SECONDS:
            self._told_at = time.monotonic()
            log.warning(
                "the MQTT broker refused a message, which was skipped; check its size limit and its access rules"
            )
