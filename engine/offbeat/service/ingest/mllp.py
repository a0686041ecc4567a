"""HL7 messages from MLLP go the way of a POST, and are acknowledged once they are in the journal."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import get_args

from offbeat.base.durations import SECOND
from offbeat.service.context import log
from offbeat.settings import MllpSettings
from offbeat.web.backend import Backend, Unavailable
from offbeat_connectors.errors import Outage
from offbeat_connectors.mllp import Dropped, Listener
from offbeat_connectors.tls import tls_context

PATIENCE_SECONDS, REMIND_SECONDS = 30.0, 60.0


@asynccontextmanager
async def listening(backend: Backend, mllp: MllpSettings) -> AsyncIterator[None]:
    metrics, told = backend.metrics, dict.fromkeys(get_args(Dropped), -REMIND_SECONDS)

    async def handle(message: bytes) -> bytes | None:
        """While the journal cannot be written it gets no reply, since many senders would give up on a refusal."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return (await backend.submit(message, mllp.source, "mllp")).acknowledgement(message)
            except Unavailable as reason:
                if time.monotonic() >= deadline:
                    raise Outage(str(reason)) from None
            await asyncio.sleep(0.2)

    def on_drop(reason: Dropped) -> None:
        metrics.mllp_dropped.labels(reason).inc()
        if time.monotonic() - told[reason] >= REMIND_SECONDS:
            told[reason] = time.monotonic()
            log.warning("an MLLP connection was dropped as %s", reason)

    seconds = mllp.frame_timeout / SECOND, mllp.idle_timeout / SECOND
    listener = Listener(
        handle, on_drop, mllp.allow, backend.settings.limits.record_bytes, mllp.max_connections, *seconds
    )
    metrics.mllp_open.set_function(lambda: len(listener.connections))
    files = mllp.ssl_cafile, mllp.ssl_certfile, mllp.ssl_keyfile
    tls = tls_context("mllp", *files, serving=True) if mllp.ssl_certfile else None
    async with listener.listening(mllp.host, mllp.port, tls) as port:
        log.info("MLLP%s at %s:%d", " with TLS" if tls else "", mllp.host, port)
        yield
