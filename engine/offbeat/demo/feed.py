"""`offbeat feed`: a simulated ward without end, sent to the input topic.

Readings that are older than the look-back raise only historic alerts, and those from the future are rejected. So each
round starts within the look-back, and discharges its patients when it has caught up with the wall clock.
"""

import asyncio
import secrets
import time
from contextlib import suppress

import polars as pl

from offbeat.base.durations import DAY, HOUR, SECOND
from offbeat.demo import ward
from offbeat.service.ingest.publish import publish
from offbeat.settings import Settings
from offbeat_connectors.columns import from_frame
from offbeat_connectors.files.spool import Spool

LONGEST_ROUND = 30 * DAY
HEAD_START = 0.9  # of the look-back, which leaves room for a slow start
SHORTEST_ROUND = HOUR  # so that a round has readings, whatever the look-back


async def feed(settings: Settings, beds: int, speed: float, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while True:
                readings, pace = one_round(settings, beds, speed, int(time.time()) * SECOND)
                with Spool(None, [from_frame(readings, None)]) as spool:
                    await publish(spool, settings, pace, lambda done, total: None)


def one_round(settings: Settings, beds: int, speed: float, now: int) -> tuple[pl.DataFrame, float]:
    """Returns readings and discharges of new patients, and the speed to send them at so that none is early."""
    behind = min(int(HEAD_START * settings.forecast.lookback), LONGEST_ROUND)
    length = LONGEST_ROUND if speed == 1 else min(behind * speed / (speed - 1), LONGEST_ROUND)
    if length < SHORTEST_ROUND:
        length = SHORTEST_ROUND
        speed = length / (length - behind)
    seed = secrets.randbits(32)  # in the names too, so that no patient is sent back in time, even by a restart
    readings = ward.with_discharges(ward.readings(beds, length / HOUR, seed))
    since_first = pl.col("time") - pl.col("time").min()
    start = pl.lit(now - behind).cast(readings.schema["time"])
    return readings.with_columns(pl.col("entity") + f"-{seed:08x}", time=start + since_first), speed
