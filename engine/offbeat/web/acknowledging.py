"""The route by which a person acknowledges an alert, or silences it for a time."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, HTTPException, Path, Query, Request, Response

from offbeat.intake.acknowledgements import EndedAlert, UnknownAlert, checked_acknowledgement
from offbeat.web.backend import Backend, Unavailable

ANSWER_SECONDS = 15.0
_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The alert's `acknowledged` message."},
    202: {"description": "It is in the journal, and the alert's worker has not reached it yet."},
    404: {"description": "No open alert has that id."},
    409: {"description": "The alert has ended."},
}


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    by: str | None = None
    silence: str | None = msgspec.field(default=None, name="for")


def acknowledging_routes(backend: Backend, body_of: Callable[[Request], Awaitable[bytes]]) -> APIRouter:
    router = APIRouter()

    @router.post("/api/alerts/{id}/acknowledge", responses=_REPLIES)
    async def acknowledge(
        request: Request,
        alert: Annotated[str, Path(alias="id")],
        by: Annotated[str | None, Query(description="Who has seen it.")] = None,
        silence: Annotated[str | None, Query(alias="for", description='Such as "30m", and at most "24h".')] = None,
    ) -> Response:
        """Stops an alert's reminders, or with `for` silences it for a time. Both may be in a JSON body instead."""
        body = _decoded(await body_of(request))
        try:
            acknowledgement = checked_acknowledgement(
                alert, _one_of("by", by, body.by), _one_of("for", silence, body.silence)
            )
            if (status := backend.status().status) != "ready":
                raise Unavailable(f"this worker is {status}")
            message = await backend.acknowledge(acknowledgement, ANSWER_SECONDS)
        except UnknownAlert as error:
            raise HTTPException(404, str(error)) from None
        except EndedAlert as error:
            raise HTTPException(409, str(error)) from None
        reply = message.message() if message else {"id": alert}
        return Response(msgspec.json.encode(reply), 200 if message else 202, media_type="application/json")

    return router


def _decoded(body: bytes) -> _Body:
    try:
        return msgspec.json.decode(body or b"{}", type=_Body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        example = '{"by": "Sam", "for": "30m"}'
        raise HTTPException(422, f"the body must be JSON such as {example}: {str(error)[:200]}") from None


def _one_of(name: str, in_query: str | None, in_body: str | None) -> str | None:
    if in_query is not None and in_body is not None:
        raise HTTPException(422, f"give {name} only once")
    return in_body if in_query is None else in_query
