"""From the server's address in a kit or its settings to a route, and a trial of that route."""

import asyncio
from contextlib import closing

from ..errors import Unreachable
from ..protocol.requests import TRIAL
from ..wire.route import Route
from ..wire.sockets import ConnectionFailure, Curve, new_context
from .addresses import is_websocket
from .kit import Kit

_TRIAL_PING = 2.0  # a dialler gives up after four such intervals without an answer


def route_to(address: str) -> Route:
    """Return the route to a checked address. Raises a ConfigError if the environment's proxy or authority is unfit."""
    if not is_websocket(address):
        return Route(address)
    from ..websocket.tunnel import Tunnel  # late, since most participants never need its libraries

    return Tunnel(address)


def try_route(kit: Kit, address: str) -> str:
    """Connect once with a site's kit, and return the route in words. Raises an Error that says what is in the way.

    The trial has a channel of its own, so it does not displace the connections of a daemon that runs on the kit.
    """
    route = route_to(address)
    if failure := asyncio.run(_greet(kit, route)):
        raise Unreachable(f"cannot reach the server at {route}: {failure}.")
    return str(route)


async def _greet(kit: Kit, route: Route) -> ConnectionFailure | None:
    states: asyncio.Queue[ConnectionFailure | None] = asyncio.Queue()  # only the first is awaited
    curve = Curve(kit.identity.curve, kit.server_key)
    with new_context() as context:
        async with route.open():
            with closing(route.dial(context, curve, TRIAL, lambda frames: None, states.put_nowait, _TRIAL_PING)):
                return await states.get()
