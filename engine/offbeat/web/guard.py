"""Who may use the HTTP port."""

import secrets
from collections.abc import Awaitable, Callable

from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse

from offbeat.settings import HttpSettings
from offbeat.settings.links import is_loopback

HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Guard:
    def __init__(self, http: HttpSettings) -> None:
        self._token, self._local = http.secret("token"), is_loopback(http.host)

    async def screen(self, request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        """For every path: turns away what a web page on another origin has its visitor's browser send."""
        refusal = None if self._has_token(request) else self._foreign(request)
        response = JSONResponse({"detail": refusal}, 403) if refusal else await proceed(request)
        response.headers.update(HEADERS)
        return response

    def admit(self, request: Request) -> None:
        """For every path that shows an entity or changes anything."""
        if self._token and not self._has_token(request):
            raise HTTPException(401, "send http.token as a bearer token", {"WWW-Authenticate": "Bearer"})
        if not (self._token or self._local):
            raise HTTPException(403, "entities are shown only on loopback, unless http.token is set")

    def _has_token(self, request: Request) -> bool:
        offered = request.headers.get("authorization", "").encode("latin-1")
        return self._token is not None and secrets.compare_digest(offered, f"Bearer {self._token}".encode())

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
