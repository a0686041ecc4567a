"""From the journal to forecasts, with one Engine per partition. All of its durability is decided here.

Per batch: apply; send dead letters and forecasts and wait for them; commit; then, now and again, snapshot and trim.

- The state is always the latest snapshot plus the journal after it. The commit says only which batches have had
  their dead letters sent and been counted, so recovery replays those in silence.
- Replay marks its entities as owed a forecast, as does a snapshot, so a crash at any point loses none.
- A snapshot is written only after a commit succeeds, which shows that this worker still owns the partition. Both
  topics are then trimmed back to the snapshot before it, so a complete one and its journal always remain.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from aiokafka import ConsumerRecord, TopicPartition

from offbeat import snapshot
from offbeat.durations import SECOND
from offbeat.engine import Engine
from offbeat.errors import StateError
from offbeat.forecaster import Forecaster
from offbeat.forecasts import Forecasts
from offbeat.journal import JournalBatch
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.intake_loop import parse_source
from offbeat_connectors import chunks, json_format
from offbeat_connectors.group import Member, Polled
from offbeat_connectors.kafka import Outgoing

POLL_SECONDS = 0.25
# Forecasting gives way to reading after this long, so that under load forecasts merge and readings keep flowing.
FORECAST_SECONDS = 0.25


@dataclass(frozen=True)
class Saved:
    position: int  # in the snapshot topic
    offset: int  # of the last journal batch it reflects


@dataclass
class Owned:
    engine: Engine
    committed: int  # the first journal offset whose effects have not been reported
    caught_up_at: int  # nothing is published until the engine has applied this offset
    saved: Saved | None
    saved_at: float = field(default_factory=time.monotonic)

    @property
    def restored(self) -> bool:
        return self.engine.offset >= self.caught_up_at


class EngineLoop:
    def __init__(self, context: Context, member: Member, forecaster: Forecaster) -> None:
        self._context = context
        self._member = member
        self._forecaster = forecaster
        self.owned: dict[TopicPartition, Owned] = {}
        self._patience = POLL_SECONDS

    @property
    def ready(self) -> bool:
        return self._member.joined and all(owned.restored for owned in self.owned.values())

    def patience(self) -> float:
        return self._patience

    async def adopt(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, int]:
        context, consumer = self._context, self._member.consumer
        marks = await context.cluster.committed(context.kafka.engine_group, list(partitions))
        for partition in partitions:
            engine, saved = await self._restore(partition)
            earliest = (await consumer.beginning_offsets([partition]))[partition]
            end = (await consumer.end_offsets([partition]))[partition]
            if engine.offset >= end:
                raise StateError(
                    f"{context.kafka.snapshot_topic} is ahead of {partition.topic}, so the journal was deleted or cut; "
                    "to start afresh, delete both topics"
                )
            if engine.offset + 1 < earliest:
                context.report_gap(partition, engine.offset + 1, earliest)
                engine.offset = earliest - 1
            committed = min(marks[partition].offset, end) if partition in marks else 0
            self.owned[partition] = Owned(engine, committed, end - 1, saved)
        log.info("took on journal partitions %s", sorted(partition.partition for partition in partitions))
        return {partition: self.owned[partition].engine.offset + 1 for partition in partitions}

    async def handle(self, polled: Polled) -> None:
        context = self._context
        for partition, records in polled.items():
            await context.cluster.send(await context.compute(self._apply, self.owned[partition], records))
        await self._publish(throttle=True)
        overdue = time.monotonic() - context.kafka.snapshot_interval / SECOND
        await self._checkpoint([part for part, owned in self.owned.items() if owned.saved_at <= overdue])
        self._patience = await context.compute(self._survey)

    async def release(self, *, stopping: bool) -> None:
        try:
            if stopping:
                await self._publish(throttle=False)
            await self._checkpoint(list(self.owned))
        finally:
            self.owned = {}

    def peek(self, entity: str, horizons: Sequence[int]) -> Forecasts | None:
        """Runs on the compute thread."""
        found = (owned.engine.peek(entity, horizons, wall_clock()) for owned in list(self.owned.values()))
        return next((forecasts for forecasts in found if forecasts), None)

    async def _restore(self, partition: TopicPartition) -> tuple[Engine, Saved | None]:
        context, joiner = self._context, chunks.Joiner()
        best: tuple[Saved, bytes] | None = None
        async for record in context.cluster.read_all(TopicPartition(context.kafka.snapshot_topic, partition.partition)):
            if whole := await context.compute(joiner.add, record.offset, record.value or b""):
                saved = Saved(whole[0], snapshot.offset_of(whole[1]))
                if best is None or saved.offset >= best[0].offset:
                    best = saved, whole[1]
        if best is None:
            return Engine(context.settings, self._forecaster), None
        return await context.compute(snapshot.load, best[1], context.settings, self._forecaster), best[0]

    def _apply(self, owned: Owned, records: list[ConsumerRecord]) -> list[Outgoing]:
        """Returns the dead letters."""
        batches = [JournalBatch.decode(record.value, record.offset) for record in records]
        reported = sum(record.offset < owned.committed for record in records)
        owned.engine.apply(batches[:reported])
        applied = owned.engine.apply(batches[reported:])
        self._context.metrics.count_applied(applied, wall_clock())
        if applied.resets:
            log.warning("%d entities were reset: their readings had become consistently older", applied.resets)
        if applied.rejected.is_empty():
            return []
        origins = applied.rejected.select("reason", "source", "record").iter_rows()
        return [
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
            (forecasts, [Outgoing(topic, value, key) for key, value in forecasts.encode()])
            for owned in self.owned.values()
            if owned.restored and (forecasts := owned.engine.forecast(wall_clock(), throttle=throttle))
        ]

    def _survey(self) -> float:
        """Updates the gauges, and returns the seconds until a forecast is next due."""
        now, owners = wall_clock(), list(self.owned.values())
        self._context.metrics.show_engines([owned.engine for owned in owners], now)
        waits = [due - now for owned in owners if owned.restored and (due := owned.engine.next_due(now)) is not None]
        return min(max(min(waits, default=SECOND) / SECOND, 0), POLL_SECONDS)

    async def _checkpoint(self, to_save: list[TopicPartition]) -> None:
        to_save = [
            partition
            for partition in to_save
            if (owned := self.owned[partition]).restored
            and owned.engine.offset > (owned.saved.offset if owned.saved else -1)
        ]
        offsets = {
            partition: owned.engine.offset + 1
            for partition, owned in self.owned.items()
            if owned.engine.offset >= owned.committed or partition in to_save
        }
        if not offsets or not await self._member.commit(offsets):
            return
        for partition, offset in offsets.items():
            self.owned[partition].committed = offset
        for partition in to_save:
            await self._save(partition, self.owned[partition])

    async def _save(self, partition: TopicPartition, owned: Owned) -> None:
        context, topic = self._context, self._context.kafka.snapshot_topic
        parts = await context.compute(lambda: chunks.split(snapshot.dump(owned.engine)))
        positions = await context.cluster.send(Outgoing(topic, part, partition=partition.partition) for part in parts)
        previous, owned.saved, owned.saved_at = owned.saved, Saved(positions[0], owned.engine.offset), time.monotonic()
        if previous:
            await context.cluster.trim(TopicPartition(topic, partition.partition), previous.position)
            await context.cluster.trim(partition, previous.offset + 1)
