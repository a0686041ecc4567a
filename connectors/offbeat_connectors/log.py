"""What the service needs of its storage: topics of records, and groups that keep their place. Kafka and SQLite fit.

Readers behave as aiokafka's consumer does, with its types for partitions, records, marks and errors.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiokafka import AIOKafkaConsumer, ConsumerRecord, OffsetAndMetadata, TopicPartition, errors

MAX_RECORD_BYTES = 900 * 1024  # under the 1 MiB that brokers accept by default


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
    configs: Mapping[str, str] = field(default_factory=dict)


class Log(ABC):
    name: str  # for messages

    @abstractmethod
    async def ensure(self, topics: Sequence[Topic]) -> dict[str, int]:
        """Creates the topics that are missing. Returns each one's number of partitions."""

    @abstractmethod
    async def topics(self) -> list[str]: ...

    @abstractmethod
    async def partitions(self, topic: str) -> list[TopicPartition]: ...

    @abstractmethod
    async def configs(self, topic: str) -> dict[str, str]:
        """None at all, if this client may not see them."""

    @abstractmethod
    async def send(self, records: Iterable[Outgoing]) -> list[int]:
        """Returns the records' offsets once every one is safely stored, and raises if any was refused."""

    @abstractmethod
    async def haul(self, partition: TopicPartition, value: bytes) -> int:
        """Sends a large record so that nothing urgent queues behind it, and gives its offset."""

    @abstractmethod
    async def committed(
        self, group: str, partitions: Sequence[TopicPartition]
    ) -> dict[TopicPartition, OffsetAndMetadata]:
        """Of those partitions that have a mark."""

    @abstractmethod
    async def trim(self, partition: TopicPartition, before: int) -> None: ...

    @abstractmethod
    def consumer(self, group: str | None = None, **options: Any) -> AbstractAsyncContextManager[AIOKafkaConsumer]:
        """Hands over raw bytes, commits nothing by itself, and raises rather than skip a gap."""

    def read_all(self, partition: TopicPartition, start: int = 0) -> AsyncIterator[ConsumerRecord]:
        """Everything that the partition holds now. A negative `start` counts from the end."""
        return self._read(partition, start, forever=False)

    def tail(self, partition: TopicPartition, start: int) -> AsyncIterator[ConsumerRecord]:
        return self._read(partition, start, forever=True)

    async def _read(self, partition: TopicPartition, start: int, *, forever: bool) -> AsyncIterator[ConsumerRecord]:
        # A broker answers a fetch as soon as it has a record, so a long wait only saves idle requests.
        async with self.consumer(
            max_partition_fetch_bytes=8 * 2**20, fetch_max_wait_ms=500 if forever else 10
        ) as reader:
            reader.assign([partition])
            end = (await reader.end_offsets([partition]))[partition]
            reader.seek(partition, start if start >= 0 else max(end + start, 0))
            while forever or await reader.position(partition) < end:
                try:
                    for record in (await reader.getmany(timeout_ms=500)).get(partition, ()):
                        yield record
                except errors.OffsetOutOfRangeError:  # that part has been trimmed
                    reader.seek(partition, (await reader.beginning_offsets([partition]))[partition])
