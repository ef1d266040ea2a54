"""The folder in which the ServerApp runs, and the files that it has written there."""

import shutil
from collections.abc import Callable
from pathlib import Path

from ....storage.untrusted_folder import UnfitFile, UntrustedFolder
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
        self._folder = UntrustedFolder(directory, PLACE.split("/"))
        self._at_start: dict[str, tuple[int, int]] = {}
        self._left_out_at_start: list[tuple[str, str]] = []

    def fill(self, code: Path) -> None:
        """Make the copy beside `work`, where confined code cannot reach it, and then move it there."""
        copy = self.path.parent.with_name(self.path.name)
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(code, copy, symlinks=True)
        self._at_start = _versions(UntrustedFolder(copy, ()), self._left_out_at_start)
        self.path.parent.mkdir(exist_ok=True)
        copy.rename(self.path)

    def written(self, warn: Callable[[str], None]) -> dict[str, bytes]:
        """The files that are new or have changed, by relative path. One that cannot be had does not cost the others.

        Shallow and small files come first, so that a data set which the app has fetched cannot crowd out its results.
        """

        def leave(fault: str) -> None:
            warn(f"a file of the ServerApp {fault}, and stays in {PLACE}")  # its name might be a patient's

        left_out: list[tuple[str, str]] = []
        changed = [
            (name.count("/"), version[0], name)
            for name, version in _versions(self._folder, left_out).items()
            if self._at_start.get(name) != version
        ]
        for _, reason in sorted(set(left_out).difference(self._left_out_at_start)):
            leave(f"is left out, since {reason}")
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
                    with self._folder.opened_file(name) as (file, _):
                        files[name] = file.read(size)
                    room -= size
                except UnfitFile as error:
                    leave(f"is left out, since {error}")
        return files


def _versions(folder: UntrustedFolder, left_out: list[tuple[str, str]]) -> dict[str, tuple[int, int]]:
    """The size and time of change of each plain file, by its relative path."""
    found = folder.walk(left_out, ignored=["__pycache__"])
    return {name: (status.st_size, status.st_mtime_ns) for name, status in found}
