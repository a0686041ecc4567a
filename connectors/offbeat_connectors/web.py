"""Requests to other services. A reply that is slow, endless or not what it claims costs only itself."""

import asyncio
import ssl
from contextlib import suppress
from typing import Any

import httpx
import msgspec

from offbeat_connectors.errors import Outage
from offbeat_connectors.formats.documents import UNDECODABLE

REQUEST_SECONDS = 10.0  # from first to last
MAX_REPLY_BYTES = 2**22


async def fetch(client: httpx.AsyncClient, method: str, url: str, name: str, **request: Any) -> tuple[int, Any]:
    """The status, and the body as JSON or else None. `name` stands for the address, which may hold a secret."""
    body = bytearray()
    request["headers"] = request.get("headers", {}) | {"Accept-Encoding": "identity", "User-Agent": "offbeat"}
    status = None
    try:
        async with asyncio.timeout(REQUEST_SECONDS), client.stream(method, url, timeout=None, **request) as reply:
            status = reply.status_code
            async for chunk in reply.aiter_raw():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    return status, None
    except (TimeoutError, httpx.HTTPError, httpx.InvalidURL, ssl.SSLError) as error:
        if status is None or method == "GET":  # a POST that was answered has been heard, whatever follows
            raise Outage(f"{name} {_cause(error)}") from None
    with suppress(*UNDECODABLE):
        return status, msgspec.json.decode(body)
    return status, None


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"gave no answer in {REQUEST_SECONDS:g} seconds"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "has a certificate that is not trusted"
    return "cannot be reached" if isinstance(error, httpx.ConnectError) else "broke off, or did not answer in HTTP"
