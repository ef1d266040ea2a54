"""How a server controller's `sub_flow` talks to the sites."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..errors import Error, SiteError
from ..logs import log
from .controller_base import ControllerBase, Engine


@dataclass(frozen=True, slots=True)
class Message:
    """A request from the server's `sub_flow` to one site, whose `answer` is called with `task` and `content`."""

    site: str
    task: str
    content: Any = None
    ttl: float | None = None
    """Seconds after which the reply is an error. A site that has not begun on the message by then skips it."""


@dataclass(frozen=True, slots=True)
class Reply:
    """A site's response to the message with this `id`: what its `answer` returned, or else an `error`."""

    id: int
    site: str
    content: Any = None
    error: str | None = None


class GridEngine(Engine, Protocol):
    """The services that the engine gives to a `Grid`."""

    def require_live(self, *sites: str) -> None: ...
    async def push_message(self, id: int, message: Message) -> None: ...
    def waiting(self, action: str) -> AbstractContextManager[None]: ...


class _Unanswered(NamedTuple):
    """A message whose reply has not come yet."""

    site: str
    expiry: asyncio.TimerHandle | None
    """The timer of the message's `ttl`, if it has one."""


class Grid(ControllerBase):
    """The handle through which a server controller's `sub_flow` sends messages to sites and collects their replies.

    A workflow that sets `aggregates_on_server` can also aggregate and commit here.
    """

    _engine: GridEngine

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._unanswered: dict[int, _Unanswered] = {}
        self._replies: dict[int, Reply] = {}
        self._listeners: list[Callable[[Reply], None]] = []

    async def push_messages(self, messages: Iterable[Message]) -> list[int]:
        """Send, without waiting. Returns the ids by which to pull the replies.

        If any message has a wrong site or ttl, none is sent.
        """
        messages = list(messages)
        self._engine.require_live(*(message.site for message in messages))
        if any(math.isnan(message.ttl or 0) for message in messages):
            raise Error("a message's ttl is a number of seconds or None, and not NaN")
        ids = []
        for message in messages:
            id = next(self._ids)
            ids.append(id)
            expiry = None
            if message.ttl is not None:
                expired = Reply(id, message.site, error=f"no reply came within the ttl ({message.ttl:g} s)")
                expiry = asyncio.get_running_loop().call_later(message.ttl, self._accept, expired)
            self._unanswered[id] = _Unanswered(message.site, expiry)
            await self._engine.push_message(id, message)
        return ids

    async def pull_messages(self, ids: Iterable[int], timeout: float | None = 0) -> list[Reply]:
        """The replies that have come within `timeout` seconds, each once. None waits for all."""
        return await self._pull(list(ids), timeout, check=False)

    async def send_and_receive(
        self, messages: Iterable[Message], timeout: float | None = None, *, check: bool = False
    ) -> list[Reply]:
        """The replies, in the order of the messages. Those that take longer than `timeout` are left out.

        With `check`, the first reply that is an error is raised at once, in its site's name.
        """
        ids = await self.push_messages(messages)
        try:
            return await self._pull(ids, timeout, check)
        finally:
            for id in ids:
                self._replies.pop(id, None)
                self._stop_expecting(id)

    async def _pull(self, ids: list[int], timeout: float | None, check: bool) -> list[Reply]:
        missing = {id for id in ids if id in self._unanswered}
        done = asyncio.get_running_loop().create_future()

        def on_reply(reply: Reply) -> None:
            failed = check and reply.error is not None and reply.id in missing
            missing.discard(reply.id)
            if (failed or not missing) and not done.done():
                done.set_result(None)

        already_failed = check and any(self._replies[id].error for id in ids if id in self._replies)
        if missing and not already_failed:
            self._listeners.append(on_reply)
            try:
                with self._engine.waiting("waiting for replies"):
                    await asyncio.wait([done], timeout=timeout)
            finally:
                self._listeners.remove(on_reply)
        replies = [self._replies.pop(id) for id in ids if id in self._replies]
        for reply in replies:
            if check and reply.error is not None:
                raise SiteError(reply.site, reply.error)
        return replies

    def _accept(self, reply: Reply) -> None:
        """Keep a reply until it is pulled. The engine calls this for each reply, and so does a ttl that runs out."""
        message = self._unanswered.get(reply.id)
        if message is None or message.site != reply.site:
            log.info("ignored a reply to the unknown or expired message %r (from %s)", reply.id, reply.site)
            return
        self._stop_expecting(reply.id)
        self._replies[reply.id] = reply
        for listener in self._listeners:
            listener(reply)

    def _stop_expecting(self, id: int) -> None:
        message = self._unanswered.pop(id, None)
        if message is not None and message.expiry is not None:
            message.expiry.cancel()
