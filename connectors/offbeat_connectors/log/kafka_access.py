"""Where a Kafka cluster is, how to be let in, and why that failed."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiokafka import errors
from aiokafka.conn import collect_hosts, create_conn

from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.log.kafka_tokens import Tokens
from offbeat_connectors.tls import tls_context

PROBE_MS = 5000


@dataclass(frozen=True)
class Access:
    bootstrap: str
    security_protocol: str = "PLAINTEXT"
    ssl_cafile: Path | None = None  # None trusts the system's authorities
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_key_password: str | None = field(default=None, repr=False)
    sasl_mechanism: str | None = None
    sasl_username: str | None = None
    sasl_password: str | None = field(default=None, repr=False)
    tokens: Tokens | None = None

    def security(self) -> dict[str, Any]:
        """As aiokafka's clients take it. Reads the certificate files."""
        options: dict[str, Any] = {"security_protocol": self.security_protocol}
        if self.security_protocol.endswith("SSL"):
            files = self.ssl_cafile, self.ssl_certfile, self.ssl_keyfile
            options["ssl_context"] = tls_context("kafka", *files, self.ssl_key_password)
        if self.sasl_mechanism:
            options["sasl_mechanism"] = self.sasl_mechanism
            options |= {"sasl_plain_username": self.sasl_username, "sasl_plain_password": self.sasl_password}
            options["sasl_oauth_token_provider"] = self.tokens
        return options

    async def diagnose(self) -> ConnectorError:
        """Connects once more, since aiokafka reports a refused password just as it does a broker that is off."""
        advice = "check kafka.bootstrap, or start a broker with `make kafka`"
        try:
            if self.tokens:
                await self.tokens.current()
        except ConnectorError as error:
            return error
        for host, port, _ in collect_hosts(self.bootstrap):
            try:
                (await create_conn(host, port, request_timeout_ms=PROBE_MS, **self.security())).close()
            except ssl.SSLCertVerificationError as error:
                return ConnectorError(
                    f"the certificate of Kafka at {host}:{port} is not trusted: {error.verify_message}; "
                    "check kafka.ssl_cafile and the host's name"
                )
            except errors.SaslAuthenticationFailed:
                return ConnectorError(f"Kafka at {host}:{port} refused kafka.sasl_username and kafka.sasl_password")
            except (errors.UnsupportedSaslMechanismError, errors.IllegalSaslStateError):
                return ConnectorError(f"Kafka at {host}:{port} does not offer this kafka.sasl_mechanism")
            except (ssl.SSLError, ConnectionResetError, errors.KafkaError):
                # A broker that is shutting down does the same.
                advice = "it hung up; check kafka.security_protocol, and kafka.ssl_certfile if it wants a certificate"
            except OSError:
                pass
            else:
                advice = "it hung up after connecting; check kafka.security_protocol, and whether it wants SASL"
                if self.tokens:  # a broker answers a bad token with a challenge, which aiokafka takes for success
                    advice = "it hung up after signing in, so it probably refused the token; check the oauth_ settings"
        return Outage(f"cannot reach Kafka at {self.bootstrap}: {advice}")
