"""Membership of a consumer group, arranged so that a rebalance or a stop never interrupts a batch.

One lock covers taking partitions on, handling a batch and letting partitions go. Polling happens outside it, since a
poll waits for a rebalance and a rebalance waits for the lock.
"""

import asyncio
import re
import time
from collections.abc import Collection, Mapping
from typing import Protocol

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, ConsumerRecord, TopicPartition, errors

Polled = dict[TopicPartition, list[ConsumerRecord]]
REFETCH_SECONDS = 0.005


class Handler(Protocol):
    async def adopt(self, partitions: Collection[TopicPartition]) -> Mapping[TopicPartition, int]:
        """Prepares for newly assigned partitions, and says at which offset each starts. One left out stays paused.

        It is called after every rebalance, even with none.
        """

    async def handle(self, polled: Polled) -> None:
        """Called after every poll, empty ones included, so that it can act on timers."""

    async def release(self, *, stopping: bool) -> None:
        """Makes progress durable, and stops work on every partition."""

    def patience(self) -> float:
        """Seconds that the next poll may wait for a first record."""


class Member(ConsumerRebalanceListener):  # type: ignore[misc]
    """A batch has up to `size` records. Unless it was full, the next closes no sooner than `deadline` seconds later."""

    def __init__(
        self, consumer: AIOKafkaConsumer, topics: list[str] | re.Pattern[str], size: int, deadline: float
    ) -> None:
        self.consumer = consumer
        self.active: set[TopicPartition] = set()
        self.joined = False
        self.fetched_at = 0  # wall time of the newest batch's first record, in microseconds
        self._topics, self.size, self.deadline = topics, size, deadline
        self._assigned: set[TopicPartition] | None = None  # awaiting adoption
        self._resting_until = 0.0
        self._lock = asyncio.Lock()
        self._failure: Exception | None = None
        self._handler: Handler

    async def run(self, handler: Handler, stop: asyncio.Event) -> None:
        """Until `stop` is set; then lets the batch in hand finish, and releases."""
        self._handler = handler
        if isinstance(self._topics, list):
            self.consumer.subscribe(self._topics, listener=self)
        else:
            self.consumer.subscribe(pattern=self._topics.pattern, listener=self)
        work, stopping = asyncio.create_task(self._work()), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([work, stopping], return_when=asyncio.FIRST_COMPLETED)
            async with self._lock:
                if work.done():
                    work.result()
                if self._failure:
                    raise self._failure
                work.cancel()
                await self._release(stopping=True)
        finally:
            self.active.clear()  # after a failure nothing may be committed or saved
            work.cancel()
            stopping.cancel()

    async def commit(self, offsets: Mapping[TopicPartition, int | tuple[int, str]]) -> bool:
        """False if the group has given the partitions to another member."""
        try:
            await self.consumer.commit(dict(offsets))
        except (errors.CommitFailedError, errors.IllegalStateError):
            return False
        return True

    def hold(self, held: bool) -> None:
        """A new topic that matches a pattern empties the assignment some time before the listener hears of it."""
        (self.consumer.pause if held else self.consumer.resume)(*self.active & self.consumer.assignment())

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        async with self._lock:
            self._assigned, self.joined = None, False
            try:
                await self._release(stopping=False)
            except Exception as error:  # aiokafka would log it and carry on
                self._failure = error

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._assigned = set(assigned)
        self.consumer.pause(*assigned)

    async def _release(self, *, stopping: bool) -> None:
        if self.active:
            self.active.clear()
            await self._handler.release(stopping=stopping)

    async def _work(self) -> None:
        while True:
            polled, astray = await self._poll()
            async with self._lock:
                if self._failure:
                    raise self._failure
                try:
                    # Records polled before a rebalance are dropped: adoption seeks back to them.
                    await self._handler.handle(
                        {part: records for part, records in polled.items() if part in self.active}
                    )
                    if self._assigned is not None:
                        await self._adopt(self._assigned)
                        self._assigned, self.joined = None, True
                    elif astray & self.active:
                        await self._adopt(astray & self.active)
                except BaseException:
                    self.active.clear()
                    raise

    async def _adopt(self, partitions: set[TopicPartition]) -> None:
        self.active -= partitions
        self.consumer.pause(*partitions & self.consumer.assignment())
        for partition, offset in (await self._handler.adopt(partitions)).items():
            if partition in self.consumer.assignment():
                self.consumer.seek(partition, offset)
                self.consumer.resume(partition)
                self.active.add(partition)

    async def _poll(self) -> tuple[Polled, set[TopicPartition]]:
        """A batch, and any partitions whose position the broker no longer has, which must be adopted afresh."""
        polled: Polled = {}
        count, wait = 0, 0.0
        await asyncio.sleep(self._resting_until - time.monotonic())
        # The consumer fetches ahead once, so what it hands over at once may be as old as the last batch.
        for _ in ("fetched ahead", "fresh"):
            try:
                more = await self.consumer.getmany(timeout_ms=wait * 1000, max_records=self.size - count)
            except errors.NoOffsetForPartitionError:  # fetched before it was paused
                return polled, set()
            except errors.OffsetOutOfRangeError as error:
                return polled, set(error.args[0])
            if not polled:
                self.fetched_at = time.time_ns() // 1000
            for partition, records in more.items():
                polled.setdefault(partition, []).extend(records)
                count += len(records)
            if count >= self.size:
                return polled, set()
            wait = min(REFETCH_SECONDS, self.deadline) if polled else self._handler.patience()
        if more:  # or else fresh records may be on their way, and have waited already
            self._resting_until = time.monotonic() + self.deadline
        return polled, set()
