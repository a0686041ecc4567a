"""From the journal to forecasts, with one Engine per partition. All of its durability is decided here.

Per batch: apply; send dead letters, evidence and forecasts and wait for them; commit; then, now and again, snapshot.

- The state is always the latest snapshot plus the journal after it. The commit says only which batches have been
  reported (counted, dead-lettered and told to the Learner), so recovery replays those in silence.
- Replay marks its entities as owed a forecast, as does a snapshot, so a crash at any point loses none.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from aiokafka import ConsumerRecord, TopicPartition

from offbeat import snapshot
from offbeat.durations import SECOND
from offbeat.engine import Engine
from offbeat.forecasts import Forecasts
from offbeat.journal import JournalBatch
from offbeat.service.context import Context, log, wall_clock
from offbeat.service.intake_loop import parse_source
from offbeat.service.releases import Served
from offbeat.service.snapshots import Snapshots
from offbeat_connectors import json_format
from offbeat_connectors.group import Member, Polled
from offbeat_connectors.kafka import MAX_RECORD_BYTES, Outgoing

POLL_SECONDS = 0.25
# Forecasting gives way to reading after this long, so that under load forecasts merge and readings keep flowing.
FORECAST_SECONDS = 0.25


@dataclass
class Owned:
    engine: Engine
    committed: int  # the first journal offset whose effects have not been reported
    caught_up_at: int  # nothing is published until the engine has applied this offset
    snapshots: Snapshots

    @property
    def restored(self) -> bool:
        return self.engine.offset >= self.caught_up_at


class EngineLoop:
    def __init__(self, context: Context, member: Member, served: Served) -> None:
        self._context = context
        self._member = member
        self._served = served
        self.owned: dict[TopicPartition, Owned] = {}
        self._patience = POLL_SECONDS

    @property
    def ready(self) -> bool:
        return self._member.joined and all(owned.restored for owned in self.owned.values())

    def patience(self) -> float:
        return self._patience

    async def adopt(self, partitions: Collection[TopicPartition]) -> dict[TopicPartition, int]:
        context, consumer = self._context, self._member.consumer
        marks = await context.cluster.committed(context.kafka.own("engine"), list(partitions))
        for partition in partitions:
            snapshots = Snapshots(context, context.compute, partition, context.kafka.own("snapshots"))
            restored = await snapshots.restore(consumer)
            engine = Engine(context.settings, self._served.forecaster)
            if restored.data:
                engine = await context.compute(snapshot.load, restored.data, context.settings, self._served.forecaster)
            engine.offset = restored.resume_at - 1
            committed = min(marks[partition].offset, restored.end) if partition in marks else 0
            self.owned[partition] = Owned(engine, committed, restored.end - 1, snapshots)
        log.info("took on journal partitions %s", sorted(partition.partition for partition in partitions))
        return {partition: self.owned[partition].engine.offset + 1 for partition in partitions}

    async def handle(self, polled: Polled) -> None:
        context = self._context
        await context.compute(self._serve_latest)
        for partition, records in polled.items():
            await context.cluster.send(await context.compute(self._apply, partition, records))
        await self._publish(throttle=True)
        interval = context.kafka.snapshot_interval / SECOND
        await self._checkpoint([part for part, owned in self.owned.items() if owned.snapshots.age() >= interval])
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

    def _serve_latest(self) -> None:
        for owned in self.owned.values():
            owned.engine.forecaster = self._served.forecaster

    def _apply(self, partition: TopicPartition, records: list[ConsumerRecord]) -> list[Outgoing]:
        """Returns the evidence and dead letters."""
        owned, topic = self.owned[partition], self._context.kafka.own("evidence")
        batches = [JournalBatch.decode(record.value, record.offset) for record in records]
        reported = sum(record.offset < owned.committed for record in records)
        owned.engine.apply(batches[:reported])
        applied = owned.engine.apply(batches[reported:])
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
            (forecasts, [Outgoing(topic, value, key) for key, value in forecasts.encode()])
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
        if not offsets or not await self._member.commit(offsets):
            return
        for partition, offset in offsets.items():
            self.owned[partition].committed = offset
        for partition in to_save:
            engine = self.owned[partition].engine
            await self.owned[partition].snapshots.save(partial(snapshot.dump, engine), engine.offset)
