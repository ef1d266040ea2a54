"""The way by which a site or an admin reaches the server."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import zmq

from .sockets import ConnectionFailure, Curve, Dialler, Frames


class Route:
    """A way to the server. This base class is plain TCP to a host:port, and `websocket.Tunnel` is the other kind."""

    def __init__(self, address: str) -> None:
        self._address = address
        self.endpoint = address
        """What a `Dialler` dials, in this process or in a job process, while the route is open."""
        self.socket_folders: tuple[Path, ...] = ()
        """Where its Unix sockets are. Whoever sees those can reach the server, even without a network."""
        self.has_proxy = False
        """Whether it passes a proxy, which suggests that this machine can reach nothing else outside."""

    def __str__(self) -> str:
        """The route in words that can follow "the server at"."""
        return self._address

    def hide_password(self) -> None:
        """Take the proxy's password out of this process's environment, which its children would inherit."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Keep `endpoint` usable within the block."""
        yield

    def dial(
        self,
        context: zmq.Context[Any],
        curve: Curve,
        channel: str,
        on_message: Callable[[Frames], None],
        on_state: Callable[[ConnectionFailure | None], None],
        ping: float | None = None,
    ) -> Dialler:
        """Make a connection by this route. `on_state` is told the cause of each failure, as far as it is known."""

        def on_explained_state(failure: ConnectionFailure | None) -> None:
            on_state(None if failure is None else self._cause_of(failure))

        return Dialler(context, self.endpoint, curve, channel, on_message, on_explained_state, ping)

    def _cause_of(self, failure: ConnectionFailure) -> ConnectionFailure:
        return failure
