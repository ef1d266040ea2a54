"""Where a workspace's earlier runs lie: `runs/a` is followed by `runs/a.1`, `runs/a.2` and so on, the oldest first."""

import re
from contextlib import suppress
from pathlib import Path

from .paths import FILE_NAME

_HEAD = 4096  # bytes at the start of a result, among which is the job's id
_JOB_ID = re.compile(rb'"job_id":\s*"([^"]*)"')


def next_place(workspace: Path, parent: Path) -> Path:
    """A new directory in `parent` for the run that `workspace` holds."""
    taken = (numbers[0] for numbers in _numbered(workspace, parent))
    return parent / f"{workspace.name}.{max(taken, default=0) + 1}"


def find_run(directory: Path, job_id: str) -> Path:
    """The folder that holds the result which was read from `directory`. If none does, that is `directory` still."""
    if _holds(directory, job_id):
        return directory
    return _search(directory.resolve(), job_id) or directory


def holds_run(directory: Path, job_id: str) -> bool:
    """Whether the folder has that job's result, or had it before a later run moved it aside."""
    return _holds(find_run(directory, job_id), job_id)


def _search(workspace: Path, job_id: str) -> Path | None:
    """The latest of the workspace's earlier runs that holds the job's result."""
    for parent in (workspace.parent, workspace):  # a workspace that can have no siblings keeps them within
        for _, path in sorted(_numbered(workspace, parent).items(), reverse=True):
            if _holds(path, job_id):
                return path
    return None


def _numbered(workspace: Path, parent: Path) -> dict[tuple[int, ...], Path]:
    """The workspace's earlier runs in `parent`, by their numbers.

    A run has several numbers, as in `runs/a.1.1`, once the place that it moved to has been used as a workspace.
    """
    pattern = re.compile(rf"{re.escape(workspace.name)}((?:\.[1-9][0-9]*)+)")
    with suppress(OSError):
        matches = ((pattern.fullmatch(path.name), path) for path in parent.iterdir())
        return {tuple(map(int, found[1].split(".")[1:])): path for found, path in matches if found}
    return {}


def _holds(directory: Path, job_id: str) -> bool:
    """Whether the folder's result.json is that job's. Only its beginning is read, since it may be large."""
    with suppress(OSError), (directory / FILE_NAME).open("rb") as file:
        first = _JOB_ID.search(file.read(_HEAD))  # a later one may be that of the job which it started from
        return first is not None and first[1] == job_id.encode(errors="replace")
    return False
