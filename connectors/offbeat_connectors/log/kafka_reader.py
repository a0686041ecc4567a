"""aiokafka's consumer as a Reader."""

from collections.abc import Collection, Iterable, Mapping
from re import Pattern

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition, errors

from offbeat_connectors.log.interface import Listener, OffsetsGone, Partition, Polled
from offbeat_connectors.log.kafka_errors import translated


class KafkaReader:
    def __init__(self, consumer: AIOKafkaConsumer, group: str | None) -> None:
        self._consumer, self._as = consumer, f' as the group "{group}"' if group else ""
        self._subscribed = False

    def subscribe(self, topics: list[str] | Pattern[str], listener: Listener) -> None:
        wanted = {"topics": topics} if isinstance(topics, list) else {"pattern": topics.pattern}
        self._subscribed = True
        self._consumer.subscribe(**wanted, listener=_Relay(listener))

    def assign(self, partitions: Collection[Partition]) -> None:
        self._consumer.assign(theirs(partitions))

    def assignment(self) -> set[Partition]:
        return set(map(Partition._make, self._consumer.assignment()))

    def seek(self, partition: Partition, offset: int) -> None:
        self._consumer.seek(TopicPartition(*partition), offset)

    def pause(self, *partitions: Partition) -> None:
        self._consumer.pause(*theirs(partitions))

    def resume(self, *partitions: Partition) -> None:
        self._consumer.resume(*theirs(partitions))

    def paused(self) -> set[Partition]:
        return set(map(Partition._make, self._consumer.paused()))

    async def beginning_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        with translated(lambda: f"describe {topics_of(partitions)}"):
            found = await self._consumer.beginning_offsets(theirs(partitions))
        return {partition: found[partition] for partition in partitions}

    async def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        with translated(lambda: f"describe {topics_of(partitions)}"):
            found = await self._consumer.end_offsets(theirs(partitions))
        return {partition: found[partition] for partition in partitions}

    async def offset_at(self, partition: Partition, time: int) -> int:
        end = (await self.end_offsets([partition]))[partition]
        with translated(f'describe "{partition.topic}"'):
            found = (await self._consumer.offsets_for_times({TopicPartition(*partition): max(time, 0)}))[partition]
        return int(found.offset) if found else end

    async def position(self, partition: Partition) -> int:
        with translated(self._reading):
            return int(await self._consumer.position(TopicPartition(*partition)))

    async def poll(self, seconds: float, most: int = 10_000) -> Polled:
        with translated(self._reading):
            try:
                polled = await self._consumer.getmany(timeout_ms=seconds * 1000, max_records=most)
            except errors.NoOffsetForPartitionError:  # fetched before it was paused
                return {}
            except errors.OffsetOutOfRangeError as error:
                raise OffsetsGone({Partition(*part): offset for part, offset in error.args[0].items()}) from None
        return {Partition(*partition): records for partition, records in polled.items()}

    async def commit(self, marks: Mapping[Partition, int | tuple[int, str]]) -> bool:
        if self._expelled():
            return False
        with translated(lambda: f"commit offsets of {topics_of(marks)}{self._as}"):
            try:
                await self._consumer.commit({TopicPartition(*partition): mark for partition, mark in marks.items()})
            except (errors.CommitFailedError, errors.IllegalStateError):
                return False
        return not self._expelled()

    def _expelled(self) -> bool:
        """Whether it has lost its place in the group, and has yet to join again.

        aiokafka then commits with no generation, as a consumer outside any group would, and a broker accepts that
        whenever the group is empty. It has no public way to ask.
        """
        return self._subscribed and self._consumer._coordinator.generation < 0

    def _reading(self) -> str:
        return f"read {topics_of(self._consumer.assignment()) or 'its topics'}{self._as}"


class _Relay(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        await self._listener.revoked()

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        await self._listener.assigned(list(map(Partition._make, assigned)))


def theirs(partitions: Iterable[Partition]) -> list[TopicPartition]:
    return list(map(TopicPartition._make, partitions))


def topics_of(partitions: Iterable[Partition]) -> str:
    return ", ".join(sorted({f'"{partition.topic}"' for partition in partitions}))
