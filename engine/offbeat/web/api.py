"""The app: metrics, health, forecasts, readings, and the page's files."""

import asyncio
import json
import logging
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from offbeat.web.backend import Backend, Elsewhere, Status, Unavailable
from offbeat.web.guard import TOKEN_PARAMETERS, Guard, Screen
from offbeat.web.page import horizon_from, page_routes
from offbeat.web.rates import RecentRates

log = logging.getLogger("offbeat")
STATIC = Path(__file__).with_name("static")
PAGE_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
Source = Annotated[str | None, Query(description="One of [sources]. Default: as [input] says.")]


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


class SpanForecast(BaseModel):
    """Of the readings from the origin up to each of `times`."""

    value: list[float]
    lower: list[float]
    upper: list[float]


class VariableForecast(BaseModel):
    last_seen: datetime
    stale: bool = Field(description="Its next reading is long overdue.")
    doubted: DoubtedReading | None = Field(default=None, description="A wild newest reading, which awaits a second.")
    value: list[float]
    lower: list[float]
    upper: list[float]
    mean: list[float] | None = Field(default=None, description="For amounts and counters.")
    chance: list[float] | None = Field(default=None, description="Of more than zero, for amounts and counters.")
    min: SpanForecast | None = None
    max: SpanForecast | None = None
    total: SpanForecast | None = None


class ForecastReply(BaseModel):
    entity: str
    origin: datetime
    issued_at: datetime
    model: str
    offset: int
    times: list[datetime]
    variables: dict[str, VariableForecast]
    label: str | None = Field(default=None, description="From the entity table.")
    alerts: list[OpenAlert] | None = None
    stale: bool = Field(description="No new reading has arrived for longer than the longest horizon.")


class ReadingsReply(BaseModel):
    accepted: int = Field(description="Readings now in the journal, less any that their Engine rejected.")
    unconfirmed: int = Field(description="Of those accepted, how many an Engine may yet reject.")
    rejected: dict[str, int]
    skipped: dict[str, int]
    advice: dict[str, str] = Field(description="For each reason in `rejected`.")


def create_app(backend: Backend) -> FastAPI:
    app = FastAPI(title="Offbeat", redoc_url=None)
    settings, guard, app.state.rates = backend.settings, Guard(backend.settings.http), RecentRates(backend.metrics)
    app.add_middleware(Screen, guard=guard)
    private = [Depends(guard.admit), Depends(_only_known_parameters)]
    app.mount("/static", StaticFiles(directory=STATIC))
    app.include_router(page_routes(backend, app.state.rates), dependencies=private)

    def ready() -> None:
        if (status := backend.status().status) != "ready":
            raise Unavailable(f"this worker is {status}")

    @app.exception_handler(Unavailable)
    async def unavailable(request: Request, reason: Unavailable) -> Response:
        return JSONResponse({"detail": str(reason)}, 503, {"Retry-After": "1"})

    @app.exception_handler(ClientDisconnect)
    async def dropped(request: Request, error: ClientDisconnect) -> Response:
        log.info("a sender hung up before its request was whole, so none of it was read")
        return Response(status_code=400)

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

    @app.get("/api/forecast", dependencies=private, response_model_exclude_none=True)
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

    async def accept(body: bytes, source: str | None) -> Response:
        if source is not None and source not in settings.sources:
            raise HTTPException(404, "the settings have no such source")
        ready()
        receipt = await backend.submit(body, source)
        reply = receipt._asdict() | {"advice": {reason: f"a record {text}" for reason, text in receipt.advice.items()}}
        return JSONResponse(reply, 422 if receipt.rejected and not receipt.accepted else 200)

    sending: dict[str, Any] = {"response_model": ReadingsReply, "responses": {422: {"model": ReadingsReply}}}

    @app.post("/api/readings", **sending)
    async def readings(request: Request, source: Source = None) -> Response:
        """The body is one record, which may hold many readings. The reply comes once they are in the journal."""
        guard.admit_sender(request)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > settings.limits.record_bytes:
                raise HTTPException(413, f"the body is over limits.record_bytes, {settings.limits.record_bytes}")
        if not body and _form_of(request):
            return await accept(_form_of(request), source)
        _refuse_others(request, {"source", *TOKEN_PARAMETERS})
        return await accept(bytes(body), source)

    async def readings_directly(request: Request) -> Response:
        return await readings(request, request.query_params.get("source"))

    # Matched first. FastAPI's own route, which describes the path, takes longer over a request than a reading does.
    app.router.routes.insert(0, Route("/api/readings", readings_directly, methods=["POST"]))

    @app.get("/api/readings", **sending)
    async def readings_in_query(request: Request, source: Source = None) -> Response:
        """For gateways that send their readings as a query string."""
        guard.admit_sender(request)
        return await accept(_form_of(request), source)

    return app


def _form_of(request: Request) -> bytes:
    """Its query as a record, less what must not reach a dead letter."""
    fields = {name: text for name, text in request.query_params.items() if name not in ("source", *TOKEN_PARAMETERS)}
    return json.dumps(fields).encode() if fields else b""


async def _only_known_parameters(request: Request) -> None:
    _refuse_others(request, {parameter.alias for parameter in request.scope["route"].dependant.query_params})


def _refuse_others(request: Request, known: set[str]) -> None:
    """A parameter that was ignored would make the reply an answer to another question."""
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in known:
            raise HTTPException(422, f"there is no parameter {name[:100]}; those here are {', '.join(sorted(known))}")
        if count > 1:
            raise HTTPException(422, f"give {name} only once")
