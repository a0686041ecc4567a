"""`offbeat alerts`: lists the open alerts, and acknowledges one."""

import time

from offbeat.base.durations import to_datetime
from offbeat.base.episodes import Episode
from offbeat.base.errors import UsageError
from offbeat.base.terminal import printable
from offbeat.intake.acknowledgements import checked_acknowledgement
from offbeat.service import acknowledging
from offbeat.service.storage import open_used_log
from offbeat.service.topics import insist_on_topics
from offbeat.settings import Settings

SEVERITIES = ("critical", "warning", "info")


async def show(settings: Settings) -> None:
    from offbeat.service.open_alerts import open_alerts  # which loads torch, as acknowledging need not

    async with open_used_log(settings) as cluster:
        await insist_on_topics(cluster, settings)
        alerts = await open_alerts(cluster, settings)
    alerts.sort(key=lambda alert: (SEVERITIES.index(alert.severity or "warning"), alert.start, alert.id))
    for alert in alerts:
        _print(alert)
    if not alerts:
        print("No alert is open.")


async def acknowledge(settings: Settings, alert: str, by: str, silence: str | None, seconds: float) -> None:
    acknowledgement = checked_acknowledgement(alert, by, silence)
    async with open_used_log(settings) as cluster:
        await insist_on_topics(cluster, settings)
        now = time.time_ns() // 1000
        message = await acknowledging.acknowledge(cluster, settings.topics, acknowledgement, now, seconds)
    if message is None:
        raise UsageError(
            "no worker has confirmed the acknowledgement. It is in the journal, and takes effect when a worker "
            "reaches it, if that alert is open then"
        )
    _print(message)


def _print(alert: Episode) -> None:
    """Prints a line that starts with the id, and indented lines under it. No name can steer the terminal."""
    about = [alert.entity, alert.label, alert.ward, alert.bed and f"bed {alert.bed}"]
    lines = [
        f"{alert.id}  {alert.severity or 'warning'}  {alert.rule}  {', '.join(filter(None, about))}",
        f"  Since {_when(alert.start)}. {alert.description}",
    ]
    if alert.acknowledged_by:
        silence = f", and silenced until {_when(alert.silenced_until)}" if alert.silenced_until else ""
        lines.append(f"  Acknowledged by {alert.acknowledged_by}{silence}.")
    for line in lines:
        print(printable(line, 2000))


def _when(micros: int) -> str:
    return f"{to_datetime(micros):%Y-%m-%d %H:%M:%S} UTC"
