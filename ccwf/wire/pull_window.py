"""How much a process may have asked its peers for at a time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..tensors.packed import CHUNK, WINDOW

WINDOW_BYTES = WINDOW * CHUNK
MAX_PULLS = 256  # however short they are


class PullWindow:
    """A limit on the bytes that are asked for and have not arrived. Requests get their room in order.

    It counts bytes and not requests, so that the short pieces of a shared round still fill a link with a long delay.
    """

    def __init__(self) -> None:
        self._used = 0
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def room_for(self, length: int) -> AsyncIterator[None]:
        length = max(length, WINDOW_BYTES // MAX_PULLS)
        async with self._turn:
            while self._used + length > WINDOW_BYTES:
                self._freed.clear()
                await self._freed.wait()
            self._used += length
        try:
            yield
        finally:
            self._used -= length
            self._freed.set()
