"""What a WebSocket does with a stream: back-pressure, heartbeats and its end."""

import asyncio
import os
import ssl
import stat
from contextlib import suppress
from pathlib import Path

import pytest
from websockets.asyncio.server import serve

from ccwf.websocket import carry
from ccwf.wire.lanes import Invitation, SocketLanes
from ccwf.wire.sockets import LOCAL, Curve
from tests.support.links import reserved_port
from tests.websocket.ends import MEMBER, SERVER, on_a_loop

MIB = 2**20


async def local_end(ends, url):
    reader, writer = await asyncio.open_unix_connection((await ends.route(url)).endpoint.removeprefix(LOCAL))
    ends.callback(writer.close)
    return reader, writer


async def both_ends(ends):
    """The streams at the two ends of a WebSocket, which the gateway takes for a member's."""
    accepted = asyncio.Queue()

    async def handle(reader, writer):
        writer.write(bytes(1000))
        accepted.put_nowait((reader, writer))
        await writer.wait_closed()

    near = await local_end(ends, await ends.url(to=await ends.serve(handle)))
    await near[0].readexactly(1000)
    far = await accepted.get()
    ends.callback(far[1].close)
    return near, far


async def bare_server(ends, handle):
    """The address of a WebSocket server that is no gateway."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(*ends.authority.issue("localhost"))
    server = await ends.enter_async_context(serve(handle, "127.0.0.1", 0, ssl=context))
    return f"wss://localhost:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize("direction", [1, -1], ids=["to the server", "from the server"])
@on_a_loop
async def test_a_receiver_that_does_not_read_holds_its_sender_up_and_loses_nothing(ends, direction):
    (_, writer), (reader, _) = (await both_ends(ends))[::direction]
    piece = os.urandom(MIB)
    pieces = 0
    with suppress(TimeoutError):
        while pieces < 128:
            writer.write(piece)
            pieces += 1
            await asyncio.wait_for(writer.drain(), 0.3)
    assert pieces < 128  # most of which are in the kernel's buffers
    writer.close()
    assert await reader.read() == piece * pieces


@on_a_loop
async def test_an_idle_tunnel_sends_empty_messages_and_asks_for_no_compression(ends, monkeypatch):
    monkeypatch.setattr(carry, "HEARTBEAT", 0.01)
    seen = asyncio.Queue()

    async def handle(websocket):
        seen.put_nowait((websocket.request.headers, [await websocket.recv() for _ in range(3)]))

    await local_end(ends, await bare_server(ends, handle))
    headers, messages = await seen.get()
    assert messages == [b""] * 3
    assert "Sec-WebSocket-Extensions" not in headers


@on_a_loop
async def test_a_websocket_that_brings_nothing_is_given_up(ends, monkeypatch):
    monkeypatch.setattr(carry, "MAX_SILENCE", 0.05)
    reader, _ = await local_end(ends, await bare_server(ends, lambda websocket: websocket.wait_closed()))
    assert await reader.read() == b""


@on_a_loop
async def test_the_local_socket_is_for_this_user_alone_and_goes_with_the_route(ends):
    old_umask = os.umask(0)
    try:
        folder = Path((await ends.route("wss://localhost:1")).endpoint.removeprefix(LOCAL)).parent
    finally:
        os.umask(old_umask)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    await ends.aclose()
    assert not folder.exists()


@on_a_loop
async def test_a_peers_invitation_does_not_lead_to_a_local_socket(ends, tmp_path_factory):
    path = tmp_path_factory.mktemp("local") / "socket"
    callers = []
    server = await asyncio.start_unix_server(lambda reader, writer: (callers.append(writer), writer.close()), path)
    ends.callback(server.close)
    lanes = SocketLanes(f"127.0.0.1:{ends.enter_context(reserved_port())}", Curve(MEMBER, SERVER.public), None, None)
    ends.callback(lanes.close)
    lanes.accept("peer", Invitation(f"{LOCAL}{path}", bytes(32)))
    await lanes.dial("peer")  # which would wait for the attempt's outcome
    assert callers == []
