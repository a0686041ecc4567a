"""The HTTP side: metrics, health and the JSON API."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal
from urllib.parse import urlencode

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field

from offbeat.durations import format_duration, parse_duration
from offbeat.errors import UsageError
from offbeat.forecasts import Forecasts
from offbeat.guard import Guard
from offbeat.metrics import Metrics
from offbeat.settings import Settings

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


class Status(BaseModel):
    status: Literal["starting", "waiting for Kafka", "joining", "restoring", "ready", "stopping"]
    partitions_left: int = Field(default=0, description="Journal partitions whose windows are not yet whole.")
    batches_left: int = Field(default=0, description="Journal batches left to replay, in those already loaded.")


class Elsewhere(Exception):
    """Another worker owns the entity. Its argument is that worker's base URL."""


class Unavailable(Exception):
    """The entity's forecast cannot be had just now. Its argument says why."""


async def _nobody(entity: str, horizons: Sequence[int]) -> Forecasts | None:
    return None


@dataclass
class Backend:
    """HTTP starts before the engine, which fills in `status` and `peek` once it exists."""

    settings: Settings
    metrics: Metrics
    status: Callable[[], Status] = lambda: Status(status="starting")
    peek: Callable[[str, Sequence[int]], Awaitable[Forecasts | None]] = _nobody


def create_app(backend: Backend) -> FastAPI:
    app = FastAPI(title="Offbeat", redoc_url=None)
    forecast_settings, guard = backend.settings.forecast, Guard(backend.settings.http)
    app.middleware("http")(guard.screen)

    @app.get("/", response_class=PlainTextResponse, include_in_schema=False)
    async def index() -> str:
        return INDEX

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        status = backend.status()
        backend.metrics.ready.set(status.status == "ready")
        backend.metrics.restoring.set(status.partitions_left)
        backend.metrics.restore_left.set(status.batches_left)
        page = await asyncio.to_thread(generate_latest, backend.metrics.registry)
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "alive"}

    @app.get("/readyz", responses={503: {"model": Status}})
    async def readyz(response: Response) -> Status:
        status = backend.status()
        response.status_code = 200 if status.status == "ready" else 503
        return status

    @app.get("/api/forecast", dependencies=[Depends(guard.admit)], response_model_exclude_none=True)
    async def forecast(
        request: Request,
        entity: str,
        horizon: Annotated[str | None, Query(description='Such as "90m". Default: the configured ones.')] = None,
    ) -> ForecastReply:
        try:
            horizons = forecast_settings.horizons if horizon is None else (parse_duration(horizon),)
        except ValueError as error:
            raise HTTPException(422, f"horizon: {error}") from None
        if horizons[-1] > forecast_settings.longest:
            raise HTTPException(422, f"horizon: the longest configured is {format_duration(forecast_settings.longest)}")
        try:
            if (status := backend.status().status) != "ready":
                raise Unavailable(f"this worker is {status}")
            found = await backend.peek(entity, horizons)
        except Elsewhere as owner:
            place = {"Location": f"{owner}/api/forecast?{urlencode(request.query_params)}"}
            raise HTTPException(307, "another worker owns that entity", place) from None
        except Unavailable as reason:
            raise HTTPException(503, str(reason), {"Retry-After": "1"}) from None
        if found is None:
            raise HTTPException(404, "there is no window for that entity")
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
    app, family = create_app(backend), socket.AF_INET6 if ":" in http.host else socket.AF_INET
    try:
        listener = socket.create_server((http.host, http.port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {http.host}:{http.port}: {error.strerror}; choose another port") from None
    # No access log: its lines would hold entity ids.
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=1)
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        host = socket.gethostname() if listener.getsockname()[0] in ("0.0.0.0", "::") else http.host
        yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        await task
