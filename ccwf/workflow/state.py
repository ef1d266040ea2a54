"""`ctx.state`: written after every task that changed it, and rolled back to the last commit in every new view."""

from collections.abc import Mapping

from ..errors import Error
from ..tensors.average import Offload
from ..tensors.stored import Stored
from .shelf import Point, Shelf
from .values import NO_STATE

SMALL = 16 * 1024  # bytes of state that stay in memory between tasks
_NO_DIGEST = NO_STATE.digest()


class State:
    """Used by one task at a time, and a task of an old view ends before one of a new view begins."""

    def __init__(self, shelf: Shelf, offload: Offload) -> None:
        self._shelf, self._offload = shelf, offload
        self.digest = _NO_DIGEST
        self._current: Stored | Point = NO_STATE
        self._now = Point(0, 0)

    async def at(self, view: int, line: Mapping[int, int], round: int) -> Stored:
        fresh = view != self._now.view
        current = (self._shelf.latest(line) or NO_STATE) if fresh else self._current
        try:
            snapshot: Stored = await self._offload(self._shelf.read, current) if isinstance(current, Point) else current
        except Error as error:
            raise Error(f"this site's ctx.state cannot be restored: {error}") from None
        if fresh:
            self._current, self.digest = current, _NO_DIGEST if snapshot is NO_STATE else snapshot.digest()
        self._now = Point(view, round) if fresh else max(self._now, Point(view, round))
        return snapshot

    async def save(self, snapshot: Stored) -> None:
        small = len(snapshot.body) + sum(model.layout.nbytes for model in snapshot.models) <= SMALL
        if snapshot == NO_STATE:
            digest = _NO_DIGEST
        else:
            digest = snapshot.digest() if small else await self._offload(snapshot.digest)
        if digest != self.digest:
            await self._offload(self._shelf.write, self._now, snapshot)
            self._current, self.digest = snapshot if small else self._now, digest
