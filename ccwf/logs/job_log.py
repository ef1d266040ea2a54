"""A participant's log of one job: the file log.jsonl, with a JSON object per line.

The log has a limit. At half of it the file becomes log.1.jsonl, in place of the one before, and a new one is begun.
"""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from ..errors import Error
from .rendering import renderer

LOG_FILE = "log.jsonl"
OLDER_LOG_FILE = "log.1.jsonl"
LOG_FILES = (OLDER_LOG_FILE, LOG_FILE)
MAX_LOG_MIB = 100  # the default limit
DROPPED = "the oldest entries were dropped, to stay within max_log_mib and the room on the disk"
_SMALL = 2**19  # bytes of a file that is kept however full the disk is
_DISK_CHECK_SPACING = 2**16  # bytes between two looks at the disk's free space
_echo = logging.getLogger("ccwf.jobs")  # `-v` shows the entries of all jobs' logs as they come
_json_renderer = cache(renderer)


class JobLog:
    """An open log. Every line starts with the `site` and the `job` whose log it is.

    Several may be open on one folder, also in other processes, as a pool's workers are.
    """

    def __init__(self, directory: Path, site: str, job: str, max_mib: int) -> None:
        self._path = directory / LOG_FILE
        self._owner = {"site": site, "job": job}
        self._max_file_size = max_mib * 2**20 // 2
        self._file = FileIO(self._path, "ab")

    def close(self) -> None:
        self._file.close()

    def write(self, level: int, event: str, fields: Mapping[str, object] | None = None, /, **more: object) -> None:
        """Add an entry, whose fields come as a mapping or as keywords. Debug entries are only echoed."""
        fields = {key: value for key, value in {**(fields or {}), **more}.items() if key not in self._owner}
        entry = {**self._owner, **fields}
        if _echo.isEnabledFor(logging.DEBUG):
            pairs = "".join(f" {key}={value}" for key, value in fields.items())
            _echo.debug("%s: %s%s", entry["site"], event, pairs, extra={"event": event, "fields": entry})
        if level >= logging.INFO and not self._file.closed:
            with suppress(OSError, ValueError):  # a full disk must not stop the daemon
                line = _line(level, event, entry)
                self._follow_name()
                if self._is_due_to_end(len(line)):
                    self._begin_next_file()
                self._append(line)

    def _follow_name(self) -> None:
        """Open log.jsonl anew if another writer has renamed this file, or someone has removed it."""
        if not _is_at(self._file, self._path):
            file = FileIO(self._path, "ab")
            self._file.close()
            self._file = file

    def _is_due_to_end(self, more: int) -> bool:
        """Whether the file has no room for `more` bytes, or is larger than what is left of the disk.

        The second rule keeps a job's output from filling a small disk, and so from ending the job.
        """
        size = os.fstat(self._file.fileno()).st_size
        if size and size + more > self._max_file_size:
            return True
        checks_disk = size >= _SMALL and size % _DISK_CHECK_SPACING + more >= _DISK_CHECK_SPACING
        return checks_disk and size > shutil.disk_usage(self._path).free

    def _begin_next_file(self) -> None:
        older = self._path.with_name(OLDER_LOG_FILE)
        drops_entries = False
        with suppress(BlockingIOError):  # another writer is doing it
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                if _is_at(self._file, self._path):
                    drops_entries = older.exists()
                    self._path.replace(older)
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)
        self._follow_name()
        if drops_entries:
            self._append(_line(logging.INFO, DROPPED, self._owner))

    def _append(self, line: bytes) -> None:
        """Write all of the line or none of it. The part that fits on a full disk would spoil the next line too."""
        written = self._file.write(line)
        if written < len(line):
            self._file.truncate(self._file.tell() - written)


@contextmanager
def open_log(directory: Path, site: str, job: str, max_mib: int) -> Iterator[JobLog]:
    directory.mkdir(parents=True, exist_ok=True)
    with closing(JobLog(directory, site, job, max_mib)) as job_log:
        yield job_log


@contextmanager
def open_log_files(directory: Path) -> Iterator[dict[str, BinaryIO]]:
    """Open the log's files for reading, the newer first, by name. No entry is in both, even if it is being written."""
    files: dict[str, BinaryIO] = {}
    with ExitStack() as stack:
        for name in reversed(LOG_FILES):
            with suppress(FileNotFoundError):
                file = stack.enter_context((directory / name).open("rb"))
                if not any(os.path.sameopenfile(file.fileno(), newer.fileno()) for newer in files.values()):
                    files[name] = file
        yield files


def read_log(directory: Path, limit: int) -> str:
    """The whole lines within the last `limit` bytes."""
    data = b""
    try:
        with open_log_files(directory) as files:
            for file in files.values():
                room = limit - len(data)
                start = file.seek(max(file.seek(0, os.SEEK_END) - room, 0))
                data = file.read(room) + data
                if start:
                    data = data.partition(b"\n")[2]
                    break
    except OSError as error:
        raise Error(f"cannot read the job's {LOG_FILE}: {error.strerror}.") from None
    return data.decode(errors="replace")


def _line(level: int, event: str, entry: Mapping[str, object]) -> bytes:
    return f"{_json_renderer()(level, event, entry)}\n".encode()


def _is_at(file: FileIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
