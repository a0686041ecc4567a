"""Posts JSON to a receiver, signed as Standard Webhooks describes."""

import base64
import hashlib
import hmac
import ssl
import time
from contextlib import suppress
from typing import Self

import httpx

from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.web import fetch

BUSY = (408, 429)  # which are about the receiver, as 5xx is, and not about the message
PREFIX = "whsec_"


class Refused(ConnectorError):
    """The receiver is there, and would not take a message."""


def signing_key(secret: str, setting: str) -> bytes:
    """Decodes a secret as the Standard Webhooks libraries do."""
    with suppress(ValueError):
        if secret.startswith(PREFIX) and (key := base64.b64decode(secret.removeprefix(PREFIX) + "==")):
            return key
    raise ConnectorError(
        f"{setting} must be {PREFIX} and then a key in base64, or the Standard Webhooks libraries will refuse every "
        f'signature. Make one with: echo "{PREFIX}$(openssl rand -base64 32)"'
    )


class Webhook:
    def __init__(self, url: str, key: bytes | None, tls: ssl.SSLContext, name: str) -> None:
        """`name` stands for the address in messages."""
        self._url, self._key, self._name = url, key, name
        self._client = httpx.AsyncClient(verify=tls, trust_env=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._client.aclose()

    async def post(self, identity: str, body: bytes) -> None:
        """Raises Refused for a status of 3xx or 4xx, and Outage for any other failure. It follows no redirection."""
        headers = {
            "content-type": "application/json",
            "webhook-id": identity,
            "webhook-timestamp": str(int(time.time())),
        }
        if self._key:
            signed = f"{identity}.{headers['webhook-timestamp']}.".encode() + body
            headers["webhook-signature"] = (
                f"v1,{base64.b64encode(hmac.digest(self._key, signed, hashlib.sha256)).decode()}"
            )
        status, _ = await fetch(self._client, "POST", self._url, self._name, content=body, headers=headers)
        if not 200 <= status < 300:
            failure = Refused if 300 <= status < 500 and status not in BUSY else Outage
            raise failure(f"{self._name} answered with status {status}")
