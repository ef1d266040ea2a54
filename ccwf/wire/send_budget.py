"""The memory of sealed chunks that the transport has not yet sent."""

import asyncio
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable
from contextlib import suppress

import numpy as np

from ..tensors.packed import CHUNK, WINDOW
from .pull_window import MAX_PULLS
from .sockets import COPIED

BUDGET = WINDOW * CHUNK
BACKLOG = 2 * MAX_PULLS  # answers that wait for one route; a peer asks again for those that are dropped


class SendBudget:
    """A limit on the bytes that are sealed and not yet sent. Answers beyond it wait, in order, and take no memory.

    All routes share the budget. Once it is spent, each may still have one chunk unsent, so that a slow peer holds up
    no other.
    """

    def __init__(self) -> None:
        self._waiting: dict[Hashable, deque[tuple[int, Callable[[memoryview], None]]]] = {}
        self._unsent: Counter[Hashable] = Counter()
        self._total = 0

    def put(self, route: Hashable, size: int, send: Callable[[memoryview], None]) -> None:
        """Call `send` with a buffer of `size` bytes when there is room. It counts until the transport drops it."""
        self._waiting.setdefault(route, deque(maxlen=BACKLOG)).append((size, send))
        self._serve(route)

    def clear(self) -> None:
        self._waiting.clear()

    def _serve(self, route: Hashable) -> None:
        while (queue := self._waiting.get(route)) and (self._total < BUDGET or not self._unsent[route]):
            size, send = queue.popleft()
            buffer = np.empty(size, np.uint8)  # which, unlike bytes, is not zeroed first
            if size >= COPIED:  # the transport drops a shorter one at once, and has a limit on its copies
                self._unsent[route] += size
                self._total += size
                when_dropped(buffer, self._sent, route, size)
            send(buffer.data)

    def _sent(self, route: Hashable, size: int) -> None:
        self._unsent[route] -= size
        self._total -= size
        self._serve(route)


def when_dropped(owner: object, callback: Callable[..., None], *arguments: object) -> Callable[[], None]:
    """Call back on this loop once `owner` is garbage, or the function that this returns is called."""
    loop = asyncio.get_running_loop()

    def call() -> None:
        with suppress(RuntimeError):  # garbage is collected in any thread, and after the loop has closed
            loop.call_soon_threadsafe(callback, *arguments)

    return weakref.finalize(owner, call)
