"""Both ends of the WebSockets on one loop, and stand-ins for what may lie between them."""

import asyncio
import base64
import functools
import ssl
from contextlib import AsyncExitStack, closing, suppress

from ccwf.kit.server_route import route_to
from ccwf.websocket.gateway import open_gateway
from ccwf.wire.sockets import Curve, Listener, new_context
from tests.end_to_end.harness import PATIENCE
from tests.support.network import identity

SERVER = identity("server").curve
MEMBER = identity("member").curve
OUTSIDER = identity("outsider").curve


def on_a_loop(test):
    """Run an async test, whose first argument is a fresh `Ends`."""

    @functools.wraps(test)
    def run(ends, **fixtures):
        unhandled = []  # a daemon would print each with its traceback

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda loop, context: unhandled.append(context))
            async with asyncio.timeout(PATIENCE), ends:
                await test(ends, **fixtures)

        asyncio.run(main())
        assert unhandled == []

    return run


class Ends(AsyncExitStack):
    """Starts servers on loopback and routes to them, and closes them all at its end."""

    def __init__(self, authority):
        super().__init__()
        self.authority = authority

    async def gateway(self, tls, to=None):
        """Return the port of a gateway to the port `to`, or else to a listener that echoes what MEMBER sends."""
        if to is None:
            listener = Listener(
                "127.0.0.1:0",
                SERVER,
                lambda key: "member" if key == MEMBER.public else None,
                lambda user, channel, frames: listener.send(user, channel, [bytes(frames[0])]),
            )
            self.callback(listener.close)
        server = listener.address if to is None else f"127.0.0.1:{to}"
        address = await self.enter_async_context(open_gateway("127.0.0.1:0", server, tls))
        return int(address.rpartition(":")[2])

    async def url(self, to=None):
        """The address of a new gateway with a good certificate."""
        return f"wss://localhost:{await self.gateway(self.authority.issue('localhost'), to)}/ccwf"

    async def route(self, url):
        route = route_to(url)
        await self.enter_async_context(route.open())
        return route

    async def dial(self, url, keys=MEMBER):
        """Return a dialler, and a queue of its states and messages."""
        route = await self.route(url)
        events = asyncio.Queue()
        context = self.enter_context(new_context())
        curve = Curve(keys, SERVER.public)
        dialler = route.dial(context, curve, "c", lambda frames: events.put_nowait(bytes(frames[0])), events.put_nowait)
        return self.enter_context(closing(dialler)), events

    async def outcome(self, url):
        """None if a connection comes up, and else the failure, which must be the same at the next attempt."""
        dialler, events = await self.dial(url)
        first = await events.get()
        assert first is None or first == await events.get()
        dialler.close()
        return first

    async def serve(self, handle, tls=None):
        """Return the port of a TCP server."""

        async def handle_and_close(reader, writer):
            with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
                await handle(reader, writer)

        context = None
        if tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(*tls)
        server = await asyncio.start_server(handle_and_close, "127.0.0.1", 0, ssl=context)
        self.callback(server.close)
        return server.sockets[0].getsockname()[1]

    async def answering(self, answer, tls=None, requests=None):
        """Return the port of an HTTP server that gives one answer, and notes what it was asked in `requests`."""

        async def handle(reader, writer):
            request = await reader.readuntil(b"\r\n\r\n")
            if requests is not None:
                requests.append(request)
            writer.write(f"HTTP/1.1 {answer}\r\nContent-Length: 0\r\n\r\n".encode())

        return await self.serve(handle, tls)

    async def proxy(self, login, tls=None):
        """Return the port of an HTTP proxy that leads to loopback, for whoever gives `login`."""

        async def copy(reader, writer):
            with closing(writer):
                while data := await reader.read(2**16):
                    writer.write(data)

        async def handle(reader, writer):
            request = await reader.readuntil(b"\r\n\r\n")
            if b"Basic " + base64.b64encode(login.encode()) + b"\r\n" not in request:
                writer.write(b"HTTP/1.1 407 No\r\n\r\n")
                return
            port = int(request.split()[1].rpartition(b":")[2])
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

        return await self.serve(handle, tls)
