"""Window features from the snapshots and the journal, with no worker and no effect on one."""

import polars as pl

from offbeat import snapshot
from offbeat.base.errors import StateError
from offbeat.engine.engine import Engine
from offbeat.intake.journal import JournalBatch, partitions_of
from offbeat.metrics import Metrics
from offbeat.service.context import Context
from offbeat.service.snapshots import Snapshots
from offbeat.settings import Settings
from offbeat_connectors.log.interface import Log, Partition

TRIES = 5  # a worker may trim the journal while a snapshot is being loaded


async def stored_features(cluster: Log, settings: Settings, entity: str | None) -> pl.DataFrame:
    journal = await cluster.partitions(settings.topics.own("journal"))
    context = Context(settings, settings.topics, cluster, Metrics(settings), len(journal))
    wanted = journal if entity is None else [journal[partitions_of([entity], len(journal))[0]]]
    return pl.concat([(await rebuilt(context, one)).features(entity) for one in wanted]).sort("entity", "variable")


async def rebuilt(context: Context, partition: Partition) -> Engine:
    for _ in range(TRIES):
        async with context.cluster.consumer() as reader:
            snapshots = Snapshots(context, context.compute, partition, context.kafka.own("snapshots"))
            restored = await snapshots.restore(reader, any_will_do=True)
        records = [one async for one in context.cluster.read_all(partition, restored.resume_at, restored.end)]
        if len(records) == restored.end - restored.resume_at:
            engine = snapshot.load(restored.data, context.settings) if restored.data else Engine(context.settings)
            engine.apply([JournalBatch.decode(record.value, record.offset) for record in records], collect=False)
            return engine
    raise StateError("the journal is being trimmed faster than it can be read; try again when the load is lighter")
