"""Which files of a folder belong to its job."""

import os
import re
import stat
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from ..errors import ConfigError, escaped
from .text import CONTROLS, read_text

JOB_FILE = "job.yaml"
META_FILES = ("meta.json", "meta.conf", "meta.yml", "meta.yaml")  # NVFlare's layout; the first that exists counts
IGNORE_FILE = ".ccwfignore"
WORKSPACE_MARKER = ".ccwf-workspace"
MAX_BYTES = 512 * 2**20
MAX_PATHS = 20_000  # files and directories together
MAX_NAME_BYTES = 512
MAX_DEPTH = 32

_LITTER = {".git", ".hg", ".svn", ".DS_Store", "__pycache__", ".ipynb_checkpoints", ".cache", ".hypothesis"}
_LITTER |= {".mypy_cache", ".pytest_cache", ".ruff_cache"}
_MARKERS = (WORKSPACE_MARKER, "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")  # a directory that holds one is left out
_ADVICE = f"List what the job does not need in {IGNORE_FILE}."


def choose_files(folder: Path) -> dict[str, os.stat_result]:
    """Raises a ConfigError that lists what cannot go in."""
    ignored, faults = _ignore_rules(folder), list[str]()
    found = dict(islice(_walk(folder, "", (folder.resolve(),), ignored, faults), MAX_PATHS + 1))
    if len(found) > MAX_PATHS:
        last = next(reversed(found)).partition("/")[0]
        problem = f"it holds more than {MAX_PATHS:,} files and directories; the count ran out in {last!r}."
        raise ConfigError(escaped(f"{folder}: {problem} {_ADVICE}"))
    files = {name: status for name, status in found.items() if stat.S_ISREG(status.st_mode)}
    faults += [f"{folder}: {fault} Rename it, or list it in {IGNORE_FILE}." for fault in path_faults(files)]
    for name in (name for name in _configuration(folder) if ignored(name)):
        faults.append(f"{folder / IGNORE_FILE}: it leaves out {name}. Add the line '!{name}'.")
    if (total := sum(status.st_size for status in files.values())) > MAX_BYTES:
        largest = sorted(files, key=lambda name: -files[name].st_size)[:5]
        sizes = ", ".join(f"{name} ({files[name].st_size / 2**20:,.1f} MiB)" for name in largest)
        problem = f"it holds {total / 2**20:,.1f} MiB, and the limit is {MAX_BYTES >> 20} MiB."
        faults.append(f"{folder}: {problem} The largest files are {sizes}. {_ADVICE}")
    if faults:
        raise ConfigError(*map(escaped, faults))
    return files


def _configuration(folder: Path) -> list[str]:
    """The files without which a site would not read the job as its submitter did."""
    meta = [name for name in META_FILES if (folder / name).exists()]
    if not meta or (folder / JOB_FILE).exists():
        return [JOB_FILE]
    paths = (path for name in META_FILES for path in folder.glob(f"*/config/config_fed_*{Path(name).suffix}"))
    return [meta[0], *sorted(path.relative_to(folder).as_posix() for path in paths)]


def _ignore_rules(folder: Path) -> Callable[[str], bool]:
    path = folder / IGNORE_FILE
    if not os.path.lexists(path):
        return lambda name: False
    from pathspec import GitIgnoreSpec

    # Asked about "data/", pathspec takes it for something within data. So directories get rules of their own.
    lines = read_text(path).split("\n")
    try:
        files = GitIgnoreSpec.from_lines(lines)
        directories = GitIgnoreSpec.from_lines(re.sub(r"/\s*$", "", line) for line in lines)
    except (ValueError, re.error) as error:
        raise ConfigError(escaped(f"{path}: {error}.")) from None
    return lambda name: directories.match_file(name[:-1]) if name.endswith("/") else files.match_file(name)


def _walk(
    directory: Path, prefix: str, above: tuple[Path, ...], ignored: Callable[[str], bool], faults: list[str]
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each file and directory to keep. `above` holds the real paths from the job folder to `directory`."""
    for path in sorted(directory.iterdir()):
        name, is_directory = prefix + path.name, path.is_dir()
        if path.name in _LITTER or path.name.startswith(".#") or ignored(name + "/" * is_directory):
            continue
        if is_directory and any((path / marker).exists() for marker in _MARKERS):
            continue
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(above[0]):
            faults.append(f"{path}: this link leads out of the job folder. Copy its target in. {_ADVICE}")
        elif not path.exists() or real in above:
            faults.append(f"{path}: this link leads nowhere, or in a circle. {_ADVICE}")
        elif not is_directory and not path.is_file():
            faults.append(f"{path}: a pipe, socket or device cannot be part of a job. {_ADVICE}")
        else:
            yield name, path.stat()
            if is_directory:
                yield from _walk(path, f"{name}/", (*above, real), ignored, faults)


def path_faults(names: Iterable[str]) -> Iterator[str]:
    """Paths must stay below the target, and stay apart on a file system that ignores case and Unicode form."""
    seen: dict[str, str] = {}
    for name in names:
        parts = name.split("/")
        if CONTROLS.search(name) or "\\" in name or {"", ".", ".."} & set(parts):
            yield f"the path {name!r:.200} holds a control character, a backslash or a part that is no name."
        elif len(name.encode()) > MAX_NAME_BYTES or len(parts) > MAX_DEPTH:
            yield f"the path {name!r:.200} has more than {MAX_NAME_BYTES} bytes or {MAX_DEPTH} parts."
        else:
            for depth in range(1, len(parts) + 1):
                path = "/".join(parts[:depth]) + "/" * (depth < len(parts))
                key = unicodedata.normalize("NFC", path.rstrip("/")).casefold()
                if key in seen and (seen[key] != path or path == name):
                    yield f"the path {path!r} would be the same as {seen[key]!r} on some systems."
                seen[key] = path
        if len(seen) > MAX_PATHS:
            yield f"there are more than {MAX_PATHS:,} files and directories."
            return
