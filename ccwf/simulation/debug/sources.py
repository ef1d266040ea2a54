"""Making the code of a job's copies carry the paths of the author's files, where an IDE has set its breakpoints."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType


class _OriginalLoader(SourceFileLoader):
    """A loader that compiles a copied file under the name of its original. `__file__` stays the copy's."""

    def __init__(self, name: str, path: str, original: Path) -> None:
        super().__init__(name, path)
        self._original = original

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self._original, "exec", dont_inherit=True)


class _OriginalFinder:
    """Python's own search for modules, with that loader for each file in the workspace that the job's folder has."""

    def __init__(self, folder: Path, workspace: Path) -> None:
        self._folder = folder
        self._workspace = workspace

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        if (original := self._original_of(Path(spec.loader.path))) is None:
            return None
        spec.loader = _OriginalLoader(name, spec.loader.path, original)
        return spec

    def _original_of(self, copy: Path) -> Path | None:
        """The file with the same bytes whose path in the job's folder is the longest end of the copy's path."""
        parts = copy.relative_to(self._workspace).parts if copy.is_relative_to(self._workspace) else ()
        for start in range(1, len(parts)):
            original = self._folder.joinpath(*parts[start:])
            with suppress(OSError):
                if original.read_bytes() == copy.read_bytes():
                    return original
        return None


@contextmanager
def original_paths(folder: Path, workspace: Path) -> Iterator[None]:
    """Within the block, a module that is imported from a copy of `folder` has its code named after the original."""
    finder = _OriginalFinder(folder, workspace)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
