"""The API behind the page. A worker asks its peers for their parts, so any one of them shows the whole deployment."""

import asyncio
import ssl
from collections import Counter
from contextlib import suppress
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
from offbeat.web import health, roster, views
from offbeat.web.backend import Backend, Elsewhere, Unavailable
from offbeat.web.rates import RecentRates, combined
from offbeat_connectors.tls import tls_context

MAX_ALERTS, MAX_ENDED, MAX_ROWS = 50, 200, 2000
MIN_SCORES = 20  # for a variable to count in the headline ratio
NAMES_PER_VISIT = 30  # so that forecasts are made in between
PEER_SECONDS = 3.0
Count = Annotated[int, Query(ge=1, le=MAX_ROWS)]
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
            "alerts": sorted(alerts, key=lambda one: (not one.get("rule"), -one["start"]))[:MAX_ALERTS],
            "rules_unable_to_fire": _unable(parts, backend.settings),
            **_quality(parts, settings),
            **{
                kind: [
                    {"reason": reason, "count": count, "advice": f"It {ADVICE[reason]}."}
                    for reason, count in found.most_common()
                ]
                for kind, found in counts.items()
            },
        }

    @router.get("/health")
    async def state(request: Request, local: Local = False) -> dict[str, Any]:
        """Whether readings are arriving, and on time, at every worker."""
        status, own = backend.status().status, dict[str, Any]()
        with suppress(Unavailable):
            own = await backend.visit_all(lambda engines, now: {"feed": health.feed_of(engines, now)} | _read(engines))
        own["rules_fault"] = backend.rules_fault
        if local:
            return own | {"status": status}
        parts, silent = await gathered(request, own) if status == "ready" else ([own], 0)
        silent += sum(part.get("status", "ready") != "ready" for part in parts)
        found = health.health(status, silent, [part.get("feed", {}) for part in parts], settings.forecast)
        return found | {
            "title": backend.title,
            "rules_unable_to_fire": _unable(parts, backend.settings),
            "faulty_conditions": {name: why for part in parts for name, why in part.get("conditions", {}).items()},
            "rules_faults": sorted({part["rules_fault"] for part in parts if part.get("rules_fault")}),
        }

    @router.get("/entities")
    async def entities(
        request: Request, search: str = "", limit: Count = 50, urgent: Count = 10, local: Local = False
    ) -> dict[str, Any]:
        """Those that `search` finds, by name; those that need attention, worst first; and stations' places."""
        everyone: roster.Roster = await backend.visit_all(partial(roster.Roster, search=search))
        own = await asyncio.to_thread(everyone.lists, limit, urgent, list(backend.book.faults.values()))
        rows = [*own["attention"], *own["entities"]]
        names, known = list({row["entity"] for row in rows}), dict[str, Any]()
        for first in range(0, len(names), NAMES_PER_VISIT):
            known |= await backend.visit_all(partial(roster.details, names=names[first : first + NAMES_PER_VISIT]))
        for row in rows:
            row |= known.get(row["entity"], {"values": [], "alerts": []})
            row["alerts"] = [*row["alerts"], *row.pop("faults")]
        parts = [own] if local else (await gathered(request, own))[0]
        lists = {
            name: [row for part in parts for row in part.get(name, ())] for name in ("entities", "attention", "places")
        }
        return {
            "now": own["now"],
            **{name: sum(part.get(name, 0) for part in parts) for name in ("total", "needing", "historic")},
            "entities": sorted(lists["entities"], key=lambda row: row.get("order", ""))[:limit],
            "attention": sorted(lists["attention"], key=lambda row: (-row["attention"], row["order"]))[:urgent],
            "places": sorted(lists["places"], key=lambda row: -row["attention"])[: roster.MOST_PLACES],
        }

    @router.get("/alerts")
    async def all_alerts(request: Request, local: Local = False) -> dict[str, Any]:
        """The latest of the rules' alerts: those that are open, those that have ended, and historic ones."""
        here: dict[str, Any] = {"open": [], "historic": [], "complete": backend.status().status == "ready"}
        with suppress(Unavailable):
            here |= await backend.visit_all(_unended)
        if local:
            return here
        parts, silent = await gathered(request, here) if here["complete"] else ([here], 0)
        live = [one for part in parts for one in part.get("open", ())]
        historic = {one["id"]: one for part in parts for one in part.get("historic", ())}
        historic |= {one.id: views.alert(one) for one in backend.book.ended(historic=True)[:MAX_ENDED]}
        return {
            "complete": not silent and all(part.get("complete") for part in parts),
            "open": sorted(live, key=lambda one: -one["start"])[:MAX_ROWS],
            "ended": list(map(views.alert, backend.book.ended()[:MAX_ENDED])),
            "historic": sorted(historic.values(), key=lambda one: -one["start"])[:MAX_ENDED],
        }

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
                since = SECOND * (found["closed"] or -np.inf)  # what came before was another stay's
                ended = [one for one in backend.book.ended() if one.entity == entity and one.start > since]
                found["ended"] = list(map(views.alert, ended[:MAX_ALERTS]))
                historic = [one for one in backend.book.ended(historic=True) if one.entity == entity]
                found["historic"] += [views.alert(one) for one in historic[:MAX_ALERTS] if one.start > since]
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
    episodes = sorted((one for engine in engines for one in views.live_alerts(engine)), key=lambda one: -one.start)
    return {"open_alerts": len(episodes), "alerts": list(map(views.alert, episodes[:MAX_ALERTS]))} | _read(engines)


def _unended(engines: list[Engine], now: int) -> dict[str, Any]:
    episodes = sorted((one for engine in engines for one in engine.alerts.episodes()), key=lambda one: -one.start)
    live = [one for one in episodes if not one.historic]
    historic = [one for one in episodes if one.historic]
    return {"open": list(map(views.alert, live[:MAX_ROWS])), "historic": list(map(views.alert, historic[:MAX_ENDED]))}


def _read(engines: list[Engine]) -> dict[str, Any]:
    return {
        "read": sorted(set().union(*(engine.variables_read for engine in engines))),
        "conditions": engines[0].alerts.faulty_conditions() if engines else {},  # all have the same table
    }


def _unable(parts: list[dict[str, Any]], settings: Settings) -> dict[str, str]:
    return unable_to_fire(settings, {name for part in parts for name in part.get("read", ())} or None)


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
