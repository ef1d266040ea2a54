"""Putting the signed files back into a folder that the job has run in, without losing what it wrote there."""

import itertools
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ..integration import foreign_job_files, integrations
from .bundle import extract_bundle, files_of
from .folder import JOB_FILE

SET_ASIDE = Path("work", "set-aside")
"""The directory, beside the job's folder, that takes the files which cannot stay in that folder."""
_MODULES = (".py", ".pyc", ".so")
_PACKAGE_RECORDS = (".dist-info", ".egg-info")  # their entry points choose workflows and executors
_CUSTOM = "custom"  # a directory of this name is on a script's import path


def restore_bundle(data: bytes, folder: Path) -> list[str]:
    """Make `folder` hold the bundle's files, and nothing else that could be taken for the job's code or settings.

    What else it holds stays. What must go is moved to a new directory in `SET_ASIDE`, and its paths are returned.
    """
    if not os.path.lexists(folder):
        extract_bundle(data, folder)
        return []
    files = files_of(data)
    directories = {str(parent) for name in files for parent in PurePosixPath(name).parents}

    def in_the_way(directory: Path, prefix: str) -> Iterator[str]:
        for path in sorted(directory.iterdir()):
            name = prefix + path.name
            if name in files:
                if not _has_contents(path, files[name][1]):
                    yield name
            elif name in directories:
                if _is_directory(path):
                    yield from in_the_way(path, f"{name}/")
                else:
                    yield name
            elif path.name == "__pycache__" and _holds_only_bytecode(path):
                shutil.rmtree(path)  # Python wrote it, and would run it in place of a signed source
            elif _could_pass_for_code(path, name, directories):
                yield name

    moved = list(in_the_way(folder, "")) if _is_directory(folder) else [""]
    if moved:
        if os.path.lexists(folder.parent / SET_ASIDE) and not _is_directory(folder.parent / SET_ASIDE):
            (folder.parent / SET_ASIDE).unlink()  # the job has put it there, and a link could lead into the kit
        places = (folder.parent / SET_ASIDE / str(number) for number in itertools.count(1))
        aside = next(place for place in places if not os.path.lexists(place))
        for name in moved:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(folder / name, aside / name)
    for name, (executable, contents) in files.items():
        _put_back(folder / name, executable, contents)
    return moved


def _put_back(path: Path, executable: bool, contents: memoryview) -> None:
    if path.exists():
        status = path.stat()
        if status.st_nlink == 1 and bool(status.st_mode & stat.S_IXUSR) == executable:
            return
        path.unlink()  # its contents are the signed ones
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o755 if executable else 0o644, exist_ok=False)
    path.write_bytes(contents)


def _could_pass_for_code(path: Path, name: str, signed_directories: set[str]) -> bool:
    """Whether an entry that the bundle does not have could be imported, or read as the job's configuration.

    A directory with no `__init__` comes last in an import, so it hides no signed module.
    """
    own_name = path.name.lower()
    if own_name in (JOB_FILE, *foreign_job_files(), "__pycache__"):
        return True
    if any(integration.could_configure(path) for integration in integrations()):
        return True
    if own_name.endswith((*_MODULES, *_PACKAGE_RECORDS)):
        return True
    if not path.is_dir():
        return False
    if any(path.glob("__init__.*")):
        return True
    # Plain directories of one name, in different places on the import path, are one package.
    merges = any(PurePosixPath(signed).name == path.name for signed in signed_directories)
    searched = merges or _CUSTOM in name.split("/")
    return searched and any(found.name.endswith(_MODULES) for found in path.rglob("*"))


def _has_contents(path: Path, contents: memoryview) -> bool:
    status = path.lstat()
    return stat.S_ISREG(status.st_mode) and status.st_size == len(contents) and path.read_bytes() == bytes(contents)


def _is_directory(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)


def _holds_only_bytecode(path: Path) -> bool:
    return _is_directory(path) and all(".pyc" in entry.name and not entry.is_dir() for entry in path.iterdir())
