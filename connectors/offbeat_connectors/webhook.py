"""Posts JSON to a receiver, signed as Standard Webhooks describes."""

import base64
import binascii
import hashlib
import hmac
import ssl
import time
from typing import Self

import httpx

from offbeat_connectors.errors import ConnectorError, Outage
from offbeat_connectors.web import fetch

INVALID = (400, 413, 422)  # which are about the message. Any other failure may be mended at the receiver.


def signing_key(secret: str, setting: str) -> bytes:
    try:
        return base64.b64decode(secret[6:] + "==") if secret.startswith("whsec_") else secret.encode()
    except binascii.Error:
        raise ConnectorError(f"{setting} starts with whsec_, so the rest must be base64") from None


class Webhook:
    def __init__(self, url: str, key: bytes | None, tls: ssl.SSLContext, name: str) -> None:
        """`name` stands for the address in messages."""
        self._url, self._key, self._name = url, key, name
        self._client = httpx.AsyncClient(verify=tls, trust_env=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._client.aclose()

    async def post(self, identity: str, body: bytes) -> bool:
        """False if the receiver calls it invalid. Raises Outage for any other failure."""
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
        if not (200 <= status < 300 or status in INVALID):
            raise Outage(f"{self._name} answered with status {status}")
        return status not in INVALID
