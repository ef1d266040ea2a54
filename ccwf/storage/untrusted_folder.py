"""Listing and opening the files of a folder that a job's code controls, and may be changing now.

Each step of a path is opened by itself without following a link, and only a plain file with a single name is read.
"""

import itertools
import os
import stat
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import Error, escaped
from ..file_names import MAX_NAME_BYTES, file_name_fault

MAX_ENTRIES = 20_000  # files and folders that are looked at


class UnfitFile(Error):
    """A file cannot be handed over. The text does not name it, since the server may read that."""


class UntrustedFolder:
    """The folder that `place` leads to from `directory`. Only `directory` is out of the job's reach."""

    def __init__(self, directory: Path, place: Sequence[str]) -> None:
        self._directory = directory
        self._place = place

    def is_empty(self) -> bool:
        with suppress(OSError), self._opened_folder(()) as folder, os.scandir(folder) as entries:
            return not any(entries)
        return True

    def walk(
        self, left_out: list[tuple[str, str]], *, ignored: Collection[str] = ()
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Yield each plain file that has a valid name, and pass over the `ignored` names at any depth.

        All else is added to `left_out` with the reason. The work is bounded whatever the folder holds.
        """
        room = MAX_ENTRIES
        waiting: deque[tuple[str, ...]] = deque([()])  # shallow folders first, which are the likeliest to hold results
        while waiting:
            parts = waiting.popleft()
            try:
                entries = self._entries(parts, room + 1)
            except FileNotFoundError:
                continue
            except OSError as error:
                left_out.append(("/".join(parts), _unreadable(error)))
                continue
            for last, status in entries[:room]:
                name = "/".join((*parts, last))
                if last in ignored:
                    continue
                if fault := file_name_fault(name):
                    left_out.append((escaped(name)[:MAX_NAME_BYTES], f"its name {fault}"))
                elif stat.S_ISDIR(status.st_mode):
                    waiting.append((*parts, last))
                elif fault := _file_fault(status):
                    left_out.append((name, fault))
                else:
                    yield name, status
            if (room := room - len(entries)) < 0:
                left_out.append(("", f"only {MAX_ENTRIES:,} files and folders are looked at, and there are more"))
                return

    @contextmanager
    def opened_file(self, name: str) -> Iterator[tuple[BinaryIO, int]]:
        """Open a file that `walk` has named, and give its size too. Raises UnfitFile, also if reading it fails."""
        *folders, last = name.split("/")
        try:
            with self._opened_folder(folders) as folder:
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

    def _entries(self, parts: Sequence[str], limit: int) -> list[tuple[str, os.stat_result]]:
        found = []
        with self._opened_folder(parts) as folder, os.scandir(folder) as entries:
            for entry in itertools.islice(entries, limit):
                with suppress(FileNotFoundError):
                    found.append((entry.name, entry.stat(follow_symlinks=False)))
        return found

    @contextmanager
    def _opened_folder(self, parts: Sequence[str]) -> Iterator[int]:
        with ExitStack() as stack:
            folder = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            for part in (*self._place, *parts):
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
    return None


def _require_fit(status: os.stat_result) -> None:
    if fault := _file_fault(status):
        raise UnfitFile(fault)


def _unreadable(error: OSError) -> str:
    return f"it cannot be read ({os.strerror(error.errno or 0)})"
