"""Kafka clients with every default that could lose data set explicitly."""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.partitioner import murmur2

from offbeat_connectors.log.interface import Log, Mark, Outgoing, Partition, Topic
from offbeat_connectors.log.kafka_access import Access
from offbeat_connectors.log.kafka_errors import FORBIDDEN, retried, translated
from offbeat_connectors.log.kafka_headers import tolerate_any_header_name
from offbeat_connectors.log.kafka_reader import KafkaReader, theirs, topics_of
from offbeat_connectors.log.kafka_topics import REPLICAS, create_topic

log = logging.getLogger("offbeat.kafka")
TRIM_SECONDS, REMIND_SECONDS = 5, 3600
CLOSE_SECONDS = 3
# A rebalance waits for every member to finish its batch and write its snapshots.
REBALANCE_TIMEOUT_MS = 120_000
KEY_SECONDS = 600  # for which keys' hashes are cached, so that the names of closed entities do not pile up
_SET_ON_TOPIC = 1  # as the source of a setting
_CLOSING: set[asyncio.Task[None]] = set()

# At DEBUG aiokafka logs keys and values. Below CRITICAL it repeats itself many times a second during an outage.
logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


@lru_cache(2**18)
def _hash(key: bytes) -> int:
    """As Java's producer picks a partition."""
    return int(murmur2(key)) & 0x7FFFFFFF


class Cluster(Log):
    """An admin client, two producers, and a source of consumers."""

    name = "Kafka"

    def __init__(self, access: Access) -> None:
        self._connection = {"bootstrap_servers": access.bootstrap, "client_id": "offbeat"} | access.security()
        self._admin = AIOKafkaAdminClient(**self._connection)
        # Uncompressed: aiokafka's lz4 took a sixth of the CPU. A topic's compression.type has the broker do it instead.
        safely = self._connection | {"acks": "all", "enable_idempotence": True, "max_batch_size": 512 * 1024}
        self._producer, self._bulk_producer = AIOKafkaProducer(**safely), AIOKafkaProducer(**safely)
        self._keys_since = time.monotonic()
        self._untrimmed: dict[str, float] = {}  # when the log last said so, by topic

    async def ensure(self, topics: Sequence[Topic]) -> dict[str, int]:
        with translated("list and create topics"):
            existing = {one["topic"]: one["partitions"] for one in await retried(self._admin.describe_topics)}
            # No fewer than Kafka keeps of its own offsets, for a cluster that does not count brokers that are down.
            usual = max((len(part["replicas"]) for part in existing.get("__consumer_offsets", ())), default=1)
            for topic in (topic for topic in topics if topic.name not in existing):
                await create_topic(self._admin, topic, min(usual, REPLICAS))
        return {topic.name: len(await self.partitions(topic.name)) for topic in topics}

    async def send(self, records: Iterable[Outgoing]) -> list[int]:
        if time.monotonic() - self._keys_since >= KEY_SECONDS:
            _hash.cache_clear()
            self._keys_since = time.monotonic()
        records, producer, counts = list(records), self._producer, {}
        for topic in {record.topic for record in records}:
            counts[topic] = len(await self.partitions(topic))
        places: dict[tuple[str, int], list[int]] = defaultdict(list)
        for place, (topic, _, key, partition, _) in enumerate(records):
            if partition is None:
                partition = random.randrange(counts[topic]) if key is None else _hash(key) % counts[topic]
            places[topic, partition].append(place)
        # Whole batches, since the producer takes ten times as long over a record that it is given singly.
        deliveries, offsets = [], [0] * len(records)
        with translated(lambda: f'write to "{topic}"'):
            for (topic, partition), own in places.items():
                batch, first = producer.create_batch(), 0
                for count, place in enumerate(own):
                    _, value, key, _, headers = records[place]
                    while not batch.append(timestamp=None, key=key, value=value, headers=headers):
                        deliveries.append(
                            (own[first:count], await producer.send_batch(batch, topic, partition=partition))
                        )
                        batch, first = producer.create_batch(), count
                deliveries.append((own[first:], await producer.send_batch(batch, topic, partition=partition)))
            for own, delivery in deliveries:
                topic = records[own[0]].topic
                for offset, place in enumerate(own, (await delivery).offset):
                    offsets[place] = offset
        return offsets

    def partition_of(self, key: bytes, count: int) -> int:
        return _hash(key) % count

    async def send_bulk(self, partition: Partition, value: bytes) -> int:
        """On a connection of its own."""
        with translated(f'write to "{partition.topic}"'):
            return int(
                (await self._bulk_producer.send_and_wait(partition.topic, value, partition=partition.partition)).offset
            )

    async def committed(self, group: str, partitions: Sequence[Partition]) -> dict[Partition, Mark]:
        with translated(lambda: f'describe the group "{group}" on {topics_of(partitions)}'):
            while True:
                try:
                    found = await self._admin.list_consumer_group_offsets(group, partitions=theirs(partitions))
                    # While the group's coordinator is loading or moving, aiokafka drops the error and gives nothing.
                    if found.keys() >= set(partitions):
                        return {part: Mark(*found[part]) for part in partitions if found[part].offset >= 0}
                except errors.KafkaError as error:
                    if not error.retriable:
                        raise
                await asyncio.sleep(0.2)

    async def leaderless(self, partitions: Collection[Partition]) -> set[Partition]:
        with translated(lambda: f"describe {topics_of(partitions)}"):
            topics = await retried(lambda: self._admin.describe_topics(sorted({part.topic for part in partitions})))
        return {
            partition
            for one in topics
            for part in one["partitions"]
            if part["leader"] < 0 and (partition := Partition(one["topic"], part["partition"])) in partitions
        }

    async def configs(self, topic: str) -> dict[str, str]:
        return {name: value for name, value, *_ in await self._described(topic)}

    async def configure(self, topic: str, configs: Mapping[str, str]) -> bool:
        """The request replaces all of a topic's own settings, so the others are sent again."""
        described = await self._described(topic)
        own = {name: value for name, value, _, source, *_ in described if source == _SET_ON_TOPIC}
        if not described or configs.items() <= {name: value for name, value, *_ in described}.items():
            return bool(described)
        with translated(f'change the settings of "{topic}"'):
            resource = ConfigResource(ConfigResourceType.TOPIC, topic, own | dict(configs))
            (reply,) = await retried(lambda: self._admin.alter_configs([resource]))
        return not any(code for code, *_ in reply.resources)

    async def _described(self, topic: str) -> list[Any]:
        with translated(f'describe the settings of "{topic}"'):
            (reply,) = await retried(
                lambda: self._admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
            )
        return [entry for resource in reply.resources for entry in resource[-1]]

    async def offset_at(self, partition: Partition, time: int) -> int:
        async with self.consumer() as reader:
            return await reader.offset_at(partition, time)

    async def trim(self, partition: Partition, before: int) -> None:
        try:
            async with asyncio.timeout(TRIM_SECONDS):
                await retried(lambda: self._admin.delete_records({TopicPartition(*partition): RecordsToDelete(before)}))
        except (errors.KafkaError, TimeoutError, ConnectionError) as error:
            if time.monotonic() - self._untrimmed.get(partition.topic, -REMIND_SECONDS) >= REMIND_SECONDS:
                self._untrimmed[partition.topic] = time.monotonic()
                reason = getattr(error, "message", type(error).__name__)
                log.warning(
                    'cannot trim the topic "%s" (%s), so it grows until Kafka allows that', partition.topic, reason
                )

    @asynccontextmanager
    async def consumer(self, group: str | None = None, **options: Any) -> AsyncIterator[KafkaReader]:
        consumer = AIOKafkaConsumer(
            **self._connection,
            group_id=group,
            enable_auto_commit=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            partition_assignment_strategy=(RangePartitionAssignor,),
            rebalance_timeout_ms=REBALANCE_TIMEOUT_MS,
            metadata_max_age_ms=10_000,
            **{"fetch_max_wait_ms": 100} | options,
        )
        try:
            with translated("connect a consumer"):
                await consumer.start()
            tolerate_any_header_name(consumer)
            yield KafkaReader(consumer, group)
        finally:
            await _close(consumer.stop())

    async def topics(self) -> list[str]:
        with translated("list topics"):
            return list(await retried(self._admin.list_topics))

    async def partitions(self, topic: str) -> list[Partition]:
        with translated(f'describe "{topic}"'):
            return [Partition(topic, number) for number in sorted(await self._producer.partitions_for(topic))]

    async def _start(self) -> None:
        await self._admin.start()
        await asyncio.gather(self._producer.start(), self._bulk_producer.start())

    async def _stop(self) -> None:
        await asyncio.gather(*map(_close, (self._producer.stop(), self._bulk_producer.stop(), self._admin.close())))


@asynccontextmanager
async def connect(access: Access) -> AsyncIterator[Cluster]:
    cluster = Cluster(access)
    try:
        with translated(f"let this client in at {access.bootstrap} as a producer, which needs Write on some topic"):
            try:
                await cluster._start()
            except FORBIDDEN:
                raise
            except (errors.KafkaError, OSError):
                raise await access.diagnose() from None
        yield cluster
    finally:
        await cluster._stop()


async def _close(closing: Awaitable[None]) -> None:
    """With the broker gone, aiokafka's clients can wait for ever. They finish in the background when it is back: one
    that was cancelled half way could go on sending heartbeats."""

    async def quietly() -> None:
        with suppress(errors.KafkaError, OSError):
            await closing

    _CLOSING.add(task := asyncio.create_task(quietly()))
    task.add_done_callback(_CLOSING.discard)
    await asyncio.wait([task], timeout=CLOSE_SECONDS)
