"""What the service needs of its storage: topics of records, and groups that keep their place. Kafka and SQLite fit.

A call raises Outage if trying again may help, and otherwise ConnectorError.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from re import Pattern
from typing import Any, NamedTuple, Protocol

import msgspec

from offbeat_connectors.errors import ConnectorError

MAX_RECORD_BYTES = 900 * 1024  # under the 1 MiB that brokers accept by default


class Partition(NamedTuple):
    topic: str
    partition: int


class Mark(NamedTuple):
    """A group's place in a partition."""

    offset: int  # of the next record to read
    metadata: str = ""


class Record(msgspec.Struct, gc=False):
    topic: str
    partition: int
    offset: int
    timestamp: int  # milliseconds
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes]]


Polled = dict[Partition, list[Record]]


class OffsetsGone(ConnectorError):
    """A reader's positions in some partitions have been trimmed away, or lie past their ends."""

    def __init__(self, positions: dict[Partition, int]) -> None:
        self.positions = positions


class Outgoing(NamedTuple):
    topic: str
    value: bytes
    key: bytes | None = None
    partition: int | None = None
    headers: list[tuple[str, bytes]] | None = None


@dataclass(frozen=True)
class Topic:
    name: str
    partitions: int
    configs: Mapping[str, str] = field(default_factory=dict)  # any that the cluster refuses are left out


class Listener(Protocol):
    async def revoked(self) -> None:
        """Every partition is about to be taken away. The rebalance waits for this."""

    async def assigned(self, partitions: Collection[Partition]) -> None: ...


class Reader(Protocol):
    """Hands over raw bytes, commits nothing by itself, and raises rather than skip a gap."""

    def subscribe(self, topics: list[str] | Pattern[str], listener: Listener) -> None: ...
    def assign(self, partitions: Collection[Partition]) -> None: ...
    def assignment(self) -> set[Partition]: ...
    def seek(self, partition: Partition, offset: int) -> None: ...
    def pause(self, *partitions: Partition) -> None: ...
    def resume(self, *partitions: Partition) -> None: ...
    def paused(self) -> set[Partition]: ...
    async def beginning_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]: ...
    async def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]: ...

    async def position(self, partition: Partition) -> int:
        """Past what has been polled, and past any transaction's markers and aborted records that followed it."""

    async def poll(self, seconds: float, most: int = 10_000) -> Polled:
        """Waits that long for a first record. Raises OffsetsGone."""

    async def commit(self, marks: Mapping[Partition, int | tuple[int, str]]) -> bool:
        """False if the group has given the partitions to another member."""


class Log(ABC):
    name: str  # for messages

    @abstractmethod
    async def ensure(self, topics: Sequence[Topic]) -> dict[str, int]:
        """Creates the topics that are missing. Returns each one's number of partitions."""

    @abstractmethod
    async def topics(self) -> list[str]: ...

    @abstractmethod
    async def partitions(self, topic: str) -> list[Partition]: ...

    @abstractmethod
    async def leaderless(self, partitions: Collection[Partition]) -> set[Partition]:
        """Those that cannot be read or written until a broker comes back."""

    @abstractmethod
    async def configs(self, topic: str) -> dict[str, str]:
        """None at all, if this client may not see them."""

    @abstractmethod
    async def send(self, records: Iterable[Outgoing]) -> list[int]:
        """Returns the records' offsets once every one is safely stored, and raises if any was refused."""

    @abstractmethod
    async def send_bulk(self, partition: Partition, value: bytes) -> int:
        """Sends a large record so that nothing urgent queues behind it, and gives its offset."""

    @abstractmethod
    async def committed(self, group: str, partitions: Sequence[Partition]) -> dict[Partition, Mark]:
        """Of those partitions that have a mark."""

    @abstractmethod
    async def trim(self, partition: Partition, before: int) -> None:
        """If it can. What is left now goes with the next trim."""

    @abstractmethod
    async def configure(self, topic: str, configs: Mapping[str, str]) -> bool:
        """Changes these of its settings, and says whether that was allowed."""

    @abstractmethod
    async def offset_at(self, partition: Partition, time: int) -> int:
        """Of the first record that was written at or after a time in milliseconds, or else the end."""

    async def remove(self, topic: str, chosen: Callable[[Record], bool]) -> int | None:
        """Deletes single records, and says how many; None if it cannot. Their offsets are left as gaps."""
        return None

    async def hold(self, partition: Partition, start: int) -> None:
        """Keeps the records from an offset on, whatever the topic's retention, where that is in its power."""
        return

    def partition_of(self, key: bytes, count: int) -> int:
        """To which `send` sends a record with that key."""
        return 0

    async def scrub(self, after: Partition) -> None:
        """Leaves nothing on the disk of what has been trimmed or removed, where that is in its power.

        The costly part is done once for each time that `after` has been trimmed. Only a worker may call it.
        """
        return

    async def is_scrubbed(self, after: Partition, offset: int) -> bool:
        """Whether that record has been trimmed, and `scrub` has run since."""
        return (await self.bounds([after]))[after].start > offset

    async def bounds(self, partitions: Collection[Partition]) -> dict[Partition, range]:
        """The offsets that each holds."""
        async with self.consumer() as reader:
            first, end = await reader.beginning_offsets(partitions), await reader.end_offsets(partitions)
        return {partition: range(first[partition], end[partition]) for partition in partitions}

    @abstractmethod
    def consumer(self, group: str | None = None, **options: Any) -> AbstractAsyncContextManager[Reader]:
        """`options` tune Kafka's consumer, under its own names."""

    def read_all(self, partition: Partition, start: int = 0, stop: int | None = None) -> AsyncGenerator[Record, None]:
        """Everything that the partition holds now, up to any `stop`. A negative `start` counts from the end."""
        return self._read(partition, start, stop, forever=False)

    def tail(self, partition: Partition, start: int) -> AsyncGenerator[Record, None]:
        return self._read(partition, start, None, forever=True)

    async def _read(
        self, partition: Partition, start: int, stop: int | None, *, forever: bool
    ) -> AsyncGenerator[Record, None]:
        # A broker answers a fetch as soon as it has a record, so a long wait only saves idle requests.
        async with self.consumer(
            max_partition_fetch_bytes=8 * 2**20, fetch_max_wait_ms=500 if forever else 10
        ) as reader:
            reader.assign([partition])
            end = (await reader.end_offsets([partition]))[partition]
            reader.seek(partition, start if start >= 0 else max(end + start, 0))
            while forever or await reader.position(partition) < (end if stop is None else min(end, stop)):
                try:
                    for record in (await reader.poll(0.5)).get(partition, ()):
                        if stop is not None and record.offset >= stop:
                            return
                        yield record
                except OffsetsGone:  # that part has been trimmed
                    reader.seek(partition, (await reader.beginning_offsets([partition]))[partition])
