"""`offbeat erase`."""

import asyncio
import logging
from contextlib import ExitStack, suppress

from offbeat.base.errors import UsageError
from offbeat.service import erasures
from offbeat.service.storage import open_used_log
from offbeat.service.topics import insist_on_topics
from offbeat.settings import HttpSettings, Settings
from offbeat_connectors.errors import ConnectorError
from offbeat_connectors.log.embedded import only_worker


def erase(entity: str, settings: Settings, seconds: float) -> None:
    number, receipt = asyncio.run(_erase(entity, settings, seconds))
    if receipt is None:
        raise UsageError(
            f"the erasure {number} is on record, and has not finished. A worker carries it out, and its log says "
            f"what it waits for. The receipt will be at /api/erase?id={number}"
        )
    others = f", and {receipt.names - 1} more that it was merged with" if receipt.names > 1 else ""
    print(f"Erasure {number} finished at {receipt.finished:%Y-%m-%d %H:%M:%S} UTC.")
    print(
        f"It covered that name{others}." if receipt.found else "Nothing was found under that name; check its spelling."
    )
    for heading, items in (("Erased", receipt.erased), ("Out of Offbeat's reach", receipt.out_of_reach)):
        print(f"\n{heading}:", *(f"- {item}" for item in items), sep="\n")


async def _erase(entity: str, settings: Settings, seconds: float) -> tuple[str, erasures.Receipt | None]:
    async with open_used_log(settings) as cluster:
        await insist_on_topics(cluster, settings)
        erasing = erasures.erase(cluster, settings.topics, erasures.entity_named(entity), seconds)
        with ExitStack() as stack:
            if settings.kafka or not _became_worker(stack, settings):
                return await erasing
            from offbeat.service.run import run

            logging.getLogger("offbeat").setLevel(logging.WARNING)
            own, stop = settings.model_copy(update={"http": HttpSettings(port=0), "mllp": None}), asyncio.Event()
            worker, request = asyncio.create_task(run(own, None, stop)), asyncio.create_task(erasing)
            await asyncio.wait([worker, request], return_when=asyncio.FIRST_COMPLETED)
            stop.set()
            await worker
            if not request.done():
                raise UsageError("the erasure was interrupted, and goes on when a worker next runs")
            return request.result()


def _became_worker(stack: ExitStack, settings: Settings) -> bool:
    """With no service on an embedded journal, the command runs one for as long as it takes."""
    with suppress(ConnectorError):
        stack.enter_context(only_worker(settings.state_dir))
        return True
    return False
