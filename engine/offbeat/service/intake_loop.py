"""From the input topic to the journal.

Input offsets are committed a few times a second, once their journal records and dead letters are acknowledged. A crash
between the two repeats those batches; Engines drop the repeated rows by their source and offset.
"""

import secrets
import time
from collections.abc import Collection

import polars as pl
from aiokafka import TopicPartition

from offbeat.intake import Checked, Intake, count_reasons
from offbeat.journal import ENTRIES, JournalBatch
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.host_clock import HostClock
from offbeat.service.pace import Pace
from offbeat.ticks import tick_period
from offbeat_connectors.group import Member, Polled
from offbeat_connectors.kafka import MAX_RECORD_BYTES, Outgoing
from offbeat_connectors.readings import ADVICE

# Intake pauses while any journal partition has this many records that no Engine has committed.
MAX_BACKLOG = 128
COMMIT_SECONDS = 0.5


def parse_source(source: str) -> tuple[str, int]:
    topic, partition, _ = source.split("/")
    return topic, int(partition)


class IntakeLoop:
    def __init__(self, context: Context, member: Member) -> None:
        self._context = context
        self._member = member
        self._intake = Intake(context.settings, context.partitions)
        self._host_clock = HostClock()
        self._advised: set[str] = set()
        # A token kept in the group's offset commits. If the topic is recreated or an operator resets the offsets, it
        # is lost with them, so records that reuse old offsets get a new source and are not taken for repeats.
        self._lineage: dict[TopicPartition, str] = {}
        self.positions: dict[TopicPartition, int] = {}
        self._uncommitted: set[TopicPartition] = set()
        self._committed_at = 0.0
        self._pace = Pace(context.settings.batch)
        self._written: dict[TopicPartition, int] = {}
        self._digested: dict[TopicPartition, int] = {}
        self._tick = wall_clock() // tick_period(context.settings)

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
            await self._append(await context.compute(self._prepare, polled, self._member.fetched_at))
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
            (record,) = JournalBatch(now, ENTRIES.to_frame()).encode(MAX_RECORD_BYTES)
            await self._append(
                [Outgoing(context.kafka.own("journal"), record, None, n) for n in range(context.partitions)]
            )
        await self._hold_back()

    async def release(self, *, stopping: bool) -> None:
        await self._commit_progress()
        self.positions.clear()
        self._lineage.clear()

    def _prepare(self, polled: Polled, arrival: int) -> list[Outgoing]:
        context, began = self._context, time.thread_time()
        records = [record for records in polled.values() for record in records]
        sources = pl.Series([f"{part.topic}/{part.partition}/{self._lineage[part]}" for part in polled])
        decoded = self._intake.decode([record.value for record in records]).with_columns(
            source=sources.gather([place for place, part in enumerate(polled.values()) for _ in part]),
            record=pl.Series([record.offset for record in records], dtype=pl.Int64),
        )
        checked = self._check(decoded.with_row_index("place"))
        outgoing = [
            Outgoing(context.kafka.own("journal"), data, partition=owner)
            for owner, batch in self._intake.route(checked.readings, arrival).items()
            for data in batch.encode(MAX_RECORD_BYTES)
        ]
        for place, reason in checked.rejected.select("place", "reason").iter_rows():
            bad = records[place]
            outgoing.append(context.dead_letter(bad.value, reason, bad.topic, bad.partition, bad.offset))
        self._pace.note_batch(len(records), time.thread_time() - began)
        return outgoing

    def _check(self, decoded: pl.DataFrame) -> Checked:
        metrics, known = self._context.metrics, self._host_clock.fault
        checked = self._intake.check(decoded, self._host_clock.trusted(wall_clock()))
        self._host_clock.compare(checked)
        if (fault := self._host_clock.fault) and fault != known:
            log.error(fault)
        metrics.host_clock.set(fault is not None)
        metrics.count_checked(checked)
        for reason in count_reasons(checked.rejected).keys() & ADVICE.keys() - self._advised:
            self._advised.add(reason)
            log.warning(
                "a record %s. It was dead-lettered as %s, as others will be without notice", ADVICE[reason], reason
            )
        log.debug("of %d records, %d were good and %d bad", len(decoded), len(checked.readings), len(checked.rejected))
        return checked

    async def _append(self, outgoing: list[Outgoing]) -> None:
        for record, offset in zip(outgoing, await self._context.cluster.send(outgoing), strict=True):
            if record.partition is not None:
                self._written[TopicPartition(record.topic, record.partition)] = offset

    async def _commit_progress(self) -> None:
        if partitions := self._uncommitted:
            self._uncommitted, self._committed_at = set(), time.monotonic()
            await self._commit(partitions)

    async def _commit(self, partitions: Collection[TopicPartition]) -> bool:
        return await self._member.commit({part: (self.positions[part], self._lineage[part]) for part in partitions})

    async def _hold_back(self) -> None:
        """Back-pressure: a backlog waits in the input topic, so the journal stays small."""

        def backlogged() -> bool:
            return any(offset - self._digested.get(part, 0) >= MAX_BACKLOG for part, offset in self._written.items())

        if backlogged():
            marks = await self._context.cluster.committed(self._context.kafka.own("engine"), list(self._written))
            self._digested = {partition: mark.offset for partition, mark in marks.items()}
        consumer = self._member.consumer
        (consumer.pause if backlogged() else consumer.resume)(*self._member.active)
