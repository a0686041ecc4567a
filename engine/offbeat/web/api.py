"""The app and its server: metrics, health, forecasts, readings, and the page's files."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field

from offbeat.errors import UsageError
from offbeat.intake import ADVICE
from offbeat.web.backend import Backend, Elsewhere, Status, Unavailable
from offbeat.web.guard import Guard
from offbeat.web.page import horizon_from, page_routes
from offbeat.web.pulse import Pulse

STATIC = Path(__file__).with_name("static")
PAGE_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


class DoubtedReading(BaseModel):
    time: datetime
    value: float


class OpenAlert(BaseModel):
    id: str
    rule: str
    variable: str
    cause: str | None = Field(description='What it now rests on: "reading" or "forecast".')
    value: float | None = Field(description="The variable's newest reading.")
    unit: str | None
    chance: float | None = Field(description="That the forecast now gives the crossing.")


class VariableForecast(BaseModel):
    last_seen: datetime
    stale: bool = Field(description="Its next reading is long overdue.")
    doubted: DoubtedReading | None = Field(default=None, description="A wild newest reading, which awaits a second.")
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
    alerts: list[OpenAlert] | None = None
    stale: bool = Field(description="No new reading has arrived for longer than the longest horizon.")


class ReadingsReply(BaseModel):
    accepted: int = Field(description="Readings now in the journal.")
    rejected: dict[str, int]
    skipped: dict[str, int]
    advice: dict[str, str] = Field(description="For each reason in `rejected`.")


def create_app(backend: Backend) -> FastAPI:
    app = FastAPI(title="Offbeat", redoc_url=None)
    settings, guard, app.state.pulse = backend.settings, Guard(backend.settings.http), Pulse(backend.metrics)
    app.middleware("http")(guard.screen)
    app.mount("/static", StaticFiles(directory=STATIC))
    app.include_router(page_routes(backend, app.state.pulse), dependencies=[Depends(guard.admit)])

    def ready() -> None:
        if (status := backend.status().status) != "ready":
            raise Unavailable(f"this worker is {status}")

    @app.exception_handler(Unavailable)
    async def unavailable(request: Request, reason: Unavailable) -> Response:
        return JSONResponse({"detail": str(reason)}, 503, {"Retry-After": "1"})

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(STATIC / "index.html", headers={"Content-Security-Policy": PAGE_POLICY})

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
        horizons = settings.forecast.horizons if horizon is None else (horizon_from(horizon, settings),)
        ready()
        try:
            found = await backend.visit(entity, lambda engine, now: engine.peek(entity, horizons, now))
        except Elsewhere as owner:
            place = {"Location": f"{owner}/api/forecast?{urlencode(request.query_params)}"}
            raise HTTPException(307, "another worker owns that entity", place) from None
        if found is None:
            raise HTTPException(404, "there is no window for that entity")
        stale = found.issued_at - int(found.heard_at[0]) > settings.forecast.longest
        return ForecastReply(**next(found.messages()), stale=stale)

    @app.post("/api/readings", dependencies=[Depends(guard.admit)], responses={422: {"model": ReadingsReply}})
    async def readings(
        request: Request,
        response: Response,
        source: Annotated[str | None, Query(description="One of [sources]. Default: as [input] says.")] = None,
    ) -> ReadingsReply:
        """The body is one record, which may hold many readings. The reply comes once they are in the journal."""
        if source is not None and source not in settings.sources:
            raise HTTPException(404, "the settings have no such source")
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > settings.limits.record_bytes:
                raise HTTPException(413, f"the body is over limits.record_bytes, {settings.limits.record_bytes}")
        ready()
        accepted, rejected, skipped, _ = await backend.submit(bytes(body), source)
        response.status_code = 422 if rejected and not accepted else 200
        advice = {reason: f"a record {ADVICE[reason]}" for reason in rejected}
        return ReadingsReply(accepted=accepted, rejected=rejected, skipped=skipped, advice=advice)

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
    task, pulse = asyncio.create_task(server.serve([listener])), asyncio.create_task(app.state.pulse.run())
    try:
        host = socket.gethostname() if listener.getsockname()[0] in ("0.0.0.0", "::") else http.host
        yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    finally:
        pulse.cancel()
        server.should_exit = True
        await task
