"""OAuth bearer tokens for Kafka. Each new connection asks for one, and a broker may end it when that lapses."""

import asyncio
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote_plus

import httpx
from aiokafka.abc import AbstractTokenProvider

from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.tls import tls_context
from offbeat_connectors.web import fetch

RENEW_AT = 0.5  # of a token's life, so that there is time to outlast a fault at its issuer
USUAL_LIFE_SECONDS = 300.0  # where the issuer states none


@dataclass
class Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """From a file that something else keeps fresh, or else by the client credentials grant of RFC 6749."""

    file: Path | None = None
    url: str = field(default="", repr=False)
    client_id: str = ""
    client_secret: str = field(default="", repr=False)
    scope: str | None = None
    cafile: Path | None = None
    sasl_extensions: dict[str, str] = field(default_factory=dict)
    _token: str = field(default="", repr=False)
    _renew_at: float = 0.0
    _lapses_at: float = 0.0
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def extensions(self) -> dict[str, str]:
        return self.sasl_extensions

    async def token(self) -> str:
        """A failure is raised as one that aiokafka tries again. Any other would end its background tasks."""
        try:
            return await self.current()
        except ConnectorError as error:
            raise ConnectionError(str(error)) from None

    async def current(self) -> str:
        if self.file:
            try:
                return (await asyncio.to_thread(self.file.read_text, encoding="utf-8-sig")).strip()
            except (OSError, UnicodeDecodeError):
                raise ConnectorError(f"cannot read kafka.oauth_token_file, {self.file}") from None
        async with self._lock:
            if (now := time.monotonic()) >= self._renew_at:
                try:
                    self._token, life = await self._request()
                    self._renew_at, self._lapses_at = now + RENEW_AT * life, now + life
                except ConnectorError:
                    if time.monotonic() >= self._lapses_at:
                        raise
            return self._token

    async def _request(self) -> tuple[str, float]:
        form = {"grant_type": "client_credentials"} | ({"scope": self.scope} if self.scope else {})
        login = quote_plus(self.client_id), quote_plus(self.client_secret)
        tls = tls_context("kafka", self.cafile, None, None, authority="oauth_cafile")
        async with httpx.AsyncClient(auth=login, verify=tls, trust_env=False) as client:
            status, answer = await fetch(client, "POST", self.url, "kafka.oauth_url", data=form)
        if status in (400, 401, 403):
            raise ConnectorError(
                "kafka.oauth_url refused kafka.sasl_username, kafka.sasl_password or kafka.oauth_scope"
            )
        if status != 200 or not isinstance(answer, dict) or not isinstance(token := answer.get("access_token"), str):
            raise Outage(f"kafka.oauth_url gave no token, with status {status}")
        life = str(answer.get("expires_in"))
        return token, float(life) if life.isdecimal() else USUAL_LIFE_SECONDS
