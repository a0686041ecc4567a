"""From the journal to forecasts, with one Engine per partition. All of its durability is decided here.

Per batch: apply; send dead letters and evidence, and wait for them; commit; publish; then, now and again, snapshot.

- The state is always the latest snapshot plus the journal after it. The commit says only which batches have been
  reported (counted, dead-lettered and told to the Learner), so recovery replays those in silence.
- Replay marks its entities as owed a forecast, as does a snapshot, so a crash at any point loses none.
"""

import asyncio
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from aiokafka import ConsumerRecord, TopicPartition, errors

from offbeat import snapshot
from offbeat.api import Status, Unavailable
from offbeat.durations import SECOND
from offbeat.engine import Engine
from offbeat.forecasts import Forecasts
from offbeat.journal import JournalBatch, partition_of
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.intake_loop import parse_source
from offbeat.service.owners import Owner
from offbeat.service.releases import Served
from offbeat.service.snapshots import Snapshots
from offbeat_connectors import json_format
from offbeat_connectors.group import Member, Polled
from offbeat_connectors.kafka import MAX_RECORD_BYTES, Outgoing

POLL_SECONDS = 0.25
# Forecasting gives way to reading after this long, so that under load forecasts merge and readings keep flowing.
FORECAST_SECONDS = 0.25
# Recovery repeats the work since the last snapshot. One is taken early to keep that under this many seconds per worker,
# but only after this many times as much work as saving takes, or under backlog, more.
REPLAY_SECONDS = 3.0
WORK_PER_SAVE = 1
WORK_PER_SAVE_BEHIND = 3
LOOKUP_SECONDS = 5.0


@dataclass
class Owned:
    engine: Engine
    committed: int  # the first journal offset whose effects have not been reported
    caught_up_at: int  # nothing is published until the engine has applied this offset
    snapshots: Snapshots
    unsaved: float = 0.0  # seconds of work since the last snapshot

    @property
    def restored(self) -> bool:
        return self.engine.offset >= self.caught_up_at


class EngineLoop:
    def __init__(self, context: Context, member: Member, served: Served, owner: Owner) -> None:
        self._context, self._member, self._served, self._owner = context, member, served, owner
        self.owned: dict[TopicPartition, Owned] = {}
        self._parked: dict[TopicPartition, Owned] = {}  # during a rebalance, which gives most partitions back
        self._awaited = 0  # partitions assigned and not yet loaded
        self._patience = POLL_SECONDS

    def progress(self) -> Status:
        behind = [owned.caught_up_at - owned.engine.offset for owned in self.owned.values() if not owned.restored]
        if left := self._awaited + len(behind):
            return Status(status="restoring", partitions_left=left, batches_left=sum(behind))
        return Status(status="ready" if self._member.joined else "joining")

    def patience(self) -> float:
        return self._patience

    async def adopt(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, int]:
        context, self._awaited = self._context, len(partitions)
        parked, self._parked = {part: owned for part, owned in self._parked.items() if part in partitions}, {}
        if not partitions:
            return {}
        marks = await context.cluster.committed(context.kafka.own("engine"), list(partitions))

        async def take_on(partition: TopicPartition) -> None:
            self.owned.pop(partition, None)
            async with turns:
                owned = await self._resume(partition, parked.pop(partition, None)) or await self._restore(partition)
            owned.committed = min(marks[partition].offset, owned.caught_up_at + 1) if partition in marks else 0
            self.owned[partition], self._awaited = owned, self._awaited - 1

        turns = asyncio.Semaphore(2)  # one snapshot is fetched while another is loaded
        async with asyncio.TaskGroup() as tasks:
            for partition in sorted(partitions):
                tasks.create_task(take_on(partition))
        if not await self._commit({partition: self.owned[partition].committed for partition in partitions}):
            # It has lost its place in the group, and another rebalance is coming.
            self._parked = {partition: self.owned.pop(partition) for partition in partitions}
            return {}
        log.info("took on journal partitions %s", sorted(partition.partition for partition in partitions))
        return {partition: self.owned[partition].engine.offset + 1 for partition in partitions}

    async def _resume(self, partition: TopicPartition, parked: Owned | None) -> Owned | None:
        consumer = self._member.consumer
        if parked is None or not await parked.snapshots.untouched(consumer):
            return None
        parked.caught_up_at = (await consumer.end_offsets([partition]))[partition] - 1
        return parked

    async def _restore(self, partition: TopicPartition) -> Owned:
        context, forecaster = self._context, self._served.forecaster
        snapshots = Snapshots(context, context.compute, partition, context.kafka.own("snapshots"))
        restored = await snapshots.restore(self._member.consumer, any_will_do=True)
        engine = Engine(context.settings, forecaster)
        if restored.data:
            engine = await context.compute(snapshot.load, restored.data, context.settings, forecaster)
        engine.offset = restored.resume_at - 1
        return Owned(engine, 0, restored.end - 1, snapshots)

    async def handle(self, polled: Polled) -> None:
        context = self._context
        await context.compute(self._serve_latest)
        for partition, records in polled.items():
            await context.cluster.send(await context.compute(self._apply, partition, records))
            await self._checkpoint([])
        if not all(owned.restored for owned in self.owned.values()) and polled:
            return  # the rest of the replay comes first, so that the worker is ready sooner
        await self._publish(throttle=True)
        self._patience = await context.compute(self._survey)
        await self._checkpoint([partition for partition in self.owned if self._snapshot_due(partition)])

    async def release(self, *, stopping: bool) -> None:
        try:
            if stopping:
                await self._publish(throttle=False)
            await self._checkpoint(list(self.owned))
        finally:
            self._parked, self.owned = self.owned, {}

    def close(self) -> None:
        self._parked, self.owned = {}, {}
        self._context.metrics.show_engines([], self._served.forecaster.name, wall_clock())

    async def peek(self, entity: str, horizons: Sequence[int]) -> Forecasts | None:
        """Asks Kafka who the owner is each time, since a worker that has stalled does not know what it has lost."""
        context = self._context
        partition = TopicPartition(context.kafka.own("journal"), partition_of(entity, context.partitions))
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                marks = await context.cluster.committed(context.kafka.own("engine"), [partition])
        except (TimeoutError, errors.KafkaError):
            raise Unavailable("Kafka is not answering") from None
        self._owner.insist_on(marks[partition].metadata if marks else "")
        owned = self.owned.get(partition)
        if owned is None or not owned.restored:
            raise Unavailable("that entity's partition is moving")
        return await context.compute(owned.engine.peek, entity, horizons, wall_clock())

    def _snapshot_due(self, partition: TopicPartition) -> bool:
        owned, consumer = self.owned[partition], self._member.consumer
        behind = partition in self._member.active and (consumer.highwater(partition) or 0) > owned.engine.offset + 1
        affordable = (WORK_PER_SAVE_BEHIND if behind else WORK_PER_SAVE) * owned.snapshots.cost
        costly = owned.unsaved >= max(REPLAY_SECONDS / len(self.owned), affordable)
        return costly or owned.snapshots.age() >= self._context.kafka.snapshot_interval / SECOND

    async def _commit(self, offsets: dict[TopicPartition, int]) -> bool:
        return await self._member.commit({part: (offset, self._owner.signature()) for part, offset in offsets.items()})

    def _serve_latest(self) -> None:
        for owned in self.owned.values():
            owned.engine.forecaster = self._served.forecaster

    def _apply(self, partition: TopicPartition, records: list[ConsumerRecord]) -> list[Outgoing]:
        """Returns the evidence and dead letters."""
        owned, topic = self.owned[partition], self._context.kafka.own("evidence")
        batches = [JournalBatch.decode(record.value, record.offset) for record in records]
        reported = sum(record.offset < owned.committed for record in records)
        began = time.monotonic()
        owned.engine.apply(batches[:reported])
        applied = owned.engine.apply(batches[reported:])
        owned.unsaved += time.monotonic() - began
        self._context.metrics.count_applied(applied, wall_clock())
        if applied.resets:
            log.warning("%d entities were reset: their readings had become consistently older", applied.resets)
        evidence = applied.evidence.encode(partition.partition, MAX_RECORD_BYTES) if applied.evidence else []
        outgoing = [Outgoing(topic, data, partition=0) for data in evidence]
        if applied.rejected.is_empty():
            return outgoing
        origins = applied.rejected.select("reason", "source", "record").iter_rows()
        return outgoing + [
            self._context.dead_letter(data, reason, *parse_source(source), offset)
            for data, (reason, source, offset) in zip(json_format.encode(applied.rejected), origins, strict=True)
        ]

    async def _publish(self, *, throttle: bool) -> None:
        context, started = self._context, time.monotonic()
        while batches := await context.compute(self._forecast, throttle):
            await context.cluster.send(record for _, records in batches for record in records)
            for forecasts, _ in batches:
                context.metrics.count_published(forecasts, wall_clock())
            if throttle and time.monotonic() - started > FORECAST_SECONDS:
                return

    def _forecast(self, throttle: bool) -> list[tuple[Forecasts, list[Outgoing]]]:
        topic = self._context.kafka.output
        return [
            (forecasts, [Outgoing(topic, value, key) for key, value in forecasts.encode(MAX_RECORD_BYTES)])
            for owned in self.owned.values()
            if owned.restored and (forecasts := owned.engine.forecast(wall_clock(), throttle=throttle))
        ]

    def _survey(self) -> float:
        """Updates the gauges, and returns the seconds until a forecast is next due."""
        now, owners = wall_clock(), list(self.owned.values())
        self._context.metrics.show_engines([owned.engine for owned in owners], self._served.forecaster.name, now)
        waits = [due - now for owned in owners if owned.restored and (due := owned.engine.next_due(now)) is not None]
        return min(max(min(waits, default=SECOND) / SECOND, 0), POLL_SECONDS)

    async def _checkpoint(self, to_save: list[TopicPartition]) -> None:
        to_save = [
            partition
            for partition in to_save
            if (owned := self.owned[partition]).restored and owned.engine.offset > owned.snapshots.offset
        ]
        offsets = {
            partition: owned.engine.offset + 1
            for partition, owned in self.owned.items()
            if owned.engine.offset >= owned.committed or partition in to_save
        }
        if not offsets or not await self._commit(offsets):
            return
        for partition, offset in offsets.items():
            self.owned[partition].committed = offset
        for partition in to_save:
            owned = self.owned[partition]
            await owned.snapshots.save(partial(snapshot.dump, owned.engine), owned.engine.offset)
            log.debug("saved journal partition %d in %.1f s", partition.partition, owned.snapshots.cost)
            owned.unsaved = 0
