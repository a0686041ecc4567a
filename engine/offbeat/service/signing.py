"""Deployments may publish to the same topic, so each signs its records with its group.

Records that an earlier release wrote are unsigned. A deployment that has signed from its first start has a mark beside
its secret, and takes no unsigned record for its own.
"""

from offbeat.settings import KafkaSettings, Settings
from offbeat_connectors.log.interface import Log, Outgoing, Partition, Record

GROUP_HEADER = "offbeat.group"
_ALWAYS_SIGNED = b"always-signed"  # the mark's key; it has no value


def signature(settings: Settings) -> list[tuple[str, bytes]]:
    """Returns the headers for a published record. An embedded journal is never shared, and needs none."""
    return [(GROUP_HEADER, settings.kafka.group.encode())] if settings.kafka else []


def is_foreign(kafka: KafkaSettings, record: Record, *, always_signed: bool = False) -> bool:
    """Says whether another deployment wrote a record."""
    group = dict(record.headers).get(GROUP_HEADER)
    return always_signed if group is None else group != kafka.group.encode()


async def mark_always_signed(cluster: Log, kafka: KafkaSettings) -> None:
    await cluster.send([Outgoing(kafka.own("secret"), b"", _ALWAYS_SIGNED, partition=0)])


async def has_always_signed(cluster: Log, kafka: KafkaSettings) -> bool:
    return _ALWAYS_SIGNED in [record.key async for record in cluster.read_all(Partition(kafka.own("secret"), 0))]
