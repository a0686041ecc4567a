"""What the service's loops share."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from offbeat.intake.entity_table import EntityTable
from offbeat.metrics import Metrics
from offbeat.service.erasures import ENTITIES, Erased
from offbeat.service.signing import signature
from offbeat.settings import KafkaSettings, Settings
from offbeat_connectors.log.interface import MAX_RECORD_BYTES, Log, Outgoing, Partition

log = logging.getLogger("offbeat")
LEAD_SECONDS = 0.2
Result = TypeVar("Result")


def wall_clock() -> int:
    return time.time_ns() // 1000


async def while_leading(leading: Callable[[], bool | None], work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Runs work that one worker does for the whole group. `leading` gives None during a rebalance."""
    while True:
        await asyncio.sleep(LEAD_SECONDS)
        if leading():
            async with asyncio.TaskGroup() as tasks:
                task = tasks.create_task(work())
                while leading() is not False:  # noqa: ASYNC110
                    await asyncio.sleep(LEAD_SECONDS)
                task.cancel()


class Compute:
    """Runs work on one thread: what it touches needs no locks, and the event loop stays free for heartbeats."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)

    async def __call__(self, work: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


@dataclass
class Context:
    settings: Settings
    kafka: KafkaSettings
    cluster: Log
    metrics: Metrics
    partitions: int  # of the journal
    compute: Compute = field(default_factory=lambda: Compute("engine"))
    table: EntityTable = field(default_factory=EntityTable)  # as this worker last read it
    erased: Erased = field(default_factory=Erased)

    def dead_letter(
        self,
        record: bytes | None,
        reason: str,
        topic: str,
        partition: int,
        offset: int,
        key: bytes | None = None,
        entities: list[str] | None = None,
    ) -> Outgoing:
        """The record as it came, so that it can be mended and sent again. Headers say why and from where."""
        facts = {"reason": reason, "topic": topic, "partition": partition, "offset": offset, "size": len(record or b"")}
        headers = [(f"offbeat.{name}", str(fact)[:1024].encode()) for name, fact in facts.items()]
        headers += signature(self.settings)
        if entities and len(listed := json.dumps(entities).encode()) <= 1024:
            headers.append((ENTITIES, listed))
        return Outgoing(
            self.kafka.dead_letter_topic, (record or b"")[:MAX_RECORD_BYTES], key and key[:1024], headers=headers
        )

    def report_gap(self, partition: Partition, wanted: int, earliest: int) -> None:
        log.error(
            "%s partition %d: offsets %d to %d were deleted before they were read",
            *partition,
            wanted,
            earliest - 1,
        )
        self.metrics.gaps.labels(partition.topic).inc(earliest - wanted)
