"""The sandbox's file system, as arguments of bubblewrap.

It starts empty, and each path that is needed is put at its real place, with the symbolic links that lead there. So a
path means the same inside and outside, and a private folder can turn up only at its real place, where it is covered.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path

from ..errors import ConfigError
from .settings import JobFolders

_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64")
# Most of /etc is left out, since it holds the machine's passwords, keys and addresses.
_CONFIGURATION = ("ld.so.cache", "ld.so.conf", "ld.so.conf.d", "alternatives", "localtime", "os-release", "mime.types")
_CONFIGURATION_OF_LIBRARIES = ("fonts", "OpenCL", "python3*", "java*")
_HARDWARE = (
    "bus",
    "class",
    "dev",
    "devices",
    "module",
    "kernel/mm",
    "fs/cgroup",
)  # where libraries count cores and GPUs
_GPUS = ("nvidia*", "kfd", "dri/renderD*", "dxg")
_JOBS = "jobs"  # the folder of all jobs, within a site's state folder
_MAX_LINKS = 40  # as in Linux


class _Kind(Enum):
    """What is at a path of the sandbox. The first three show the machine's own files."""

    READ_ONLY = "--ro-bind"
    WRITABLE = "--bind"
    DEVICE = "--dev-bind"
    COVERED = "covered"
    SCRATCH = "--tmpfs"
    PROCESSES = "--proc"
    BASIC_DEVICES = "--dev"
    LINK = "--symlink"
    DIRECTORY = "--dir"


_SHOWS_FILES = (_Kind.READ_ONLY, _Kind.WRITABLE, _Kind.DEVICE)
_OF_THE_SANDBOX = {
    Path("/proc"): _Kind.PROCESSES,
    Path("/dev"): _Kind.BASIC_DEVICES,
    Path("/dev/shm"): _Kind.SCRATCH,
    Path("/tmp"): _Kind.SCRATCH,
}


def mount_arguments(folders: JobFolders, read_only: Iterable[Path], private: Iterable[Path]) -> list[str]:
    """Show the system, the GPUs, `folders` and `read_only`, and nothing else of `private` even if it is within those.

    A path that does not exist is left out. Raises a ConfigError for one that cannot be shown safely.
    """
    covered = [place for folder in private for place in _places_of(folder.resolve())]
    further = [*read_only, *([folders.data] if folders.data else [])]
    for path in further:
        _check_may_be_shown(path, covered)
    shown = dict.fromkeys([*_system_paths(), *further, folders.code], _Kind.READ_ONLY)
    shown |= dict.fromkeys(_matching("/dev", _GPUS), _Kind.DEVICE)
    shown[folders.work] = _Kind.WRITABLE
    shown = {path: kind for path, kind in shown.items() if os.path.exists(path)}  # noqa: PTH110 (Path's can raise)
    plan = {step: kind for path in shown for step, kind in _way_to(path)}
    plan |= {path.resolve(): kind for path, kind in shown.items()}
    plan |= dict.fromkeys(covered, _Kind.COVERED)
    return _as_arguments(plan | _OF_THE_SANDBOX)


def _as_arguments(plan: dict[Path, _Kind]) -> list[str]:
    """Outer paths come first. What an outer one has settled already is left out."""
    arguments: list[str] = []
    mounted: dict[Path, _Kind] = {}
    for path, kind in sorted(plan.items()):
        around = next((mounted[parent] for parent in path.parents if parent in mounted), None)
        if kind in (_Kind.LINK, _Kind.DIRECTORY):
            if around not in _SHOWS_FILES:
                target = [str(path.readlink())] if kind is _Kind.LINK else []
                arguments += [kind.value, *target, str(path)]
            continue
        if kind in _SHOWS_FILES:
            if kind is around:
                continue
            arguments += [kind.value, str(path), str(path)]
        elif kind is _Kind.COVERED:
            if around not in _SHOWS_FILES:
                continue
            arguments += [_Kind.SCRATCH.value, str(path)]
        else:
            arguments += [kind.value, str(path)]
        mounted[path] = kind
    for path, kind in mounted.items():  # last, since the paths within them had to be made
        if kind in (_Kind.COVERED, _Kind.BASIC_DEVICES):
            arguments += ["--remount-ro", str(path)]
    return arguments


def _check_may_be_shown(path: Path, private: Iterable[Path]) -> None:
    real = Path(os.path.realpath(path))
    if real == Path("/") or real in _OF_THE_SANDBOX or real.is_relative_to("/proc"):
        raise ConfigError(f"the sandbox has a {real} of its own, so it cannot show {path}. Name a narrower path.")
    for folder in private:
        if real == folder or real.is_relative_to(folder / _JOBS):
            raise ConfigError(
                f"the sandbox cannot show {path}, which holds the site's keys or its jobs. "
                "Put what a job needs from there into a folder of its own, and name that."
            )


def _system_paths() -> list[Path]:
    return [
        *_matching("/", _SYSTEM),
        *_matching("/etc", (*_CONFIGURATION, *_CONFIGURATION_OF_LIBRARIES)),
        *_matching("/sys", _HARDWARE),
    ]


def _matching(folder: str, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in Path(folder).glob(pattern)]


def _way_to(path: Path) -> Iterator[tuple[Path, _Kind]]:
    """What must exist, besides its real place, for `path` to lead there: links, and directories that `..` leaves."""
    here = Path("/")
    ahead = list(path.absolute().parts)
    links = 0
    while ahead and links <= _MAX_LINKS:
        name = ahead.pop(0)
        if name == "..":
            yield here, _Kind.DIRECTORY
            here = here.parent
        elif (here / name).is_symlink():
            yield here / name, _Kind.LINK
            ahead[:0] = (here / name).readlink().parts
            links += 1
        else:
            here /= name


def _places_of(folder: Path) -> set[Path]:
    """Every real path of a folder. It has several if its disk is mounted twice, as a container's volumes often are."""
    mounts = []  # each is a device, a path on it, and where that is mounted
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        fields = line.split(" ")
        mounts.append((fields[2], _unescaped(fields[3]), _unescaped(fields[4])))
    on_disk = {
        (device, source / folder.relative_to(point)) for device, source, point in mounts if folder.is_relative_to(point)
    }
    places = {folder}
    for device, source, point in mounts:
        for its_device, its_path in on_disk:
            if device == its_device and its_path.is_relative_to(source):
                with suppress(OSError):
                    if (place := point / its_path.relative_to(source)).samefile(folder):
                        places.add(place)
    return places


def _unescaped(field: str) -> Path:
    """A path in mountinfo has a space or a backslash as three octal digits."""
    return Path(re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field))
