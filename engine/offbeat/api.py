"""The HTTP side: metrics, health and the JSON API."""

import asyncio
import ipaddress
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field

from offbeat.durations import format_duration, parse_duration
from offbeat.errors import UsageError
from offbeat.forecasts import Forecasts
from offbeat.metrics import Metrics
from offbeat.settings import HttpSettings, Settings

INDEX = """Offbeat

/metrics                                  Prometheus metrics
/healthz  /readyz                         liveness and readiness
/api/forecast?entity=NAME&horizon=90m     one entity's forecast
/docs  /openapi.json                      the API's reference
"""


class VariableForecast(BaseModel):
    last_seen: datetime
    value: list[float]
    lower: list[float]
    upper: list[float]
    mean: list[float] | None = Field(default=None, description="For amounts and counters.")
    chance: list[float] | None = Field(default=None, description="Of more than zero, for amounts and counters.")


class ForecastReply(BaseModel):
    entity: str
    origin: datetime
    issued_at: datetime
    model: str
    offset: int
    times: list[datetime]
    variables: dict[str, VariableForecast]
    stale: bool = Field(description="No new reading has arrived for longer than the longest horizon.")


async def _nobody(entity: str, horizons: Sequence[int]) -> Forecasts | None:
    return None


@dataclass
class Backend:
    """HTTP starts before the engine, which fills in `ready` and `peek` once it exists."""

    settings: Settings
    metrics: Metrics
    ready: Callable[[], bool] = lambda: False
    peek: Callable[[str, Sequence[int]], Awaitable[Forecasts | None]] = _nobody


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _guard(http: HttpSettings) -> Callable[[Request], None]:
    def check(request: Request) -> None:
        if http.token:
            expected = f"Bearer {http.token.get_secret_value()}"
            if not secrets.compare_digest(request.headers.get("authorization", "").encode(), expected.encode()):
                raise HTTPException(401, "send http.token as a bearer token", {"WWW-Authenticate": "Bearer"})
        # The Host header matters too: a web page can point a name of its own at 127.0.0.1.
        elif not (_is_loopback(http.host) and _is_loopback(request.url.hostname)):
            raise HTTPException(403, "entities are shown only on loopback, unless http.token is set")

    return check


def create_app(backend: Backend) -> FastAPI:
    app = FastAPI(title="Offbeat", redoc_url=None)
    forecast_settings = backend.settings.forecast

    @app.get("/", response_class=PlainTextResponse, include_in_schema=False)
    async def index() -> str:
        return INDEX

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        return Response(generate_latest(backend.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "alive"}

    @app.get("/readyz")
    async def readyz() -> dict[str, str]:
        if not backend.ready():
            raise HTTPException(503, "not ready: starting, restoring windows, stopping, or waiting for Kafka")
        return {"status": "ready"}

    @app.get("/api/forecast", dependencies=[Depends(_guard(backend.settings.http))], response_model_exclude_none=True)
    async def forecast(
        entity: str,
        horizon: Annotated[str | None, Query(description='Such as "90m". Default: the configured ones.')] = None,
    ) -> ForecastReply:
        try:
            horizons = forecast_settings.horizons if horizon is None else (parse_duration(horizon),)
        except ValueError as error:
            raise HTTPException(422, f"horizon: {error}") from None
        if horizons[-1] > forecast_settings.longest:
            raise HTTPException(422, f"horizon: the longest configured is {format_duration(forecast_settings.longest)}")
        await readyz()
        found = await backend.peek(entity, horizons)
        if found is None:
            raise HTTPException(404, "this worker has no window for that entity")
        stale = found.issued_at - int(found.heard_at[0]) > forecast_settings.longest
        return ForecastReply(**next(found.messages()), stale=stale)

    return app


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the service, which stops this server last."""
        yield


@asynccontextmanager
async def serving(backend: Backend) -> AsyncIterator[str]:
    """Serves on the running loop, and gives the base URL."""
    http = backend.settings.http
    family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
    try:
        listener = socket.create_server((http.host, http.port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {http.host}:{http.port}: {error.strerror}; choose another port") from None
    # No access log: its lines would hold entity ids.
    config = uvicorn.Config(create_app(backend), log_config=None, access_log=False, timeout_graceful_shutdown=1)
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://{f'[{http.host}]' if ':' in http.host else http.host}:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        await task
