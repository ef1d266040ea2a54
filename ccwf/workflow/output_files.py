"""An output that is a set of files. Integrations commit one, and its readers get real files."""

import unicodedata
from collections.abc import Iterator, Mapping

from ..errors import Error, shareable
from ..file_names import file_name_fault

MAX_FILES = 10_000


class OutputFiles(Mapping[str, bytes | memoryview]):
    """The contents of files by their relative POSIX paths, for `commit(output=)`.

    Raises an Error unless all of them can be written into one folder, on a file system that ignores letter case too.
    """

    def __init__(self, files: Mapping[str, bytes | memoryview]) -> None:
        if len(files) > MAX_FILES:
            raise Error(f"an output holds up to {MAX_FILES:,} files, and not {len(files):,}")
        paths = OutputPaths()
        for path, contents in files.items():
            fault = paths.add(path) if isinstance(contents, bytes | memoryview) else "is not given as bytes"
            if fault:  # the name stays at the site, since it may be a patient's id
                raise shareable(Error(f"the output's file {path!r:.200} {fault}"), f"a file of the output {fault}")
        self._files = dict(sorted(files.items()))

    def __getitem__(self, path: str) -> bytes | memoryview:
        return self._files[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class OutputPaths:
    """The paths that one folder has been given so far."""

    def __init__(self) -> None:
        self._taken: dict[str, str] = {}  # each file, and each folder with a final slash, by its folded path

    def add(self, path: object) -> str | None:
        """Take the path, or else say why the folder cannot have it, in words that can follow it."""
        if not isinstance(path, str):
            return "has a path that is not text"
        if fault := file_name_fault(path):
            return f"has a name that {fault}"
        parts = path.split("/")
        entries = ["/".join(parts[:end]) + "/" for end in range(1, len(parts))] + [path]
        folded = {unicodedata.normalize("NFD", entry.removesuffix("/").casefold()): entry for entry in entries}
        if any(self._taken.get(key, entry) != entry for key, entry in folded.items()):
            return "clashes with another: they differ only in letter case, or one is the other's folder"
        self._taken |= folded
        return None
