"""The one module that owns ZeroMQ: a listener that knows who sent each message, and a dialler that comes back.

Both may drop a message, when a connection is cut or its queue is full. The layers above repeat what was lost.
"""

import asyncio
import math
import os
import socket as tcp
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import zmq

from ..cores import cores
from ..errors import Error, ProtocolError
from ..logs import log
from ..trust.certificates import CurveKeys
from ..trust.sealing import Buffer
from .lookup import first_to_answer, is_numeric, look_up
from .releases import RELEASE, VERSION, PeerRelease, explained, mismatch, release_in
from .tcp import (
    KEEPALIVE_IDLE,
    KEEPALIVE_INTERVAL,
    KEEPALIVE_PROBES,
    MAX_UNACKNOWLEDGED,
    address_of,
    joined,
    local_host,
)

MAX_FRAME = 32 * 2**20
MAX_CHANNELS = 64  # connections of one user
QUEUE = 1000  # messages per connection and direction
MAX_CURVE_THREADS = 4  # ZeroMQ does CURVE in its own threads
SLOW_LOOKUP = 4.0  # seconds after which a dialler says that it is waiting for a name server
COPIED = 2**18  # bytes. A shorter frame is copied, which costs less than to learn when ZeroMQ has let go of it
LOCAL = "ipc://"  # the start of an address that is a Unix socket's path, and not a host:port
OF_DAEMON = "#"  # in a greeting, between the channel and the random name of a daemon that dials

# The first byte of every message.
_HELLO = b"H"
_WELCOME = b"W"
_DATA = b"D"
_PING = b"P"
_BYE = b"B"  # a refusal, with its reason
_REPLACED = b"R"

_OPTIONS = {
    zmq.LINGER: 0,
    zmq.MAXMSGSIZE: MAX_FRAME,
    zmq.SNDHWM: QUEUE,
    zmq.RCVHWM: QUEUE,
    # ZeroMQ's own heartbeats are unfit: with a full queue they drop healthy peers.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: KEEPALIVE_IDLE,
    zmq.TCP_KEEPALIVE_INTVL: KEEPALIVE_INTERVAL,
    zmq.TCP_KEEPALIVE_CNT: KEEPALIVE_PROBES,
    zmq.TCP_MAXRT: MAX_UNACKNOWLEDGED * 1000,
}
_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)

Frames: TypeAlias = Sequence[Buffer]


@dataclass(frozen=True)
class ConnectionFailure:
    """Why a `Dialler` is not connected. Its text follows the listener's address in a message to the user."""

    reason: str
    refused: bool = False
    """Whether the listener has turned this end away, or its address is none. Dialling again cures neither."""
    on_the_way: bool = False
    """Whether a proxy, a certificate or a web server has stopped the connection before it reached the listener."""

    def __str__(self) -> str:
        return self.reason


SILENCE = ConnectionFailure("it does not answer")
NOTHING_ANSWERS = ConnectionFailure("nothing answers there, so check the host and port, and that it runs")
_UNKNOWN_NAME = ConnectionFailure("its name is not found, so check the host")
_NO_NAME_SERVER = ConnectionFailure("its name cannot be looked up, since no name server answers")
_NO_ADDRESS = ConnectionFailure("that is not a host:port", refused=True)
_FAILURES = {  # by the event that a socket's monitor reports
    zmq.EVENT_CLOSED: NOTHING_ANSWERS,
    zmq.EVENT_DISCONNECTED: ConnectionFailure("the connection was closed"),
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: ConnectionFailure(
        "it does not admit this kit, which is not on its roster", refused=True
    ),
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: ConnectionFailure(
        "what answers there is another project's server, or none at all"
    ),
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: ConnectionFailure("what answers there is not ccwf"),
}


@dataclass(slots=True)
class ByteCounts:
    """Bytes of messages, without the framing of ZeroMQ and TCP."""

    sent: int = 0
    received: int = 0


TRAFFIC = ByteCounts()
"""All that this process has exchanged with other participants. A site's daemon adds that of its job processes."""


class Curve(NamedTuple):
    """The keys for a CURVE connection, which is encrypted and proves both ends: our pair and the listener's key."""

    own: CurveKeys
    listener: bytes


def new_context() -> zmq.Context[Any]:
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, min(context.get(zmq.SOCKET_LIMIT), 16384))
    return context


class _Socket:
    """A ZeroMQ socket on the asyncio loop, which hands each message to a callback."""

    def __init__(self, socket: zmq.Socket[Any], on_message: Callable[[list[zmq.Frame]], None]) -> None:
        self.raw = socket
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._poll = [(socket, int(zmq.POLLIN))]  # half the time that reading zmq.EVENTS takes
        self._due = False
        self._loop.add_reader(self._descriptor, self._drain)
        self._drain_soon()

    def send(self, frames: Frames) -> None:
        try:
            for frame in frames[:-1]:
                self.raw.send(frame, _MORE, copy=False)
            self.raw.send(frames[-1], zmq.DONTWAIT, copy=False)  # so frames must never be changed afterwards
        finally:
            self._drain_soon()  # the descriptor signals edges, and a send can swallow one

    def close(self) -> None:
        if not self.raw.closed:
            self._loop.remove_reader(self._descriptor)
            self.raw.close(linger=0)

    def _drain_soon(self) -> None:
        if not self._due:
            self._due = True
            self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        self._due = False
        for _ in range(32):  # then other sockets get their turn
            if self.raw.closed or not zmq.zmq_poll(self._poll, 0):
                return
            frames = [self.raw.recv(zmq.DONTWAIT, copy=False)]
            while frames[-1].more:
                frames.append(self.raw.recv(zmq.DONTWAIT, copy=False))
            try:
                self._on_message(frames)
            except ProtocolError as error:
                log.warning("dropped a message: %s", error)
            except Exception:
                self._drain_soon()
                raise
        self._drain_soon()


def _open(context: zmq.Context[Any], kind: int) -> zmq.Socket[Any]:
    socket: zmq.Socket[Any] = context.socket(kind)
    for option, value in _OPTIONS.items():
        socket.set(option, value)
    socket.copy_threshold = COPIED
    return socket


def _endpoint(socket: zmq.Socket[Any], address: str) -> str:
    """ZeroMQ's name for a numeric host:port or a local address. It sets the socket to that address's family."""
    socket.set(zmq.IPV6, address.startswith("["))
    return address if address.startswith(LOCAL) else f"tcp://{address}"


@dataclass(slots=True)
class _Connection:
    """A welcomed connection. `route` is its ZeroMQ routing id, and `heard` the time of its last sign of life."""

    route: bytes
    user: str
    channel: str
    heard: float


class Listener:
    """A port that accepts the connections whose secret `admit` maps to a user.

    A channel is the name that a dialler gives its connection. A user's newest connection on one replaces the older.

    With `keys` the connections are CURVE and the secret is the peer's public key. Without, they are PLAIN and the
    secret is a token. `on_hello` refuses a channel by raising an Error, and may return what to do once it is open.
    `on_other_release` hears of each user who is turned away for the release that it runs. `on_daemon` is given the
    name and the host:port of a daemon that has named itself in its greeting, and may refuse it as `on_hello` does.

    `is_behind_port` says that this process passes the connections on from another port, and watches their links there.
    """

    def __init__(
        self,
        address: str,
        keys: CurveKeys | None,
        admit: Callable[[bytes], str | None],
        on_message: Callable[[str, str, Frames], None],
        on_hello: Callable[[str, str], Callable[[], None] | None] = lambda user, channel: None,
        on_gone: Callable[[str, str], None] = lambda user, channel: None,
        on_other_release: Callable[[str, PeerRelease], None] = lambda user, release: None,
        *,
        on_daemon: Callable[[str, str, str], None] = lambda user, daemon, address: None,
        on_ping: Callable[[str, str], None] = lambda user, channel: None,
        is_behind_port: bool = False,
    ) -> None:
        self._admit = admit
        self._on_message = on_message
        self._on_hello = on_hello
        self._on_daemon = on_daemon
        self._on_ping = on_ping
        self._on_gone = on_gone
        self._on_other_release = on_other_release
        self._users: dict[str, dict[str, _Connection]] = {}
        self._routes: dict[bytes, _Connection] = {}
        self._context = new_context()  # its own, as a context has one authenticator
        self._context.set(zmq.IO_THREADS, min(cores(), MAX_CURVE_THREADS) if keys else 1)
        self._zap = _Socket(self._context.socket(zmq.REP), self._authenticate)
        self._zap.raw.bind("inproc://zeromq.zap.01")
        socket = _open(self._context, zmq.ROUTER)
        socket.set(zmq.ROUTER_MANDATORY, 1)  # and no handover, with which a peer could take another's messages
        socket.set(zmq.BACKLOG, 1024)
        if is_behind_port:  # bytes wait here while a slow link takes earlier ones, which is no sign of a dead one
            socket.set(zmq.TCP_MAXRT, 0)
        socket.set(zmq.ZAP_DOMAIN, b"ccwf")
        socket.set(zmq.CURVE_SERVER if keys else zmq.PLAIN_SERVER, 1)
        if keys:
            socket.set(zmq.CURVE_SECRETKEY, keys.secret)
        self._socket = _Socket(socket, self._receive)
        try:
            host, _, port = address.rpartition(":")
            socket.bind(_endpoint(socket, joined(local_host(host), port)))
        except (zmq.ZMQError, OSError) as error:
            self.close()
            reason = error.strerror if isinstance(error, OSError) else zmq.strerror(error.errno or 0)
            raise Error(f"cannot listen on {address}: {reason}") from None
        self.address = socket.get_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")

    def send(self, user: str, channel: str, frames: Frames) -> None:
        if connection := self._users.get(user, {}).get(channel):
            self._send(connection.route, [_DATA + frames[0], *frames[1:]])

    def reaches(self, user: str, channel: str, heard_within: float) -> bool:
        """Whether that connection is open, and has sent something within so many seconds."""
        connection = self._users.get(user, {}).get(channel)
        if connection is None or connection.heard + heard_within < time.monotonic():
            return False
        return self._send(connection.route, [_PING])  # which fails at once if the connection was closed

    def silence(self, user: str, channel: str) -> float:
        """The seconds since that connection last sent something, even if it has closed since, or else infinity."""
        connection = self._users.get(user, {}).get(channel)
        return math.inf if connection is None else time.monotonic() - connection.heard

    def forget(self, user: str, channels: Sequence[str] | None = None) -> None:
        """Drop the user's connections on these channels, or on all."""
        for channel, connection in list(self._users.get(user, {}).items()):
            if channels is None or channel in channels:
                self._drop(connection)

    def close(self) -> None:
        self._socket.close()
        self._zap.close()
        self._context.term()

    def _send(self, route: bytes, frames: Frames) -> bool:
        try:
            self._socket.send([route, *frames])
        except zmq.ZMQError:  # it is gone, or its queue is full: no peer may make the listener wait
            return False
        TRAFFIC.sent += sum(map(len, frames))
        return True

    def _drop(self, connection: _Connection) -> None:
        del self._routes[connection.route], self._users[connection.user][connection.channel]
        if not self._users[connection.user]:
            del self._users[connection.user]
        self._send(connection.route, [_REPLACED])
        self._on_gone(connection.user, connection.channel)

    def _authenticate(self, request: list[zmq.Frame]) -> None:
        """Answer ZeroMQ's question (ZAP) whether to admit a key or token, and as which user."""
        user = self._admit(request[-1].bytes)
        verdict = [b"400", b"not admitted", b""] if user is None else [b"200", b"OK", user.encode()]
        self._zap.send([b"1.0", request[1].bytes, *verdict, b""])

    def _receive(self, message: list[zmq.Frame]) -> None:
        TRAFFIC.received += sum(map(len, message[1:]))
        route = message[0].bytes
        first = message[1].buffer
        kind = first[:1]
        user = str(message[1].get("User-Id"))  # as `_authenticate` named it, so the sender cannot choose it
        connection = self._routes.get(route)
        if kind == _HELLO:
            self._greet(route, user, message[1])
        elif connection is None or connection.user != user:
            self._send(route, [_REPLACED])
        else:
            connection.heard = time.monotonic()
            if kind == _PING:
                self._send(route, [_PING])
                self._on_ping(user, connection.channel)
            elif kind == _DATA:
                self._on_message(user, connection.channel, [first[1:], *(frame.buffer for frame in message[2:])])

    def _greet(self, route: bytes, user: str, greeting: zmq.Frame) -> None:
        version, _, named = bytes(greeting.buffer[1:100]).decode(errors="replace").partition(" ")
        channel, _, daemon = named.partition(OF_DAEMON)
        if route in self._routes:  # its id was an earlier connection's, whose user must not be reached through it
            self._drop(self._routes[route])
        try:
            if (release := release_in(version)) is None:
                raise Error(f"it expects a greeting that begins with {VERSION}")
            if release != RELEASE:
                self._on_other_release(user, release)
                raise Error(mismatch(RELEASE, release))
            on_open = self._on_hello(user, channel)
            if daemon:
                self._on_daemon(user, daemon, _source_of(greeting))
        except Error as error:
            self._send(route, [_BYE + str(error).encode()])
            return
        connections = self._users.setdefault(user, {})
        if old := connections.get(channel):
            del self._routes[old.route]
        connections[channel] = self._routes[route] = _Connection(route, user, channel, time.monotonic())
        if len(connections) > MAX_CHANNELS:
            self._drop(min(connections.values(), key=lambda connection: connection.heard))
        self._send(route, [_WELCOME])
        if on_open is not None:
            on_open()


def _source_of(frame: zmq.Frame) -> str:
    """The host:port of the connection that the frame came by. ZeroMQ names only the host, so the socket is asked."""
    try:
        with tcp.fromfd(int(frame.get(zmq.SRCFD)), tcp.AF_INET6, tcp.SOCK_STREAM) as connection:
            return address_of(connection.getpeername())
    except (OSError, TypeError, ValueError):  # its descriptor is gone, or is something else by now
        raise Error("the connection was closed") from None


class Dialler:
    """One connection to a `Listener`. `on_state` gets None when it is up, and the failure when it is down.

    After a failure it dials again with back-off, unless it was admitted by a token, which works once. Each attempt
    has a new socket: ZeroMQ's own reconnect would deliver old messages before the greeting.
    """

    def __init__(
        self,
        context: zmq.Context[Any],
        address: str,
        secret: Curve | bytes,
        channel: str,
        on_message: Callable[[Frames], None],
        on_state: Callable[[ConnectionFailure | None], None],
        ping: float | None = None,
    ) -> None:
        self._context = context
        self._address = address
        self._secret = secret
        self._channel = channel
        self._on_message = on_message
        self._on_state = on_state
        self._ping = ping
        self._loop = asyncio.get_running_loop()
        self._sockets: list[_Socket] = []  # the connection and its monitor, while there is one
        self._finding: asyncio.Task[None] | None = None  # the search for the address of a name
        self._delay = 0.0
        self._silent_for = 0
        self.up = False
        self._timer: asyncio.Handle = self._loop.call_soon(self._dial)

    def send(self, frames: Frames) -> None:
        if self.up:
            self._send([_DATA + frames[0], *frames[1:]])

    def close(self) -> None:
        self.up = False
        self._timer.cancel()
        if self._finding is not None:
            self._finding.cancel()
        if self._sockets:
            self._sockets[0].raw.monitor(None, 0)
        while self._sockets:
            self._sockets.pop().close()

    def _send(self, frames: Frames) -> None:
        with suppress(zmq.Again):
            self._sockets[0].send(frames)
            TRAFFIC.sent += sum(map(len, frames))

    def _dial(self) -> None:
        if self._address.startswith(LOCAL) or is_numeric(self._address):
            self._connect(self._address)
        else:
            self._finding = self._loop.create_task(self._dial_by_name())

    async def _dial_by_name(self) -> None:
        found = await self._find_address()
        self._finding = None
        if isinstance(found, ConnectionFailure):
            self.redial(found)
        else:
            self._connect(found)

    async def _find_address(self) -> str | ConnectionFailure:
        """The name is looked up for each attempt, so a server may move. A slow answer is reported, and still taken."""
        if isinstance(self._secret, Curve):  # for a token, a failure is final
            self._timer = self._loop.call_later(SLOW_LOOKUP, self._on_state, _NO_NAME_SERVER)
        try:
            addresses = await look_up(self._address)
        except OSError as error:
            return _NO_NAME_SERVER if error.errno == tcp.EAI_AGAIN else _UNKNOWN_NAME
        except (ValueError, OverflowError):
            return _NO_ADDRESS
        self._timer.cancel()
        try:
            return await first_to_answer(addresses) or NOTHING_ANSWERS
        except TimeoutError:
            return SILENCE

    def _connect(self, address: str) -> None:
        socket = _open(self._context, zmq.DEALER)
        socket.set(zmq.RECONNECT_IVL, -1)
        socket.set(zmq.CONNECT_TIMEOUT, 10_000)
        socket.set(zmq.ROUTING_ID, b"r" + os.urandom(16))  # unguessable, and never one that ZeroMQ hands out
        if isinstance(self._secret, Curve):
            socket.set(zmq.CURVE_SERVERKEY, self._secret.listener)
            socket.set(zmq.CURVE_PUBLICKEY, self._secret.own.public)
            socket.set(zmq.CURVE_SECRETKEY, self._secret.own.secret)
        else:
            socket.set(zmq.PLAIN_USERNAME, b"ccwf")
            socket.set(zmq.PLAIN_PASSWORD, self._secret)
        monitor = socket.get_monitor_socket(sum(_FAILURES), f"inproc://monitor-{os.urandom(8).hex()}")
        self._sockets = [_Socket(socket, self._receive), _Socket(monitor, self._watch)]
        self._silent_for = 0
        self._tick()
        try:
            socket.connect(_endpoint(socket, address))
        except zmq.ZMQError:
            self.redial(_NO_ADDRESS)
            return
        self._send([_HELLO + f"{VERSION} {self._channel}".encode()])

    def _tick(self) -> None:
        """Ping, and dial again after four ticks without an answer, be it to a ping or to the greeting.

        It counts ticks and not seconds, so that a stall of this process is not taken for the peer's.
        """
        if self.up and self._ping is None:
            return
        self._silent_for += 1
        if self._silent_for > 4:
            self.redial(SILENCE)
            return
        self._timer = self._loop.call_later(self._ping or 5, self._tick)
        if self.up:
            self._send([_PING])

    def _watch(self, event: list[zmq.Frame]) -> None:
        (code,) = struct.unpack_from("=H", event[0].bytes)
        self.redial(_FAILURES[code])  # the monitor reports no other events

    def _receive(self, message: list[zmq.Frame]) -> None:
        TRAFFIC.received += sum(map(len, message))
        self._silent_for = 0
        first = message[0].buffer
        if first[:1] == _DATA:
            self._on_message([first[1:], *(frame.buffer for frame in message[1:])])
        elif first[:1] == _WELCOME and not self.up:
            self.up = True
            self._delay = 0.0
            self._on_state(None)
        elif first[:1] == _BYE:
            self.redial(ConnectionFailure(explained(bytes(first[1:200]).decode(errors="replace")), refused=True))
        elif first[:1] == _REPLACED:
            self.redial(ConnectionFailure("the connection was dropped, or replaced by a newer one"))

    def redial(self, failure: ConnectionFailure) -> None:
        """Give up the connection and report `failure`. A CURVE connection is then dialled again."""
        self.close()
        if isinstance(self._secret, Curve):
            self._delay = min(2 * self._delay or 0.05, 2.0)
            self._timer = self._loop.call_later(self._delay, self._dial)
        self._on_state(failure)
