"""Writing a file whole or not at all, and removing a folder whatever it holds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path, *, mode: int = 0o666, tag: str = "") -> Iterator[Path]:
    """Yield an empty file, which takes the place of `path` if the block succeeds, and is on the disk by then.

    The file has a fixed name, so that the next writer removes what a killed one has left. Writers that may overlap must
    therefore each give a different `tag`, which becomes part of that name.
    """
    partial = path.with_name(f".{path.name}{tag}.partial")
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        _sync_directory(path.parent.parent)
    try:
        partial.unlink(missing_ok=True)
        partial.touch(mode, exist_ok=False)
        yield partial
        put_in_place(partial, path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def put_in_place(partial: Path, path: Path) -> None:
    """Rename a finished file, so that neither its contents nor its new name can be lost to a power cut."""
    _sync(partial)
    partial.replace(path)
    _sync_directory(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # some file systems cannot, and a directory may be writable but not readable
        _sync(directory)


def move_aside(path: Path, tag: str) -> Path:
    """Rename `a.json` to `a.<tag>.json`, with a number if that exists, and return the new path."""
    target = path.with_suffix(f".{tag}{path.suffix}")
    number = 0
    while target.exists():
        number += 1
        target = path.with_suffix(f".{tag}-{number}{path.suffix}")
    return path.rename(target)


def remove_tree(root: Path) -> None:
    """Remove as much as can be of a folder that a job has written to. No link is followed.

    Unlike `shutil.rmtree`, this copes with any depth, and with directories that their owner has closed. Each directory
    is first moved to the top, so that no path grows long.
    """
    found = [] if root.is_symlink() else [root]
    for directory in found:  # the list grows as the loop finds more
        entries = []
        with suppress(OSError):
            directory.chmod(0o700)
            entries = list(os.scandir(directory))
        for entry in entries:
            path = Path(entry.path)
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    path.chmod(0o700)
                    found.append(path.rename(root / os.urandom(16).hex()))
                else:
                    path.unlink()
    for directory in reversed(found):
        with suppress(OSError):
            directory.rmdir()
