"""Keeps a consumer's state in Kafka: the latest snapshot, plus the source topic from there on.

Call `save` only after a commit has succeeded, which shows that this worker still owns the partition. Both topics are
then trimmed back to the snapshot before the new one, so a complete one and everything after it always remain, even
if this worker stalls and another takes over.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from aiokafka import AIOKafkaConsumer, TopicPartition

from offbeat.errors import StateError
from offbeat.packing import unpack
from offbeat.service.context import Compute, Context
from offbeat_connectors import chunks
from offbeat_connectors.kafka import Outgoing


@dataclass(frozen=True)
class Restored:
    data: bytes | None
    resume_at: int  # in the source
    end: int  # of the source, at the time


class Snapshots:
    def __init__(self, context: Context, compute: Compute, source: TopicPartition, topic: str) -> None:
        self._context, self._compute, self._source = context, compute, source
        self._home = TopicPartition(topic, source.partition)
        self.offset = -1  # of the last source record that the latest snapshot reflects
        self._position: int | None = None  # where that snapshot starts
        self._saved_at = time.monotonic()

    def age(self) -> float:
        return time.monotonic() - self._saved_at

    async def restore(self, consumer: AIOKafkaConsumer) -> Restored:
        source, joiner, data = self._source, chunks.Joiner(), None
        async for record in self._context.cluster.read_all(self._home):
            if whole := await self._compute(joiner.add, record.offset, record.value or b""):
                offset = unpack(whole[1], "snapshot", "learner")[0]["offset"]
                if offset >= self.offset:
                    self.offset, (self._position, data) = offset, whole
        earliest = (await consumer.beginning_offsets([source]))[source]
        end = (await consumer.end_offsets([source]))[source]
        if self.offset >= end:
            raise StateError(
                f"{self._home.topic} is ahead of {source.topic}, which must have been deleted or cut; "
                "to start afresh, delete both topics"
            )
        if self.offset + 1 < earliest:
            self._context.report_gap(source, self.offset + 1, earliest)
        return Restored(data, max(self.offset + 1, earliest), end)

    async def save(self, dump: Callable[[], bytes], offset: int) -> None:
        cluster, parts = self._context.cluster, await self._compute(lambda: chunks.split(dump()))
        positions = await cluster.send(Outgoing(self._home.topic, part, None, self._home.partition) for part in parts)
        if self._position is not None:
            await cluster.trim(self._home, self._position)
            await cluster.trim(self._source, self.offset + 1)
        self.offset, self._position, self._saved_at = offset, positions[0], time.monotonic()
