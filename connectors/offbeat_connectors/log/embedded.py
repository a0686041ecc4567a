"""The Log in SQLite, for one worker with no broker. Other commands may read and append beside it."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from re import Pattern
from typing import Any, TypeVar

from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.log.database import Database
from offbeat_connectors.log.interface import (
    Listener,
    Log,
    Mark,
    OffsetsGone,
    Outgoing,
    Partition,
    Polled,
    Record,
    Topic,
)

log = logging.getLogger("offbeat.embedded")
FILE_NAME = "offbeat.sqlite"
EXPIRY_SECONDS = 30.0
SCRUBBED = "(scrubbed)"  # among the readers' marks
Result = TypeVar("Result")


class Embedded(Log):
    database: Database

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.grown = asyncio.Event()  # replaced each time it is set
        self._thread, self._expired_at = ThreadPoolExecutor(1, "sqlite"), 0.0

    async def call(self, work: Callable[..., Result], *arguments: object) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except sqlite3.OperationalError as error:  # such as a full disk
            raise Outage(f"cannot use {self.name}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise ConnectorError(
                f"{self.name} is damaged ({error}); restore it, or move it away to start afresh"
            ) from None

    async def ensure(self, topics: Sequence[Topic]) -> dict[str, int]:
        await self.call(self.database.ensure, topics)
        return {topic.name: 1 for topic in topics}

    async def topics(self) -> list[str]:
        return list(await self.call(self.database.bounds))

    async def partitions(self, topic: str) -> list[Partition]:
        return [Partition(topic, 0)]

    async def leaderless(self, partitions: Collection[Partition]) -> set[Partition]:
        await self.topics()
        return set()

    async def configs(self, topic: str) -> dict[str, str]:
        return dict((await self.call(self.database.configs))[topic])

    async def send(self, records: Iterable[Outgoing]) -> list[int]:
        if not (records := list(records)):
            return []
        if time.monotonic() - self._expired_at >= EXPIRY_SECONDS:
            self._expired_at = time.monotonic()
            await self.call(self.database.expire)
        offsets: list[int] = await self.call(self.database.append, records)
        self.grown.set()
        self.grown = asyncio.Event()
        return offsets

    async def send_bulk(self, partition: Partition, value: bytes) -> int:
        return (await self.send([Outgoing(partition.topic, value)]))[0]

    async def committed(self, group: str, partitions: Sequence[Partition]) -> dict[Partition, Mark]:
        marks = await self.call(self.database.marks, group)
        return {part: Mark(*marks[part.topic]) for part in partitions if part.topic in marks}

    async def trim(self, partition: Partition, before: int) -> None:
        await self.call(self.database.trim, partition.topic, before)

    async def hold(self, partition: Partition, start: int) -> None:
        await self.call(self.database.hold, partition.topic, start)

    async def configure(self, topic: str, configs: Mapping[str, str]) -> bool:
        await self.call(self.database.configure, topic, configs)
        return True

    async def offset_at(self, partition: Partition, time: int) -> int:
        return await self.call(self.database.offset_at, partition.topic, time)

    async def remove(self, topic: str, chosen: Callable[[Record], bool]) -> int:
        """A little at a time, so that the journal does not wait."""
        (start, end), count = (await self.call(self.database.bounds))[topic], 0
        while start < end and (records := await self.call(self.database.fetch, topic, start, 1000)):
            if offsets := [record.offset for record in records if chosen(record)]:
                await self.call(self.database.remove, topic, offsets)
            start, count = records[-1].offset + 1, count + len(offsets)
        return count

    async def scrub(self, after: Partition) -> None:
        first = (await self.bounds([after]))[after].start
        try:
            await self.call(self.database.rewrite, after.topic)
        except Outage as error:  # as for want of room, which must not stop forecasts
            log.error("%s. Fragments of what was erased may remain until the next start or erasure.", error)
        while not await self.call(self.database.scrub):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await self.call(self.database.mark, SCRUBBED, {after.topic: (first, "")})

    async def is_scrubbed(self, after: Partition, offset: int) -> bool:
        return (await self.committed(SCRUBBED, [after])).get(after, Mark(0)).offset > offset

    @asynccontextmanager
    async def consumer(self, group: str | None = None, **options: Any) -> AsyncIterator["_Reader"]:
        yield _Reader(self, group or "")


class _Reader:
    """As its group's only member, it is assigned everything."""

    def __init__(self, log: Embedded, group: str) -> None:
        self._log, self._group = log, group
        self._positions: dict[Partition, int] = {}
        self._paused: set[Partition] = set()
        self._listener: Listener | None = None

    def subscribe(self, topics: list[str] | Pattern[str], listener: Listener) -> None:
        assert isinstance(topics, list), "the settings allow a pattern only with Kafka"
        self.assign([Partition(topic, 0) for topic in topics])
        self._listener = listener

    def assign(self, partitions: Collection[Partition]) -> None:
        self._positions = dict.fromkeys(partitions, 0)

    def assignment(self) -> set[Partition]:
        return set(self._positions)

    def seek(self, partition: Partition, offset: int) -> None:
        self._positions[partition] = offset

    async def position(self, partition: Partition) -> int:
        return self._positions[partition]

    def pause(self, *partitions: Partition) -> None:
        self._paused |= set(partitions)

    def resume(self, *partitions: Partition) -> None:
        self._paused -= set(partitions)

    def paused(self) -> set[Partition]:
        return set(self._paused)

    async def beginning_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        bounds = await self._log.call(self._log.database.bounds)
        return {partition: bounds[partition.topic][0] for partition in partitions}

    async def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        bounds = await self._log.call(self._log.database.bounds)
        return {partition: bounds[partition.topic][1] for partition in partitions}

    async def commit(self, marks: Mapping[Partition, int | tuple[int, str]]) -> bool:
        by_topic = {part.topic: (mark, "") if isinstance(mark, int) else mark for part, mark in marks.items()}
        await self._log.call(self._log.database.mark, self._group, by_topic)
        return True

    async def poll(self, seconds: float, most: int = 10_000) -> Polled:
        """What another process appends is seen at the next call."""
        if listener := self._listener:
            self._listener = None
            await listener.assigned(self.assignment())
            return {}
        with suppress(TimeoutError):
            deadline = asyncio.get_running_loop().time() + seconds
            while True:
                grown, wanted = self._log.grown, {p: at for p, at in self._positions.items() if p not in self._paused}
                polled, reached = await self._log.call(self._fetch, wanted, most)
                self._positions |= reached
                if polled or reached:
                    return polled
                async with asyncio.timeout_at(deadline):
                    await grown.wait()
        return {}

    def _fetch(self, wanted: dict[Partition, int], most: int) -> tuple[Polled, dict[Partition, int]]:
        """With the positions that have moved, which they also do past records that were removed."""
        database = self._log.database
        ends = {topic: end for topic, (_, end) in database.bounds().items()}
        unread = {part: start for part, start in wanted.items() if start < ends[part.topic]}
        polled = {part: records for part, at in unread.items() if (records := database.fetch(part.topic, at, most))}
        reached = {part: polled[part][-1].offset + 1 if part in polled else ends[part.topic] for part in unread}
        bounds = database.bounds()  # read second, so that a trim in between cannot hide a gap
        if lost := {
            part: at for part, at in wanted.items() if not bounds[part.topic][0] <= at <= bounds[part.topic][1]
        }:
            raise OffsetsGone(lost)
        return polled, reached


def _private_file(path: Path) -> Path:
    """SQLite gives its other files this one's permissions."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not path.exists():  # closing a file that SQLite has open would drop its locks
            path.touch(0o600)
    except OSError as error:
        raise ConnectorError(f"cannot write to state_dir, {path.parent}: {error.strerror}") from None
    return path


@asynccontextmanager
async def open_embedded(folder: Path, *, checkpoints: bool = True) -> AsyncIterator[Embedded]:
    log = Embedded(path := _private_file(folder / FILE_NAME))
    log.database = await log.call(Database, path, checkpoints)
    try:
        yield log
    finally:
        await log.call(log.database.close)


@contextmanager
def only_worker(folder: Path) -> Iterator[None]:
    """Holds a lock, which the system frees however this process ends."""
    with closing(sqlite3.connect(_private_file(folder / "worker.lock"), timeout=1, isolation_level=None)) as lock:
        try:
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.DatabaseError:
            raise ConnectorError(f"another `offbeat run` is using {folder}; several workers need Kafka") from None
        yield
