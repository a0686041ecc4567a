"""Alerts from before format 5, which had no state but their first message."""

from collections.abc import Iterable
from dataclasses import replace

from offbeat.base.arrays import NEVER
from offbeat.base.episodes import Episode
from offbeat.settings import Settings
from offbeat.windows.entities import Entities


def upgraded_alerts(alerts: Iterable[Episode], entities: Entities, settings: Settings, offset: int) -> list[Episode]:
    """Returns them as today's messages, as of a journal offset."""
    upgraded = []
    for alert in alerts:
        alert = replace(alert, offset=offset, historic=_is_historic(alert, entities, settings.forecast.lookback))
        rule = settings.threshold_rules.get(alert.rule or "")
        if rule and alert.cause == "reading" and alert.value is not None:
            alert = replace(alert, worst=alert.value, worse_at=alert.value + rule.side * abs(rule.threshold) / 10)
        upgraded.append(alert)
    return upgraded


def _is_historic(alert: Episode, entities: Entities, lookback: int) -> bool:
    if (slot := entities.slots.get(alert.entity or "")) is None:
        return False
    entity = entities.table[slot]
    return bool(NEVER != entity["clock"] <= entity["arrived"] - lookback)
