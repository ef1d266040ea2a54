"""The server's port and the relay's PLAIN connections, with real job processes' lanes on loopback."""

import asyncio
import errno
import functools
import random
import select
import socket
import sys
from contextlib import ExitStack, closing
from unittest.mock import Mock, patch

import pytest
import zmq

import ccwf
from ccwf.codec import encode
from ccwf.errors import ProtocolError
from ccwf.server.connections import Connections
from ccwf.server.port import acceptor, copier, zmtp
from ccwf.tensors.packed import CHUNK
from ccwf.trust.certificates import CurveKeys
from ccwf.trust.credentials import Card
from ccwf.trust.hop_sealing import HopSeal, HopTicket
from ccwf.trust.sealing import TAG, Header, Lane
from ccwf.wire import bulk_dialler, sockets
from ccwf.wire.lanes import SocketLanes
from ccwf.wire.sockets import Curve, Dialler, new_context
from ccwf.wire.tcp import LOOPBACK, host_and_port, keep_alive, listen
from tests.support.links import Link

HUB = CurveKeys.generate()
PLAIN_GREETING = zmtp.SIGNATURE + b"\x01" + b"PLAIN".ljust(52, b"\0")
BODY = b"a body that is sealed end to end"


def header(hidden=True):
    return encode(Header(b"the sender's id", b"the receiver's id", 1, hidden, b"the label", True, None))


def hello(token):
    return b"\x04\x2c\x05HELLO\x04ccwf\x20" + token


def frame(flags, size):
    return bytes([flags | 2]) + size.to_bytes(8)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


class Rig(ExitStack):
    """A server, with job processes behind a link that records."""

    def start(self, all_local=False):
        self.store = Mock(process_keys=list, presence=list, disabled=())
        member = Mock(expires=float("inf"))
        roster = Mock(members=lambda: {"north": member, "south": member}, by_key=lambda key: None)
        self.server = self.enter_context(closing(Connections(LOOPBACK, HUB, roster, self.store, all_local=all_local)))
        self.plain = self.server.relay._plain
        self.link = self.enter_context(Link(host_and_port(self.server.local_address)[1], record=True))

    async def join(self, site):
        """The lanes of a job process, once the relay uses its PLAIN connection. `arrived` has its frames."""
        keys = CurveKeys.generate()
        self.server.relay.admit(Card("job", site, b"", b"", b"", keys.public))
        lanes = self.enter_context(closing(SocketLanes(self.link.address, Curve(keys, HUB.public), None, None)))
        lanes.user = keys.public.hex()
        lanes.arrived = asyncio.Queue()
        lanes.attach(lambda lane, peer, head, body: lanes.arrived.put_nowait((peer, head, bytes(body))), None)
        await until(lambda: self.is_plain(lanes))
        return lanes

    def is_plain(self, lanes):
        holder = self.plain._holders.get(self.plain._tokens.get(lanes.user))
        return holder is not None and holder.is_proven and holder.passage.is_open

    def observed(self):
        return b"".join(self.link.streams)

    async def connect_by_hand(self, token):
        reader, writer = await asyncio.open_connection(*host_and_port(self.server.address))
        self.callback(writer.close)
        writer.write(PLAIN_GREETING)
        await reader.readexactly(zmtp.GREETING_BYTES)
        writer.write(hello(token))
        return reader, writer


def with_rig(test):
    async def run():
        with Rig() as rig:
            rig.start()
            await asyncio.wait_for(test(rig), 60)

    return functools.wraps(test, updated=())(lambda rig=None: asyncio.run(run()))


@pytest.fixture
def rig(monkeypatch):
    """`with_rig` makes the real one, inside the loop."""
    monkeypatch.setattr(bulk_dialler, "FIRST_RETRY", 0.01)


@with_rig
async def test_a_sealed_body_crosses_both_hops_as_it_is_and_nothing_else_shows(rig):
    north, south = await rig.join("north"), await rig.join("south")
    body = BODY.ljust(CHUNK + TAG, b".")
    north.send(Lane.RELAY, "south", header(), body)
    assert await south.arrived.get() == ("north", header(), body)
    assert rig.observed().count(BODY) == 2
    assert not any(word in rig.observed() for word in (b"north", b"south", b"the label", b"'s id"))


@pytest.mark.parametrize("platform", sorted({sys.platform, "darwin"}))
def test_a_receiver_that_is_slow_gets_every_byte_in_order(monkeypatch, platform):
    monkeypatch.setattr(copier, "sys", Mock(platform=platform))

    @with_rig
    async def relay(rig):
        north, south = await rig.join("north"), await rig.join("south")
        rig.plain._holders[rig.plain._tokens[south.user]].passage._sockets[0].setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 2**17
        )
        bodies = [random.Random(size).randbytes(size) for size in (CHUNK, 1, 300, CHUNK // 3)]
        for body in bodies:
            north.send(Lane.RELAY, "south", header(), body)
        assert [(await south.arrived.get())[2] == body for body in bodies] == [True] * 4

    relay()


@with_rig
async def test_only_a_connection_over_the_network_is_ended_for_bytes_that_stay_unsent(rig):
    """Behind the port, bytes wait for as long as a slow link takes over those before them."""
    north = await rig.join("north")
    for listener in (rig.server._listener, rig.plain._listener):
        assert listener._socket.raw.get(zmq.TCP_MAXRT) == 0
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        outer = rig.plain._holders[rig.plain._tokens[north.user]].passage._sockets[0]
        assert outer.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == sockets._OPTIONS[zmq.TCP_MAXRT]


def test_a_dead_link_is_noticed_as_soon_on_macos(monkeypatch):
    monkeypatch.delattr(socket, "TCP_KEEPIDLE", raising=False)
    monkeypatch.setattr(socket, "TCP_KEEPALIVE", 16, raising=False)
    connection = Mock()
    keep_alive(connection)
    connection.setsockopt.assert_any_call(socket.IPPROTO_TCP, 16, 10)


def test_bytes_behind_an_urgent_one_are_read():
    """Or else the socket stays readable, and the server spins."""
    with ExitStack() as stack:
        port = stack.enter_context(listen(LOOPBACK))
        sender = stack.enter_context(socket.create_connection(port.getsockname()))
        source = stack.enter_context(port.accept()[0])
        sink, _ = map(stack.enter_context, socket.socketpair())
        sender.send(b"!", socket.MSG_OOB)
        sender.send(b"rest")
        source.setblocking(False)
        assert select.select([source], [], [], 60)[0]
        assert stack.enter_context(closing(copier.Copier())).move(source, sink, 100)[0] == len(b"rest")


@with_rig
async def test_a_body_that_is_not_encrypted_stays_under_curve_and_so_does_every_message(rig):
    north, south = await rig.join("north"), await rig.join("south")
    for lane, head in ((Lane.RELAY, header(hidden=False)), (Lane.RELAY, b"no header"), (Lane.MESSAGES, header())):
        north.send(lane, "south", head, BODY)
        assert await south.arrived.get() == ("north", head, BODY)
    assert BODY not in rig.observed()


@with_rig
async def test_a_replayed_frame_is_audited_and_cuts_the_connection_which_then_comes_back(rig):
    north, south = await rig.join("north"), await rig.join("south")
    dialler, seal = north._relay[Lane.RELAY]._plain
    frames = seal.seal(b"south", header(), b"once")
    dialler.send(frames)
    dialler.send(frames)
    await until(lambda: rig.store.audit.called and rig.is_plain(north))
    rig.store.audit.assert_called_once_with("north", "send a message", "", "refused: a frame was replayed on its way")
    north.send(Lane.RELAY, "south", header(), BODY)
    assert [(await south.arrived.get())[2] for _ in range(2)] == [b"once", BODY]
    assert rig.observed().count(BODY) == 2


@with_rig
async def test_a_job_process_drops_a_forged_frame_and_takes_a_new_ticket(rig):
    north = await rig.join("north")
    token = rig.plain._tokens[north.user]
    forger = HopSeal(outgoing=bytes(32), incoming=bytes(32))
    rig.plain._listener.send(token, "bulk", forger.seal(b"south", header(), BODY))
    await until(lambda: rig.plain._tokens[north.user] != token and rig.is_plain(north))
    assert north.arrived.empty()


@with_rig
async def test_a_token_without_its_key_gets_nothing_and_curve_serves_meanwhile(rig):
    north, south = await rig.join("north"), await rig.join("south")
    south._relay[Lane.RELAY]._close_plain()
    ticket = rig.plain.issue(south.user)
    events = asyncio.Queue()
    with new_context() as context:
        thief = Dialler(context, rig.server.address, ticket.token, "bulk", events.put_nowait, events.put_nowait)
        with closing(thief):
            assert await events.get() is None
            north.send(Lane.RELAY, "south", header(), BODY)
            assert await south.arrived.get() == ("north", header(), BODY)
            thief.send(HopSeal(outgoing=bytes(32), incoming=bytes(32)).seal(b"north", header(), BODY))
            assert "closed" in str(await events.get())
    assert north.arrived.empty()


@with_rig
async def test_a_token_that_is_unknown_used_or_of_an_ended_job_opens_nothing(rig):
    north = await rig.join("north")
    used = bytes.fromhex(rig.plain._tokens[north.user])
    for token in (bytes(32), used):
        reader, _ = await rig.connect_by_hand(token)
        assert await reader.read() == b""
    assert rig.is_plain(north)
    passage = rig.plain._holders[used.hex()].passage
    unused = rig.plain.issue((await rig.join("south")).user).token
    rig.server.relay.revoke("job")
    assert not passage.is_open
    reader, _ = await rig.connect_by_hand(unused)
    assert await reader.read() == b""


@with_rig
async def test_a_token_opens_nothing_at_the_listener_behind_the_port(rig):
    north = await rig.join("north")
    events = asyncio.Queue()
    with new_context() as context:
        for token in (bytes.fromhex(rig.plain._tokens[north.user]), rig.plain.issue("user").token):
            with closing(Dialler(context, rig.plain.address, token, "bulk", events.put_nowait, events.put_nowait)):
                assert await events.get() is not None
    assert rig.is_plain(north)


@with_rig
async def test_a_message_without_an_end_is_cut_off(rig):
    reader, writer = await rig.connect_by_hand(rig.plain.issue("user").token)
    assert await reader.readexactly(10) == b"\x04\x08\x07WELCOME"
    writer.write(b"\x04\x1f\x08INITIATE\x0bSocket-Type\0\0\0\x06DEALER")
    await reader.readuntil(b"READY")
    writer.write(b"\x01\x00" * 2)
    await reader.read()


@with_rig
async def test_the_plain_connection_comes_back_after_a_cut(rig):
    north, south = await rig.join("north"), await rig.join("south")
    rig.link.cut()
    await until(lambda: not rig.is_plain(north) and not rig.is_plain(south))
    rig.link.mend()
    await until(lambda: rig.is_plain(north) and rig.is_plain(south))
    north.send(Lane.RELAY, "south", header(), BODY)
    assert await south.arrived.get() == ("north", header(), BODY)


@with_rig
async def test_in_a_simulation_only_plain_connections_pass_the_port(rig):
    rig.start(all_local=True)
    north, south = await rig.join("north"), await rig.join("south")
    north.send(Lane.RELAY, "south", header(), BODY)
    assert await south.arrived.get() == ("north", header(), BODY)
    assert b"CURVE" in rig.observed()
    assert b"PLAIN" not in rig.observed()


@with_rig
async def test_a_stranger_that_does_not_greet_is_turned_away(rig):
    with patch.object(acceptor, "GREETING_SECONDS", 0.01):
        reader, writer = await asyncio.open_connection(*host_and_port(rig.server.address))
        with closing(writer):
            assert await reader.read() == zmtp.SIGNATURE


@with_rig
async def test_a_port_that_is_taken_is_a_clear_error(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ccwf.Error, match="Address already in use"):
        Connections(f"127.0.0.1:{taken.getsockname()[1]}", HUB, Mock(), rig.store)


@with_rig
async def test_an_ipv6_address_on_a_machine_without_ipv6_is_a_clear_error(rig):
    refusing = Mock(side_effect=OSError(errno.EAFNOSUPPORT, "no IPv6"))
    with patch("socket.socket", refusing), pytest.raises(ccwf.Error, match=r"listen on \[::1\]:0: Address family"):
        acceptor.Acceptor("[::1]:0", rig.server.curve_address, rig.plain, {})


@pytest.mark.parametrize("step", [1, 7, 1000])
@pytest.mark.parametrize(
    ("stream", "is_allowed"),
    [
        ((b"\x01\x03abc" + frame(0, 300) + b"\x01" * 300 + b"\x00\x00") * 3, True),
        (frame(0, CHUNK + TAG), True),
        (frame(0, CHUNK + TAG + 1), False),
        (b"\x01\x01a\x01\x01b", False),
        (b"\x01\x01a\x04\x05\x04PING", False),  # ZeroMQ takes a command out, and the message would go on
    ],
    ids=["messages", "a chunk", "too long", "three frames", "a command within a message"],
)
def test_the_limits_on_frames_hold_however_the_bytes_are_cut(stream, is_allowed, step):
    claimed = []
    check = zmtp.PlainCheck(lambda token: not claimed.append(token))
    data = hello(b"t" * 32) + stream
    assert all(check.passed(data[at : at + step]) is not None for at in range(0, len(data), step)) == is_allowed
    assert claimed == [b"t" * 32]


def test_a_hops_frame_opens_only_unaltered_and_in_its_own_direction():
    ticket = HopTicket.generate()
    process = HopSeal(outgoing=ticket.to_relay, incoming=ticket.from_relay)
    relay = HopSeal(outgoing=ticket.from_relay, incoming=ticket.to_relay)
    sealed, body = process.seal(b"south", header(), BODY)
    flipped = [[sealed[:at] + bytes([sealed[at] ^ 2]) + sealed[at + 1 :], body] for at in range(len(sealed))]
    for frames in (*flipped, [sealed, body + b"."], [sealed], [b"", body], relay.seal(b"south", header(), BODY)):
        with pytest.raises(ProtocolError, match="altered"):
            relay.open(frames)
    assert relay.open([sealed, body]) == [b"south", header(), BODY]
