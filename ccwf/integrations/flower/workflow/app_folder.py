"""The folder in which the ServerApp runs, and the files that it has written there."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from ....errors import Error
from ....file_names import MAX_PARTS
from ....workflow.output_files import MAX_FILES, OutputPaths
from ..file_names import PRINTED

PLACE = "work/server_app"  # within the site's folder of the job
MAX_BYTES = 8 * 2**30  # of all files that are handed over, which are held in memory for that


class AppFolder:
    """The ServerApp's own copy of the app, which is also its working directory.

    So it finds its files as it does under Flower, and all that it adds or changes there can be handed over. The job's
    code may be confined and may be changing the folder at any moment, so nothing here follows a link.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory.absolute() / PLACE
        self._at_start: dict[str, tuple[int, int]] = {}

    def fill(self, code: Path) -> None:
        """Make the copy beside `work`, where confined code cannot reach it, and then move it there."""
        copy = self.path.parent.with_name(self.path.name)
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(code, copy, symlinks=True)
        self._at_start = dict(_versions(copy, lambda fault: None))
        self.path.parent.mkdir(exist_ok=True)
        copy.rename(self.path)

    def written(self, warn: Callable[[str], None]) -> dict[str, bytes]:
        """The files that are new or have changed, by relative path. One that cannot be had does not cost the others.

        Shallow and small files come first, so that a data set which the app has fetched cannot crowd out its results.
        """

        def leave(fault: str) -> None:
            warn(f"a file of the ServerApp {fault}, and stays in {PLACE}")  # its name might be a patient's

        changed = [
            (name.count("/"), version[0], name)
            for name, version in _versions(self.path, leave)
            if self._at_start.get(name) != version
        ]
        files: dict[str, bytes] = {}
        paths = OutputPaths()
        paths.add(PRINTED)
        room = MAX_BYTES
        for _, size, name in sorted(changed):
            if name == PRINTED:
                leave("has the name of the printed text")
            elif len(files) + 1 == MAX_FILES or size > room:
                leave(f"is beyond the {MAX_FILES:,} files and {MAX_BYTES >> 30} GiB that are handed over")
            elif fault := paths.add(name):
                leave(fault)
            else:
                try:
                    files[name] = self._read(name, size)
                    room -= size
                except (OSError, Error):
                    leave("cannot be read")
        return files

    def _read(self, name: str, size: int) -> bytes:
        with ExitStack() as stack:
            descriptor = None
            for part in (str(self.path), *name.split("/")):
                descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
                stack.callback(os.close, descriptor)
            if descriptor is None or not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise Error("it is no plain file any more")
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(size)


def _versions(top: Path, leave: Callable[[str], None]) -> Iterator[tuple[str, tuple[int, int]]]:
    """The relative path of each plain file, with its size and time of change."""
    with suppress(OSError):  # the app has removed its folder
        for directory, folders, names, descriptor in os.fwalk(top, onerror=lambda error: leave("cannot be read")):
            parts = Path(directory).relative_to(top).parts
            if len(parts) >= MAX_PARTS:
                leave(f"has more than {MAX_PARTS} parts in its path")
                folders.clear()
            folders[:] = [name for name in folders if name != "__pycache__"]
            for name in names:
                with suppress(OSError):
                    if stat.S_ISREG((status := os.lstat(name, dir_fd=descriptor)).st_mode):
                        yield "/".join((*parts, name)), (status.st_size, status.st_mtime_ns)
