"""Recording and disturbing a simulation's traffic. No other end-to-end module touches the engine's internals."""

import socket
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from select import select
from unittest.mock import patch

from ccwf.server.gate import Gate
from ccwf.server.relay import Relay
from ccwf.simulation import federation


@dataclass
class ServerView:
    seen: bytearray = field(default_factory=bytearray)
    """Every message that reached the server, on any channel, with CURVE taken off."""
    relayed: int = 0
    """How many of those bytes were for other sites."""


@contextmanager
def tap_server():
    view, on_message, forward = ServerView(), Gate._on_message, Relay.forward

    def record(server, user, channel, frames):
        view.seen += b"".join(frames)
        on_message(server, user, channel, frames)

    def count(relay, user, channel, frames):
        view.relayed += sum(map(len, frames))
        forward(relay, user, channel, frames)

    with patch.object(Gate, "_on_message", record), patch.object(Relay, "forward", count):
        yield view


@contextmanager
def proxy_direct_lanes(limit=sys.maxsize):
    """Put a `Proxy` in front of each site's direct lane. The list that it yields fills as the sites start."""
    proxies, settings = [], federation.SiteSettings
    with ExitStack() as stack:

        def behind_proxy(**fields):
            target = stack.enter_context(_reserved_port())
            proxies.append(proxy := stack.enter_context(Proxy(target, limit)))
            return settings(**fields | {"listen": _text(target), "advertise": _text(proxy.address)})

        with patch.object(federation, "SiteSettings", behind_proxy):
            yield proxies


@contextmanager
def unreachable_direct_lanes():
    settings = federation.SiteSettings
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))  # and never listens
        advertise = _text(nobody.getsockname())
        with patch.object(federation, "SiteSettings", lambda **fields: settings(**fields | {"advertise": advertise})):
            yield


class Proxy:
    """A TCP proxy that records. Once `limit` bytes have passed, it cuts its connections and all later ones."""

    def __init__(self, target, limit):
        self._target, self._left = target, limit
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self.streams = []  # the bytes of each connection and direction
        self._threads = []

    def __enter__(self):
        self._stop, self._stopped = socket.socketpair()
        self._start(self._accept)
        return self

    def __exit__(self, *exception):
        self._stop.close()
        for thread in self._threads:
            thread.join()
        self._stopped.close()
        self._listener.close()

    @property
    def carried(self):
        return sum(map(len, self.streams))

    def _start(self, function, *arguments):
        self._threads.append(thread := threading.Thread(target=function, args=arguments, daemon=True))
        thread.start()

    def _accept(self):
        while self._stopped not in select([self._listener, self._stopped], [], [])[0]:
            self._start(self._carry, self._listener.accept()[0])

    def _carry(self, near):
        with near, suppress(OSError), socket.create_connection(self._target) as far:
            ways = {near: (far, bytearray()), far: (near, bytearray())}
            self.streams += [record for _, record in ways.values()]
            while self._left > 0:
                source = select([self._stopped, *ways], [], [])[0][0]
                if not (data := source.recv(min(self._left, 2**16))):
                    return
                sink, record = ways[source]
                record += data
                self._left -= len(data)
                sink.sendall(data)


@contextmanager
def _reserved_port():
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = holder.getsockname()
        if sys.platform != "linux":  # only there can the site bind a port that is held here without listening
            holder.close()
        yield address


def _text(address):
    return f"{address[0]}:{address[1]}"
