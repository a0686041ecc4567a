"""The API behind the page. A worker asks its peers for their parts, so any one of them shows the whole deployment."""

import asyncio
import ssl
from collections import Counter
from dataclasses import asdict
from functools import cache, partial
from typing import Annotated, Any

import httpx
import numpy as np
from fastapi import APIRouter, HTTPException, Query, Request

from offbeat.base.durations import SECOND, format_duration, parse_duration
from offbeat.engine.engine import Engine
from offbeat.intake.intake import ADVICE
from offbeat.monitoring.rules import unable_to_fire
from offbeat.monitoring.scoreboard import Tally, coverage, headline, relative_mae
from offbeat.settings import HttpSettings, Settings
from offbeat.web import views
from offbeat.web.backend import Backend, Elsewhere, Unavailable
from offbeat.web.rates import RecentRates, combined
from offbeat_connectors.tls import tls_context

MAX_ALERTS, MAX_ROWS = 50, 2000
MIN_SCORES = 20  # for a variable to count in the headline ratio
PEER_SECONDS = 3.0
Local = Annotated[bool, Query(include_in_schema=False)]


def horizon_from(text: str, settings: Settings) -> int:
    try:
        horizon = parse_duration(text)
    except ValueError as error:
        raise HTTPException(422, f"horizon: {error}") from None
    if horizon > settings.forecast.longest:
        raise HTTPException(422, f"horizon: the longest configured is {format_duration(settings.forecast.longest)}")
    return horizon


def page_routes(backend: Backend, rates: RecentRates) -> APIRouter:
    router, settings = APIRouter(prefix="/api", tags=["page"]), backend.settings

    async def gathered(request: Request, own: dict[str, Any]) -> tuple[list[dict[str, Any]], int]:
        """Every worker's part, and how many did not answer."""
        replies = await asyncio.gather(*(_ask(peer, request, settings.http) for peer in await backend.peers()))
        parts = [reply.json() for reply in replies if reply and reply.is_success]
        return [own, *parts], len(replies) - len(parts)

    @router.get("/overview")
    async def overview(request: Request, local: Local = False) -> dict[str, Any]:
        """Throughput, latency, lag, errors, rejections and open alerts, over all workers."""
        own = backend.metrics.summary() | {"pulse": list(rates.samples)}
        own |= await backend.visit_all(_alerts)
        if local:
            return own
        (parts, silent), book = await gathered(request, own), backend.book
        drifts = [episode for episode in book.drifts.values() if episode.end is None]
        learned = [*drifts, *list(book.faults.values())[-MAX_ALERTS:]]
        alerts = [*(one for part in parts for one in part["alerts"]), *map(views.alert, learned)]
        counts = {kind: sum((Counter(part[kind]) for part in parts), Counter()) for kind in ("rejected", "skipped")}
        return {
            "title": backend.title,
            "status": backend.status().status,
            "workers": len(parts),
            "silent_workers": silent,
            "model": own["model"],
            "pinned": backend.catalogue().pinned,
            "interval": settings.forecast.interval,
            "readings": sum(part["readings"] for part in parts),
            "pulse": combined([part["pulse"] for part in parts]),
            "open_alerts": sum(part["open_alerts"] for part in parts) + len(drifts) + len(book.faults),
            "alerts": sorted(alerts, key=views.urgency)[:MAX_ALERTS],
            "rules_unable_to_fire": unable_to_fire(
                settings, {name for part in parts for name in part.get("read", ())} or None
            ),
            **_quality(parts, settings),
            **{
                kind: [
                    {"reason": reason, "count": count, "advice": f"It {ADVICE[reason]}."}
                    for reason, count in found.most_common()
                ]
                for kind, found in counts.items()
            },
        }

    @router.get("/entities")
    async def entities(
        request: Request, search: str = "", limit: Annotated[int, Query(ge=1, le=MAX_ROWS)] = 50, local: Local = False
    ) -> dict[str, Any]:
        """Those whose names contain `search`, with the ones that need attention first."""
        roster: views.Roster = await backend.visit_all(views.Roster)
        own = await asyncio.to_thread(roster.first, search, limit, list(backend.book.faults.values()))
        parts = [own] if local else (await gathered(request, own))[0]
        rows = sorted((row for part in parts for row in part["entities"]), key=views.rank)
        return {"total": sum(part["total"] for part in parts), "entities": rows[:limit]}

    @router.get("/entity")
    async def entity(request: Request, entity: str, horizon: str | None = None, local: Local = False) -> dict[str, Any]:
        """One entity's readings, forecast and earlier forecasts."""
        lead = horizon_from(horizon, settings) if horizon else settings.forecast.longest
        try:
            found: dict[str, Any] | None = await backend.visit(entity, partial(views.entity, name=entity, horizon=lead))
        except Elsewhere as owner:
            reply = None if local else await _ask(str(owner), request, settings.http)
            if reply is None or reply.status_code not in (200, 404):
                raise Unavailable("the worker that owns that entity is not answering") from None
            found = reply.json() if reply.is_success else None
        else:
            if found:
                found["alerts"] += [views.alert(one) for one in backend.book.faults.values() if one.entity == entity]
        if found is None:
            raise HTTPException(404, "there is no window for that entity")
        return found

    @router.get("/learning")
    async def learning() -> dict[str, Any]:
        """Drift episodes, and decisions about models."""
        catalogue = backend.catalogue()
        return {
            "enabled": settings.learning.enabled,
            "serving": catalogue.serving,
            "pinned": catalogue.pinned,
            "events": [asdict(event) | {"time": event.time / SECOND} for event in catalogue.events],
            "episodes": list(map(views.alert, backend.book.drifts.values())),
        }

    return router


def _alerts(engines: list[Engine], now: int) -> dict[str, Any]:
    episodes = sorted((one for engine in engines for one in engine.alerts.episodes()), key=lambda one: -one.start)
    read = sorted(set().union(*(engine.variables_read for engine in engines)))
    return {"open_alerts": len(episodes), "alerts": list(map(views.alert, episodes[:MAX_ALERTS])), "read": read}


def _quality(parts: list[dict[str, Any]], settings: Settings) -> dict[str, Any]:
    """Ratios of sums over workers and horizons."""
    sums: dict[str, Any] = {}
    for name, row in (pair for part in parts for pair in part["tallies"]):
        sums[name] = sums.get(name, 0) + np.array(row)
    tallies = {name: Tally(*sums[name].tolist()) for name in sorted(sums, key=str.casefold)}
    amounts = [name for name, own in settings.variables.items() if own.kind in ("amount", "counter")]
    leading = headline({name: tally for name, tally in tallies.items() if tally.count >= MIN_SCORES}, amounts)
    units = {name: own.unit for name, own in settings.variables.items()}
    return {
        "relative_mae": relative_mae(leading),
        "coverage": coverage(leading or tallies),
        "variables": [
            {
                "name": name,
                "unit": units.get(name),
                "mae": one.mae,
                "relative_mae": one.relative_mae,
                "coverage": one.coverage,
            }
            for name, one in tallies.items()
        ],
    }


@cache
def _tls(http: HttpSettings) -> ssl.SSLContext:
    """Workers that share one certificate trust it, whoever signed it."""
    context = tls_context("http", http.ssl_cafile, None, None)
    if http.ssl_certfile:
        context.load_verify_locations(http.ssl_certfile)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


async def _ask(peer: str, request: Request, http: HttpSettings) -> httpx.Response | None:
    """The same question, with the same token, for the peer's own part."""
    token = {name: request.headers[name] for name in ("authorization",) if name in request.headers}
    try:
        async with httpx.AsyncClient(timeout=PEER_SECONDS, trust_env=False, verify=_tls(http)) as client:
            return await client.get(
                peer + request.url.path, params={**request.query_params, "local": "1"}, headers=token
            )
    except httpx.HTTPError:
        return None
