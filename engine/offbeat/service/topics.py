"""The topics that the service uses, and the settings that it creates them with."""

import logging

from offbeat.base.durations import DAY
from offbeat.base.errors import StateError, UsageError
from offbeat.service.signing import mark_always_signed
from offbeat.settings import OWN_TOPICS, Settings
from offbeat_connectors.log.interface import Log, Topic

log = logging.getLogger("offbeat")
WEEK = {"retention.ms": str(7 * DAY // 1000)}
KEPT = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# Offbeat trims these itself. Small segments let the broker free what was trimmed.
TRIMMED = KEPT | {"segment.bytes": str(64 * 2**20), "segment.ms": str(5 * 60 * 1000)}
# Serving does not wait for the Learner, so if it falls this far behind it loses evidence, and says so.
EVIDENCE = TRIMMED | {"retention.bytes": str(4 * 2**30)}


async def insist_on_topics(cluster: Log, settings: Settings) -> None:
    """For a command. It adds those that a deployment of an earlier release lacks, and creates no new deployment."""
    if settings.topics.own("journal") not in await cluster.topics():
        raise UsageError(f'the group "{settings.topics.group}" has no journal; `offbeat run` has never used it')
    await ensure_topics(cluster, settings, only_create=True)


async def ensure_topics(cluster: Log, settings: Settings, *, only_create: bool = False) -> int:
    """Returns the journal's number of partitions, which is fixed when it is created."""
    kafka, sources = settings.topics, [source.topic for source in settings.sources.values() if source.topic]
    # The embedded journal's disk may be a memory card.
    audit, keep = settings.audit, settings.audit.keep // 1000
    sized = (
        {}
        if settings.kafka and "max_bytes" not in audit.model_fields_set
        else {"retention.bytes": str(audit.max_bytes)}
    )
    written = {"retention.ms": str(keep)} | sized
    journal, snapshots = kafka.own("journal"), kafka.own("snapshots")
    is_new = set(await cluster.topics()).isdisjoint(map(kafka.own, OWN_TOPICS))
    found = await cluster.ensure(
        [
            *(Topic(name, kafka.partitions, WEEK) for name in {kafka.input, *sources}),
            *(Topic(name, kafka.partitions, written) for name in filter(None, (kafka.output, kafka.fhir))),
            *(Topic(name, 1, written) for name in (kafka.dead_letter_topic, kafka.alerts_topic)),
            Topic(journal, kafka.partitions, TRIMMED),
            Topic(kafka.own("evidence"), 1, EVIDENCE),
            *(
                Topic(kafka.own(name), 1, TRIMMED)
                for name in ("learner-snapshots", "versions", "erasures", "deliveries")
            ),
            Topic(kafka.own("receipts"), 1, KEPT),
            Topic(kafka.own("secret"), 1, KEPT),
        ]
    )
    if is_new and settings.kafka:
        await mark_always_signed(cluster, kafka)
    if await cluster.ensure([Topic(snapshots, found[journal], TRIMMED)]) != {snapshots: found[journal]}:
        raise StateError(
            f"{journal} and {snapshots} have different numbers of partitions, which would part entities from their "
            "windows; to start afresh, delete both topics"
        )
    if only_create:
        return found[journal]
    if audit.model_fields_set or not settings.kafka:  # otherwise a Kafka topic's retention is its owner's affair
        for name in kafka.published:
            if not await cluster.configure(name, written):
                log.warning("[audit] is not applied to the topic %s: workers need AlterConfigs on it", name)
    await cluster.configure(kafka.own("receipts"), KEPT)  # an earlier release let them lapse
    lasting = ("learner-snapshots", "versions", "secret", "deliveries", "receipts")
    for name in (journal, snapshots, *map(kafka.own, lasting)):
        configs = await cluster.configs(name)
        if wrong := [f"{key}={value}" for key, value in KEPT.items() if configs.get(key, value) != value]:
            log.warning(
                "Kafka may delete state that is still needed: set %s on the topic %s", " and ".join(wrong), name
            )
    return found[journal]
