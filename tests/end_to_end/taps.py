"""Recording and disturbing a simulation's traffic. No other end-to-end module touches the engine's internals."""

import math
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

from ccwf.server.connections import Connections
from ccwf.server.relay import Relay
from ccwf.simulation import loopback as federation
from tests.support.links import Link, reserved_port

# For a job's task.py. On a loaded machine a transfer would give up on a lane that is slow to open, and take the relay.
WAIT_FOR_DIRECT_LANES = """
    import ccwf.wire.lanes
    ccwf.wire.lanes.DIAL_PATIENCE *= 60
"""


@dataclass
class ServerView:
    seen: bytearray = field(default_factory=bytearray)
    """Every message that reached the server, on any channel, with CURVE taken off."""
    relayed: int = 0
    """How many of those bytes were for other sites."""


@contextmanager
def tap_server():
    view, on_message, forward = ServerView(), Connections._on_message, Relay.forward

    def record(server, user, channel, frames):
        view.seen += b"".join(frames)
        on_message(server, user, channel, frames)

    def count(relay, user, channel, frames):
        view.relayed += sum(map(len, frames))
        forward(relay, user, channel, frames)

    with patch.object(Connections, "_on_message", record), patch.object(Relay, "forward", count):
        yield view


@contextmanager
def proxy_direct_lanes(limit=math.inf):
    """Put a `Link` that is cut after `limit` bytes in front of each direct lane. The list fills as the sites start."""
    links, settings = [], federation.SiteSettings
    with ExitStack() as stack:

        def behind_link(**fields):
            port = stack.enter_context(reserved_port())
            links.append(link := stack.enter_context(Link(port, record=True)))
            link.after(limit, link.cut)
            return settings(**fields | {"listen": f"127.0.0.1:{port}", "advertise": link.address})

        with patch.object(federation, "SiteSettings", behind_link):
            yield links


@contextmanager
def unreachable_direct_lanes():
    settings = federation.SiteSettings
    with reserved_port() as port:
        nobody = {"advertise": f"127.0.0.1:{port}"}
        with patch.object(federation, "SiteSettings", lambda **fields: settings(**fields | nobody)):
            yield
