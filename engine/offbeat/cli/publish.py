"""`offbeat publish`."""

import asyncio
from pathlib import Path

import polars as pl

from offbeat.base.terminal import console, progress
from offbeat.cli.inputs import reconciler_for, spooled
from offbeat.intake.intake import SKIPS, Checked
from offbeat.service.ingest import publish as publishing
from offbeat.settings import Settings


def publish(file: Path, settings: Settings, speed: float | None) -> None:
    """Names, units and values go as they are in the file, for the service to judge."""

    def readable(decoded: pl.DataFrame) -> Checked:
        unusable, skip = pl.col("reason").is_not_null(), pl.col("reason").is_in(SKIPS)
        sound, bad = decoded.filter(~unusable).drop("reason"), decoded.filter(~skip)
        return Checked(sound, bad, decoded.filter(skip)).then(reconciler.by_provenance)

    reconciler = reconciler_for(settings)
    with spooled(file, settings, readable) as readings, progress("Publishing") as report:
        asyncio.run(publishing.publish(readings, settings, speed, report))
    where = "Kafka" if settings.kafka else settings.state_dir
    console.print(f'Sent {len(readings):,} readings to "{settings.topics.input}" in {where}.')
