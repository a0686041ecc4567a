"""Kafka clients with every default that could lose data set explicitly."""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, OffsetAndMetadata, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.partitioner import murmur2

from offbeat_connectors.access import Access, Outage
from offbeat_connectors.header_names import tolerate_any_header_name
from offbeat_connectors.log import Log, Outgoing, Topic
from offbeat_connectors.readings import ConnectorError

CLOSE_SECONDS = 3
# A rebalance waits for every member to finish its batch and write its snapshots.
REBALANCE_TIMEOUT_MS = 120_000
# Waiting does not mend these.
_FORBIDDEN = (
    *(errors.TopicAuthorizationFailedError, errors.GroupAuthorizationFailedError),
    *(errors.ClusterAuthorizationFailedError, errors.SaslAuthenticationFailed, errors.PolicyViolationError),
    *(errors.MessageSizeTooLargeError, errors.RecordListTooLargeError, errors.RecordTooLargeError),
    *(errors.InvalidSessionTimeoutError, errors.InconsistentGroupProtocolError, errors.UnsupportedVersionError),
)
KEY_SECONDS = 600  # for which keys' hashes are cached, so that the names of closed entities do not pile up
_CLOSING: set[asyncio.Task[None]] = set()

# At DEBUG aiokafka logs keys and values. Below CRITICAL it repeats itself many times a second during an outage.
logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
tolerate_any_header_name()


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
        self._producer, self._hauler = AIOKafkaProducer(**safely), AIOKafkaProducer(**safely)
        self._keys_since = time.monotonic()

    async def ensure(self, topics: Sequence[Topic]) -> dict[str, int]:
        existing = set(await self._admin.list_topics())
        if missing := [topic for topic in topics if topic.name not in existing]:
            brokers = len((await self._admin.describe_cluster())["brokers"])
            copies = {"min.insync.replicas": "2"} if brokers >= 3 else {}  # or "all replicas" can mean one
            wanted = [NewTopic(t.name, t.partitions, min(brokers, 3), None, {**t.configs, **copies}) for t in missing]
            for name, code, *_ in (await self._admin.create_topics(wanted)).topic_errors:
                if code and (error := errors.for_code(code)) is not errors.TopicAlreadyExistsError:
                    kind = Outage if error.retriable else ConnectorError
                    raise kind(f'Kafka refused to create the topic "{name}": {error.message}')
        return {topic.name: len(await self._producer.partitions_for(topic.name)) for topic in topics}

    async def send(self, records: Iterable[Outgoing]) -> list[int]:
        if time.monotonic() - self._keys_since >= KEY_SECONDS:
            _hash.cache_clear()
            self._keys_since = time.monotonic()
        records, producer, counts = list(records), self._producer, {}
        for topic in {record.topic for record in records}:
            counts[topic] = len(await producer.partitions_for(topic))
        places: dict[tuple[str, int], list[int]] = defaultdict(list)
        for place, (topic, _, key, partition, _) in enumerate(records):
            if partition is None:
                partition = random.randrange(counts[topic]) if key is None else _hash(key) % counts[topic]
            places[topic, partition].append(place)
        # Whole batches, since the producer takes ten times as long over a record that it is given singly.
        deliveries = []
        for (topic, partition), own in places.items():
            batch, first = producer.create_batch(), 0
            for count, place in enumerate(own):
                _, value, key, _, headers = records[place]
                while not batch.append(timestamp=None, key=key, value=value, headers=headers):
                    deliveries.append((own[first:count], await producer.send_batch(batch, topic, partition=partition)))
                    batch, first = producer.create_batch(), count
            deliveries.append((own[first:], await producer.send_batch(batch, topic, partition=partition)))
        offsets = [0] * len(records)
        for own, delivery in deliveries:
            for offset, place in enumerate(own, (await delivery).offset):
                offsets[place] = offset
        return offsets

    async def haul(self, partition: TopicPartition, value: bytes) -> int:
        """On a connection of its own."""
        return int((await self._hauler.send_and_wait(partition.topic, value, partition=partition.partition)).offset)

    async def committed(self, group: str, partitions: Sequence[TopicPartition]) -> dict[TopicPartition, Any]:
        while True:
            try:
                found: dict[TopicPartition, OffsetAndMetadata] = await self._admin.list_consumer_group_offsets(
                    group, partitions=list(partitions)
                )
                # While the group's coordinator is loading or moving, aiokafka drops the error and gives nothing.
                if found.keys() >= set(partitions):
                    return {partition: mark for partition, mark in found.items() if mark.offset >= 0}
            except errors.KafkaError as error:
                if not error.retriable:
                    raise
            await asyncio.sleep(0.2)

    async def configs(self, topic: str) -> dict[str, str]:
        (reply,) = await self._admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
        return {name: value for resource in reply.resources for name, value, *_ in resource[-1]}

    async def trim(self, partition: TopicPartition, before: int) -> None:
        await self._admin.delete_records({partition: RecordsToDelete(before)})

    @asynccontextmanager
    async def consumer(self, group: str | None = None, **options: Any) -> AsyncIterator[AIOKafkaConsumer]:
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
            await consumer.start()
            yield consumer
        finally:
            await _close(consumer.stop())

    async def topics(self) -> list[str]:
        return list(await self._admin.list_topics())

    async def partitions(self, topic: str) -> list[TopicPartition]:
        return [TopicPartition(topic, number) for number in sorted(await self._producer.partitions_for(topic))]

    async def _start(self) -> None:
        await self._admin.start()
        await asyncio.gather(self._producer.start(), self._hauler.start())

    async def _stop(self) -> None:
        await asyncio.gather(*map(_close, (self._producer.stop(), self._hauler.stop(), self._admin.close())))


@asynccontextmanager
async def connect(access: Access) -> AsyncIterator[Cluster]:
    """Kafka's errors leave the block as ConnectorError, or as Outage where trying again may help."""
    cluster = Cluster(access)
    try:
        try:
            await cluster._start()
        except _FORBIDDEN:
            raise
        except (errors.KafkaError, OSError):
            raise await access.diagnose() from None
        yield cluster
    except _FORBIDDEN as error:
        raise ConnectorError(f"Kafka at {access.bootstrap} refused a request: {type(error).__name__}") from error
    except (errors.KafkaError, TimeoutError, ConnectionError) as error:
        raise Outage(f"Kafka at {access.bootstrap} failed: {type(error).__name__}") from error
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
