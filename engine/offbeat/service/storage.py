"""How the service and the commands reach their topics: in Kafka, or in SQLite."""

from contextlib import AbstractAsyncContextManager

from offbeat.settings import KafkaSettings, Settings
from offbeat_connectors.log.embedded import open_embedded
from offbeat_connectors.log.interface import Log
from offbeat_connectors.log.kafka import connect
from offbeat_connectors.log.kafka_access import Access


def access(kafka: KafkaSettings) -> Access:
    """Reads secrets afresh, so that one that was rotated is taken up at the next connection."""
    plain = kafka.model_dump(include={"ssl_cafile", "ssl_certfile", "ssl_keyfile", "sasl_mechanism", "sasl_username"})
    plain |= {name: kafka.secret(name) for name in ("ssl_key_password", "sasl_password")}
    return Access(kafka.bootstrap, kafka.protocol, **plain)


def open_log(settings: Settings) -> AbstractAsyncContextManager[Log]:
    return connect(access(settings.kafka)) if settings.kafka else open_embedded(settings.state_dir)
