"""The owner of the server's port."""

import asyncio
import socket
from dataclasses import dataclass

from ...errors import Error
from ...logs import log
from ...wire.tcp import address_of, host_and_port, keep_alive, listen, why_not_listening
from .copier import Copier
from .passage import Passage
from .plain_bulk import PlainBulk
from .zmtp import GREETING_BYTES, SIGNATURE, AllBut, PlainCheck, is_plain

GREETING_SECONDS = 30.0  # as long as ZeroMQ waits for a handshake
_PAUSE = 1.0  # seconds without accepting, once descriptors or memory have run out


@dataclass(slots=True)
class _Newcomer:
    """An accepted connection that has not finished its greeting."""

    deadline: asyncio.TimerHandle
    greeting: bytes = b""


class Acceptor:
    """A listening socket that passes each connection on to the CURVE listener or to the PLAIN one, as it asks.

    A listener sees only the address from which a connection is passed on. `origins` is kept to lead back to the peer's.
    """

    def __init__(self, bind: str, curve_address: str, plain: PlainBulk, origins: dict[str, str]) -> None:
        try:
            self._socket = listen(bind)
        except OSError as error:
            raise Error(f"cannot listen on {bind}: {why_not_listening(error)}") from None
        self._socket.setblocking(False)
        self.address = address_of(self._socket.getsockname())
        self._origins = origins
        self._curve_address = curve_address
        self._plain = plain
        self._copier = Copier()
        self._newcomers: dict[socket.socket, _Newcomer] = {}
        self._passages: dict[Passage, str] = {}  # each with its key in `origins`
        self._loop = asyncio.get_running_loop()
        self._starting: asyncio.Handle = self._loop.call_soon(self._start_accepting)

    def close(self) -> None:
        self._starting.cancel()
        self._loop.remove_reader(self._socket)
        self._socket.close()
        for connection in list(self._newcomers):
            self._turn_away(connection)
        for passage in list(self._passages):
            passage.close()
        self._copier.close()

    def _start_accepting(self) -> None:
        self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            log.warning("cannot accept a connection: %s", error.strerror)
            self._loop.remove_reader(self._socket)
            self._starting = self._loop.call_later(_PAUSE, self._start_accepting)
            return
        self._newcomers[connection] = _Newcomer(self._loop.call_later(GREETING_SECONDS, self._turn_away, connection))
        try:
            _set_up(connection)
            keep_alive(connection)
            connection.send(SIGNATURE)
        except OSError:
            self._turn_away(connection)
        else:
            self._loop.add_reader(connection, self._read_greeting, connection)

    def _read_greeting(self, connection: socket.socket) -> None:
        newcomer = self._newcomers[connection]
        try:
            data = connection.recv(GREETING_BYTES - len(newcomer.greeting))
            newcomer.greeting += data
            if not data or newcomer.greeting[0] != SIGNATURE[0]:
                self._turn_away(connection)
            elif len(newcomer.greeting) == GREETING_BYTES:
                self._pass_on(connection, newcomer.greeting)
        except BlockingIOError:
            pass
        except OSError:
            self._turn_away(connection)

    def _pass_on(self, outer: socket.socket, greeting: bytes) -> None:
        plain = is_plain(greeting)
        origin = address_of(outer.getpeername())
        inner = socket.socket()
        _set_up(inner)
        inner.connect_ex(host_and_port(self._plain.address if plain else self._curve_address))  # a failure shows later
        self._release(outer)
        passage: Passage = Passage(
            outer,
            inner,
            greeting,
            inwards=PlainCheck(lambda token: self._plain.claim(token, passage)) if plain else AllBut(0),
            outwards=AllBut(len(SIGNATURE)),  # which the port has sent already
            copier=self._copier,
            on_closed=self._forget,
        )
        self._passages[passage] = address_of(inner.getsockname())
        self._origins[self._passages[passage]] = origin

    def _forget(self, passage: Passage) -> None:
        self._origins.pop(self._passages.pop(passage), None)

    def _release(self, connection: socket.socket) -> None:
        self._newcomers.pop(connection).deadline.cancel()
        self._loop.remove_reader(connection)

    def _turn_away(self, connection: socket.socket) -> None:
        self._release(connection)
        connection.close()


def _set_up(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
