"""Requests and their replies, in both directions over one connection."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec import Raw, Struct

from .. import errors
from ..codec import decode_message, encode
from ..errors import Error, ProtocolError
from ..logs import log
from .sockets import MAX_FRAME

MAX_OPEN = 64  # requests that one connection has under way
_REMEMBERED = 16  # small replies, for requests that come again because the reply was lost
_ERRORS: dict[str, type[Error]] = {
    "config": errors.ConfigError,
    "denied": errors.NotAuthorized,
    "unknown_job": errors.JobNotFound,
    "job_state": errors.JobStateError,
    "unreachable": errors.Unreachable,
}


class _RpcRequest(Struct, frozen=True, tag="request"):
    """A request with a random id. Its `body` is decoded apart, so that a malformed one can still get a reply."""

    id: int
    body: Raw


class _RpcReply(Struct, frozen=True, tag="reply"):
    """The reply to the request `id`. An `error` is its kind, as in `_ERRORS`, and its text."""

    id: int
    body: Raw
    error: tuple[str, str] | None = None


class _RpcWanted(Struct, frozen=True, tag="wanted"):
    """The asker's word that it has given up all of its requests but these. So a later one makes up for a lost one."""

    ids: frozenset[int]


class Rpc:
    """One end of a connection for requests. It asks, and with `handle` it also serves requests of the type `accepts`.

    A request is lost only with its connection, so `repeat` sends the open ones again when there is a new connection.

    If the asker gives a request up, one of the types `stoppable` is cancelled, and its place is free at once. Any other
    is carried out to its end, since it may have begun to change something.
    """

    def __init__(
        self,
        transmit: Callable[[bytes], None],
        accepts: Any = None,
        handle: Callable[[Any], Awaitable[Any]] | None = None,
        on_malformed: Callable[[str], None] = lambda reason: None,
        stoppable: tuple[type, ...] = (),
    ) -> None:
        self._transmit = transmit
        self._accepts = accepts
        self._handle = handle
        self._on_malformed = on_malformed
        self._stoppable_types = stoppable
        self._has_given_up = False
        self._asked: dict[int, tuple[bytes, asyncio.Future[_RpcReply]]] = {}
        self._handling: dict[int, asyncio.Task[None]] = {}
        self._stoppable: set[int] = set()  # among those that are being handled
        self._answered: dict[int, bytes] = {}

    async def ask(self, request: Struct, returns: Any = None) -> Any:
        """Send a request, and wait for its reply of the type `returns`. The other end's `Error` is raised here."""
        id = secrets.randbits(63)
        data = encode(_RpcRequest(id, Raw(encode(request))))
        reply: asyncio.Future[_RpcReply] = asyncio.get_running_loop().create_future()
        self._asked[id] = (data, reply)
        try:
            self._transmit(data)
            answer = await reply
        finally:
            del self._asked[id]
            if reply.cancelled():
                self._has_given_up = True
                self._say_what_is_wanted()
        if answer.error is not None:
            raise _ERRORS.get(answer.error[0], Error)(answer.error[1])
        return decode_message(memoryview(answer.body), returns)

    def repeat(self) -> None:
        if self._has_given_up:
            self._say_what_is_wanted()
        for data, _ in self._asked.values():
            self._transmit(data)

    def receive(self, data: bytes | memoryview) -> None:
        message: _RpcRequest | _RpcReply | _RpcWanted = decode_message(data, _RpcRequest | _RpcReply | _RpcWanted)
        if isinstance(message, _RpcReply):
            if message.id in self._asked and not (reply := self._asked[message.id][1]).done():
                reply.set_result(message)
        elif isinstance(message, _RpcWanted):
            for id in self._stoppable - message.ids:
                self._stoppable.remove(id)
                self._handling.pop(id).cancel()
        elif message.id in self._answered:
            self._transmit(self._answered[message.id])
        elif message.id not in self._handling:
            self._take(message)

    def close(self) -> None:
        for task in self._handling.values():
            task.cancel()
        for _, reply in self._asked.values():
            if not reply.done():
                reply.set_result(_RpcReply(0, Raw(), ("unreachable", "the connection was closed")))

    def _say_what_is_wanted(self) -> None:
        self._transmit(encode(_RpcWanted(frozenset(self._asked))))

    def _take(self, request: _RpcRequest) -> None:
        try:
            if self._handle is None:
                raise ProtocolError("this end takes no requests")
            if len(self._handling) >= MAX_OPEN:
                raise Error(f"more than {MAX_OPEN} requests are under way; wait for one")
            body = self._read(request)
        except Error as error:
            self._reply(request.id, None, error)
            return
        self._handling[request.id] = asyncio.create_task(self._serve(request.id, partial(self._handle, body)))
        if isinstance(body, self._stoppable_types):
            self._stoppable.add(request.id)

    async def _serve(self, id: int, handle: Callable[[], Awaitable[Any]]) -> None:
        try:
            self._reply(id, await handle(), None)
        except Error as error:
            self._reply(id, None, error)
        except Exception:
            log.exception("a request could not be served")
            self._reply(id, None, Error("the request met an internal error, which the daemon has logged"))
        finally:
            if self._handling.get(id) is asyncio.current_task():  # one that was stopped has left its place already
                del self._handling[id]
                self._stoppable.discard(id)

    def _read(self, request: _RpcRequest) -> Any:
        try:
            return decode_message(memoryview(request.body), self._accepts)
        except ProtocolError as error:
            self._on_malformed(str(error))
            raise

    def _reply(self, id: int, value: object, error: Error | None) -> None:
        kind = next((kind for kind, cls in _ERRORS.items() if isinstance(error, cls)), "error")
        data = encode(_RpcReply(id, Raw(encode(value)), None if error is None else (kind, str(error))))
        if len(data) >= MAX_FRAME:  # the asker would drop the connection, and then ask again
            self._reply(id, None, Error(f"the reply has more than {MAX_FRAME >> 20} MiB; ask for less"))
            return
        if len(data) < 4096:
            self._answered[id] = data
            if len(self._answered) > _REMEMBERED:
                del self._answered[next(iter(self._answered))]
        self._transmit(data)
