"""Keeping a daemon's kit from the machine's other users."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DAEMON_FOLDERS = ("jobs", "bundles")  # other directories in a kit, such as data, are its owner's business
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


@contextmanager
def kept_private(kit: Path) -> Iterator[None]:
    """Close the kit to all but its owner, and likewise whatever this process and its children create meanwhile."""
    _restrict(kit)
    for path in kit.iterdir():
        if path.name in _DAEMON_FOLDERS or path.is_file():
            _restrict(path)
    for name in _DAEMON_FOLDERS:
        for directory, directories, files in os.walk(kit / name):
            in_work_folder = "work" in Path(directory).relative_to(kit).parts
            for entry in (*directories, *files):
                _restrict(Path(directory, entry), may_be_data=in_work_folder)
    before = os.umask(_OTHERS)
    try:
        yield
    finally:
        os.umask(before)


def _restrict(path: Path, may_be_data: bool = False) -> None:
    """Take all permissions on `path` from everyone but its owner.

    A symbolic link is left alone. So is a hard link that `may_be_data`: a job may have linked to the site's data, whose
    permissions would change with it.
    """
    with suppress(OSError):  # the file is another user's, or has just been removed
        status = path.lstat()
        is_hard_link = stat.S_ISREG(status.st_mode) and status.st_nlink > 1
        linked = stat.S_ISLNK(status.st_mode) or (may_be_data and is_hard_link)
        if status.st_mode & _OTHERS and not linked:
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
