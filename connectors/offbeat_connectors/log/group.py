"""Membership of a consumer group, arranged so that a rebalance or a stop never interrupts a batch.

One lock covers taking partitions on, handling a batch and letting partitions go. Polling happens outside it, since a
poll waits for a rebalance and a rebalance waits for the lock.

What this process has written itself can be offered once it is acknowledged, which saves the trip back from the broker.
The handler gets each record once and in order, by whichever way it comes first.
"""

import asyncio
import re
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from math import inf
from operator import attrgetter
from typing import Protocol

from offbeat_connectors.log.interface import OffsetsGone, Partition, Polled, Reader, Record

REFETCH_SECONDS = 0.005
READOPT_SECONDS = 2.0
SOLE_WRITER_SECONDS = 0.1  # between polls, while they bring only what has been offered


class Handler(Protocol):
    async def adopt(self, partitions: Collection[Partition]) -> Mapping[Partition, int]:
        """Prepares for newly assigned partitions, and says at which offset each starts.

        It is called after every rebalance, even with none. One left out stays paused, and if it is among the member's
        `deferred`, is offered again soon.
        """

    async def handle(self, polled: Polled) -> None:
        """Called after every poll, empty ones included, so that it can act on timers."""

    async def release(self, *, stopping: bool) -> None:
        """Makes progress durable, and stops work on every partition."""

    def patience(self) -> float:
        """Seconds that the next poll may wait for a first record."""


class Member:
    """A batch has up to `size` records. Unless it was full, the next closes no sooner than `deadline` seconds later."""

    def __init__(self, consumer: Reader, topics: list[str] | re.Pattern[str], size: int, deadline: float) -> None:
        self.consumer = consumer
        self.sole_writer = False  # whether offers are likely to bring everything
        self._offered: Polled = {}
        self._offering = asyncio.Event()
        self._next: dict[Partition, int] = {}  # the first offset that the handler has not had
        self.active: set[Partition] = set()
        self.deferred: set[Partition] = set()
        self.waiting: set[Partition] = set()  # active, but paused until the handler takes them out of this
        self._adopted_at = 0.0
        self.joined = False
        self.fetched_at = 0  # wall time of the newest batch's first record, in microseconds
        self._topics, self.size, self.deadline = topics, size, deadline
        self._assigned: set[Partition] | None = None  # awaiting adoption
        self._resting_until = 0.0
        self._lock = asyncio.Lock()
        self._failure: Exception | None = None
        self._handler: Handler

    async def run(self, handler: Handler, stop: asyncio.Event) -> None:
        """Until `stop` is set; then lets the batch in hand finish, and releases."""
        self._handler = handler
        self.consumer.subscribe(self._topics, self)
        works = asyncio.create_task(self._work()), asyncio.create_task(self._work_on_offers())
        stopping = asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([*works, stopping], return_when=asyncio.FIRST_COMPLETED)
            async with self._lock:
                for work in works:
                    if work.done():
                        work.result()
                    work.cancel()
                if self._failure:
                    raise self._failure
                await self._release(stopping=True)
        finally:
            self.active.clear()  # after a failure nothing may be committed or saved
            for task in (*works, stopping):
                task.cancel()

    def offer(self, record: Record) -> None:
        """One that is safely stored. It is left for a poll if another writer's record comes before it."""
        if (partition := Partition(record.topic, record.partition)) in self.active:
            waiting = self._offered.setdefault(partition, [])
            if record.offset == max(self._next[partition], waiting[-1].offset + 1 if waiting else 0):
                waiting.append(record)
                self._offering.set()

    def hold(self, held: bool) -> None:
        """A new topic that matches a pattern empties the assignment some time before the listener hears of it."""
        (self.consumer.pause if held else self.consumer.resume)(
            *(self.active - self.waiting) & self.consumer.assignment()
        )

    def put_back(self, partition: Partition, offset: int) -> None:
        """From within `handle`: the records from that one on are to come again, once it is no longer `waiting`."""
        self._next[partition] = offset
        self.waiting.add(partition)
        if partition in self.consumer.assignment():
            self.consumer.pause(partition)
            self.consumer.seek(partition, offset)

    async def revoked(self) -> None:
        async with self._lock:
            self._assigned, self.joined, self.deferred = None, False, set()
            try:
                await self._release(stopping=False)
            except Exception as error:  # aiokafka would log it and carry on
                self._failure = error

    async def assigned(self, partitions: Collection[Partition]) -> None:
        self._assigned = set(partitions)
        self.consumer.pause(*partitions)

    async def _release(self, *, stopping: bool) -> None:
        if self.active:
            self.active.clear()
            self._offered = {}
            await self._handler.release(stopping=stopping)

    async def _work(self) -> None:
        while True:
            polled, astray = await self._poll()
            async with self._turn():
                if not await self._handle(polled) and polled and self.sole_writer:
                    self._resting_until = time.monotonic() + SOLE_WRITER_SECONDS
                if self._assigned is not None:
                    await self._adopt(self._assigned)
                    self._assigned, self.joined = None, True
                elif astray & self.active:
                    await self._adopt(astray & self.active)
                elif self.deferred and time.monotonic() - self._adopted_at >= READOPT_SECONDS:
                    await self._adopt(set(self.deferred))

    async def _work_on_offers(self) -> None:
        await self._offering.wait()
        while True:
            async with self._turn():
                offered, self._offered = self._offered, {}
                self._offering.clear()
                await self._handle(offered)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._handler.patience()):
                    await self._offering.wait()

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._lock:
            if self._failure:
                raise self._failure
            try:
                yield
            except BaseException:
                self.active.clear()
                raise

    async def _handle(self, polled: Polled) -> bool:
        """Says whether any record was new. Those polled before a rebalance are dropped: adoption seeks back to them."""
        new: Polled = {}
        for partition, records in polled.items():
            if partition in self.active and records and records[-1].offset >= self._next[partition]:
                new[partition] = records[bisect_left(records, self._next[partition], key=attrgetter("offset")) :]
                self._next[partition] = records[-1].offset + 1
        await self._handler.handle(new)
        return bool(new)

    async def _adopt(self, partitions: set[Partition]) -> None:
        self.active -= partitions
        self.deferred -= partitions
        self.waiting -= partitions
        self._adopted_at = time.monotonic()
        self.consumer.pause(*partitions & self.consumer.assignment())
        for partition, offset in (await self._handler.adopt(partitions)).items():
            if partition in self.consumer.assignment():
                self.consumer.seek(partition, offset)
                self.consumer.resume(partition)
                self.active.add(partition)
                self._next[partition], self._offered[partition] = offset, []
        for partition in self.deferred & self.consumer.assignment():
            self.consumer.seek(partition, 0)  # it stays paused, but with no position at all every poll would fail

    async def _poll(self) -> tuple[Polled, set[Partition]]:
        """A batch, and any partitions whose position the broker no longer has, which must be adopted afresh."""
        polled: Polled = {}
        count, wait = 0, 0.0
        await asyncio.sleep(self._resting_until - time.monotonic())
        # The consumer fetches ahead once, so what it hands over at once may be as old as the last batch.
        for _ in ("fetched ahead", "fresh"):
            try:
                more = await self.consumer.poll(wait, self.size - count)
            except OffsetsGone as gone:
                overtaken = {part for part in self.active if gone.positions.get(part, inf) < self._next[part]}
                for partition in overtaken & self.consumer.assignment():  # handled from offers, and trimmed since
                    self.consumer.seek(partition, self._next[partition])
                return polled, gone.positions.keys() - overtaken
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
