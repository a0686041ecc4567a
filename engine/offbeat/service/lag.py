"""Watches the broker: whether it answers, which partitions have no leader, and how far behind this worker is."""

import asyncio
import time

from offbeat.service.context import Context, log
from offbeat.service.ingest.intake_loop import IntakeLoop
from offbeat.service.serving.engine_loop import EngineLoop
from offbeat_connectors.errors import Outage
from offbeat_connectors.log.interface import Partition

WATCH_SECONDS = 1.0
PATIENCE_SECONDS = 5.0
RECONNECT_SECONDS = 30.0


async def watch(context: Context, intake: IntakeLoop, engines: EngineLoop, healthy: asyncio.Event) -> None:
    """Measures lag by asking the broker, since a paused consumer stops hearing of new records."""
    answered, waiting, cluster = time.monotonic(), set[Partition](), context.cluster
    async with cluster.consumer() as asker:
        while True:
            inputs = dict(intake.positions)
            journal = {partition: owned.engine.offset + 1 for partition, owned in engines.owned.items()}
            partitions, lost, ends = {*intake.partitions, *journal}, None, None
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    lost = await cluster.leaderless(partitions | {Partition(context.kafka.own("journal"), 0)})
                    ends = await asker.end_offsets(partitions - lost) if partitions - lost else {}
            except (TimeoutError, Outage):
                pass
            if lost is None:
                if healthy.is_set():
                    log.warning("%s is not answering", cluster.name)
                healthy.clear()
                # aiokafka would retry for ever with an old password or address. Starting again reads them afresh.
                if time.monotonic() - answered >= RECONNECT_SECONDS:
                    raise Outage(f"{cluster.name} has stopped answering")
            else:
                for partition in sorted(lost - waiting):
                    log.error("%s partition %d has no leader, so it waits for its broker", *partition)
                for partition in sorted((waiting - lost) & partitions):
                    log.info("%s partition %d has a leader again", *partition)
                context.metrics.leaderless.set(len(lost))
                if not (healthy.is_set() or waiting):
                    log.info("%s is answering again", cluster.name)
                answered, waiting = time.monotonic(), lost
                (healthy.set if lost <= intake.partitions else healthy.clear)()  # all input needs the journal
            for gauge, positions in ((context.metrics.lag, inputs), (context.metrics.journal_lag, journal)):
                if ends is not None:
                    gauge.set(sum(max(ends.get(partition, 0) - offset, 0) for partition, offset in positions.items()))
            await asyncio.sleep(WATCH_SECONDS)
