"""Keeping a daemon's kit and state from the machine's other users."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .state import STATE_FOLDERS

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


@contextmanager
def kept_private(kit: Path, state: Path) -> Iterator[None]:
    """Close both folders to all but their owner, and likewise whatever this process and its children create meanwhile.

    Other directories in a kit, such as data, are its owner's business.
    """
    for folder in {kit, state}:
        _restrict(folder)
        for path in folder.iterdir():
            if path.name in STATE_FOLDERS or path.is_file():
                _restrict(path)
    for name in STATE_FOLDERS:
        for path in _everything_within(state / name):
            _restrict(path, may_be_data="work" in path.parent.relative_to(state).parts)
    before = os.umask(_OTHERS)
    try:
        yield
    finally:
        os.umask(before)


def _everything_within(folder: Path) -> Iterator[Path]:
    """No link is followed. `os.walk` recurses, so a job could stop the daemon by nesting directories deeply enough."""
    waiting = [folder]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                yield Path(entry.path)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(Path(entry.path))


def _restrict(path: Path, may_be_data: bool = False) -> None:
    """Take all permissions on `path` from everyone but its owner.

    A symbolic link is left alone. So is a hard link that `may_be_data`: a job may have linked to the site's data, whose
    permissions would change with it.
    """
    with suppress(OSError):  # the file is another user's, is mounted read-only, or has just been removed
        status = path.lstat()
        is_hard_link = stat.S_ISREG(status.st_mode) and status.st_nlink > 1
        linked = stat.S_ISLNK(status.st_mode) or (may_be_data and is_hard_link)
        if status.st_mode & _OTHERS and not linked:
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
