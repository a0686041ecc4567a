"""From the journal to forecasts, with one Engine per partition.

Catching up marks its entities as owed a forecast, as does a snapshot, so a crash at any point loses none.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection

import msgspec

from offbeat import snapshot
from offbeat.alerts.upgrade import upgraded_alerts
from offbeat.base.archive import unpack
from offbeat.base.arrays import NEVER
from offbeat.base.durations import SECOND
from offbeat.base.episodes import Episode
from offbeat.engine.engine import Engine
from offbeat.engine.issuing import issue
from offbeat.forecasting.forecasts import Forecasts
from offbeat.forecasting.renditions import fhir_bundles
from offbeat.intake.journal import ENTRIES, JournalBatch, partitions_of
from offbeat.service import alerts
from offbeat.service.context import Compute, Context, Result, log, wall_clock
from offbeat.service.ingest.journal_writer import JournalWriter
from offbeat.service.ingest.posts import Posts
from offbeat.service.learning.active_model import ActiveModel
from offbeat.service.serving.checkpoints import Checkpointer, PartitionState
from offbeat.service.serving.owners import Owner, signatures
from offbeat.service.signing import signature
from offbeat.service.snapshots import Snapshots
from offbeat.web.backend import Status, Unavailable
from offbeat_connectors.log.group import Member
from offbeat_connectors.log.interface import MAX_RECORD_BYTES, Mark, Outgoing, Partition, Polled, Record

POLL_SECONDS = 0.25
# Forecasting gives way to reading after this long, so that under load forecasts merge and readings keep flowing.
FORECAST_SECONDS = 0.25
FHIR_ENTRIES = 200  # in a bundle, so that it fits in a record
NEWS_SECONDS = 0.005  # between tries to report alerts, while the last report is still on its way
Issued = tuple[Forecasts | None, list[Outgoing]]


class EngineLoop:
    def __init__(
        self, context: Context, member: Member, active: ActiveModel, owner: Owner, posts: Posts, writer: JournalWriter
    ) -> None:
        self._posts = posts
        self._writer = writer
        self._marked_at = NEVER
        self._context, self._member, self._active, self._owner = context, member, active, owner
        self.owned: dict[Partition, PartitionState] = {}
        self._parked: dict[Partition, PartitionState] = {}  # during a rebalance, which gives most partitions back
        self._awaited = 0  # partitions assigned and not yet loaded
        self._patience, self._checkpointer = POLL_SECONDS, Checkpointer(context, member, owner, writer)
        self._packer = Compute("snapshots")

    def progress(self) -> Status:
        behind = [owned.caught_up_at - owned.engine.offset for owned in self.owned.values() if not owned.restored]
        if left := self._awaited + len(behind):
            return Status(status="restoring", partitions_left=left, batches_left=sum(behind))
        return Status(status="ready" if self._member.joined else "joining")

    def patience(self) -> float:
        return self._patience

    async def adopt(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        context, self._awaited = self._context, len(partitions)
        parked, self._parked = {part: owned for part, owned in self._parked.items() if part in partitions}, {}
        if not partitions:
            return {}
        await self._checkpointer.flush({})
        marks = await context.cluster.committed(context.kafka.own("engine"), list(partitions))

        # An Engine that was put aside knows nothing of the alerts that another owner has published since.
        signers = {partition: Owner.of(mark.metadata) for partition, mark in marks.items()}
        mine = {partition for partition, signer in signers.items() if signer and signer.process == self._owner.process}
        parked = {partition: owned for partition, owned in parked.items() if partition in mine}

        async def take_on(partition: Partition) -> None:
            self.owned.pop(partition, None)
            async with turns:
                owned = await self._resume(partition, parked.pop(partition, None))
                owned = owned or await self._restore(partition, marks.get(partition, Mark(0)).offset)
            if mark := marks.get(partition):
                owned.committed, signer = min(mark.offset, owned.caught_up_at + 1), Owner.of(mark.metadata)
                owned.promised = min(signer.promised, owned.caught_up_at) if signer else -1
            self.owned[partition], self._awaited = owned, self._awaited - 1

        turns = asyncio.Semaphore(2)  # one snapshot is fetched while another is loaded
        async with asyncio.TaskGroup() as tasks:
            for partition in sorted(partitions):
                tasks.create_task(take_on(partition))
        if not await self._checkpointer.commit({partition: self.owned[partition] for partition in partitions}):
            # It has lost its place in the group, and another rebalance is coming.
            self._parked = {partition: self.owned.pop(partition) for partition in partitions}
            return {}
        log.info("took on journal partitions %s", sorted(partition.partition for partition in partitions))
        return {partition: self.owned[partition].engine.offset + 1 for partition in partitions}

    async def _resume(self, partition: Partition, parked: PartitionState | None) -> PartitionState | None:
        consumer = self._member.consumer
        # A report that failed has left its Engine ahead of what was published.
        if parked is None or parked.engine.offset >= parked.committed or parked.unsent:
            return None
        if not await parked.snapshots.untouched(consumer):
            return None
        parked.caught_up_at = (await consumer.end_offsets([partition]))[partition] - 1
        return parked

    async def _restore(self, partition: Partition, committed: int) -> PartitionState:
        context, forecaster = self._context, self._active.forecaster
        snapshots = Snapshots(context, self._packer, partition, context.kafka.own("snapshots"))
        restored = await snapshots.restore(self._member.consumer, any_will_do=True)
        engine = Engine(context.settings, forecaster)
        if restored.data:
            engine = await context.compute(snapshot.load, restored.data, context.settings, forecaster)
        engine.offset = engine.alerts.offset = restored.resume_at - 1
        published, alerts_read = await alerts.of_partition(context, partition.partition)
        since = [one for one in published if one.offset is not None and engine.offset <= one.offset < restored.end]
        if not restored.data or unpack(restored.data, "snapshot")[0]["format"] < 5:
            earlier = (one for one in published if one.offset is None)
            offset = min(max(committed, restored.resume_at), restored.end) - 1
            since[:0] = upgraded_alerts(earlier, engine.alerts, engine.entities, offset)
        await context.compute(engine.alerts.adopt, since)
        engine.heard_until = int(engine.entities.table["arrived"].max(initial=NEVER))
        # Any of these that the Engine does not have once it has caught up was published by a worker that had stalled.
        still_open = (one for one in {one.id: one for one in published}.values() if one.end is None)
        return PartitionState(engine, restored.end - 1, snapshots, alerts_read, deque(still_open))

    async def handle(self, polled: Polled) -> None:
        issued = await self._context.compute(self._step, polled)
        self._posts.show_engines({partition: owned.engine for partition, owned in self.owned.items()})
        self._member.sole_writer = sum(owned.restored for owned in self.owned.values()) == self._context.partitions
        await self._publish(issued, throttle=True)
        if await self._checkpointer.take_turn(self.owned):
            model = self._active.forecaster.name
            await self.visit_all(lambda engines, now: self._context.metrics.show_engines(engines, model, now))
        await self._mark_time()

    async def _mark_time(self) -> None:
        """Writes the time to the journal where an alarm is due, and no batch has come since.

        Rules go by the time that the journal has reached. So a reading that is on its way is never taken for silence,
        however slow the Engine or the broker is.
        """
        now = wall_clock()
        if not self._context.settings.alerts or 0 <= now - self._marked_at < POLL_SECONDS * SECOND:
            return
        self._marked_at = now
        if waiting := await self._context.compute(self._awaiting_time, now):
            await self._writer.announce(JournalBatch(now, ENTRIES.to_frame()), waiting)

    def _awaiting_time(self, now: int) -> list[int]:
        engines = {partition.partition: owned.engine for partition, owned in self.owned.items() if owned.restored}
        alarms = {number: engine.next_alarm() for number, engine in engines.items()}
        return [number for number, due in alarms.items() if due and engines[number].heard_until < due <= now]

    async def release(self, *, stopping: bool) -> None:
        try:
            if stopping:
                await self._publish(await self._context.compute(self._forecast, False), throttle=False)
            await self._checkpointer.flush(self.owned)
        finally:
            self._parked, self.owned = self.owned, {}
            self._posts.show_engines({})

    def close(self) -> None:
        self._checkpointer.close()
        self._parked, self.owned = {}, {}
        self._context.metrics.show_engines([], self._active.forecaster.name, wall_clock())

    async def visit(self, entity: str, work: Callable[[Engine, int], Result]) -> Result:
        """Asks who the owner is each time, since a worker that has stalled does not know what it has lost."""
        context = self._context
        partition = Partition(context.kafka.own("journal"), int(partitions_of([entity], context.partitions)[0]))
        self._owner.insist_on((await signatures(context, [partition])).get(partition, ""))
        owned = self.owned.get(partition)
        if owned is None or not owned.restored:
            raise Unavailable("that entity's partition is moving")
        return await context.compute(work, owned.engine, wall_clock())

    async def visit_all(self, work: Callable[[list[Engine], int], Result]) -> Result:
        engines = [owned.engine for owned in self.owned.values() if owned.restored]
        return await self._context.compute(work, engines, wall_clock())

    def _step(self, polled: Polled) -> Issued:
        forecaster = self._active.forecaster
        for owned in self.owned.values():
            owned.engine.forecaster = forecaster
            if owned.engine.settings is not self._context.settings:
                owned.engine.use_rules(self._context.settings, wall_clock())
        for partition, records in polled.items():
            self._apply(partition, records)
        self._take_overheard()
        # The rest of a catch-up comes first, so that the worker is ready sooner.
        catching_up = polled and not all(owned.restored for owned in self.owned.values())
        return (None, []) if catching_up else self._forecast(throttle=True)

    def _apply(self, partition: Partition, records: list[Record]) -> None:
        owned, began = self.owned[partition], time.thread_time()
        batches = [JournalBatch.decode(record.value, record.offset) for record in records]
        for names in (batch.erase for batch in batches if batch.erase is not None):
            owned.awaited, owned.save_asked = True, owned.save_asked or not names
        reported = sum(record.offset < owned.committed for record in records)
        promised = max(sum(record.offset <= owned.promised for record in records), reported)
        if reported:
            owned.engine.apply(batches[:reported])
        for part in filter(None, (batches[reported:promised], batches[promised:])):
            applied = owned.engine.apply(part, collect=part[-1].offset == owned.promised)
            self._checkpointer.note(partition, owned, applied)
            self._posts.note(applied)
        owned.unsaved += time.thread_time() - began
        self._follow_time(owned.engine, batches)

    def _follow_time(self, engine: Engine, batches: list[JournalBatch]) -> None:
        """Tells an Engine what time its journal has reached.

        A gap in the journal may be an outage, so the readings that waited at their source are given time to come before
        anything is taken for silence. That goes by the journal alone, so restarts cannot keep putting a page off.
        """
        patience = self._context.kafka.session_timeout
        now = wall_clock()
        for batch in batches:
            if batch.acknowledgement:  # which a person's own computer may have dated
                continue
            arrival = min(batch.arrival, now)
            if engine.heard_until != NEVER and arrival - engine.heard_until > 2 * patience:
                engine.asleep_until = arrival + patience
            engine.heard_until = max(engine.heard_until, arrival)

    def overhear(self, episode: Episode, record: Record) -> None:
        """Is given each message on the alerts topic, to find any that a former owner has published too late."""
        if episode.rule and alerts.writer_of(record) not in ("", self._owner.process):
            home = int(partitions_of([episode.entity or ""], self._context.partitions)[0])
            owned = self.owned.get(Partition(self._context.kafka.own("journal"), home))
            if owned and record.partition == alerts.HOME and record.offset >= owned.alerts_read:
                owned.overheard.append(episode)

    def _take_overheard(self) -> None:
        for owned in self.owned.values():
            while owned.overheard and owned.restored:
                owned.engine.alerts.overhear(owned.overheard.popleft(), wall_clock())

    def _forecast(self, throttle: bool) -> Issued:
        """One pass. Also notes how long it is until the next is due."""
        topic, now = self._context.kafka.output, wall_clock()
        engines = [owned.engine for owned in self.owned.values() if owned.restored]
        forecasts = issue(engines, now, throttle=throttle)
        headers = signature(self._context.settings)
        encoded = forecasts.encode(MAX_RECORD_BYTES) if forecasts else []
        records = [Outgoing(topic, value, key, None, headers) for key, value in encoded]
        if fhir := self._context.kafka.fhir:
            records += [one._replace(topic=fhir, value=data) for one in records for data in self._as_fhir(one.value)]
        waits = [(due - now) / SECOND for engine in engines if (due := engine.next_due(now)) is not None]
        waits += [NEWS_SECONDS for engine in engines if engine.alerts.has_news]
        self._patience = max(min([*waits, POLL_SECONDS]), 0)
        return forecasts, records

    def _as_fhir(self, message: bytes) -> list[bytes]:
        bundles = fhir_bundles(msgspec.json.decode(message), self._context.settings, FHIR_ENTRIES)
        return list(map(msgspec.json.encode, bundles))

    async def _publish(self, issued: Issued, *, throttle: bool) -> None:
        """Does not wait for the last pass to be acknowledged."""
        started = time.monotonic()
        while issued[1]:
            await self._checkpointer.publish(*issued)
            if throttle and (self._patience or time.monotonic() - started > FORECAST_SECONDS):
                return
            issued = await self._context.compute(self._forecast, throttle)
