"""How the service reaches Kafka, the topics that it uses, and the settings that it creates them with."""

from offbeat.durations import DAY
from offbeat.errors import StateError
from offbeat.service.context import log
from offbeat.settings import KafkaSettings
from offbeat_connectors.access import Access
from offbeat_connectors.kafka import Cluster, Topic

WEEK = {"retention.ms": str(7 * DAY // 1000)}
KEPT = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# Offbeat trims these itself. Small segments let the broker free what was trimmed.
TRIMMED = KEPT | {"segment.bytes": str(64 * 2**20), "segment.ms": str(5 * 60 * 1000)}
# Serving does not wait for the Learner, so if it falls this far behind it loses evidence, and says so.
EVIDENCE = TRIMMED | {"retention.bytes": str(4 * 2**30)}


def access(kafka: KafkaSettings) -> Access:
    """Reads secrets afresh, so that one that was rotated is taken up at the next connection."""
    plain = kafka.model_dump(include={"ssl_cafile", "ssl_certfile", "ssl_keyfile", "sasl_mechanism", "sasl_username"})
    plain |= {name: kafka.secret(name) for name in ("ssl_key_password", "sasl_password")}
    return Access(kafka.bootstrap, kafka.protocol, **plain)


async def ensure_topics(cluster: Cluster, kafka: KafkaSettings) -> int:
    """Returns the journal's number of partitions, which is fixed when it is created."""
    journal, snapshots = kafka.own("journal"), kafka.own("snapshots")
    found = await cluster.ensure(
        [
            *(Topic(name, kafka.partitions, WEEK) for name in (kafka.input, kafka.output)),
            *(Topic(name, 1, WEEK) for name in (kafka.dead_letter_topic, kafka.alerts_topic)),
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
