"""A stand-in for ZeroMQ's sockets and the TCP under them. The `Listener` and `Dialler` above it are the real ones.

A connection keeps its order, and what is sent during a cut arrives after it, unless an end has given up meanwhile.
"""

import struct
from contextlib import contextmanager
from unittest.mock import patch

import zmq

from ccwf.protocol.messages import CONTROL
from ccwf.wire import sockets

from .processes import Process, outside

ADDRESS = "127.0.0.1:8002"  # which is never dialled


class Frame:
    """What the engine uses of `zmq.Frame`."""

    __slots__ = ("_user", "bytes")

    def __init__(self, data, user=None):
        self.bytes = data
        self._user = user

    def __len__(self):
        return len(self.bytes)

    @property
    def buffer(self):
        return memoryview(self.bytes)

    def get(self, name):
        return self._user


class Socket:
    """Both a ZeroMQ socket and the engine's `_Socket` around it."""

    def __init__(self, wires):
        self.raw = self
        self.closed = False
        self.process = Process.current()
        self.on_message = None
        self.options = {}
        self.connections = {}  # by routing id
        self.watcher = None
        self._wires = wires
        self._is_listener = False

    def set(self, option, value):
        self.options[option] = value

    def bind(self, address):
        if self.options.get(zmq.CURVE_SERVER):
            self._is_listener = True
            self._wires.listener = self
            self.process.when_killed(self.close)

    def get_string(self, option):
        return f"tcp://{ADDRESS}"

    def get_monitor_socket(self, events, address):
        self.watcher = Socket(self._wires)
        return self.watcher

    def monitor(self, address, events):
        self.watcher = None

    def connect(self, address):
        self.process.when_killed(self.close)
        outside(Connection, self._wires, self)

    def send(self, frames):
        if self._is_listener:
            route, *frames = frames
            if route not in self.connections:
                raise zmq.ZMQError(zmq.EHOSTUNREACH)
            outside(self.connections[route].send_down, frames)
        else:
            for connection in self.connections.values():
                outside(connection.send_up, frames)

    def close(self):
        self.closed = True
        for connection in list(self.connections.values()):
            outside(connection.close, self)

    def deliver(self, frames):
        self.process.post(self._deliver, frames)

    def _deliver(self, frames):
        if not self.closed:
            self.on_message(frames)

    def report(self, event):
        if self.watcher is not None:
            self.watcher.deliver([Frame(struct.pack("=H", event))])


class Connection:
    """One TCP connection from a dialler to the server's listener."""

    def __init__(self, wires, dialler):
        self._wires = wires
        self._network = wires.network
        self._dialler = dialler
        self._listener = None
        self._route = dialler.options[zmq.ROUTING_ID]
        self._user = dialler.options[zmq.CURVE_PUBLICKEY].hex()
        self._up = (dialler.process.machine, "server")
        self._down = self._up[::-1]
        self._is_control = False
        dialler.connections[self._route] = self
        wires.carry(self._up, self._open)

    def send_up(self, frames):
        frames = [Frame(bytes(frame), self._user) for frame in frames]
        if frames[0].bytes[:1] == b"H":
            self._is_control = frames[0].bytes.decode().partition(sockets.OF_DAEMON)[0].endswith(f" {CONTROL}")
        self._send(self._up, self._arrive_up, frames)

    def send_down(self, frames):
        self._send(self._down, self._arrive_down, [Frame(bytes(frame)) for frame in frames])

    def close(self, end):
        del end.connections[self._route]
        if end is self._dialler:
            self._wires.carry(self._up, self._drop_at_listener)
        else:
            self._wires.carry(self._down, self._drop_at_dialler, zmq.EVENT_DISCONNECTED)

    def reset(self):
        self._drop_at_listener()
        self._drop_at_dialler(zmq.EVENT_DISCONNECTED)

    def _send(self, link, arrive, frames):
        if frames[0].bytes[:1] != b"D":
            self._wires.carry(link, arrive, frames)
        elif self._is_control and self._network.noise:  # its streams promise to cope with more than TCP does
            self._network.control(*link, arrive, frames)
        else:
            self._wires.carry(link, self._arrive_counted, link, arrive, frames)

    def _arrive_counted(self, link, arrive, frames):
        arrive(frames)
        self._network.count(link)

    def _open(self):
        listener = self._wires.listener
        if listener is None or listener.closed:
            self._wires.carry(self._down, self._drop_at_dialler, zmq.EVENT_CLOSED)
        elif not self._dialler.closed:
            self._listener = listener
            listener.connections[self._route] = self

    def _arrive_up(self, frames):
        if self._listener is not None and self._route in self._listener.connections:
            self._listener.deliver([Frame(self._route), *frames])

    def _arrive_down(self, frames):
        if self._route in self._dialler.connections:
            self._dialler.deliver(frames)

    def _drop_at_listener(self):
        if self._listener is not None:
            self._listener.connections.pop(self._route, None)

    def _drop_at_dialler(self, event):
        if self._dialler.connections.pop(self._route, None):
            self._dialler.report(event)


class Wires:
    """The connections to the server, over the delays and cuts of a `Network`. The admin's is never cut."""

    def __init__(self, network):
        self.network = network
        self.listener = None
        self._held = {}  # by link, what waits for a cut to end

    def carry(self, link, arrive, *args):
        self.network.later(link, self._arrive_unless_cut, link, arrive, args)

    def mend(self, name):
        self.network.cut.discard(name)
        for link in [link for link in self._held if not self._is_cut(link)]:
            for arrive, args in self._held.pop(link):
                arrive(*args)

    def reset(self, name):
        """Break the machine's connections, as a firewall does that has forgotten them."""
        for connection in list(self.listener.connections.values()):
            if name in connection._up and "admin" not in connection._up:
                connection.reset()

    def _is_cut(self, link):
        return "admin" not in link and not self.network.cut.isdisjoint(link)

    def _arrive_unless_cut(self, link, arrive, args):
        if self.network.cut and self._is_cut(link):
            self._held.setdefault(link, []).append((arrive, args))
        else:
            arrive(*args)

    # What the engine uses of `zmq.Context`.

    def socket(self, kind):
        return Socket(self)

    def set(self, option, value):
        pass

    def term(self):
        pass

    @contextmanager
    def in_place_of_zeromq(self):
        def attach(socket, on_message):
            socket.on_message = on_message
            return socket

        with patch.multiple(sockets, new_context=lambda: self, _Socket=attach, _source_of=lambda frame: ADDRESS):
            yield
