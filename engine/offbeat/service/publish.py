"""Sends readings to the input topic."""

import asyncio
import time
from collections.abc import Callable

import numpy as np
import polars as pl

from offbeat.durations import SECOND
from offbeat.service.topics import WEEK, access
from offbeat.settings import KafkaSettings
from offbeat_connectors import json_format
from offbeat_connectors.kafka import Outgoing, Topic, connect

BATCH = 20_000


async def publish(
    readings: pl.DataFrame,
    kafka: KafkaSettings,
    speed: float | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """In time order, at `speed` times real time or else flat out. Keyed by entity, so each one's order is kept."""
    readings = readings.sort("time", maintain_order=True)
    times = readings["time"].dt.epoch("us").to_numpy()
    due = (times - times[:1]) / SECOND / (speed or np.inf)
    async with connect(access(kafka)) as cluster:
        await cluster.ensure([Topic(kafka.input, kafka.partitions, WEEK)])
        started, sent = time.monotonic(), 0
        while sent < len(readings):
            await asyncio.sleep(due[sent] - (time.monotonic() - started))
            ready = int(np.searchsorted(due, time.monotonic() - started, side="right"))
            batch = readings[sent : min(ready, sent + BATCH)]
            pairs = zip(json_format.encode(batch), batch["entity"].cast(pl.Binary), strict=True)
            await cluster.send(Outgoing(kafka.input, value, key) for value, key in pairs)
            sent += len(batch)
            on_progress(sent, len(readings))
