"""How the service and the commands reach their topics: in Kafka, or in SQLite."""

from contextlib import AbstractAsyncContextManager

from offbeat.base.errors import UsageError
from offbeat.settings import KafkaSettings, Settings
from offbeat_connectors.log.embedded import FILE_NAME, open_embedded
from offbeat_connectors.log.interface import Log
from offbeat_connectors.log.kafka import connect
from offbeat_connectors.log.kafka_access import Access
from offbeat_connectors.log.kafka_tokens import Tokens


def access(kafka: KafkaSettings) -> Access:
    """Reads secrets afresh, so that one that was rotated is taken up at the next connection."""
    plain = kafka.model_dump(include={"ssl_cafile", "ssl_certfile", "ssl_keyfile", "sasl_mechanism", "sasl_username"})
    plain |= {name: kafka.secret(name) for name in ("ssl_key_password", "sasl_password")}
    if kafka.sasl_mechanism == "OAUTHBEARER":
        url = kafka.oauth_url.get_secret_value() if kafka.oauth_url else ""
        client = url, kafka.sasl_username or "", plain["sasl_password"] or "", kafka.oauth_scope, kafka.oauth_cafile
        plain["tokens"] = Tokens(kafka.oauth_token_file, *client, kafka.oauth_extensions)
    return Access(kafka.bootstrap, kafka.protocol, **plain)


def open_used_log(settings: Settings) -> AbstractAsyncContextManager[Log]:
    """For a command that is about what a service has done. Run from another folder, it would find an empty journal."""
    if not (settings.kafka or (settings.state_dir / FILE_NAME).exists()):
        raise UsageError(f"there is no journal in {settings.state_dir.absolute()}; check state_dir")
    return open_log(settings) if settings.kafka else open_embedded(settings.state_dir, checkpoints=False)


def open_log(settings: Settings) -> AbstractAsyncContextManager[Log]:
    return connect(access(settings.kafka)) if settings.kafka else open_embedded(settings.state_dir)
