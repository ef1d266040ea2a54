"""A site's files for recovery: checkpoints, `ctx.state` and its own models. Each is named for a view and a round."""

from __future__ import annotations

import re
import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ..tensors.snapshot_file import SnapshotFile

RECOVERY = "recovery"  # the directory, within a site's folder of the job
_BLOCK = 4096  # bytes that each file counts for at least, so that many empty ones are not small
_SMALL = 2**16  # bytes
STATE = "state"  # the kind of the files that hold `ctx.state`, and the site's local tensors


class Point(NamedTuple):
    """A round within a view. A round may be run in several views, so it takes both to name a file."""

    view: int
    round: int

    def file_name(self, kind: str) -> str:
        return f"{kind}-v{self.view}-r{self.round}"


class RecoveryFiles:
    """The files of one `kind` in a recovery folder, with an index of the points that they are for.

    The index has a lock, since the event loop reads it while other threads write the files.
    """

    def __init__(self, directory: Path, kind: str) -> None:
        self._directory = directory
        self._kind = kind
        self._lock = threading.Lock()
        self._points: set[Point] = set()
        if not directory.exists():
            return
        for path in directory.glob(f".{kind}-*.partial"):  # of a process that was killed as it wrote
            path.unlink(missing_ok=True)
        self._points.update(points_in(directory, kind))

    def __bool__(self) -> bool:
        return bool(self._points)

    def write(self, point: Point, stored: SnapshotFile) -> bytes:
        """Write the point's file, and return its checksum."""
        digest = stored.write(self.path(point))
        with self._lock:
            self._points.add(point)
        return digest

    def read(self, point: Point) -> SnapshotFile:
        from ..tensors.snapshot_file import read_snapshot

        return read_snapshot(self.path(point))

    def latest(self, line: Mapping[int, int]) -> Point | None:
        """The latest point that belongs to committed work. `line` maps each view to its last committed round."""
        with self._lock:
            return latest_of(self._points, line)

    def release(self, now: Point, keep: Collection[Point | None]) -> list[Path]:
        """Drop the points up to `now` that are not in `keep`, and return their files for the caller to `delete`.

        Later points stay, since they may yet be committed.
        """
        with self._lock:
            points = {point for point in self._points if point <= now and point not in keep}
            self._points -= points
        return list(map(self.path, points))

    def path(self, point: Point) -> Path:
        return self._directory / point.file_name(self._kind)


def points_in(directory: Path, kind: str) -> list[Point]:
    """The points for which a recovery folder has a file of that kind."""
    names = (re.fullmatch(rf"{kind}-v(\d+)-r(\d+)", path.name) for path in directory.glob(f"{kind}-*"))
    return [Point(int(found[1]), int(found[2])) for found in names if found]


def latest_of(points: Iterable[Point], line: Mapping[int, int]) -> Point | None:
    return max((point for point in points if point.round <= line.get(point.view, -1)), default=None)


def line_up_to(commit: Point, line: Mapping[int, int]) -> dict[int, int]:
    """The line of committed work as it was when `commit` was the latest."""
    return {view: round for view, round in line.items() if view < commit.view} | {commit.view: commit.round}


def are_small(paths: Iterable[Path]) -> bool:
    """Whether deleting the files takes less time than handing that to a thread would."""
    try:
        return sum(path.stat().st_size + _BLOCK for path in paths) <= _SMALL
    except OSError:
        return False


def delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
