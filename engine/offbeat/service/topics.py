"""The topics that the service uses, and the settings that it creates them with."""

import logging

from offbeat.base.durations import DAY
from offbeat.base.errors import StateError
from offbeat.settings import Settings
from offbeat_connectors.log.interface import Log, Topic

log = logging.getLogger("offbeat")
WEEK = {"retention.ms": str(7 * DAY // 1000)}
SMALL = {"retention.bytes": str(2**28)}  # for the embedded journal, whose disk may be a memory card
KEPT = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# Offbeat trims these itself. Small segments let the broker free what was trimmed.
TRIMMED = KEPT | {"segment.bytes": str(64 * 2**20), "segment.ms": str(5 * 60 * 1000)}
# Serving does not wait for the Learner, so if it falls this far behind it loses evidence, and says so.
EVIDENCE = TRIMMED | {"retention.bytes": str(4 * 2**30)}


async def ensure_topics(cluster: Log, settings: Settings) -> int:
    """Returns the journal's number of partitions, which is fixed when it is created."""
    kafka, sources = settings.topics, [source.topic for source in settings.sources.values() if source.topic]
    written = WEEK if settings.kafka else WEEK | SMALL
    journal, snapshots = kafka.own("journal"), kafka.own("snapshots")
    found = await cluster.ensure(
        [
            *(Topic(name, kafka.partitions, WEEK) for name in {kafka.input, *sources}),
            Topic(kafka.output, kafka.partitions, written),
            *(Topic(name, 1, written) for name in (kafka.dead_letter_topic, kafka.alerts_topic)),
            Topic(journal, kafka.partitions, TRIMMED),
            Topic(kafka.own("evidence"), 1, EVIDENCE),
            *(Topic(kafka.own(name), 1, TRIMMED) for name in ("learner-snapshots", "versions")),
        ]
    )
    if await cluster.ensure([Topic(snapshots, found[journal], TRIMMED)]) != {snapshots: found[journal]}:
        raise StateError(
            f"{journal} and {snapshots} have different numbers of partitions, which would part entities from their "
            "windows; to start afresh, delete both topics"
        )
    for name in (journal, snapshots, kafka.own("learner-snapshots"), kafka.own("versions")):
        configs = await cluster.configs(name)
        if wrong := [f"{key}={value}" for key, value in KEPT.items() if configs.get(key, value) != value]:
            log.warning(
                "Kafka may delete state that is still needed: set %s on the topic %s", " and ".join(wrong), name
            )
    return found[journal]
