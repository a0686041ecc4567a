"""`offbeat feed`: a simulated ward without end, sent to the input topic."""

import asyncio
import secrets
from contextlib import suppress

import polars as pl

from offbeat.demo import ward
from offbeat.service.ingest.publish import publish
from offbeat.settings import Settings
from offbeat_connectors.columns import from_frame
from offbeat_connectors.files.spool import Spool

ROUND_HOURS = 24 * 30


async def feed(settings: Settings, beds: int, speed: float, seconds: float | None) -> None:
    """Each round has patients of its own, so none is sent back in time, even by a restart."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while True:
                seed = secrets.randbelow(10_000)
                readings = ward.with_discharges(ward.readings(beds, ROUND_HOURS, seed))
                readings = from_frame(readings.with_columns(pl.col("entity") + f"-{seed:04}"), None)
                with Spool(None, [readings]) as spool:
                    await publish(spool, settings, speed, lambda done, total: None)
