"""Who may use the HTTP port."""

import secrets

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from offbeat.settings import HttpSettings
from offbeat.settings.links import is_loopback

HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_RAW_HEADERS = [(name.lower().encode(), text.encode()) for name, text in HEADERS.items()]
TOKEN_PARAMETERS = ("token", "PASSWORD")  # a station's gateway can set no header; the second is Weather Underground's


class Guard:
    def __init__(self, http: HttpSettings) -> None:
        self._token, self._local = http.secret("token"), is_loopback(http.host)

    def refusal(self, request: Request) -> str | None:
        """For every path: turns away what a web page on another origin has its visitor's browser send."""
        return None if self._has_token(request) else self._foreign(request)

    async def admit(self, request: Request) -> None:
        """For every path that shows an entity."""
        self._admit(request)

    def admit_sender(self, request: Request) -> None:
        if request.method == "GET" and "sec-fetch-dest" in request.headers:
            raise HTTPException(403, "a browser may not send readings by following a link")
        if not any(self._is_token(request.query_params.get(name, "").encode()) for name in TOKEN_PARAMETERS):
            self._admit(request)

    def _admit(self, request: Request) -> None:
        if self._token and not self._has_token(request):
            raise HTTPException(401, "send http.token as a bearer token", {"WWW-Authenticate": "Bearer"})
        if not (self._token or self._local):
            raise HTTPException(403, "entities are shown only on loopback, unless http.token is set")

    def _has_token(self, request: Request) -> bool:
        offered = request.headers.get("authorization", "").encode("latin-1")
        return offered.startswith(b"Bearer ") and self._is_token(offered.removeprefix(b"Bearer "))

    def _is_token(self, offered: bytes) -> bool:
        return self._token is not None and secrets.compare_digest(offered, self._token.encode())

    def _foreign(self, request: Request) -> str | None:
        headers = request.headers
        # A page can point a name of its own at 127.0.0.1, and the browser then takes this service for that page's.
        if self._local and not is_loopback(request.url.hostname):
            return "on loopback, the Host header must be localhost or a loopback address"
        # A link may open a page, which the one that linked to it cannot read.
        visiting = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not visiting
        if elsewhere or ("origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")):
            return "requests from pages on other origins are refused"
        return None


class Screen:
    """Middleware that applies a Guard's refusals, and its headers."""

    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app, self._guard = app, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_RAW_HEADERS]
            await send(message)

        refusal = self._guard.refusal(Request(scope)) if scope["type"] == "http" else None
        await (JSONResponse({"detail": refusal}, 403) if refusal else self._app)(scope, receive, with_headers)
