"""Sends what Engines make and makes their work durable, in the background, so that the next forecasts need not wait.

A report sends alerts, dead letters and evidence, and then commits. Now and again a snapshot follows.

- The state is always the latest snapshot plus the journal after it. The commit says only which batches have been
  reported (counted, dead-lettered and told to the Learner), so recovery applies those again in silence.
- A commit also comes before the evidence, and promises how far it will reach. Whoever repeats it after a crash cuts it
  at the same place, so the Learner can tell that it is a repeat.
- That commit fails if the partition has gone to another worker, so one that has stalled announces no alerts.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from offbeat import snapshot
from offbeat.base.archive import Pieces
from offbeat.base.durations import SECOND
from offbeat.base.episodes import Episode
from offbeat.engine.engine import Applied, Engine
from offbeat.forecasting.forecasts import Forecasts
from offbeat.service import alerts, erasures
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.ingest.journal_writer import JournalWriter, origin
from offbeat.service.serving.owners import Owner
from offbeat.service.snapshots import Snapshots
from offbeat_connectors.formats import json as json_format
from offbeat_connectors.log.group import Member
from offbeat_connectors.log.interface import MAX_RECORD_BYTES, Outgoing, Partition

# Partitions take turns, so that no one report holds up a forecast for long.
TURN_SECONDS, TURNS = 0.25, 4
MAX_UNREPORTED = 64  # batches, which is well short of what makes the sources wait
# Recovery repeats the work since the last snapshot. One is taken early to keep that under this many seconds per worker,
# but not before a second's work has been done for this many of its bytes.
CATCH_UP_SECONDS = 3.0
SAVED_BYTES_PER_SECOND = 30e6


@dataclass
class PartitionState:
    engine: Engine
    caught_up_at: int  # nothing is published until the engine has applied this offset
    snapshots: Snapshots
    alerts_read: int = 0  # the offset in the alerts topic up to which the Engine has taken on what was published
    overheard: deque[Episode] = field(default_factory=deque)  # published, and perhaps unknown to the Engine
    committed: int = 0  # the first journal offset whose effects have not been reported
    promised: int = -1  # the offset at which the evidence that follows must end
    unsent: list[Outgoing] = field(default_factory=list)  # for the next report
    uncounted: list[Applied] = field(default_factory=list)  # until it is committed, as it may yet be done again
    unsaved: float = 0.0  # seconds of work since the last snapshot
    reported_at: float = 0.0
    awaited: bool = False  # another partition, or an erasure, is waiting for its next report
    save_asked: bool = False  # by an erasure

    @property
    def restored(self) -> bool:
        return self.engine.offset >= self.caught_up_at

    @property
    def unreported(self) -> int:
        """Batches that a report could cover now."""
        return max(self.engine.offset + 1 - self.committed, 0) if self.engine.offset >= self.promised else 0

    @property
    def can_save(self) -> bool:
        return self.restored and self.engine.offset > self.snapshots.offset

    @property
    def pressing(self) -> bool:
        """Whether its next report should not wait for its turn."""
        if self.restored and self.engine.alerts.has_news:
            return True
        return self.unreported >= (1 if self.awaited else MAX_UNREPORTED)


class _Report(NamedTuple):
    owned: PartitionState
    offset: int
    outgoing: list[Outgoing]
    applied: int  # how many of `uncounted` it covers
    frozen: Callable[[], Pieces] | None


class Checkpointer:
    def __init__(self, context: Context, member: Member, owner: Owner, writer: JournalWriter) -> None:
        self._context, self._member, self._owner, self._writer = context, member, owner, writer
        self._reporting: asyncio.Task[None] | None = None
        self._publishing: asyncio.Future[None] = asyncio.Future()
        self._publishing.set_result(None)
        self._saving: list[asyncio.Task[None]] = []
        self._turn_at = 0.0

    def note(self, partition: Partition, owned: PartitionState, applied: Applied) -> None:
        """On the Engines' thread."""
        context = self._context
        owned.uncounted.append(applied)
        if applied.resets:
            log.warning("%d entities started again: their own clocks had been wrong", applied.resets)
        if applied.evidence:
            records = applied.evidence.encode(partition.partition, MAX_RECORD_BYTES)
            owned.unsent += [Outgoing(context.kafka.own("evidence"), data, partition=0) for data in records]
        if len(applied.rejected):
            origins = applied.rejected.select("entity", "reason", "source", "record").iter_rows()
            for data, (entity, reason, *place) in zip(json_format.encode(applied.rejected), origins, strict=True):
                owned.unsent.append(context.dead_letter(data, reason, *origin(*place), entities=[entity]))
        for rows in applied.transfers:
            source = pl.lit(f"{partition.topic}/{partition.partition}/{owned.engine.began:x}")
            owned.unsent += self._writer.routed(rows.with_columns(source=source), wall_clock())
        owned.unsent += erasures.found(context.kafka, applied.linked)
        owned.awaited |= bool(applied.transfers)

    async def publish(self, forecasts: Forecasts | None, records: list[Outgoing]) -> None:
        """Waits only for the ones before. A report waits for these, so no snapshot gets ahead of its forecasts."""

        async def send() -> None:
            await self._context.cluster.send(records)
            if forecasts:
                self._context.metrics.count_published(forecasts, wall_clock())

        await self._publishing
        self._publishing = asyncio.create_task(send())

    async def take_turn(self, owned: Mapping[Partition, PartitionState]) -> bool:
        """Starts a report if one is due and the last has ended, and says whether a turn has passed."""
        now = time.monotonic()
        pressing = [part for part, own in owned.items() if own.pressing]
        if (self._reporting and not self._reporting.done()) or (now - self._turn_at < TURN_SECONDS and not pressing):
            return False
        await self._finish(everything=False)
        self._turn_at, due = now, [] if self._saving else [part for part in owned if self._due(owned[part], len(owned))]
        to_save = sorted(due, key=lambda part: -owned[part].snapshots.age())[:1]
        waiting = sorted((part for part in owned if owned[part].unreported), key=lambda part: owned[part].reported_at)
        await self._start(
            {part: owned[part] for part in (*pressing, *to_save, *waiting[: -(-len(owned) // TURNS)])}, to_save
        )
        return True

    async def flush(self, owned: Mapping[Partition, PartitionState]) -> None:
        """Reports and saves everything."""
        await self._finish(everything=True)
        to_save = [part for part, own in owned.items() if own.can_save]
        await self._start(
            {part: own for part, own in owned.items() if own.unreported or own.can_save or own.pressing},
            to_save,
            urgent=True,
        )
        await self._finish(everything=True)

    async def commit(
        self, owned: Mapping[Partition, PartitionState], offsets: Mapping[Partition, int] | None = None
    ) -> bool:
        """False if the group has given the partitions to another worker."""
        return await self._member.consumer.commit(
            {
                part: (offsets[part] if offsets else own.committed, self._owner.signature(own.promised))
                for part, own in owned.items()
            }
        )

    def close(self) -> None:
        for task in filter(None, (self._publishing, self._reporting, *self._saving)):
            task.cancel()

    def _due(self, owned: PartitionState, sharing: int) -> bool:
        costly = owned.unsaved >= max(CATCH_UP_SECONDS / sharing, owned.snapshots.size / SAVED_BYTES_PER_SECOND)
        return owned.can_save and (
            owned.save_asked or costly or owned.snapshots.age() >= self._context.kafka.snapshot_interval / SECOND
        )

    async def _start(
        self, owned: Mapping[Partition, PartitionState], to_save: list[Partition], *, urgent: bool = False
    ) -> None:
        if owned:
            reports = await self._context.compute(self._gather, owned, to_save)
            self._reporting = asyncio.create_task(self._deliver(reports, urgent=urgent))

    async def _finish(self, *, everything: bool) -> None:
        """Raises what went wrong in the background."""
        if everything or self._publishing.done():
            await self._publishing
        if self._reporting:
            await self._reporting
            self._reporting = None
        if everything or all(task.done() for task in self._saving):
            await asyncio.gather(*self._saving)
            self._saving = []

    def _gather(self, owned: Mapping[Partition, PartitionState], to_save: list[Partition]) -> dict[Partition, _Report]:
        reports = {}
        for partition, own in owned.items():
            self.note(partition, own, own.engine.apply([]))
            # Until it has caught up, its alerts may be repeats of those that were published.
            news = alerts.take_from(self._context, own.engine, self._owner.process) if own.restored else []
            outgoing = own.unsent + news
            frozen = snapshot.freeze(own.engine) if partition in to_save else None
            reports[partition] = _Report(own, own.engine.offset, outgoing, len(own.uncounted), frozen)
            own.unsent, own.unsaved, own.reported_at = [], 0 if frozen else own.unsaved, time.monotonic()
            own.awaited, own.save_asked = False, own.save_asked and not frozen
        return reports

    async def _deliver(self, reports: dict[Partition, _Report], *, urgent: bool) -> None:
        await self._publishing
        owned = {partition: report.owned for partition, report in reports.items()}
        if outgoing := [record for report in reports.values() for record in report.outgoing]:
            for report in reports.values():
                report.owned.promised = report.offset
            if not await self.commit(owned):
                for report in reports.values():  # the next report may find that the group has kept this worker
                    report.owned.unsent[:0] = report.outgoing
                return
            await self._context.cluster.send(outgoing)
        if await self.commit(owned, {partition: report.offset + 1 for partition, report in reports.items()}):
            for own, offset, _, _, frozen in reports.values():
                own.committed = offset + 1
                if frozen:  # the commit has just shown that this worker still owns the partition
                    self._saving.append(asyncio.create_task(own.snapshots.save(frozen, offset, urgent=urgent)))
            await self._context.compute(self._count, list(reports.values()))

    def _count(self, reports: list[_Report]) -> None:
        for owned, _, _, count, _ in reports:
            for applied in owned.uncounted[:count]:
                self._context.metrics.count_applied(applied, wall_clock())
            del owned.uncounted[:count]
