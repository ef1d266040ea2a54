"""How a server controller's `sub_flow` talks to the sites."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import Error, SiteError
from ..trust.credentials import SERVER
from .controller_base import ControllerBase

if TYPE_CHECKING:
    from ..runtime.view_session import ViewSession
    from .client_controller import ClientSideController

_TOPIC = "grid"
log = logging.getLogger("ccwf.engine")


@dataclass(frozen=True, slots=True)
class Message:
    """`task` and `content` are given to the site's `answer`."""

    site: str
    task: str
    content: Any = None
    ttl: float | None = None
    """Seconds after which its reply is an error, and a site that has not begun on it no longer does."""


@dataclass(frozen=True, slots=True)
class Reply:
    id: int
    site: str
    content: Any = None
    error: str | None = None


class Grid(ControllerBase):
    """A workflow that sets `aggregates_on_server` can also aggregate and commit here."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._open: dict[int, tuple[str, asyncio.TimerHandle | None]] = {}
        self._replies: dict[int, Reply] = {}
        self._listeners: list[Callable[[Reply], None]] = []

    async def push_messages(self, messages: Iterable[Message]) -> list[int]:
        """Send, without waiting. Returns the ids by which to pull the replies.

        If any message has a wrong site or ttl, none is sent.
        """
        ids, loop, messages = [], asyncio.get_running_loop(), list(messages)
        self._session.require_live(*(message.site for message in messages))
        if any(math.isnan(message.ttl or 0) for message in messages):
            raise Error("a message's ttl is a number of seconds or None, and not NaN")
        for message in messages:
            site, ttl = message.site, message.ttl
            ids.append(id := next(self._ids))
            expired = None if ttl is None else Reply(id, site, error=f"no reply came within the ttl ({ttl:g} s)")
            self._open[id] = site, loop.call_later(ttl or 0, self._settle, expired) if expired else None
            await self._session.post.send([site], _TOPIC, (id, message.task, message.content, ttl), "the content")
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
                if timer := self._open.pop(id, ("", None))[1]:
                    timer.cancel()

    async def _pull(self, ids: list[int], timeout: float | None, check: bool) -> list[Reply]:
        missing, done = {id for id in ids if id in self._open}, asyncio.get_running_loop().create_future()

        def hear(reply: Reply) -> None:
            failed = check and reply.error is not None and reply.id in missing
            missing.discard(reply.id)
            if (failed or not missing) and not done.done():
                done.set_result(None)

        if missing and not (check and any(self._replies[id].error for id in ids if id in self._replies)):
            self._listeners.append(hear)
            try:
                with self._session.tracker.doing("wait", "waiting for replies"):
                    await asyncio.wait([done], timeout=timeout)
            finally:
                self._listeners.remove(hear)
        replies = [self._replies.pop(id) for id in ids if id in self._replies]
        for reply in replies if check else ():
            if reply.error is not None:
                raise SiteError(reply.site, reply.error)
        return replies

    def _settle(self, reply: Reply) -> None:
        site, timer = self._open.get(reply.id, ("", None))
        if site != reply.site:
            log.info("ignored a reply to the unknown or expired message %r (from %s)", reply.id, reply.site)
            return
        del self._open[reply.id]
        if timer is not None:
            timer.cancel()
        self._replies[reply.id] = reply
        for listener in self._listeners:
            listener(reply)


async def collect_replies(grid: Grid, session: ViewSession) -> None:
    while True:
        site, (id, *outcome) = await session.post.take(_TOPIC, None)
        grid._settle(Reply(id, site, *outcome))
        del outcome  # it may hold a model


async def answer_messages(
    session: ViewSession, client: ClientSideController, put_in_words: Callable[[Exception], str]
) -> None:
    """Messages are answered one at a time, in order."""
    while True:
        letter = await session.post.next_letter(_TOPIC, SERVER)
        arrived, (_, (id, task, content, ttl)) = letter.arrived, await session.post.open(letter)
        del letter
        if ttl is not None and asyncio.get_running_loop().time() > arrived + ttl:
            continue
        try:
            await session.post.send([SERVER], _TOPIC, (id, await client.answer(task, content), None), "the answer")
        except Exception as error:
            await session.post.send([SERVER], _TOPIC, (id, None, put_in_words(error)), "the answer")
        del content
