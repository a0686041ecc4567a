"""The app: metrics, health, forecasts, readings, and the page's files."""

import asyncio
import json
import logging
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from offbeat.base.errors import UsageError
from offbeat.forecasting import renditions
from offbeat.intake.intake import Receipt
from offbeat.web.acknowledging import acknowledging_routes
from offbeat.web.backend import Backend, Elsewhere, Status, Unavailable, Way
from offbeat.web.guard import TOKEN_PARAMETERS, Guard, Screen
from offbeat.web.page import horizon_from, page_routes
from offbeat.web.rates import RecentRates
from offbeat.web.replies import ErasureReply, ForecastReply, ReadingsReply
from offbeat_connectors.errors import Outage
from offbeat_connectors.times import one_time

log = logging.getLogger("offbeat")
STATIC = Path(__file__).with_name("static")
PAGE_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
BODY_SECONDS, SEARCH_SECONDS, ERASE_SECONDS = 30.0, 20.0, 60.0
When = Annotated[str | None, Query(description="A time, such as 2026-03-01T03:00Z.")]
Source = Annotated[str | None, Query(description="One of [sources]. Default: as [input] says.")]


def create_app(backend: Backend) -> FastAPI:
    # FastAPI would give each request's query, which names an entity, to any collector that the environment sets up.
    no_telemetry = dict.fromkeys(("auto_configure", "tracing", "metrics", "logs"), False)
    app = FastAPIOffline(title="Offbeat", redoc_url=None, telemetry=no_telemetry)
    settings, guard, app.state.rates = backend.settings, Guard(backend.settings.http), RecentRates(backend.metrics)
    app.add_middleware(Screen, guard=guard)
    private = [Depends(guard.admit), Depends(_only_known_parameters)]
    app.mount("/static", StaticFiles(directory=STATIC))
    app.include_router(page_routes(backend, app.state.rates), dependencies=private)

    def ready() -> None:
        if (status := backend.status().status) != "ready":
            raise Unavailable(f"this worker is {status}")

    @app.exception_handler(UsageError)
    async def mistaken(request: Request, reason: UsageError) -> Response:
        return JSONResponse({"detail": str(reason)}, 422)

    @app.exception_handler(Outage)
    @app.exception_handler(Unavailable)
    async def unavailable(request: Request, reason: Exception) -> Response:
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

    @app.get("/api/forecast", dependencies=private, response_model=ForecastReply)
    async def forecast(
        request: Request,
        entity: str,
        horizon: Annotated[str | None, Query(description='Such as "90m". Default: the configured ones.')] = None,
        at: When = None,
        origin: When = None,
        form: Annotated[Literal["rows", "fhir"] | None, Query(alias="format")] = None,
    ) -> Response:
        """The present one; or as it was published: the newest `at` a time, or from an `origin` up to one."""
        if sum(given is not None for given in (horizon, at, origin)) > 1:
            raise HTTPException(422, "give only one of horizon, at and origin")
        data = await (present(request, entity, horizon) if at is origin is None else published(entity, at, origin))
        if form == "rows":
            return JSONResponse(list(renditions.rows(json.loads(data))))
        if form == "fhir":
            return JSONResponse(
                renditions.fhir_bundles(json.loads(data), settings)[0], media_type="application/fhir+json"
            )
        return Response(data, media_type="application/json")

    async def published(entity: str, at: str | None, origin: str | None) -> bytes:
        try:
            time = one_time(at or origin or "", settings.input.timezone)
        except ValueError as error:
            raise HTTPException(422, f"{'origin' if at is None else 'at'}: {error}. In a URL, + is %2B.") from None
        try:
            async with asyncio.timeout(SEARCH_SECONDS):
                data = await backend.published(entity, time, "origin" if at is None else "issued_at")
        except TimeoutError:
            raise Unavailable("none was found in time; `offbeat export` can search everything") from None
        if data is None:
            raise HTTPException(404, "no forecast for that entity by that time is kept")
        return data

    async def present(request: Request, entity: str, horizon: str | None) -> bytes:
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
        return ForecastReply(**next(found.messages()), stale=stale).model_dump_json(exclude_none=True).encode()

    erasing: dict[str, Any] = {"dependencies": private, "response_model": ErasureReply}

    @app.post("/api/erase", responses={202: {"model": ErasureReply}}, **erasing)
    async def erase(entity: str) -> Response:
        """Removes an entity from every store. If that takes over a minute, the status is 202, and it goes on."""
        ready()
        receipt = await backend.erase(entity, ERASE_SECONDS)
        return JSONResponse(receipt, 200 if "finished" in receipt else 202)

    @app.get("/api/erase", **erasing)
    async def receipt(number: Annotated[str, Query(alias="id")]) -> Response:
        """The receipt of an erasure."""
        if found := backend.receipt(number):
            return JSONResponse(found)
        raise HTTPException(404, "no erasure with that id has finished")

    async def submit(body: bytes, source: str | None, way: Way) -> Receipt:
        if source is not None and source not in settings.sources:
            raise HTTPException(404, "the settings have no such source")
        ready()
        return await backend.submit(body, source, way)

    async def accept(body: bytes, source: str | None) -> Response:
        receipt = await submit(body, source, "http")
        reply = receipt._asdict() | {"advice": {reason: f"a record {text}" for reason, text in receipt.advice.items()}}
        return JSONResponse(reply, 422 if receipt.rejected and not receipt.accepted else 200)

    async def body_of(request: Request) -> bytes:
        guard.admit_sender(request)
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > settings.limits.record_bytes:
                        raise HTTPException(
                            413, f"the body is over limits.record_bytes, {settings.limits.record_bytes}"
                        )
        except TimeoutError:
            raise HTTPException(408, f"the body took over {BODY_SECONDS:g} seconds", {"Connection": "close"}) from None
        return bytes(body)

    app.include_router(acknowledging_routes(backend, body_of), dependencies=private)

    @app.post("/api/hl7", response_class=PlainTextResponse)
    async def hl7(request: Request, source: Source = None) -> Response:
        """The body is an HL7 v2 message, and the reply is its ACK."""
        body = await body_of(request)
        _refuse_others(request, {"source", *TOKEN_PARAMETERS})
        receipt = await submit(body, source, "hl7")
        return Response(receipt.acknowledgement(body, always=True), media_type="application/hl7-v2")

    sending: dict[str, Any] = {"response_model": ReadingsReply, "responses": {422: {"model": ReadingsReply}}}

    @app.post("/api/readings", **sending)
    async def readings(request: Request, source: Source = None) -> Response:
        """The body is one record, which may hold many readings. The reply comes once they are in the journal."""
        body = await body_of(request)
        if not body and _form_of(request):
            return await accept(_form_of(request), source)
        _refuse_others(request, {"source", *TOKEN_PARAMETERS})
        return await accept(body, source)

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
