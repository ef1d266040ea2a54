"""The files that the ServerApp has written."""

import os
import shutil
import stat
from pathlib import Path

from ....tensors.packed import Packed
from ..envelopes import payload_of


class AppFolder:
    """The ServerApp's own copy of the app, which is also its working directory.

    So it finds its files as it does under Flower, and all that it adds or changes there can be handed over.
    """

    def __init__(self, code: Path, path: Path) -> None:
        shutil.copytree(code, path, dirs_exist_ok=True)
        self.path = path
        self._at_start = self._versions()

    def written(self) -> dict[str, Packed]:
        """The contents of the files that are new or have changed, by relative path."""
        changed = (name for name, version in self._versions().items() if self._at_start.get(name) != version)
        return {name: payload_of([(self.path / name).read_bytes()]) for name in sorted(changed)}

    def _versions(self) -> dict[str, tuple[int, int]]:
        """The size and the time of change of each plain file. A link is left out, since it may lead to the data."""
        versions = {}
        for directory, subdirectories, names in os.walk(self.path):
            subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
            for path in (Path(directory, name) for name in names):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode):
                    versions[path.relative_to(self.path).as_posix()] = (status.st_size, status.st_mtime_ns)
        return versions
