"""How to reach Kafka, its schema registry and MQTT, and how to be reached."""

import ipaddress
import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, IPvAnyNetwork, field_validator, model_validator

from offbeat.base.durations import SECOND
from offbeat.settings.base import MqttFilter, MqttTopic, PositiveDuration, Secret, Table, TopicName, Url

OWN_TOPICS = (
    "journal",
    "snapshots",
    "evidence",
    "learner-snapshots",
    "versions",
    "erasures",
    "receipts",
    "secret",
    "deliveries",
)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class KafkaSettings(Table):
    bootstrap: str = "127.0.0.1:9092"
    input: TopicName = "readings"
    output: TopicName = "forecasts"
    group: TopicName = "offbeat"
    dead_letter: TopicName | None = None
    alerts: TopicName | None = None
    fhir: TopicName | None = None
    partitions: int = Field(default=4, ge=1, le=1024)
    snapshot_interval: PositiveDuration = 60 * SECOND
    session_timeout: PositiveDuration = 6 * SECOND
    stop_timeout: PositiveDuration = 20 * SECOND
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] | None = None
    ssl_cafile: Path | None = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_key_password: Secret | None = None
    ssl_key_password_file: Path | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = None
    sasl_username: str | None = None
    sasl_password: Secret | None = None
    sasl_password_file: Path | None = None
    oauth_url: Url | None = None
    oauth_scope: str | None = None
    oauth_cafile: Path | None = None
    oauth_token_file: Path | None = None
    oauth_extensions: dict[str, str] = {}

    @field_validator("bootstrap")
    @classmethod
    def _hosts_and_ports(cls, bootstrap: str) -> str:
        for address in bootstrap.split(","):
            found = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?", address.strip())
            if not found or int(found[1] or 0) > 65535:
                raise ValueError('expected "host:port", or several with commas between them')
        return bootstrap.replace(" ", "")

    @model_validator(mode="after")
    def _distinct_topics(self) -> Self:
        topics = [self.input, *self.written]
        if repeated := [topic for topic in topics if topics.count(topic) > 1]:
            raise ValueError(f'the topic "{repeated[0]}" is given two jobs; each needs its own')
        return self

    @model_validator(mode="after")
    def _whole_credentials(self) -> Self:
        sasl = [self.sasl_mechanism, self.sasl_username, self.sasl_password or self.sasl_password_file]
        oauth = self.sasl_mechanism == "OAUTHBEARER"
        if not oauth and any(name.startswith("oauth_") for name in self.model_fields_set):
            raise ValueError('the oauth_ settings need sasl_mechanism = "OAUTHBEARER"')
        if oauth and bool(self.oauth_url) == bool(self.oauth_token_file):
            raise ValueError("OAUTHBEARER needs either oauth_url or oauth_token_file")
        if (any(sasl) or self.protocol.startswith("SASL")) and not (all(sasl) or self.oauth_token_file):
            raise ValueError("SASL needs sasl_mechanism, sasl_username, and sasl_password or sasl_password_file")
        if any(sasl) and not self.protocol.startswith("SASL"):
            raise ValueError(f'security_protocol = "{self.protocol}" would ignore the sasl_ settings')
        if (self.ssl_cafile or self.ssl_certfile) and not self.protocol.endswith("SSL"):
            raise ValueError(f'security_protocol = "{self.protocol}" would ignore the ssl_ settings')
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        return self

    @property
    def protocol(self) -> str:
        """A password never travels in the clear unless the settings say so."""
        encrypted = "SSL" if self.ssl_cafile or self.ssl_certfile else "PLAINTEXT"
        return self.security_protocol or ("SASL_SSL" if self.sasl_mechanism else encrypted)

    @property
    def dead_letter_topic(self) -> str:
        return self.dead_letter or self.own("dead-letters")

    @property
    def alerts_topic(self) -> str:
        return self.alerts or self.own("alerts")

    @property
    def written(self) -> list[str]:
        """The topics that the service writes."""
        return [*self.published, *map(self.own, OWN_TOPICS)]

    @property
    def published(self) -> list[str]:
        """Those of them that are for others to read."""
        return [self.output, self.dead_letter_topic, self.alerts_topic, *filter(None, [self.fhir])]

    def own(self, name: str) -> str:
        """The name of one of this deployment's own topics or consumer groups."""
        return f"{self.group}.{name}"


class RegistrySettings(Table):
    url: Url
    username: str | None = None
    password: Secret | None = None
    password_file: Path | None = None
    ssl_cafile: Path | None = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None


class MqttSettings(Table):
    host: str = Field(default="127.0.0.1", pattern=r"^[\w.-]+$|^[0-9a-fA-F:]+$")
    port: int | None = Field(default=None, ge=1, le=65535)
    input: MqttFilter | None = None
    output: MqttTopic | Literal[""] = "offbeat/forecasts"
    alerts: MqttTopic | Literal[""] = "offbeat/alerts"
    rules: MqttTopic | Literal[""] = "offbeat/rules"
    discovery: MqttTopic | Literal[""] = ""
    retain: bool = True
    client_id: str | None = Field(default=None, min_length=1, max_length=200)
    tls: bool | None = None
    ssl_cafile: Path | None = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    username: str | None = None
    password: Secret | None = None
    password_file: Path | None = None

    @model_validator(mode="after")
    def _whole_credentials(self) -> Self:
        if (self.password or self.password_file) and not self.username:
            raise ValueError("a password needs a username")
        if self.discovery and not self.output:
            raise ValueError("discovery needs an output")
        if self.tls is False and (self.ssl_cafile or self.ssl_certfile):
            raise ValueError("tls = false would ignore the ssl_ settings")
        return self

    @property
    def prefixes(self) -> list[str]:
        """Of the topics that Offbeat writes."""
        return list(filter(None, (self.output, self.alerts, self.rules, self.discovery and f"{self.discovery}/device")))

    @property
    def encrypted(self) -> bool:
        """A password never leaves this host in the clear unless the settings say so."""
        exposed = (self.password or self.password_file) and not is_loopback(self.host)
        return (
            bool(self.ssl_cafile or self.ssl_certfile or self.port == 8883 or exposed) if self.tls is None else self.tls
        )


class HttpSettings(Table):
    host: str = "127.0.0.1"
    port: int = Field(default=8750, ge=0, le=65535)
    token: Secret | None = None
    token_file: Path | None = None
    advertise: str | None = Field(default=None, pattern=r"^https?://[\w.:\[\]/~-]+$", max_length=500)
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_cafile: Path | None = None

    @model_validator(mode="after")
    def _whole_certificate(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        return self


class MllpSettings(Table):
    host: str = "127.0.0.1"
    port: int = Field(default=2575, ge=0, le=65535)
    source: str | None = None
    allow: tuple[IPvAnyNetwork, ...] = ()
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_cafile: Path | None = None
    frame_timeout: PositiveDuration = 30 * SECOND
    idle_timeout: PositiveDuration = 3600 * SECOND
    max_connections: int = Field(default=256, ge=1)

    @model_validator(mode="after")
    def _knows_its_senders(self) -> Self:
        if (self.ssl_keyfile or self.ssl_cafile) and not self.ssl_certfile:
            raise ValueError("ssl_keyfile and ssl_cafile need ssl_certfile")
        if not (is_loopback(self.host) or self.ssl_cafile or self.allow):
            raise ValueError("beyond loopback, give ssl_cafile to ask for client certificates, or addresses in allow")
        return self
