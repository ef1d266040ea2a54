"""Finding, opening and keeping the files that a job has written with `ctx.output`.

A `directory` is a site's folder of the job.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from ..disk import remove_tree
from ..workflow.site_files import FOLDER
from .untrusted_folder import UnfitFile, UntrustedFolder

PLACE = ("work", FOLDER)
FILES = "files"  # the folder of a download that has a folder of them for each site
GIB = 2**30
MAX_FILE = 4 * GIB  # a site must hash a file within the time that the server waits for its answer
MAX_TOTAL = 100 * GIB
TOO_MUCH = f"a site hands over at most {MAX_TOTAL // GIB} GiB of a job"
_TOO_LARGE = f"it is larger than {MAX_FILE // GIB} GiB"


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


def has_files(directory: Path) -> bool:
    """Whether the job has put anything into the folder."""
    return not UntrustedFolder(directory, PLACE).is_empty()


def list_files(directory: Path) -> FileList:
    """The job's files, by name."""
    found = FileList([], [])
    total = 0
    for name, status in sorted(UntrustedFolder(directory, PLACE).walk(found.left_out)):
        if status.st_size > MAX_FILE or total + status.st_size > MAX_TOTAL:
            found.left_out.append((name, _TOO_LARGE if status.st_size > MAX_FILE else TOO_MUCH))
            continue
        total += status.st_size
        facts = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        found.files.append(SiteFile(name, status.st_size, hashlib.sha256(repr(facts).encode()).hexdigest()[:16]))
    found.left_out.sort()
    return found


@contextmanager
def opened_file(directory: Path, name: str) -> Iterator[tuple[BinaryIO, int]]:
    """Open a file that `list_files` has named, and give its size too. Raises UnfitFile, also if reading it fails."""
    with UntrustedFolder(directory, PLACE).opened_file(name) as (file, size):
        if size > MAX_FILE:
            raise UnfitFile(_TOO_LARGE)
        yield file, size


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
