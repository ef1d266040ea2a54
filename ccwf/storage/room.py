"""Whether a daemon's disk has room for a job to start."""

import asyncio
import math
import shutil
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NamedTuple

from ..logs import log

MIB = 2**20
MIN_RESERVE = MIB
MAX_RESERVE = 256 * MIB
RESERVED_SHARE = 20  # by default one part in so many of the disk, within those bounds
RECHECK = 5.0  # seconds between looks at the disk while a job waits, since no event tells of space that is freed


class Space(NamedTuple):
    """The bytes of a disk: all, and those that the daemon's user can still fill."""

    total: int
    free: int

    def reserve(self, min_free_mib: int | None) -> int:
        """The bytes that must be free besides a job's own files, by the setting `min_free_mib`."""
        if min_free_mib is not None:
            return min_free_mib * MIB
        return min(max(self.total // RESERVED_SHARE, MIN_RESERVE), MAX_RESERVE)

    def shortage(self, needed: int) -> str | None:
        """What to tell of a disk that has less than `needed` free, or None if it has enough."""
        if self.free >= needed or not self.total:  # some file systems do not know their size
            return None
        # Rounded apart, so that the two never look equal.
        free_mib = math.floor(10 * self.free / MIB) / 10
        needed_mib = math.ceil(10 * needed / MIB) / 10
        return f"its disk has {free_mib:,.1f} MiB free, and the job needs {needed_mib:,.1f} MiB"


def space_at(path: Path) -> Space:
    """The disk on which `path` is, or will be made."""
    for place in (path, *path.absolute().parents):
        try:
            usage = shutil.disk_usage(place)
        except OSError:
            continue
        return Space(usage.total, usage.free)
    return Space(0, 0)


class RoomWatch:
    """The watch on one folder's disk, for the jobs that lack room there. It calls `on_room` when one of them fits."""

    def __init__(
        self, folder: Path, on_room: Callable[[], None], spawn: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        self._folder = folder
        self._on_room = on_room
        self._spawn = spawn
        self._awaited: int | None = None  # the least that a waiting job needs, while any waits
        self._told: str | None = None

    def shortage(self, size: int, min_free_mib: int | None) -> str | None:
        """Why `size` bytes do not fit beside the reserve, or None if they do. `on_room` is then called once they do."""
        space = space_at(self._folder)
        needed = size + space.reserve(min_free_mib)
        if shortage := space.shortage(needed):
            self.wait_for(needed, shortage)
        return shortage

    def wait_for(self, needed: int, cause: str) -> None:
        """Have `on_room` called once that many bytes are free, and no sooner than at the next look."""
        if self._awaited is not None:
            self._awaited = min(self._awaited, needed)
            return
        self._awaited = needed
        self._spawn(self._watch())
        if cause != self._told:
            self._told = cause
            log.warning("a job waits for room in %s: %s", self._folder, cause)

    async def _watch(self) -> None:
        await asyncio.sleep(RECHECK)
        while space_at(self._folder).shortage(self._awaited or 0):
            await asyncio.sleep(RECHECK)
        self._awaited = None
        self._on_room()
