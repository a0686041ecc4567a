"""Alerts from before format 5, which had no state but their first message."""

from collections.abc import Iterable
from dataclasses import replace

from offbeat.alerts.tracker import AlertTracker
from offbeat.base.arrays import NEVER
from offbeat.base.episodes import Episode
from offbeat.windows.entities import Entities


def upgraded_alerts(alerts: Iterable[Episode], tracker: AlertTracker, entities: Entities, offset: int) -> list[Episode]:
    """Returns them as today's messages, as of a journal offset."""
    standing = {(alert.rule, alert.entity): alert for alert in tracker.episodes()}
    upgraded = []
    for alert in alerts:
        rule = tracker.rules.get(alert.rule or "")
        alert = replace(alert, offset=offset, historic=_is_historic(alert, entities, tracker.lookback))
        if rule and alert.cause == "reading" and alert.value is not None:
            alert = replace(alert, worst=alert.value, worse_at=alert.value + rule.side * abs(rule.threshold) / 10)
        elif crossed := standing.get((alert.rule, alert.entity)):  # its message has no reading to measure `worse` from
            alert = replace(alert, worst=crossed.worst, worse_at=crossed.worse_at)
        upgraded.append(alert)
    return upgraded


def _is_historic(alert: Episode, entities: Entities, lookback: int) -> bool:
    if (slot := entities.slots.get(alert.entity or "")) is None:
        return False
    entity = entities.table[slot]
    return bool(NEVER != entity["clock"] <= entity["arrived"] - lookback)
