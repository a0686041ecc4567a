"""From the journal to forecasts, with one Engine per partition. All of its durability is decided here.

Per batch: apply, and publish. A few times a second: report, which is to send dead letters and evidence and then
commit. Now and again, after a report: snapshot, in the background.

- The state is always the latest snapshot plus the journal after it. The commit says only which batches have been
  reported (counted, dead-lettered and told to the Learner), so recovery replays those in silence.
- A commit also comes before the evidence, and promises how far it will reach. Whoever repeats it after a crash cuts it
  at the same place, so the Learner can tell that it is a repeat.
- Replay marks its entities as owed a forecast, as does a snapshot, so a crash at any point loses none.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import compress

from aiokafka import ConsumerRecord, TopicPartition

from offbeat import snapshot
from offbeat.durations import SECOND
from offbeat.engine import Applied, Engine
from offbeat.forecasts import Forecasts
from offbeat.journal import JournalBatch, partitions_of
from offbeat.service import alerts
from offbeat.service.context import Compute, Context, Result, log, wall_clock
from offbeat.service.doorway import origin
from offbeat.service.owners import Owner, signatures
from offbeat.service.releases import Served
from offbeat.service.snapshots import Snapshots
from offbeat.web.backend import Status, Unavailable
from offbeat_connectors.formats import json as json_format
from offbeat_connectors.group import Member, Polled
from offbeat_connectors.log import MAX_RECORD_BYTES, Outgoing

POLL_SECONDS = 0.25
# Forecasting gives way to reading after this long, so that under load forecasts merge and readings keep flowing.
FORECAST_SECONDS = 0.25
REPORT_SECONDS, REPORT_BATCHES = 0.5, 32  # whichever comes first
# Recovery repeats the work since the last snapshot. One is taken early to keep that under this many seconds per worker,
# but not before a second's work has been done for this many of its bytes.
REPLAY_SECONDS = 3.0
SAVED_BYTES_PER_SECOND = 30e6
Issued = tuple[list[Forecasts], list[Outgoing]]


@dataclass
class Owned:
    engine: Engine
    caught_up_at: int  # nothing is published until the engine has applied this offset
    snapshots: Snapshots
    committed: int = 0  # the first journal offset whose effects have not been reported
    promised: int = -1  # the offset at which the evidence that follows must end
    unsent: list[Outgoing] = field(default_factory=list)  # for the next report
    unsaved: float = 0.0  # seconds of work since the last snapshot

    @property
    def restored(self) -> bool:
        return self.engine.offset >= self.caught_up_at

    @property
    def unreported(self) -> int:
        """Batches that a report could cover now."""
        return max(self.engine.offset + 1 - self.committed, 0) if self.engine.offset >= self.promised else 0


class EngineLoop:
    def __init__(self, context: Context, member: Member, served: Served, owner: Owner) -> None:
        self._context, self._member, self._served, self._owner = context, member, served, owner
        self.owned: dict[TopicPartition, Owned] = {}
        self._parked: dict[TopicPartition, Owned] = {}  # during a rebalance, which gives most partitions back
        self._awaited = 0  # partitions assigned and not yet loaded
        self._patience, self._reported_at = POLL_SECONDS, 0.0
        self._packer = Compute("snapshots")
        self._saving: asyncio.Task[None] | None = None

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
            if mark := marks.get(partition):
                owned.committed, signer = min(mark.offset, owned.caught_up_at + 1), Owner.of(mark.metadata)
                owned.promised = min(signer.promised, owned.caught_up_at) if signer else -1
            self.owned[partition], self._awaited = owned, self._awaited - 1

        turns = asyncio.Semaphore(2)  # one snapshot is fetched while another is loaded
        async with asyncio.TaskGroup() as tasks:
            for partition in sorted(partitions):
                tasks.create_task(take_on(partition))
        if not await self._commit(partitions):
            # It has lost its place in the group, and another rebalance is coming.
            self._parked = {partition: self.owned.pop(partition) for partition in partitions}
            return {}
        log.info("took on journal partitions %s", sorted(partition.partition for partition in partitions))
        return {partition: self.owned[partition].engine.offset + 1 for partition in partitions}

    async def _resume(self, partition: TopicPartition, parked: Owned | None) -> Owned | None:
        consumer = self._member.consumer
        # A report that failed half way has left its Engine ahead of the commit, with nothing to send again.
        if parked is None or parked.engine.offset >= parked.committed or not await parked.snapshots.untouched(consumer):
            return None
        parked.caught_up_at = (await consumer.end_offsets([partition]))[partition] - 1
        return parked

    async def _restore(self, partition: TopicPartition) -> Owned:
        context, forecaster = self._context, self._served.forecaster
        snapshots = Snapshots(context, self._packer, partition, context.kafka.own("snapshots"))
        restored = await snapshots.restore(self._member.consumer, any_will_do=True)
        engine = Engine(context.settings, forecaster)
        if restored.data:
            engine = await context.compute(snapshot.load, restored.data, context.settings, forecaster)
        engine.offset = restored.resume_at - 1
        if engine.alarms.rules:  # which may have opened and ended since the snapshot
            published = await alerts.latest(context)
            homes = partitions_of([episode.entity or "" for episode in published], context.partitions)
            engine.alarms.recall(compress(published, homes == partition.partition))
        return Owned(engine, restored.end - 1, snapshots)

    async def handle(self, polled: Polled) -> None:
        await self._publish(await self._context.compute(self._step, polled), throttle=True)
        if self._saving and self._saving.done():
            await self._finish_saving()
        backlog = max((owned.unreported for owned in self.owned.values()), default=0)
        if backlog >= REPORT_BATCHES or time.monotonic() - self._reported_at >= REPORT_SECONDS:
            due = [] if self._saving else [partition for partition in self.owned if self._snapshot_due(partition)]
            due = sorted(due, key=lambda partition: -self.owned[partition].snapshots.age())[:1]
            if await self._report(due) and due:
                self._saving = await self._start_saving(due[0])

    async def release(self, *, stopping: bool) -> None:
        try:
            if stopping:
                await self._publish(await self._context.compute(self._forecast, False), throttle=False)
            await self._finish_saving()
            changed = [partition for partition, owned in self.owned.items() if _can_save(owned)]
            if await self._report(changed):
                await asyncio.gather(*[await self._start_saving(partition) for partition in changed])
        finally:
            self._parked, self.owned = self.owned, {}

    def close(self) -> None:
        if self._saving:
            self._saving.cancel()
        self._parked, self.owned = {}, {}
        self._context.metrics.show_engines([], self._served.forecaster.name, wall_clock())

    async def visit(self, entity: str, work: Callable[[Engine, int], Result]) -> Result:
        """Asks who the owner is each time, since a worker that has stalled does not know what it has lost."""
        context = self._context
        partition = TopicPartition(context.kafka.own("journal"), int(partitions_of([entity], context.partitions)[0]))
        self._owner.insist_on((await signatures(context, [partition])).get(partition, ""))
        owned = self.owned.get(partition)
        if owned is None or not owned.restored:
            raise Unavailable("that entity's partition is moving")
        return await context.compute(work, owned.engine, wall_clock())

    async def visit_all(self, work: Callable[[list[Engine], int], Result]) -> Result:
        engines = [owned.engine for owned in self.owned.values() if owned.restored]
        return await self._context.compute(work, engines, wall_clock())

    def _step(self, polled: Polled) -> Issued:
        for owned in self.owned.values():
            owned.engine.forecaster = self._served.forecaster
        for partition, records in polled.items():
            self._apply(partition, records)
        # The rest of a replay comes first, so that the worker is ready sooner.
        replaying = polled and not all(owned.restored for owned in self.owned.values())
        return ([], []) if replaying else self._forecast(throttle=True)

    def _apply(self, partition: TopicPartition, records: list[ConsumerRecord]) -> None:
        owned, began = self.owned[partition], time.thread_time()
        batches = [JournalBatch.decode(record.value, record.offset) for record in records]
        reported = sum(record.offset < owned.committed for record in records)
        promised = max(sum(record.offset <= owned.promised for record in records), reported)
        if reported:
            owned.engine.apply(batches[:reported])
        for part in filter(None, (batches[reported:promised], batches[promised:])):
            self._queue(partition, owned.engine.apply(part, testify=part[-1].offset == owned.promised))
        owned.unsaved += time.thread_time() - began

    def _queue(self, partition: TopicPartition, applied: Applied) -> None:
        context, unsent = self._context, self.owned[partition].unsent
        context.metrics.count_applied(applied, wall_clock())
        if applied.resets:
            log.warning("%d entities were reset: their readings had become consistently older", applied.resets)
        if applied.evidence:
            records = applied.evidence.encode(partition.partition, MAX_RECORD_BYTES)
            unsent += [Outgoing(context.kafka.own("evidence"), data, partition=0) for data in records]
        if len(applied.rejected):
            origins = applied.rejected.select("reason", "source", "record").iter_rows()
            unsent += [
                context.dead_letter(data, reason, *origin(source, record))
                for data, (reason, source, record) in zip(json_format.encode(applied.rejected), origins, strict=True)
            ]

    def _forecast(self, throttle: bool) -> Issued:
        """One pass of each Engine. Also notes how long it is until the next is due."""
        topic, now = self._context.kafka.output, wall_clock()
        engines = [owned.engine for owned in self.owned.values() if owned.restored]
        batches = [forecasts for engine in engines if (forecasts := engine.forecast(wall_clock(), throttle=throttle))]
        records = [Outgoing(topic, value, key) for batch in batches for key, value in batch.encode(MAX_RECORD_BYTES)]
        records += [record for engine in engines for record in self._alerts(engine)]
        waits = [(due - now) / SECOND for engine in engines if (due := engine.next_due(now)) is not None]
        self._patience = max(min([*waits, POLL_SECONDS]), 0)
        return batches, records

    def _alerts(self, engine: Engine) -> list[Outgoing]:
        news, engine.alarms.news = engine.alarms.news, []
        self._context.metrics.count_news(news, wall_clock())
        return alerts.outgoing(self._context, news)

    async def _publish(self, issued: Issued, *, throttle: bool) -> None:
        context, started = self._context, time.monotonic()
        while issued[1]:
            await context.cluster.send(issued[1])
            for forecasts in issued[0]:
                context.metrics.count_published(forecasts, wall_clock())
            if throttle and (self._patience or time.monotonic() - started > FORECAST_SECONDS):
                return
            issued = await context.compute(self._forecast, throttle)

    async def _report(self, to_save: Collection[TopicPartition]) -> bool:
        """True if a commit has just shown that this worker still owns the partitions `to_save`."""
        context, self._reported_at = self._context, time.monotonic()
        ready = {part: owned for part, owned in self.owned.items() if owned.unreported or part in to_save}
        await context.compute(self._gather, ready)
        if outgoing := [record for owned in ready.values() for record in owned.unsent]:
            if not await self._commit(ready, promising=True):
                return False
            await context.cluster.send(outgoing)
        before = {partition: owned.committed for partition, owned in ready.items()}
        for owned in ready.values():
            owned.unsent, owned.committed = [], owned.engine.offset + 1
        if ready and not await self._commit(ready):
            for partition, owned in ready.items():
                owned.committed = before[partition]
            return False
        return True

    def _gather(self, ready: Collection[TopicPartition]) -> None:
        for partition in ready:
            owned = self.owned[partition]
            self._queue(partition, owned.engine.apply([]))
            owned.unsent += self._alerts(owned.engine)
        engines = [owned.engine for owned in self.owned.values()]
        self._context.metrics.show_engines(engines, self._served.forecaster.name, wall_clock())

    async def _commit(self, partitions: Collection[TopicPartition], *, promising: bool = False) -> bool:
        marks: dict[TopicPartition, int | tuple[int, str]] = {}
        for partition in partitions:
            owned = self.owned[partition]
            owned.promised = owned.engine.offset if promising else owned.promised
            marks[partition] = owned.committed, self._owner.signature(owned.promised)
        return await self._member.commit(marks)

    def _snapshot_due(self, partition: TopicPartition) -> bool:
        owned = self.owned[partition]
        costly = owned.unsaved >= max(REPLAY_SECONDS / len(self.owned), owned.snapshots.size / SAVED_BYTES_PER_SECOND)
        return _can_save(owned) and (costly or owned.snapshots.age() >= self._context.kafka.snapshot_interval / SECOND)

    async def _start_saving(self, partition: TopicPartition) -> asyncio.Task[None]:
        owned = self.owned[partition]
        frozen, owned.unsaved = await self._context.compute(snapshot.freeze, owned.engine), 0
        return asyncio.create_task(owned.snapshots.save(frozen, owned.engine.offset))

    async def _finish_saving(self) -> None:
        if self._saving:
            await self._saving
            self._saving = None


def _can_save(owned: Owned) -> bool:
    return owned.restored and owned.engine.offset > owned.snapshots.offset
