"""Messages that have arrived and wait to be read."""

import asyncio
from collections import Counter, deque
from typing import NamedTuple

from msgspec import Struct

from ..errors import Error, shareable
from ..tensors.packed import Source

MAX_UNREAD = 10_000  # per sender


class Position(Struct, frozen=True, array_like=True):
    """Where in the job a message's sender stands. The runtime's `Messenger` fills it in, and says why it is sent."""

    workflow: int = 0
    after: int | None = None
    """The latest round that the sender knows to be committed."""


NO_POSITION = Position()


class ReceivedMessage(NamedTuple):
    """A peer's message, whose `body` is still encoded and whose `models` may still lie at the sender."""

    sender: str
    body: bytes
    models: list[Source]
    position: Position
    arrived: float = 0.0
    """The event loop's time when it was put into the mailbox."""


class Mailbox:
    """The unread messages of one job process, by view, topic and sender.

    A message of an earlier view is dropped. One of a later view waits, since peers learn of a view at different times.
    """

    def __init__(self) -> None:
        self.view = 0
        self._waiting: dict[tuple[int, str], dict[str, deque[ReceivedMessage]]] = {}
        self._unread: Counter[tuple[int, str]] = Counter()
        self._closed: set[str] = set()
        self._readers: dict[tuple[str, str | None], list[asyncio.Future[None]]] = {}

    def enter(self, view: int) -> None:
        """Go on to `view`, and drop the messages of earlier ones."""
        self.view = view
        self._closed = set()
        self._waiting = {key: by_sender for key, by_sender in self._waiting.items() if key[0] >= view}
        self._unread = Counter({key: count for key, count in self._unread.items() if key[0] >= view})

    def close(self, topic: str) -> None:
        """Drop what has come on `topic`, and what will."""
        self._closed.add(topic)
        for sender, messages in self._waiting.pop((self.view, topic), {}).items():
            self._unread[self.view, sender] -= len(messages)

    def is_closed(self, topic: str) -> bool:
        return topic in self._closed

    def put(self, view: int, topic: str, message: ReceivedMessage) -> None:
        if view < self.view or (view == self.view and topic in self._closed):
            return
        if self._unread[view, message.sender] >= MAX_UNREAD:
            text = f"{message.sender} has sent {MAX_UNREAD:,} messages that were never read"
            raise shareable(Error(f"{text}, lately on {topic}"), text)
        self._unread[view, message.sender] += 1
        by_sender = self._waiting.setdefault((view, topic), {})
        arrived = asyncio.get_running_loop().time()
        by_sender.setdefault(message.sender, deque()).append(message._replace(arrived=arrived))
        for sender in (message.sender, None):
            for reader in self._readers.get((topic, sender), ()):
                if not reader.done():
                    reader.set_result(None)

    async def take(self, topic: str, sender: str | None) -> ReceivedMessage:
        """Wait for the oldest message on `topic` from `sender`, or from anyone if that is None."""
        while (message := self._take_now(topic, sender)) is None:
            readers = self._readers.setdefault((topic, sender), [])
            reader = asyncio.get_running_loop().create_future()
            readers.append(reader)
            try:
                await reader
            finally:
                readers.remove(reader)
                if not readers:
                    del self._readers[topic, sender]
        return message

    def _take_now(self, topic: str, sender: str | None) -> ReceivedMessage | None:
        by_sender = self._waiting.get((self.view, topic), {})
        sender = sender or next(iter(by_sender), None)
        if sender is None or sender not in by_sender:
            return None
        message = by_sender[sender].popleft()
        self._unread[self.view, sender] -= 1
        if not by_sender[sender]:
            del by_sender[sender]
        if not by_sender:
            del self._waiting[self.view, topic]
        return message
