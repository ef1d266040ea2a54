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
from typing import NamedTuple

from ..errors import ConfigError
from .settings import ExecutorSettings, JobFolders

_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64")
# Most of /etc is left out, since it holds the machine's passwords, keys and addresses.
_CONFIGURATION = ("ld.so.cache", "ld.so.conf", "ld.so.conf.d", "alternatives", "localtime", "os-release", "mime.types")
_CONFIGURATION_OF_LIBRARIES = ("fonts", "OpenCL", "python3*", "java*")
# The parts of /sys in which libraries count cores and GPUs.
_HARDWARE = ("bus", "class", "dev", "devices", "module", "kernel/mm", "fs/cgroup")
_GPUS = ("nvidia*", "kfd", "dri/renderD*", "dxg")
_MAX_LINKS = 40  # as in Linux


class _Kind(Enum):
    """What is at a path of the sandbox. The first three show the machine's own files."""

    READ_ONLY = "--ro-bind"
    WRITABLE = "--bind"
    DEVICE = "--dev-bind"
    COVERED = "covered"  # by an empty folder, or by a file that cannot be opened
    SCRATCH = "--tmpfs"
    PROCESSES = "--proc"
    BASIC_DEVICES = "--dev"
    LINK = "--symlink"
    DIRECTORY = "--dir"


class _Mount(NamedTuple):
    """One of the machine's mounts: the path `source` of a device appears at `point`."""

    device: str
    source: Path
    point: Path


_SHOWS_FILES = (_Kind.READ_ONLY, _Kind.WRITABLE, _Kind.DEVICE)
_OF_THE_SANDBOX = {
    Path("/proc"): _Kind.PROCESSES,
    Path("/dev"): _Kind.BASIC_DEVICES,
    Path("/dev/shm"): _Kind.SCRATCH,
    Path("/tmp"): _Kind.SCRATCH,
}


def mount_arguments(settings: ExecutorSettings, folders: JobFolders, needed: Iterable[str]) -> list[str]:
    """Show the system, the GPUs, `folders`, `needed` and `read_only`. Cover what is private or secret within those.

    A path that does not exist is left out. Raises a ConfigError for one that cannot be shown safely.
    """
    private = _real_places(settings.private)
    secret = _real_places(settings.secret)
    further = [*map(Path, [*needed, *settings.read_only]), *([folders.data] if folders.data else [])]
    for path in further:
        _check_may_be_shown(path, private, secret)
    shown = dict.fromkeys([*_system_paths(), *further, folders.code], _Kind.READ_ONLY)
    shown |= dict.fromkeys(_matching("/dev", _GPUS), _Kind.DEVICE)
    shown[folders.work] = _Kind.WRITABLE
    shown = {path: kind for path, kind in shown.items() if os.path.exists(path)}  # noqa: PTH110 (Path's can raise)
    plan = {step: kind for path in shown for step, kind in _way_to(path)}
    plan |= {path.resolve(): kind for path, kind in shown.items()}
    plan |= dict.fromkeys(private | secret, _Kind.COVERED)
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
            if not path.is_dir():
                arguments += [_Kind.READ_ONLY.value, os.devnull, str(path)]  # such a mount allows no devices
                continue
            arguments += [_Kind.SCRATCH.value, str(path)]
        else:
            arguments += [kind.value, str(path)]
        mounted[path] = kind
    for path, kind in mounted.items():  # last, since the paths within them had to be made
        if kind in (_Kind.COVERED, _Kind.BASIC_DEVICES):
            arguments += ["--remount-ro", str(path)]
    return arguments


def _check_may_be_shown(path: Path, private: set[Path], secret: set[Path]) -> None:
    real = Path(os.path.realpath(path))
    if real == Path("/") or real in _OF_THE_SANDBOX or real.is_relative_to("/proc"):
        raise ConfigError(f"the sandbox has a {real} of its own, so it cannot show {path}. Name a narrower path.")
    if real in private or any(map(real.is_relative_to, secret)):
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


def _real_places(paths: Iterable[str]) -> set[Path]:
    """Where those of `paths` that exist really lie."""
    mounts = []
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        fields = line.split(" ")
        mounts.append(_Mount(fields[2], _unescaped(fields[3]), _unescaped(fields[4])))
    return {place for path in filter(os.path.exists, paths) for place in _places_of(Path(path).resolve(), mounts)}


def _places_of(path: Path, mounts: list[_Mount]) -> set[Path]:
    """A path without links has several places if its disk is mounted twice, as a container's volumes often are."""
    on_disk = {
        (device, source / path.relative_to(point)) for device, source, point in mounts if path.is_relative_to(point)
    }
    places = {path}
    for device, source, point in mounts:
        for its_device, its_path in on_disk:
            if device == its_device and its_path.is_relative_to(source):
                with suppress(OSError):
                    if (place := point / its_path.relative_to(source)).samefile(path):
                        places.add(place)
    return places


def _unescaped(field: str) -> Path:
    """A path in mountinfo has a space or a backslash as three octal digits."""
    return Path(re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field))
