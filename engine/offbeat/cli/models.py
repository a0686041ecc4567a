"""`offbeat models`: shows the catalogue, and sends an operator's choices to the Learner."""

import asyncio
import time

from rich.console import Console
from rich.table import Table

from offbeat.base.durations import to_datetime
from offbeat.base.errors import UsageError
from offbeat.forecasting.calibration import BUILT_IN
from offbeat.learning.versions import Catalogue
from offbeat.service.learning.releases import Command, ReleaseReader, send_command
from offbeat.service.storage import open_log
from offbeat.settings import KafkaSettings, Settings
from offbeat_connectors.log.interface import Log

CONFIRM_SECONDS = 15
EVENTS_SHOWN = 10
screen = Console(markup=False, highlight=False, emoji=False)


async def show(settings: Settings) -> None:
    async with open_log(settings) as cluster:
        catalogue = await _catalogue(cluster, settings.topics)
    table = Table("version", "state", "source", "data up to (UTC)", "relative MAE", box=None, pad_edge=False)
    states = {catalogue.predecessor: "previous", catalogue.serving: "pinned" if catalogue.pinned else "serving"}
    for version in reversed(catalogue.versions):
        score = "" if version.relative_mae is None else f"{version.relative_mae:.3f}"
        table.add_row(version.name, states.get(version.name, ""), version.source, _when(version.time), score)
    for name in reversed(BUILT_IN):
        table.add_row(name, states.get(name, ""), "built in")
    screen.print(table)
    if catalogue.events:
        screen.print("\nLatest decisions:")
    for event in catalogue.events[-EVENTS_SHOWN:]:
        screen.print(f"{_when(event.time):16}  {event.version} {event.action}: {event.reason}", soft_wrap=True)


async def choose(settings: Settings, command: Command, version: str | None) -> None:
    kafka = settings.topics
    async with open_log(settings) as cluster:
        before = await _catalogue(cluster, kafka)
        version = version or before.serving
        if not before.has(version):
            kept = ", ".join([*(kept.name for kept in reversed(before.versions)), *reversed(BUILT_IN)])
            raise UsageError(f"there is no version {version}; those kept are {kept}")
        if command == "rollback" and before.predecessor is None:
            raise UsageError(f"nothing served before {before.serving}, so there is nothing to roll back to")
        await send_command(cluster, kafka, command, version)
        deadline = time.monotonic() + CONFIRM_SECONDS
        while time.monotonic() < deadline:
            now = await _catalogue(cluster, kafka)
            done = {"pin": now.pinned and now.serving == version, "unpin": not now.pinned}
            if done.get(command, now.serving != version):
                screen.print(f"Serving {now.serving}, {'pinned' if now.pinned else 'not pinned'}.")
                return
            await asyncio.sleep(0.3)
    screen.print("Queued, but no worker has confirmed it yet. It takes effect when the Learner reaches it.")


async def _catalogue(cluster: Log, kafka: KafkaSettings) -> Catalogue:
    release = (
        await ReleaseReader(cluster, kafka).catch_up() if kafka.own("versions") in await cluster.topics() else None
    )
    if release is None:
        raise UsageError(f'the group "{kafka.group}" has no models yet; they appear once `offbeat run` has started')
    return release.catalogue


def _when(time: int) -> str:
    return f"{to_datetime(time):%Y-%m-%d %H:%M}" if time else ""
