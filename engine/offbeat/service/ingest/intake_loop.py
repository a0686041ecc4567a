"""From the input topics to the journal.

Input offsets are committed a few times a second, once their journal records and dead letters are acknowledged. A crash
between the two repeats those batches; Engines drop the repeated rows by their source and offset.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from offbeat.service.context import Context, log, wall_clock
from offbeat.service.ingest.batch_sizer import BatchSizer
from offbeat.service.ingest.journal_writer import Delivery, JournalWriter
from offbeat.service.ingest.sources import Sources
from offbeat.windows.ticks import tick_period
from offbeat_connectors.formats.rows import Payload
from offbeat_connectors.log.group import Member
from offbeat_connectors.log.interface import Partition, Polled, Record

if TYPE_CHECKING:
    from offbeat_connectors.registry.client import Registry

COMMIT_SECONDS, ANSWER_SECONDS = 0.5, 3.0


class IntakeLoop:
    def __init__(
        self, context: Context, member: Member, journal_writer: JournalWriter, registry: "Registry | None" = None
    ) -> None:
        self._registry, self._awaited = registry, dict[Partition, str]()  # the schema that each waits for
        self._context, self._member, self._journal_writer = context, member, journal_writer
        self._sources = Sources(context.settings)
        # A token kept in the group's offset commits. If the topic is recreated or an operator resets the offsets, it
        # is lost with them, so records that reuse old offsets get a new source and are not taken for repeats.
        self._lineage: dict[Partition, str] = {}
        self.positions: dict[Partition, int] = {}
        self._uncommitted: set[Partition] = set()
        self._committed_at = 0.0
        self._sizer = BatchSizer(context.settings.batch)
        self._tick = wall_clock() // tick_period(context.settings)

    def leading(self) -> bool | None:
        """Whether this worker reads the input's first partition, as just one does. None during a rebalance."""
        member = self._member
        return Partition(self._context.kafka.input, 0) in member.active | member.deferred if member.joined else None

    @property
    def partitions(self) -> set[Partition]:
        return self.positions.keys() | self._member.deferred

    def patience(self) -> float:
        return 0.05 if self._member.consumer.paused() - self._member.deferred else 0.25

    async def adopt(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        context, consumer = self._context, self._member.consumer
        self._member.deferred |= await context.cluster.leaderless(partitions) if partitions else set()
        if not (partitions := set(partitions) - self._member.deferred):
            return {}
        await self._commit_progress()
        marks = await context.cluster.committed(context.kafka.group, list(partitions))
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                earliest, latest = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
        except TimeoutError:  # a leader has gone, and the cluster has yet to notice
            self._member.deferred |= partitions
            return {}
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
        context, consumer = self._context, self._member.consumer
        unwraps = self._await_schemas(self._registry, polled) if self._registry else {}
        # These also pass a transaction's markers and aborted records, which no poll shows.
        reached = {part: await consumer.position(part) for part in self._member.active & consumer.assignment()}
        reached |= {part: max(records[-1].offset + 1, reached.get(part, 0)) for part, records in polled.items()}
        if polled:
            deliveries = [
                Delivery(f"{part.topic}/{part.partition}/{self._lineage[part]}", *run, unwrap=unwraps.get(part))
                for part in sorted(polled)
                for run in self._sources.runs(part.topic, polled[part])
            ]
            written = await self._journal_writer.admit(deliveries, self._member.fetched_at)
            self._sizer.note_batch(sum(map(len, polled.values())), written.seconds)
        self._uncommitted |= {partition for partition, offset in reached.items() if offset != self.positions[partition]}
        self.positions |= reached
        self._sizer.note_clocks(time.monotonic(), time.process_time())
        self._member.size, self._member.deadline = self._sizer.size, self._sizer.deadline
        if time.monotonic() - self._committed_at >= COMMIT_SECONDS:
            await self._commit_progress()
        if not (self._member.active or self._member.deferred):
            return
        now = wall_clock()
        if self._tick != (tick := now // tick_period(context.settings)):
            self._tick = tick
            await self._journal_writer.mark_time(now)
        self._member.hold(await self._journal_writer.backlogged())

    def _await_schemas(self, registry: "Registry", polled: Polled) -> dict[Partition, Callable[[Record], Payload]]:
        """Cuts each partition's records short at the first whose schema is not here yet. Only that partition waits."""
        member, unwraps = self._member, {}
        member.waiting = {part for part in member.waiting & member.active if not registry.knows(self._awaited[part])}
        for part, records in list(polled.items()):
            count, awaited, unwraps[part] = registry.ready(records)
            if awaited:
                self._awaited[part] = awaited
                member.put_back(part, records[count].offset)
                del records[count:]
            if not records:
                del polled[part]
        self._context.metrics.registry_down.set(bool(member.waiting and registry.problem))
        return unwraps

    async def release(self, *, stopping: bool) -> None:
        await self._commit_progress()
        self.positions.clear()
        self._lineage.clear()

    async def _commit_progress(self) -> None:
        if partitions := self._uncommitted:
            self._uncommitted, self._committed_at = set(), time.monotonic()
            await self._commit(partitions)

    async def _commit(self, partitions: Collection[Partition]) -> bool:
        return await self._member.consumer.commit(
            {part: (self.positions[part], self._lineage[part]) for part in partitions}
        )
