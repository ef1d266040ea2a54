"""`ctx.state`: written after every task that changed it, and rolled back to the last commit in every new view."""

from collections.abc import Mapping
from typing import Any

from ..errors import Error
from ..tensors.stored import Stored
from .shelf import Point, Shelf
from .values import freeze, thaw

_EMPTY = freeze({}, "ctx.state")


class State:
    """Used only in the thread of the job's code, where a task of an old view ends before a new view's begins."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self.values: dict[str, Any] = {}
        self.snapshot, self.digest = _EMPTY, _EMPTY.digest()
        self._now = Point(0, 0)

    def enter(self, view: int, line: Mapping[int, int], round: int) -> None:
        if view == self._now.view:
            self._now = max(self._now, Point(view, round))
            return
        try:
            point = self._shelf.latest(line)
            snapshot = _EMPTY if point is None else self._shelf.read(point)
        except Error as error:
            raise Error(f"this site's ctx.state cannot be restored: {error}") from None
        self._now = Point(view, round)
        self.values, self.snapshot, self.digest = thaw(snapshot), snapshot, snapshot.digest()

    def save(self, values: object) -> None:
        if not isinstance(values, dict):
            raise Error(f"ctx.state must stay a dict, not become a {type(values).__name__}")
        self.values = values
        if values or self.snapshot is not _EMPTY:
            self._write(freeze(values, "ctx.state"))

    def adopt(self, snapshot: Stored) -> None:
        """Take the state that a task left when it ran in an earlier view."""
        self.values = thaw(snapshot)
        self._write(snapshot)

    def _write(self, snapshot: Stored) -> None:
        if (digest := snapshot.digest()) != self.digest:
            self._shelf.write(self._now, snapshot)
            self.snapshot, self.digest = snapshot, digest
