"""Which Kafka topics and MQTT filters are read, and in what dialect."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from paho.mqtt.client import topic_matches_sub

from offbeat.settings import MqttSettings, Settings
from offbeat_connectors.dialect import Dialect
from offbeat_connectors.mqtt.client import MqttAccess

# On records from `offbeat publish`, which are Offbeat's own JSON whatever their topic's dialect.
OWN_JSON = ("offbeat.format", b"json")


def mqtt_access(mqtt: MqttSettings) -> MqttAccess:
    files = mqtt.ssl_cafile, mqtt.ssl_certfile, mqtt.ssl_keyfile
    port = mqtt.port or (8883 if mqtt.encrypted else 1883)
    return MqttAccess(mqtt.host, port, mqtt.encrypted, *files, mqtt.username, mqtt.secret("password"))


class Sources:
    """Where several match, a named topic comes before a pattern, and otherwise the first in the settings wins."""

    def __init__(self, settings: Settings) -> None:
        self._kafka, self._mqtt, self._own = (
            settings.topics,
            settings.mqtt,
            Dialect(max_bytes=settings.limits.record_bytes),
        )
        named = [(source, settings.dialect(name)) for name, source in settings.sources.items()]
        self.topics = {self._kafka.input: settings.dialect()} | {s.topic: own for s, own in reversed(named) if s.topic}
        self._patterns = [(source.pattern, own) for source, own in named if source.pattern]
        self.filters = [(source.mqtt, own) for source, own in named if source.mqtt]
        if self._mqtt and self._mqtt.input:
            self.filters.append((self._mqtt.input, settings.dialect()))
        self.of_topic = lru_cache(4096)(self._of_topic)

    @property
    def subscription(self) -> list[str] | re.Pattern[str]:
        """A pattern never takes in what Offbeat writes, or Kafka's internal topics."""
        if not self._patterns:
            return list(self.topics)
        written = "|".join(map(re.escape, self._kafka.written))
        wanted = "|".join([*map(re.escape, self.topics), *(f"(?:{pattern})" for pattern, _ in self._patterns)])
        return re.compile(rf"(?!(?:{written}|__.*)\Z)(?:{wanted})\Z")

    def runs(self, topic: str, records: Sequence[Any]) -> Iterator[tuple[Dialect, Sequence[Any]]]:
        dialect = self.of_topic(topic)
        if dialect.plain:
            yield dialect, records
            return
        for own, run in groupby(records, lambda record: OWN_JSON in record.headers):
            yield self._own if own else dialect, list(run)

    def of_mqtt(self, topic: str) -> Dialect | None:
        """None for Offbeat's own messages, and for a subscription left in the session by earlier settings."""
        if self._mqtt and any(own and topic.startswith(f"{own}/") for own in self._mqtt.prefixes):
            return None
        return next((dialect for wanted, dialect in self.filters if topic_matches_sub(wanted, topic)), None)

    def _of_topic(self, topic: str) -> Dialect:
        return self.topics.get(topic) or next(own for pattern, own in self._patterns if re.fullmatch(pattern, topic))
