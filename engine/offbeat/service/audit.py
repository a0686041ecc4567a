"""What was published, read back from its topics. What has been erased, or is another deployment's, is left out."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import suppress
from datetime import datetime
from typing import Literal
from urllib.parse import quote

import msgspec

from offbeat.base.arrays import FOREVER, NEVER
from offbeat.base.durations import SECOND, to_micros
from offbeat.base.episodes import Episode
from offbeat.service.erasures import ENTITIES, Erased, offset_of
from offbeat.service.signing import has_always_signed, is_foreign
from offbeat.settings import KafkaSettings
from offbeat_connectors.log.interface import Log, Partition, Record
from offbeat_connectors.readings import NAMESAKE

SENDING = 10 * SECOND  # the longest from a forecast's issue until its record is stamped
FIRST_BLOCK, LAST_BLOCK = 1024, 2**17  # records
By = Literal["issued_at", "origin"]


class _Heading(msgspec.Struct):
    origin: datetime
    issued_at: datetime
    offset: int


def _heading(record: Record) -> _Heading | None:
    """None for what something else has written to the topic."""
    with suppress(msgspec.MsgspecError):
        return msgspec.json.decode(record.value or b"", type=_Heading)
    return None


def entities_of(kafka: KafkaSettings, record: Record) -> list[str] | None:
    """None where that is not known."""
    if record.topic == kafka.alerts_topic:
        return [episode.entity] if (episode := Episode.from_message(record.value)) and episode.entity else []
    if record.topic == kafka.dead_letter_topic:
        listed = dict(record.headers).get(ENTITIES)
        return json.loads(listed) if listed else None
    return [record.key.decode(errors="replace")] if record.key else None


def journal_offset(kafka: KafkaSettings, record: Record) -> int | None:
    """Returns the offset by which an erasure cuts a forecast or an alert. Other records have none."""
    if record.topic == kafka.output:
        return heading.offset if (heading := _heading(record)) else None
    if record.topic == kafka.alerts_topic:
        return offset_of(episode) if (episode := Episode.from_message(record.value)) else None
    return None


def is_hidden(kafka: KafkaSettings, erased: Erased, entity: str | None, record: Record) -> bool:
    """Whether a record of this entity is from before its erasure. Only those of an erased name are decoded."""
    if not erased.hides(entity, record.timestamp, -1):
        return False
    return erased.hides(entity, record.timestamp, journal_offset(kafka, record))


def owners(kafka: KafkaSettings, topic: str, names: Collection[str]) -> Callable[[Record], set[str]]:
    """Which of these entities a record is of. What could not be read is searched for their names, as whole words."""
    bare = {name: name.partition(NAMESAKE)[0] if topic == kafka.dead_letter_topic else name for name in names}
    patterns = {}
    for name, own in bare.items():
        spellings = {
            own.encode(),
            json.dumps(own)[1:-1].encode(),
            quote(own).encode(),
            own.encode("latin-1", "replace"),
        }
        patterns[name] = re.compile(rb"(?<![A-Za-z0-9])(?:%s)(?![A-Za-z0-9])" % b"|".join(map(re.escape, spellings)))

    def of(record: Record) -> set[str]:
        if (known := entities_of(kafka, record)) is not None:
            return {name for name, own in bare.items() if own in known or name in known}
        text = b"\n".join([record.key or b"", record.value or b"", dict(record.headers).get("offbeat.topic", b"")])
        return {name for name in names if patterns[name].search(text)}

    return of


async def published(
    cluster: Log,
    kafka: KafkaSettings,
    erased: Erased,
    topic: str,
    entity: str | None = None,
    times: range = range(NEVER, FOREVER),
    by: By = "issued_at",
) -> AsyncIterator[Record]:
    """In order within each entity. By "origin", an alert's time is its start."""
    whose = owners(kafka, topic, [entity]) if entity else None
    always_signed = await has_always_signed(cluster, kafka)
    for partition in await cluster.partitions(topic):
        start, stop = 0, None
        if by == "issued_at" and times != range(NEVER, FOREVER):
            start = await cluster.offset_at(partition, (times.start - SENDING) // 1000)
            stop = await cluster.offset_at(partition, (times.stop + SENDING) // 1000)
        async for record in cluster.read_all(partition, start, stop):
            if is_foreign(kafka, record, always_signed=always_signed):
                continue
            if topic == kafka.dead_letter_topic and erased.hides_letter(record.partition, record.offset):
                continue
            if (whose is None or whose(record)) and (time := _time_of(kafka, record, by)) is not None and time in times:
                names = (entities_of(kafka, record) or [entity or ""]) if erased.receipts else ()
                if not any(is_hidden(kafka, erased, name, record) for name in names):
                    yield record


def _time_of(kafka: KafkaSettings, record: Record, by: By) -> int | None:
    if record.topic == kafka.output:
        return to_micros(getattr(heading, by)) if (heading := _heading(record)) else None
    if record.topic == kafka.alerts_topic:
        if (episode := Episode.from_message(record.value)) is None:
            return None
        return episode.start if by == "origin" else 1000 * record.timestamp
    return 1000 * record.timestamp


class ForecastArchive:
    def __init__(self, cluster: Log, kafka: KafkaSettings, erased: Erased) -> None:
        self._cluster = cluster
        self._kafka = kafka
        self._erased = erased
        self._turn = asyncio.Semaphore(2)  # searches share the process with forecasting
        self._always_signed: bool | None = None  # until the first search

    async def newest(self, entity: str, time: int, by: By) -> bytes | None:
        """The forecast that a subscriber had at that time, or the newest from an origin up to it."""
        async with self._turn:
            if self._always_signed is None:
                self._always_signed = await has_always_signed(self._cluster, self._kafka)
            partitions = await self._cluster.partitions(self._kafka.output)
            home = self._cluster.partition_of(entity.encode(), len(partitions))
            for partition in sorted(partitions, key=lambda one: one.partition != home):  # the topic may have grown
                if record := await self._search(partition, entity.encode(), time, by):
                    return None if is_hidden(self._kafka, self._erased, entity, record) else record.value
        return None

    async def _search(self, partition: Partition, key: bytes, time: int, by: By) -> Record | None:
        """Backwards, in growing blocks. A restart can repeat older forecasts, so the highest `offset` counts."""
        held, size = (await self._cluster.bounds([partition]))[partition], FIRST_BLOCK
        stop = await self._cluster.offset_at(partition, (time + SENDING) // 1000) if by == "issued_at" else held.stop
        while stop > held.start:
            start, best = max(stop - size, held.start), None
            async for record in self._cluster.read_all(partition, start, stop):
                if record.key != key or is_foreign(self._kafka, record, always_signed=bool(self._always_signed)):
                    continue
                if (heading := _heading(record)) and to_micros(getattr(heading, by)) <= time:
                    best = record if best is None or heading.offset >= (_heading(best) or heading).offset else best
            if best:
                return best
            stop, size = start, min(4 * size, LAST_BLOCK)
        return None
