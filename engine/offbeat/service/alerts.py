"""The alerts topic, in both directions."""

import asyncio
from collections.abc import Callable, Iterable
from itertools import compress

import msgspec

from offbeat.base.episodes import Episode
from offbeat.engine.engine import Engine
from offbeat.intake.journal import partitions_of
from offbeat.service.context import Context, wall_clock
from offbeat_connectors.log.interface import Outgoing, Partition

TAIL = 20_000  # records of each partition: far more than are written between two snapshots


def outgoing(context: Context, episodes: Iterable[Episode]) -> list[Outgoing]:
    topic = context.kafka.alerts_topic
    return [Outgoing(topic, msgspec.json.encode(episode.message()), episode.id.encode()) for episode in episodes]


def take_from(context: Context, engine: Engine) -> list[Outgoing]:
    news = engine.alerts.take_news()
    context.metrics.count_news(news, wall_clock())
    return outgoing(context, news)


async def latest(context: Context) -> list[Episode]:
    cluster = context.cluster
    partitions = await cluster.partitions(context.kafka.alerts_topic)
    found = [
        Episode.from_message(record.value) for part in partitions async for record in cluster.read_all(part, -TAIL)
    ]
    return list(filter(None, found))


async def of_partition(context: Context, number: int) -> list[Episode]:
    """Returns the latest messages about the alerts of one journal partition's entities, in order."""
    episodes = [episode for episode in await latest(context) if episode.rule]
    homes = partitions_of([episode.entity or "" for episode in episodes], context.partitions)
    return sorted(compress(episodes, homes == number), key=lambda episode: episode.offset or 0)


async def follow(context: Context, on_episode: Callable[[Episode, float], None]) -> None:
    async def read(partition: Partition) -> None:
        async for record in context.cluster.tail(partition, -TAIL):
            if episode := Episode.from_message(record.value):
                on_episode(episode, record.timestamp)

    async with asyncio.TaskGroup() as tasks:
        for partition in await context.cluster.partitions(context.kafka.alerts_topic):
            tasks.create_task(read(partition))
