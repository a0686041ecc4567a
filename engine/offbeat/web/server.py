"""Serves the app on the running event loop."""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn

from offbeat.base.errors import UsageError
from offbeat.web.api import create_app
from offbeat.web.backend import Backend
from offbeat_connectors.tls import tls_context

MAX_CONNECTIONS = 2**16


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the service, which stops this server last."""
        yield


@asynccontextmanager
async def serving(backend: Backend) -> AsyncIterator[str]:
    """Serves on the running loop, and gives the base URL."""
    http = backend.settings.http
    app, family = create_app(backend), socket.AF_INET6 if ":" in http.host else socket.AF_INET
    tls = tls_context("http", None, http.ssl_certfile, http.ssl_keyfile, serving=True) if http.ssl_certfile else None
    try:
        listener = socket.create_server((http.host, http.port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {http.host}:{http.port}: {error.strerror}; choose another port") from None
    # asyncio would set this only on sockets that it made. Without it, each reply on a kept connection waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _allow_many_connections()
    # No access log: its lines would hold entity ids.
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=1,
        backlog=4096,
        ssl_context_factory=(lambda *_: tls) if tls else None,
    )
    server = _Server(config)
    task, rates = asyncio.create_task(server.serve([listener])), asyncio.create_task(app.state.rates.run())
    try:
        host = socket.gethostname() if listener.getsockname()[0] in ("0.0.0.0", "::") else http.host
        yield f"http{'s' if tls else ''}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    finally:
        rates.cancel()
        server.should_exit = True
        await task


def _allow_many_connections() -> None:
    """A process may start with room for only 1,024 files and sockets."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (max(soft, MAX_CONNECTIONS if hard < 0 else min(hard, MAX_CONNECTIONS)), hard)
            )
