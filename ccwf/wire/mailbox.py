"""Messages that have arrived and wait to be read."""

import asyncio
from collections import Counter, deque
from typing import NamedTuple

from ..errors import Error, shareable
from ..tensors.packed import Source

MAX_UNREAD = 10_000  # per sender


class Letter(NamedTuple):
    sender: str
    body: bytes
    models: list[Source]
    arrived: float = 0.0


class Mailbox:
    """A message of a later view waits for it, since peers learn of a view at different times."""

    def __init__(self) -> None:
        self.view = 0
        self._boxes: dict[tuple[int, str], dict[str, deque[Letter]]] = {}
        self._unread: Counter[tuple[int, str]] = Counter()
        self._closed: set[str] = set()
        self._readers: dict[tuple[str, str | None], list[asyncio.Future[None]]] = {}

    def enter(self, view: int) -> None:
        self.view, self._closed = view, set()
        self._boxes = {key: box for key, box in self._boxes.items() if key[0] >= view}
        self._unread = Counter({key: count for key, count in self._unread.items() if key[0] >= view})

    def close(self, topic: str) -> None:
        """Drop what has come on `topic`, and what will."""
        self._closed.add(topic)
        for sender, letters in self._boxes.pop((self.view, topic), {}).items():
            self._unread[self.view, sender] -= len(letters)

    def is_closed(self, topic: str) -> bool:
        return topic in self._closed

    def put(self, view: int, topic: str, letter: Letter) -> None:
        if view < self.view or (view == self.view and topic in self._closed):
            return
        if self._unread[view, letter.sender] >= MAX_UNREAD:
            text = f"{letter.sender} has sent {MAX_UNREAD:,} messages that were never read"
            raise shareable(Error(f"{text}, lately on {topic}"), text)
        self._unread[view, letter.sender] += 1
        self._boxes.setdefault((view, topic), {}).setdefault(letter.sender, deque()).append(
            letter._replace(arrived=asyncio.get_running_loop().time())
        )
        for sender in (letter.sender, None):
            for reader in self._readers.get((topic, sender), ()):
                if not reader.done():
                    reader.set_result(None)

    async def take(self, topic: str, sender: str | None) -> Letter:
        while (letter := self._take_now(topic, sender)) is None:
            readers = self._readers.setdefault((topic, sender), [])
            readers.append(reader := asyncio.get_running_loop().create_future())
            try:
                await reader
            finally:
                readers.remove(reader)
                if not readers:
                    del self._readers[topic, sender]
        return letter

    def _take_now(self, topic: str, sender: str | None) -> Letter | None:
        box = self._boxes.get((self.view, topic), {})
        sender = sender or next(iter(box), None)
        if sender is None or sender not in box:
            return None
        letter = box[sender].popleft()
        self._unread[self.view, sender] -= 1
        if not box[sender]:
            del box[sender]
        if not box:
            del self._boxes[self.view, topic]
        return letter
