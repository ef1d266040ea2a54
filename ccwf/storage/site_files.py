"""Finding, opening and keeping the files that a job has written with `ctx.output`.

The job's code controls that folder, and may be changing it now. So each step of a path is opened by itself without
following a link, and only a plain file with a single name is read. A `directory` is a site's folder of the job.
"""

import hashlib
import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from ..disk import remove_tree
from ..errors import Error, escaped
from ..file_names import MAX_NAME_BYTES, file_name_fault
from ..workflow.site_files import FOLDER

PLACE = ("work", FOLDER)
FILES = "files"  # the folder of a download that has a folder of them for each site
GIB = 2**30
MAX_ENTRIES = 20_000  # files and folders of one site in one job
MAX_FILE = 4 * GIB  # a site must hash a file within the time that the server waits for its answer
MAX_TOTAL = 100 * GIB
TOO_MUCH = f"a site hands over at most {MAX_TOTAL // GIB} GiB of a job"


class SiteFile(Struct, frozen=True, array_like=True):
    """A file that a site can hand over."""

    name: str
    size: int
    version: str
    """Changes whenever the file does, so that a download can skip what it has already."""


class FileList(Struct, frozen=True):
    """What a site has found in a job's folder of files."""

    files: list[SiteFile]
    left_out: list[tuple[str, str]]
    """The name of each other thing, or "" for the whole folder, and why it is not handed over."""


class UnfitFile(Error):
    """A file cannot be handed over. The text does not name it, since the server may read that."""


def has_files(directory: Path) -> bool:
    """Whether the job has put anything into the folder."""
    with suppress(OSError), _opened_folder(directory, ()) as folder, os.scandir(folder) as entries:
        return any(entries)
    return False


def list_files(directory: Path) -> FileList:
    """The job's files, by name. The work is bounded whatever the folder holds."""
    found = FileList([], [])
    total = 0
    for name, status in sorted(_walk(directory, found.left_out)):
        if fault := _file_fault(status) or (TOO_MUCH if total + status.st_size > MAX_TOTAL else None):
            found.left_out.append((name, fault))
            continue
        total += status.st_size
        facts = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        found.files.append(SiteFile(name, status.st_size, hashlib.sha256(repr(facts).encode()).hexdigest()[:16]))
    found.left_out.sort()
    return found


@contextmanager
def opened_file(directory: Path, name: str) -> Iterator[tuple[BinaryIO, int]]:
    """Open a file that `list_files` has named, and give its size too. Raises UnfitFile, also if reading it fails."""
    *folders, last = name.split("/")
    try:
        with _opened_folder(directory, folders) as folder:
            _require_fit(os.lstat(last, dir_fd=folder))  # merely opening a device can have effects
            descriptor = os.open(last, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
        try:
            status = os.fstat(descriptor)
            _require_fit(status)  # it may have been swapped meanwhile
            with open(descriptor, "rb", closefd=False) as file:
                yield file, status.st_size
        finally:
            os.close(descriptor)
    except OSError as error:
        raise UnfitFile(_unreadable(error)) from None


def remove_work(directory: Path) -> None:
    """Remove the job's work folder but for these files, which are results as its models are."""
    work = directory / PLACE[0]
    with suppress(OSError):
        if not _is_folder(work):
            return
        work.chmod(0o700)  # the job may have closed it
        for path in list(work.iterdir()):
            if not _is_folder(path):
                path.unlink()
            elif path.name != FOLDER:
                remove_tree(path)
        with suppress(FileNotFoundError):
            (work / FOLDER).rmdir()  # if it is empty
        work.rmdir()


def move_files(directory: Path, target: Path) -> None:
    """Move the folder of these files to `target`, if the job has made it."""
    folder = directory.joinpath(*PLACE)
    if _is_folder(folder.parent) and _is_folder(folder):
        target.parent.mkdir(exist_ok=True)
        folder.rename(target)


def _is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def _walk(directory: Path, left_out: list[tuple[str, str]]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield all that has a valid name and is no folder. What cannot be looked at is added to `left_out`."""
    room = MAX_ENTRIES
    waiting: list[tuple[str, ...]] = [()]
    while waiting:
        parts = waiting.pop()
        try:
            entries = _entries(directory, parts, room + 1)
        except FileNotFoundError:
            continue
        except OSError as error:
            left_out.append(("/".join(parts), _unreadable(error)))
            continue
        for last, status in entries[:room]:
            name = "/".join((*parts, last))
            if fault := file_name_fault(name):
                left_out.append((escaped(name)[:MAX_NAME_BYTES], f"its name {fault}"))
            elif stat.S_ISDIR(status.st_mode):
                waiting.append((*parts, last))
            else:
                yield name, status
        if (room := room - len(entries)) < 0:
            left_out.append(("", f"only {MAX_ENTRIES:,} files and folders are looked at, and there are more"))
            return


def _entries(directory: Path, parts: Sequence[str], limit: int) -> list[tuple[str, os.stat_result]]:
    found = []
    with _opened_folder(directory, parts) as folder, os.scandir(folder) as entries:
        for entry in itertools.islice(entries, limit):
            with suppress(FileNotFoundError):
                found.append((entry.name, entry.stat(follow_symlinks=False)))
    return found


@contextmanager
def _opened_folder(directory: Path, parts: Sequence[str]) -> Iterator[int]:
    with ExitStack() as stack:
        folder = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, folder)
        for part in (*PLACE, *parts):
            folder = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            stack.callback(os.close, folder)
        yield folder


def _file_fault(status: os.stat_result) -> str | None:
    if stat.S_ISLNK(status.st_mode):
        return "it is a symbolic link"
    if not stat.S_ISREG(status.st_mode):
        return "it is not a plain file"
    if status.st_nlink > 1:
        return "it is a hard link"
    if status.st_size > MAX_FILE:
        return f"it is larger than {MAX_FILE // GIB} GiB"
    return None


def _require_fit(status: os.stat_result) -> None:
    if fault := _file_fault(status):
        raise UnfitFile(fault)


def _unreadable(error: OSError) -> str:
    return f"it cannot be read ({os.strerror(error.errno or 0)})"
