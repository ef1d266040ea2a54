"""The dashboard's web server."""

import os
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from ..console.text import label
from ..errors import ConfigError, Error, Unreachable
from ..kit.kit import KIT, open_kit
from ..report.html import page
from .folder_source import FolderSource
from .followed_job import FollowedJob
from .guard import RequestGuard
from .job_page import job_head
from .overview import GROUPS, overview_page
from .server_source import ServerSource
from .source import PageSource

FOLLOWED = 8  # jobs whose events are kept: those that were last looked at
_STATIC = Path(__file__).with_name("static")


class PageUpdate(msgspec.Struct, omit_defaults=True):
    """The answer to a page that asks what is new. A part that is left out stays as the page has it."""

    now: str | None = None
    report: str | None = None
    version: str | None = None
    """Of the report. The page names it when it asks again, and gets no report if that is still the latest."""
    problem: str = ""


class Dashboard:
    """The live parts of the pages. Several threads may ask at once."""

    def __init__(self, source: PageSource) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._followed: dict[str, FollowedJob] = {}  # the one that was last looked at comes last

    def overview(self, request: Request) -> PageUpdate:
        before = {}
        for group in GROUPS:
            with suppress(KeyError, ValueError):
                before[group] = float(request.query_params[group])
        return PageUpdate(overview_page(self._source, before))

    def job(self, request: Request) -> PageUpdate:
        job_id = request.query_params.get("id", "")
        if not 0 < len(job_id) <= 64:
            raise Error("this address names no job.")
        with self._lock:
            state = self._source.job(job_id)
            job = self._followed.pop(job_id, None)
            if job is None or job.state.history != state.history:
                job = FollowedJob(self._source, state)
            self._followed[job_id] = job
            if len(self._followed) > FOLLOWED:
                del self._followed[next(iter(self._followed))]
            job.update(state)
            is_known = request.query_params.get("version") == job.version
            return PageUpdate(job_head(self._source, job), None if is_known else job.report, job.version)


def web_app(source: PageSource, token: str) -> ASGIApp:
    dashboard = Dashboard(source)
    report = Path(page.__file__)
    files = {
        "": _STATIC / "overview.html",
        "job": _STATIC / "job.html",
        "dashboard.css": _STATIC / "dashboard.css",
        "dashboard.js": _STATIC / "dashboard.js",
        "page.css": report.with_suffix(".css"),
        "page.js": report.with_suffix(".js"),
        "plotly.js": page.plotly_script(),
    }
    routes = [Route(f"/{name}", _file(path)) for name, path in files.items()]
    routes += [Route("/live/overview", _live(dashboard.overview)), Route("/live/job", _live(dashboard.job))]
    return RequestGuard(Starlette(routes=[Mount(f"/{token}", routes=routes)]), token)


def serve(place: Path, port: int, announce: Callable[[str], None]) -> None:
    """Serve the pages of a kit or a folder on loopback, until it is stopped. `announce` gets the address."""
    token = secrets.token_urlsafe(24)
    with closing(_open_source(place)) as source, _listen(port) as listener:
        config = uvicorn.Config(
            web_app(source, token),
            access_log=False,  # each path holds the token
            log_config=None,
            log_level="error",
            loop="asyncio",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
        )
        announce(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
        _WebServer(config, source).run([listener])


class _WebServer(uvicorn.Server):
    """Uvicorn's server, which closes the source as it stops, so that no request keeps waiting for a silent server."""

    def __init__(self, config: uvicorn.Config, source: PageSource) -> None:
        super().__init__(config)
        self._source = source

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._source.close()
        await super().shutdown(sockets)


def _open_source(place: Path) -> PageSource:
    if not os.path.isdir(place):  # noqa: PTH112 (Path.is_dir may raise before Python 3.14)
        raise ConfigError(f"{place} is not a folder. Name an admin's kit, or a folder of simulations such as runs/.")
    return ServerSource(open_kit(place, "admin")) if os.path.lexists(place / KIT) else FolderSource(place)


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise ConfigError(f"cannot listen on port {port}: {reason}. Name another one, or leave out --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a small answer waits 40 ms behind its headers
    return listener


def _file(path: Path) -> Callable[[Request], Response]:
    """An endpoint for a file that holds no data. A browser may keep it, since each start has other addresses."""
    return lambda request: FileResponse(path, headers={"Cache-Control": "private, max-age=86400"})


def _live(answer: Callable[[Request], PageUpdate]) -> Callable[[Request], Response]:
    """An endpoint that tells the page of an `Error`, which then keeps what it shows and goes on asking."""

    def endpoint(request: Request) -> Response:
        try:
            update = answer(request)
        except Error as error:
            lead = "The server is away" if isinstance(error, Unreachable) else "This page cannot be updated"
            update = PageUpdate(problem=f"{lead}: {label(str(error), 1000).rstrip('.')}.")
        return Response(
            msgspec.json.encode(update), headers={"Cache-Control": "no-store"}, media_type="application/json"
        )

    return endpoint
