"""Makes a ledger from the alerts topic, where none has been stored.

Before there was a ledger, each rule's webhook and the MQTT output had a consumer group. A receiver goes on from its
group's place if it has one, and otherwise is sent what is open.
"""

import hashlib
import re
from collections.abc import Mapping

from offbeat.base.episodes import Episode
from offbeat.service.context import Context
from offbeat.service.outputs.ledger import MQTT, Ledger
from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.log.interface import Mark, Partition

NEW = "new"  # in a mark: the alerts that were open at that place have yet to be sent
Marks = Mapping[str | None, Mapping[Partition, Mark]]  # by rule, and under None the MQTT output's


async def group_marks(context: Context, ledger: Ledger, partitions: list[Partition]) -> Marks:
    groups: dict[str | None, str] = {rule: _group_of(rule) for rule in ledger.routes}
    if MQTT in ledger.outboxes:
        groups[None] = "mqtt"
    marks = {}
    for rule, group in groups.items():
        try:
            marks[rule] = await context.cluster.committed(context.kafka.own(group), partitions)
        except Outage:
            raise
        except ConnectorError:  # workers may not use that group, so they never have
            continue
    return marks


async def fill(context: Context, ledger: Ledger, marks: Marks, began: Mapping[Partition, int]) -> None:
    """Reads the alerts topic into a ledger that has only its routes. `began` is where receivers with no mark start."""
    for partition, held in (await context.cluster.bounds(list(began))).items():
        ledger.places[partition.partition] = held.stop
        async for record in context.cluster.read_all(partition, 0, held.stop):
            episode = Episode.from_message(record.value)
            if episode is None or not episode.rule:
                continue
            told = []
            owed = []
            for key in ledger.receivers_of(episode.rule):
                rule = None if key == MQTT else episode.rule
                mark = marks.get(rule, {}).get(partition) or Mark(began[partition], NEW)
                if record.offset >= mark.offset:
                    ledger.introduce(episode.id, key)
                    owed.append(key)
                elif mark.metadata != NEW:
                    told.append(key)
            place = f"{record.partition}-{record.offset}"
            if message := ledger.take(episode, record.timestamp, place, [*told, *owed]):
                for key in told:
                    ledger.settle(key, message, taken=True)


def _group_of(rule: str) -> str:
    plain = re.fullmatch(r"[\w-]{1,100}", rule, re.ASCII)
    return f"webhook.{rule if plain else hashlib.sha256(rule.encode()).hexdigest()[:16]}"
