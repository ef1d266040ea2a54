"""How a server controller's `sub_flow` talks to the sites."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..trust.credentials import SERVER

if TYPE_CHECKING:
    from .client import ClientSideController
    from .session import Session

_TOPIC = "grid"
log = logging.getLogger("ccwf.engine")


@dataclass(frozen=True, slots=True)
class Message:
    """`task` and `content` are given to the site's `answer`."""

    site: str
    task: str
    content: Any = None


@dataclass(frozen=True, slots=True)
class Reply:
    id: int
    site: str
    content: Any = None
    error: str | None = None


class Grid:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._ids = itertools.count(1)
        self._asked: dict[int, str] = {}
        self._replies: dict[int, asyncio.Future[Reply]] = {}

    @property
    def sites(self) -> tuple[str, ...]:
        """The participants that are live."""
        return self._session.view.live

    async def push_messages(self, messages: Iterable[Message]) -> list[int]:
        """Send, without waiting. Returns the ids by which to pull the replies."""
        ids = []
        for message in messages:
            self._session.require_live(message.site)
            ids.append(id := next(self._ids))
            self._asked[id], self._replies[id] = message.site, asyncio.get_running_loop().create_future()
            await self._session.post.send([message.site], _TOPIC, (id, message.task, message.content), "the content")
        return ids

    async def pull_messages(self, ids: Iterable[int], timeout: float | None = 0) -> list[Reply]:
        """The replies that have come within `timeout` seconds, each once. None waits for all."""
        wanted = {id: self._replies[id] for id in ids if id in self._replies}
        if wanted:
            with self._session.tracker.doing("wait", "waiting for replies"):
                await asyncio.wait(wanted.values(), timeout=timeout)
        return [self._replies.pop(id).result() for id, reply in wanted.items() if reply.done() and id in self._replies]

    async def send_and_receive(self, messages: Iterable[Message], timeout: float | None = None) -> list[Reply]:
        """The replies, in the order of the messages. Those that take longer than `timeout` are left out."""
        ids = await self.push_messages(messages)
        try:
            return await self.pull_messages(ids, timeout)
        finally:
            for id in ids:
                self._replies.pop(id, None)


async def collect_replies(grid: Grid) -> None:
    while True:
        site, (id, content, error) = await grid._session.post.take(_TOPIC, None)
        if grid._asked.get(id) != site:
            log.info("ignored a reply to the unknown message %r (from %s)", id, site)
            continue
        del grid._asked[id]
        with suppress(KeyError):  # nobody waits for it any more
            grid._replies[id].set_result(Reply(id, site, content, error))


async def answer_messages(
    session: Session, client: ClientSideController, put_in_words: Callable[[Exception], str]
) -> None:
    while True:
        _, (id, task, content) = await session.post.take(_TOPIC, SERVER)
        try:
            await session.post.send([SERVER], _TOPIC, (id, await client.answer(task, content), None), "the answer")
        except Exception as error:
            await session.post.send([SERVER], _TOPIC, (id, None, put_in_words(error)), "the answer")
