"""Keeping a daemon's kit from the machine's other users."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STATE = ("jobs", "bundles")  # other directories in a kit, such as data, are its owner's business
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


@contextmanager
def kept_private(kit: Path) -> Iterator[None]:
    """Close the kit to all but its owner, and likewise whatever this process and its children create meanwhile."""
    _close(kit)
    for path in kit.iterdir():
        if path.name in _STATE or path.is_file():
            _close(path)
    for name in _STATE:
        for directory, directories, files in os.walk(kit / name):
            for entry in (*directories, *files):
                _close(Path(directory, entry), may_be_data="work" in Path(directory).relative_to(kit).parts)
    before = os.umask(_OTHERS)
    try:
        yield
    finally:
        os.umask(before)


def _close(path: Path, may_be_data: bool = False) -> None:
    """A link is left alone, and so is a hard link that a job may have made to the site's data."""
    with suppress(OSError):  # it is another user's, or has just gone
        status = path.lstat()
        linked = stat.S_ISLNK(status.st_mode) or (may_be_data and stat.S_ISREG(status.st_mode) and status.st_nlink > 1)
        if status.st_mode & _OTHERS and not linked:
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
