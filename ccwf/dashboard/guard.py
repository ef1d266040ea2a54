"""Who may ask the dashboard, and what a browser may do with its answers."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]{1,5})?")  # with any port, which an SSH tunnel may change
_HEADERS = {
    # Inline styles and data: images are allowed only because Plotly styles its elements and paints heat maps so.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}


class RequestGuard:
    """Middleware that lets through only the requests of the dashboard's own pages.

    The token is the first part of every path. It is no cookie, since a browser sends those to every port of a host.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> PlainTextResponse | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _LOOPBACK.fullmatch(host):  # another site's name may have been pointed at this machine
            return PlainTextResponse("The dashboard answers only as 127.0.0.1 or localhost.", 403)
        if any(origin != f"http://{host}" for origin in headers.getlist("origin")):
            return PlainTextResponse("The dashboard answers no other site's pages.", 403)
        given = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), self._token):
            return PlainTextResponse("Open the whole address that 'ccwf dashboard' printed when it last started.", 403)
        if scope["method"] != "GET":
            return PlainTextResponse("The dashboard changes nothing.", 405, {"Allow": "GET"})
        return None
