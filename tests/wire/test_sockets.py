"""The traps of ZeroMQ that the listener and the dialler step around, on loopback."""

import asyncio
import functools
import socket
from contextlib import ExitStack, closing

import pytest
import zmq

import ccwf
from ccwf.trust.certificates import CurveKeys
from ccwf.wire import sockets
from ccwf.wire.releases import RELEASE, VERSION
from ccwf.wire.sockets import Curve, Dialler, Listener, new_context

HUB, ADA, BOB = (CurveKeys.generate() for _ in range(3))


class Rig(ExitStack):
    last_failure = None

    def listen(self, address="127.0.0.1:*", keys=HUB, admit={ADA.public: "ada", BOB.public: "bob"}.get):
        self.heard = asyncio.Queue()

        def on_message(user, channel, frames):
            self.heard.put_nowait((user, *map(bytes, frames)))

        self.listener = self.enter_context(closing(Listener(address, keys, admit, on_message)))

    def dial(self, secret, address=None):
        """The dialler, and a queue of its changes of state and its messages."""
        events = asyncio.Queue()
        secret = Curve(secret, HUB.public) if isinstance(secret, CurveKeys) else secret
        address = address or self.listener.address

        def on_state(failure):
            self.last_failure = failure or self.last_failure
            events.put_nowait(failure and str(failure))

        dialler = Dialler(self.context, address, secret, "c", lambda f: events.put_nowait(bytes(f[0])), on_state)
        return self.enter_context(closing(dialler)), events

    async def connect(self, secret):
        dialler, events = self.dial(secret)
        assert await events.get() is None
        return dialler, events


def with_rig(test):
    async def run():
        with new_context() as context, Rig() as rig:
            rig.context = context
            rig.listen()
            await asyncio.wait_for(test(rig), 60)

    return functools.wraps(test, updated=())(lambda rig=None: asyncio.run(run()))


@pytest.fixture
def rig():
    """`with_rig` makes the real one, inside the loop."""


@with_rig
async def test_the_sender_is_the_owner_of_the_key(rig):
    (ada, to_ada), (bob, _) = await rig.connect(ADA), await rig.connect(BOB)
    bob.send([b"I am ada", b"really"])
    assert await rig.heard.get() == ("bob", b"I am ada", b"really")
    rig.listener.send("ada", "c", [b"for ada"])
    assert await to_ada.get() == b"for ada"
    assert ada.up


@with_rig
async def test_each_way_of_failing_to_connect_has_its_own_reason(rig):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nobody = rig.dial(ADA, f"127.0.0.1:{unused.getsockname()[1]}")[1]
        assert "nothing answers there" in await nobody.get()
        assert not rig.last_failure.refused
    assert "does not admit" in await rig.dial(CurveKeys.generate())[1].get()
    assert "another project's server" in await rig.dial(Curve(ADA, BOB.public))[1].get()


@with_rig
async def test_a_users_newest_connection_replaces_the_older_one(rig):
    (old, old_events), (_, new_events) = await rig.connect(ADA), await rig.connect(ADA)
    rig.listener.send("ada", "c", [b"hello"])
    assert await new_events.get() == b"hello"
    old.send([b"stale"])
    assert "replaced" in await old_events.get()
    assert not rig.last_failure.refused
    assert rig.heard.empty()


@with_rig
async def test_claiming_anothers_routing_id_gets_none_of_their_messages(rig):
    ada, to_ada = await rig.connect(ADA)
    with rig.context.socket(zmq.DEALER) as thief:
        thief.linger, thief.routing_id = 0, ada._sockets[0].raw.routing_id
        thief.curve_serverkey, thief.curve_publickey, thief.curve_secretkey = HUB.public, BOB.public, BOB.secret
        with thief.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            thief.connect(f"tcp://{rig.listener.address}")
            thief.send(f"H{VERSION} c".encode())
            await asyncio.to_thread(monitor.recv_multipart)
        ada.send([b"ping"])
        assert await rig.heard.get() == ("ada", b"ping")
        rig.listener.send("ada", "c", [b"secret"])
        assert await to_ada.get() == b"secret"


@with_rig
async def test_the_dialler_comes_back_after_the_listener_restarts_and_after_an_oversized_frame(rig):
    dialler, events = await rig.connect(ADA)
    rig.listener.close()
    assert await events.get() is not None
    rig.listen(rig.listener.address)
    while await events.get() is not None:
        pass
    dialler.send([b"", bytes(sockets.MAX_FRAME + 1)])
    assert await events.get() is not None
    assert await events.get() is None
    dialler.send([b"small"])
    assert await rig.heard.get() == ("ada", b"small")


@with_rig
async def test_a_peer_that_does_not_read_cannot_make_the_listener_wait(rig):
    (ada, _), (_, to_bob) = await rig.connect(ADA), await rig.connect(BOB)
    ada._sockets[0]._on_message = lambda frames: None
    for _ in range(5 * sockets.QUEUE):  # the loop does not run meanwhile, so nothing is read
        rig.listener.send("ada", "c", [bytes(4096)])
    rig.listener.send("bob", "c", [b"served"])
    assert await to_bob.get() == b"served"


@with_rig
async def test_a_token_admits_one_connection(rig):
    tokens = {b"token": "ada"}
    rig.listen(keys=None, admit=lambda token: tokens.pop(token, None))
    await rig.connect(b"token")
    assert "does not admit" in await rig.dial(b"token")[1].get()
    assert rig.last_failure.refused


@with_rig
async def test_a_port_that_is_taken_is_a_clear_error(rig):
    with pytest.raises(ccwf.Error, match=r"cannot listen on 127\.0\.0\.1:\d+: Address already in use"):
        rig.listen(rig.listener.address)


@pytest.mark.parametrize(
    ("greeting", "reason"),
    [
        ("ccwf/0.0", f"this machine runs 0.0, so upgrade ccwf here to {RELEASE}"),
        ("ccwf/99.0", "this machine runs 99.0, so it needs an upgrade to 99.0"),
        ("hello", f"it expects a greeting that begins with {VERSION}"),
    ],
)
def test_another_release_is_turned_away_and_told_which_side_is_behind(monkeypatch, greeting, reason):
    @with_rig
    async def dial(rig):
        send = Dialler._send
        monkeypatch.setattr(Dialler, "_send", lambda self, frames: send(self, [f"H{greeting} c".encode()]))
        dialler, events = rig.dial(ADA)
        assert reason in await events.get()
        assert rig.last_failure.refused
        assert not dialler.up

    dial()
