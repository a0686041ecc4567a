"""The alerts topic, in both directions."""

import asyncio
from collections.abc import Callable, Iterable
from itertools import compress

import msgspec

from offbeat.base.episodes import Episode
from offbeat.engine.engine import Engine
from offbeat.intake.journal import partitions_of
from offbeat.service.context import Context, wall_clock
from offbeat.service.signing import signature
from offbeat_connectors.log.interface import Outgoing, Partition, Record

TAIL = 20_000  # records of each partition: far more than are written between two snapshots
# Rules' alerts all go to one partition. There they stay in order, and a report's are one batch, which is stored whole.
HOME = 0
WRITER = "offbeat.writer"  # a header: the worker process that published a rule's alert


def outgoing(context: Context, episodes: Iterable[Episode]) -> list[Outgoing]:
    topic = context.kafka.alerts_topic
    return [
        Outgoing(
            topic, msgspec.json.encode(episode.message()), episode.id.encode(), headers=signature(context.settings)
        )
        for episode in episodes
    ]


def take_from(context: Context, engine: Engine, writer: str) -> list[Outgoing]:
    news = engine.alerts.take_news()
    context.metrics.count_news(news, wall_clock())
    headers = [(WRITER, writer.encode()), *signature(context.settings)]
    return [record._replace(partition=HOME, headers=headers) for record in outgoing(context, news)]


def writer_of(record: Record) -> str:
    return dict(record.headers).get(WRITER, b"").decode(errors="replace")


async def latest(context: Context) -> list[Episode]:
    cluster = context.cluster
    partitions = await cluster.partitions(context.kafka.alerts_topic)
    found = [
        Episode.from_message(record.value) for part in partitions async for record in cluster.read_all(part, -TAIL)
    ]
    return list(filter(None, found))


async def of_partition(context: Context, number: int) -> tuple[list[Episode], int]:
    """Returns the latest messages about one journal partition's alerts, and the offset up to which none is missing."""
    home = Partition(context.kafka.alerts_topic, HOME)
    end = (await context.cluster.bounds([home]))[home].stop
    episodes = [episode for episode in await latest(context) if episode.rule]
    owners = partitions_of([episode.entity or "" for episode in episodes], context.partitions)
    return list(compress(episodes, owners == number)), end


async def follow(context: Context, on_episode: Callable[[Episode, Record], None]) -> None:
    async def read(partition: Partition) -> None:
        async for record in context.cluster.tail(partition, -TAIL):
            if episode := Episode.from_message(record.value):
                on_episode(episode, record)

    async with asyncio.TaskGroup() as tasks:
        for partition in await context.cluster.partitions(context.kafka.alerts_topic):
            tasks.create_task(read(partition))
