"""Sends readings to the input topic."""

import asyncio
import time
from collections.abc import Callable

import numpy as np
import polars as pl

from offbeat.base.durations import SECOND
from offbeat.service.ingest.sources import OWN_JSON
from offbeat.service.storage import open_log
from offbeat.service.topics import WEEK
from offbeat.settings import Settings
from offbeat_connectors.files.spool import Spool
from offbeat_connectors.formats import json as json_format
from offbeat_connectors.log.interface import Outgoing, Topic

BATCH = 20_000


async def publish(
    readings: Spool, settings: Settings, speed: float | None, on_progress: Callable[[int, int], None]
) -> None:
    """In order of arrival, at `speed` times real time or else flat out. Keys keep each entity's order."""
    kafka, headers = settings.topics, [OWN_JSON]
    async with open_log(settings) as cluster:
        await cluster.ensure([Topic(kafka.input, kafka.partitions, WEEK)])
        started, first, total = time.monotonic(), None, 0
        for block in readings.in_order_of_arrival():
            times, sent = block["arrival"].dt.epoch("us").to_numpy(), 0
            first = times[0] if first is None else first
            due = (times - first) / SECOND / (speed or np.inf)
            while sent < len(block):
                await asyncio.sleep(due[sent] - (time.monotonic() - started))
                ready = int(np.searchsorted(due, time.monotonic() - started, side="right"))
                batch = block[sent : min(ready, sent + BATCH)]
                pairs = zip(json_format.encode(batch), batch["entity"].cast(pl.Binary), strict=True)
                await cluster.send(Outgoing(kafka.input, value, key, None, headers) for value, key in pairs)
                sent, total = sent + len(batch), total + len(batch)
                on_progress(total, len(readings))
