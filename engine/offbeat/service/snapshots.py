"""Keeps a consumer's state in Kafka: the latest snapshot, plus the source topic from there on.

Call `save` only after a commit has succeeded, which shows that this worker still owns the partition. Both topics are
then trimmed back to the snapshot before the new one, so a complete one and everything after it always remain. A worker
that stalls just then writes its snapshot late, but the latest is chosen by term and offset, not by place in the topic.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from offbeat.base.archive import Pieces, unpack
from offbeat.base.errors import StateError
from offbeat.service.context import Compute, Context
from offbeat_connectors.log import chunks
from offbeat_connectors.log.interface import Partition, Reader

# Between chunks, and over a whole snapshot. Sent in one burst, it would triple the latency of forecasts meanwhile.
PAUSE_SECONDS, ALL_PAUSES_SECONDS = 0.03, 1.5


@dataclass(frozen=True)
class Restored:
    data: bytes | None
    resume_at: int  # in the source
    end: int  # of the source, at the time


class Snapshots:
    def __init__(self, context: Context, compute: Compute, source: Partition, topic: str) -> None:
        self._context, self._compute, self._source = context, compute, source
        self._home = Partition(topic, source.partition)
        self.offset = -1  # of the last source record that the latest snapshot reflects
        self.term = 0  # of the Learner that wrote it
        self.size = 0  # bytes last saved or read
        self._position: int | None = None  # where the latest snapshot starts
        self._end = 0  # of the snapshots topic, if nobody else has written to it
        self._saved_at = time.monotonic()

    def age(self) -> float:
        return time.monotonic() - self._saved_at

    async def restore(self, consumer: Reader, *, any_will_do: bool = False) -> Restored:
        """`any_will_do` if the state is a pure function of the source. Then the last one written is tried first."""
        source = self._source
        while True:
            data = await self._read_latest(consumer, only_last=any_will_do)
            earliest = (await consumer.beginning_offsets([source]))[source]
            end = (await consumer.end_offsets([source]))[source]
            # If this worker stalled while reading, another may have moved on and trimmed. That is no gap.
            if self.offset + 1 >= earliest or (not any_will_do and await self.untouched(consumer)):
                break
            any_will_do = False
        if self.offset >= end:
            raise StateError(
                f"{self._home.topic} is ahead of {source.topic}, which must have been deleted or cut; "
                "to start afresh, delete both topics"
            )
        if self.offset + 1 < earliest:
            self._context.report_gap(source, self.offset + 1, earliest)
        return Restored(data, max(self.offset + 1, earliest), end)

    async def untouched(self, consumer: Reader) -> bool:
        """Whether no other worker has saved since this one last read or saved."""
        return await self._end_now(consumer) == self._end

    async def save(self, dump: Callable[[], Pieces], offset: int, *, urgent: bool = True) -> None:
        cluster, pieces, positions = self._context.cluster, await self._compute(dump), list[int]()
        size = sum(map(len, pieces))
        pause = 0 if urgent else min(PAUSE_SECONDS, ALL_PAUSES_SECONDS * chunks.CHUNK_BYTES / size)
        for part in await self._compute(chunks.split, *pieces):
            await asyncio.sleep(pause if positions else 0)
            positions.append(await cluster.send_bulk(self._home, part))
        if self._position is not None:
            await cluster.trim(self._home, self._position)
            await cluster.trim(self._source, self.offset + 1)
        alone = positions[-1] + 1 - len(positions) == self._end
        self.offset, self._position, self._end = offset, positions[0], positions[-1] + 1 if alone else -1
        self._saved_at, self.size = time.monotonic(), size

    async def _end_now(self, consumer: Reader) -> int:
        return int((await consumer.end_offsets([self._home]))[self._home])

    async def _read_latest(self, consumer: Reader, *, only_last: bool) -> bytes | None:
        cluster, joiner, data, start = self._context.cluster, chunks.Joiner(), None, 0
        self.term, self.offset, self._position, self._end = 0, -1, None, await self._end_now(consumer)
        if only_last and self._end:
            last = [record async for record in cluster.read_all(self._home, self._end - 1)]
            start = max(last[-1].offset - chunks.place_of(last[-1].value or b""), 0) if last else 0
        async for record in cluster.read_all(self._home, start):
            self._context.metrics.restored_bytes.inc(len(record.value or b""))
            if whole := await self._compute(joiner.add, record.offset, record.value or b""):
                header = unpack(whole[1], "snapshot", "learner")[0]
                if (rank := (header.get("term", 0), header["offset"])) >= (self.term, self.offset):
                    (self.term, self.offset), (self._position, data) = rank, whole
        self.size = len(data or b"")
        return data
