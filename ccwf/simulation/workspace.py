"""The directory of a simulation. Nothing in it is deleted: the run before moves aside, and the user's files stay."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import ConfigError, too_new
from ..job.files.folder import WORKSPACE_MARKER
from ..options import option
from ..report.earlier_runs import next_place

FORMAT = 1
RUN_ENTRIES = ("server", "sites", "outputs", "cross_site_val", "report.html", "report-tables", "result.json")
"""What a run writes into its workspace."""
_MARKER_TEXT = f"ccwf workspace, format {FORMAT}\n"
_MOVING = ".ccwf-moving"  # the directory in which a run is gathered, so that it reaches its new place in one step


@contextmanager
def open_workspace(directory: Path, resume: bool) -> Iterator[None]:
    """Make `directory` a workspace if it is new, and lock it."""
    marker = directory / WORKSPACE_MARKER
    try:
        if directory.exists() and not directory.is_dir():
            raise ConfigError(
                f"the workspace {directory} is a file. Name a new or empty directory with {option('-w')}."
            )
        if directory.exists() and not marker.is_file() and any(p.name != ".DS_Store" for p in directory.iterdir()):
            raise ConfigError(
                f"{directory} is not empty and not a ccwf workspace. Name another directory with {option('-w')}."
            )
        if resume and not marker.is_file():
            raise ConfigError(
                f"{directory} holds no run to resume. "
                f"Leave out {option('--resume')}, or name its workspace with {option('-w')}."
            )
        found = re.search(rb"format (\d{1,9})", marker.read_bytes()) if marker.is_file() else None
        if found and (version := int(found[1])) > FORMAT:
            raise ConfigError(too_new(directory, version, FORMAT))
        directory.mkdir(parents=True, exist_ok=True)
        lock = marker.open("a")
    except OSError as error:
        raise ConfigError(f"cannot use {directory} as the workspace: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            marker.write_text(_MARKER_TEXT)
            _undo_move(directory)
        except BlockingIOError:
            raise ConfigError(
                f"another simulation is running in {directory}. Name another one with {option('-w')}."
            ) from None
        except OSError as error:
            raise ConfigError(f"cannot use {directory} as the workspace: {error}.") from None
        yield


def move_run_aside(workspace: Path) -> Path | None:
    """Move the run in a locked workspace to a new workspace, and return its path, or None if there is no run."""
    entries = [name for name in RUN_ENTRIES if os.path.lexists(workspace / name)]
    if not entries:
        return None
    gathered = workspace / _MOVING
    try:
        gathered.mkdir()
        (gathered / WORKSPACE_MARKER).write_text(_MARKER_TEXT)  # which also keeps it out of bundles
        for name in entries:
            (workspace / name).rename(gathered / name)
        with suppress(OSError):  # the workspace may be a mount point, or lie in a directory that is not ours
            return gathered.rename(next_place(workspace, workspace.parent))
        return gathered.rename(next_place(workspace, workspace))
    except OSError as error:
        with suppress(OSError):
            _undo_move(workspace)
        raise ConfigError(f"cannot move the earlier run in {workspace} aside: {error}.") from None


def is_part_of_run(path: Path, workspace: Path) -> bool:
    """Whether `path` leads to something that moves aside with the run."""
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(workspace / name) for name in RUN_ENTRIES)


def _undo_move(workspace: Path) -> None:
    """Put back what a move that was cut short had gathered."""
    gathered = workspace / _MOVING
    if not gathered.is_dir():
        return
    for name in RUN_ENTRIES:
        if os.path.lexists(gathered / name):
            (gathered / name).rename(workspace / name)
    (gathered / WORKSPACE_MARKER).unlink(missing_ok=True)
    gathered.rmdir()
