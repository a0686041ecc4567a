"""From the input topics to the journal.

Input offsets are committed a few times a second, once their journal records and dead letters are acknowledged. A crash
between the two repeats those batches; Engines drop the repeated rows by their source and offset.
"""

import secrets
import time
from collections.abc import Collection

from aiokafka import TopicPartition

from offbeat.service.context import Context, log, wall_clock
from offbeat.service.doorway import Delivery, Doorway
from offbeat.service.pace import Pace
from offbeat.service.sources import Sources
from offbeat.ticks import tick_period
from offbeat_connectors.group import Member, Polled

COMMIT_SECONDS = 0.5


class IntakeLoop:
    def __init__(self, context: Context, member: Member, doorway: Doorway) -> None:
        self._context, self._member, self._doorway = context, member, doorway
        self._sources = Sources(context.settings)
        # A token kept in the group's offset commits. If the topic is recreated or an operator resets the offsets, it
        # is lost with them, so records that reuse old offsets get a new source and are not taken for repeats.
        self._lineage: dict[TopicPartition, str] = {}
        self.positions: dict[TopicPartition, int] = {}
        self._uncommitted: set[TopicPartition] = set()
        self._committed_at = 0.0
        self._pace = Pace(context.settings.batch)
        self._tick = wall_clock() // tick_period(context.settings)

    def leading(self) -> bool | None:
        """Whether this worker reads the input's first partition, as just one does. None during a rebalance."""
        return TopicPartition(self._context.kafka.input, 0) in self._member.active if self._member.joined else None

    def patience(self) -> float:
        return 0.05 if self._member.consumer.paused() else 0.25

    async def adopt(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, int]:
        if not partitions:
            return {}
        context, consumer = self._context, self._member.consumer
        await self._commit_progress()
        marks = await context.cluster.committed(context.kafka.group, list(partitions))
        earliest, latest = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
        for partition in partitions:
            offset, lineage = marks.get(partition, (earliest[partition], ""))
            if offset < earliest[partition]:
                context.report_gap(partition, offset, earliest[partition])
            elif offset > latest[partition]:
                log.error("%s partition %d is shorter than its committed offset; reading it afresh", *partition)
                offset, lineage = 0, ""
            self.positions[partition] = max(offset, earliest[partition])
            self._lineage[partition] = lineage if lineage.isalnum() else secrets.token_hex(4)
        if not await self._commit(partitions):
            return {}  # a lineage must be on record before it is used; the coming rebalance tries again
        return {partition: self.positions[partition] for partition in partitions}

    async def handle(self, polled: Polled) -> None:
        context = self._context
        if polled:
            deliveries = [
                Delivery(f"{part.topic}/{part.partition}/{self._lineage[part]}", *run)
                for part in sorted(polled)
                for run in self._sources.runs(part.topic, polled[part])
            ]
            receipt = await self._doorway.admit(deliveries, self._member.fetched_at)
            self._pace.note_batch(sum(map(len, polled.values())), receipt.seconds)
            self.positions |= {partition: records[-1].offset + 1 for partition, records in polled.items()}
            self._uncommitted |= polled.keys()
        self._pace.note_clocks(time.monotonic(), time.process_time())
        self._member.size, self._member.deadline = self._pace.size, self._pace.deadline
        if time.monotonic() - self._committed_at >= COMMIT_SECONDS:
            await self._commit_progress()
        if not self._member.active:
            return
        now = wall_clock()
        if self._tick != (tick := now // tick_period(context.settings)):
            self._tick = tick
            await self._doorway.mark_time(now)
        self._member.hold(await self._doorway.backlogged())

    async def release(self, *, stopping: bool) -> None:
        await self._commit_progress()
        self.positions.clear()
        self._lineage.clear()

    async def _commit_progress(self) -> None:
        if partitions := self._uncommitted:
            self._uncommitted, self._committed_at = set(), time.monotonic()
            await self._commit(partitions)

    async def _commit(self, partitions: Collection[TopicPartition]) -> bool:
        return await self._member.commit({part: (self.positions[part], self._lineage[part]) for part in partitions})
