"""Which files of a folder belong to its job."""

import functools
import os
import re
import stat
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...config.text_file import CONTROLS
from ...errors import ConfigError, escaped
from ..integration import Integration, foreign_job_file_in
from .ignore_files import (
    GitIgnore,
    Inclusion,
    Patterns,
    git_ignores_above,
    inclusions,
    is_git_ignored,
    line_that_includes,
)
from .private_files import is_kit, is_result

JOB_FILE = "job.yaml"
IGNORE_FILE = ".ccwfignore"
WORKSPACE_MARKER = ".ccwf-workspace"
MAX_BYTES = 512 * 2**20
MAX_PATHS = 20_000  # files and directories together
MAX_NAME_BYTES = 512
MAX_DEPTH = 32
ADVICE = f"List what the job does not need in {IGNORE_FILE}."
KEEP_OUT = f"Move it out of the job folder, or list it in {IGNORE_FILE}."

# Why something is left out, as words that can follow its name.
HIDDEN = "hidden"
NOTEBOOK = "a notebook"
LITTER = "made by a tool"
BACKUP = "a backup"
LOG = "a log"
ENVIRONMENT = "environment variables"
RESULT = "a job's result"
GIT_IGNORED = "listed in .gitignore"
IGNORED = f"listed in {IGNORE_FILE}"
IGNORED_AT_TARGET = f"listed in a {IGNORE_FILE} behind a link"
LINKED = "a link to what is left out"

_KIT = "a kit or a project's ca/, which never travels"
_LITTER = {".git", ".hg", ".svn", ".DS_Store", "__pycache__", ".ipynb_checkpoints", ".cache", ".hypothesis"}
_LITTER |= {".mypy_cache", ".pytest_cache", ".ruff_cache"}
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")  # a directory that holds one is a tool's
_PRIVATE_FILES = {  # by what is found in a file's name, in lower case
    NOTEBOOK: re.compile(r"\.ipynb\b(?!\.py$)|\.nb\.html$"),
    BACKUP: re.compile(r"~$|^#.*#$|\.(bak|backup|old|orig|rej|save|swp|tmp)$"),
    LOG: re.compile(r"\.(log|out|err)(\.\d+)?$|\.tfevents\.|^mlflow\.db(-journal|-wal|-shm)?$"),
    ENVIRONMENT: re.compile(r"\.env$"),
}
_DOWNLOADED = re.compile(r"models/(last|best)\b.*|cross_site_val/|job-code/|report-tables/")  # beside a result.json


class Selection(NamedTuple):
    """The choice of which files of a job's folder travel. Paths are relative, and a directory's ends in a slash."""

    folder: Path
    files: dict[str, os.stat_result]
    left_out: dict[str, str]
    """The reason for each path that stays. A directory that is listed here stands for all that is within it."""
    included: list[Inclusion]
    """The `!patterns` of .ccwfignore."""
    faults: list[str]
    """Why no bundle can be made of the folder, if so."""
    outer_links: dict[str, Path]
    """The target of each link that leads out of the folder, to elsewhere in its git working tree."""

    def why_left_out(self, name: str) -> str | None:
        above = (f"{parent}/" for parent in PurePosixPath(name).parents)
        return next((self.left_out[path] for path in (name, f"{name}/", *above) if path in self.left_out), None)

    def note_on(self, name: str) -> str:
        """Sentences for an error about a file that was left out."""
        reason = self.why_left_out(name)
        if reason == IGNORED:
            return f"{name} was left out of the bundle, as it is {reason}."
        line = line_that_includes(name)
        return f"{name} was left out of the bundle ({reason}). To send it, add the line '{line}' to {IGNORE_FILE}."


def choose_files(folder: Path) -> Selection:
    """Decide which files travel. Raises a ConfigError if the folder cannot be read; other faults are returned."""
    try:
        walk = _Walk(folder)
        found = dict(islice(walk.entries(folder, _Above((walk.root,))), MAX_PATHS + 1))
    except OSError as error:
        raise unreadable(error, folder) from None
    if len(found) > MAX_PATHS:
        last = next(reversed(found)).partition("/")[0]
        problem = f"it holds more than {MAX_PATHS:,} files and directories; the count ran out in {last!r}."
        raise ConfigError(escaped(f"{folder}: {problem} {ADVICE}"))
    files = {name: status for name, status in found.items() if stat.S_ISREG(status.st_mode)}
    faults = walk.faults
    selection = Selection(folder, files, walk.left_out, walk.included, faults, walk.outer_links)
    for name, target in walk.links.items():
        if selection.why_left_out(target) and not any(rule.matches(name) for rule in walk.included):
            del files[name]
            selection.left_out[name] = LINKED
    faults += [f"{folder}: {fault} Rename it, or list it in {IGNORE_FILE}." for fault in path_faults(files)]
    for name in configuration_files(folder):
        if reason := selection.why_left_out(name):
            culprit = folder / IGNORE_FILE if reason == IGNORED else folder
            faults.append(f"{culprit}: it leaves out {name} ({reason}). Add the line '!{name}' to {IGNORE_FILE}.")
    if (total := sum(status.st_size for status in files.values())) > MAX_BYTES:
        largest = sorted(files, key=lambda name: -files[name].st_size)[:5]
        sizes = ", ".join(f"{name} ({files[name].st_size / 2**20:,.1f} MiB)" for name in largest)
        problem = f"it holds {total / 2**20:,.1f} MiB, and the limit is {MAX_BYTES >> 20} MiB."
        faults.append(f"{folder}: {problem} The largest files are {sizes}. {ADVICE}")
    return selection


def working_tree(folder: Path) -> Path:
    """The directory within which the links of a job may lead: its git working tree, or else the job's folder."""
    folder = folder.resolve()
    return next((path for path in (folder, *folder.parents) if os.path.lexists(path / ".git")), folder)


def unreadable(error: OSError, folder: Path) -> ConfigError:
    return ConfigError(escaped(f"{error.filename or folder}: cannot read it: {error.strerror}."))


def configuration_files(folder: Path) -> list[str]:
    """The files without which a site would not read the job as its submitter did. The job's file comes first."""
    name, integration = _job_file_and_reader(folder)
    return [name, *sorted(path.relative_to(folder).as_posix() for path in integration.configuration_files(folder))]


def _job_file_and_reader(folder: Path) -> tuple[str, Integration]:
    try:
        found = None if (folder / JOB_FILE).exists() else foreign_job_file_in(folder)
    except OSError as error:
        raise unreadable(error, folder) from None
    return found or (JOB_FILE, Integration())


class _Above(NamedTuple):
    """The rules that a directory's entries inherit from the directories above them, up to the job folder."""

    real_paths: tuple[Path, ...]
    """Those directories with links resolved, by which a link that leads in a circle is noticed."""
    prefix: str = ""
    """The directory's path within the job folder, which ends in a slash."""
    git_ignores: tuple[GitIgnore, ...] = ()
    """The innermost comes first."""
    reason: str | None = None
    """Why a directory on the way is left out. It is entered only for what the inclusions in `only` match."""
    only: tuple[Inclusion, ...] = ()


class _Walk:
    """One walk through a job's folder, which notes what it leaves out and what it must refuse."""

    def __init__(self, folder: Path) -> None:
        self.root = folder.resolve()
        self._tree = working_tree(folder)
        self._ccwfignore = _read_ccwfignore(folder)
        if self._ccwfignore:
            self._ccwfignore.check()
        self._ccwfignore_in = functools.cache(_read_ccwfignore)
        self._excluded_by_job = _job_file_and_reader(folder)[1].exclusions(folder)
        self._holds_result = is_result(folder / "result.json")
        self.included = inclusions(self._ccwfignore) if self._ccwfignore else []
        self.left_out: dict[str, str] = {}
        self.links: dict[str, str] = {}  # the path within the folder of each file that is reached by a link
        self.outer_links: dict[str, Path] = {}
        self.faults: list[str] = []

    def entries(self, directory: Path, above: _Above) -> Iterator[tuple[str, os.stat_result]]:
        """Yield each file and directory to keep."""
        if is_kit(directory):
            self.faults.append(f"{directory}: this is {_KIT}. {KEEP_OUT}")
            return
        if (directory / ".gitignore").is_file():
            git_ignore = GitIgnore(Patterns.read(directory / ".gitignore"), above.prefix)
            above = above._replace(git_ignores=(git_ignore, *above.git_ignores))
        for path in sorted(directory.iterdir()):
            is_directory = path.is_dir()
            name = above.prefix + path.name + ("/" if is_directory else "")
            reason = self._reason(path, name, above)
            below = above._replace(prefix=name) if is_directory else above
            if is_directory and reason == above.reason and reason in (GIT_IGNORED, self._excluded_by_job(name)):
                reason = None  # an inclusion has led into an ignored directory, and reaches into all below it
            elif reason and reason != IGNORED and is_directory:
                # A directory that is left out is entered all the same if an inclusion names something within it.
                only = tuple(rule for rule in self.included if rule.leads_through(name))
                if only:
                    below = below._replace(reason=reason, only=only)
                    reason = None
            elif not reason and not is_directory and not any(rule.matches(name) for rule in above.only):
                reason = above.reason
            if reason:
                self.left_out[name] = reason
            elif real := self._real_path(path, above):
                yield name.removesuffix("/"), path.stat()
                if self._way_out(path):
                    self.outer_links[name] = real
                    below = below._replace(git_ignores=git_ignores_above(real, self._tree, name) + above.git_ignores)
                if is_directory:
                    yield from self.entries(path, below._replace(real_paths=(*above.real_paths, real)))
                elif real.is_relative_to(self.root) and (target := real.relative_to(self.root).as_posix()) != name:
                    self.links[name] = target

    def _reason(self, path: Path, name: str, above: _Above) -> str | None:
        """Why the entry is left out, whatever the directories above it are."""
        if self._ccwfignore and self._ccwfignore.lists(name):
            return IGNORED
        if reason := self._reason_by_kind(path, name) or self._reason_at_target(path):
            by_wildcard = reason == HIDDEN or reason in _PRIVATE_FILES
            return None if any(rule.names(name, by_wildcard) for rule in self.included) else reason
        if (path.is_symlink() or not above.real_paths[-1].is_relative_to(self.root)) and self._is_ignored_at_target(
            path
        ):
            return None if any(rule.names(name, True) for rule in self.included) else IGNORED_AT_TARGET
        if reason := GIT_IGNORED if is_git_ignored(name, above.git_ignores) else self._excluded_by_job(name):
            return None if any(rule.matches(name) for rule in self.included) else reason
        return None

    def _way_out(self, path: Path) -> list[Path]:
        """For a link to elsewhere in the working tree, its target and the directories between that and the tree."""
        if not path.is_symlink() or (real := Path(os.path.realpath(path))).is_relative_to(self.root):
            return []
        return [step for step in (real, *real.parents) if step.is_relative_to(self._tree) and step != self._tree]

    def _reason_at_target(self, path: Path) -> str | None:
        """LINKED for a link to what would be left out if the whole working tree were the job's folder."""
        for step in self._way_out(path):
            name = step.relative_to(self._tree).as_posix() + ("/" if step.is_dir() else "")
            if self._reason_by_kind(step, name) or is_git_ignored(name, git_ignores_above(step, self._tree, name)):
                return LINKED
        return None

    def _is_ignored_at_target(self, path: Path) -> bool:
        """Whether the entry lies in another folder of the working tree whose .ccwfignore keeps it from travelling."""
        real = Path(os.path.realpath(path))
        if real.is_relative_to(self.root):
            return False
        steps = [step for step in (real, *real.parents) if step.is_relative_to(self._tree)]
        for depth, folder in enumerate(steps[1:], start=1):
            if patterns := self._ccwfignore_in(folder):
                names = (step.relative_to(folder).as_posix() + ("/" if step.is_dir() else "") for step in steps[:depth])
                if any(map(patterns.lists, names)):
                    return True
        return False

    def _reason_by_kind(self, path: Path, name: str) -> str | None:
        if path.name in _LITTER:
            return LITTER
        if name.endswith("/"):
            if any(os.path.lexists(path / marker) for marker in _MARKERS):
                return LITTER
            if os.path.lexists(path / WORKSPACE_MARKER) or is_result(path / "result.json"):
                return RESULT
        if path.name.startswith("."):
            return HIDDEN
        for reason, pattern in _PRIVATE_FILES.items():
            if pattern.search(path.name.lower()) and not name.endswith("/"):
                return reason
        if name == "outputs/" and (path / ".stored").is_dir():  # of a download, and not a folder of the job's own
            return RESULT
        if is_result(path) or (self._holds_result and _DOWNLOADED.fullmatch(name) and path.suffix != ".py"):
            return RESULT
        return None

    def _real_path(self, path: Path, above: _Above) -> Path | None:
        """The path with links resolved, or None after a fault."""
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._tree):
            remedy = "Copy its target in, or keep both in one git working tree."
            self.faults.append(f"{path}: this link leads out of the job folder. {remedy} {ADVICE}")
        elif any(map(is_kit, self._way_out(path))):
            self.faults.append(f"{path}: this link leads into {_KIT}. {ADVICE}")
        elif not path.exists() or any(parent.is_relative_to(real) for parent in above.real_paths):
            self.faults.append(f"{path}: this link leads nowhere, or in a circle. {ADVICE}")
        elif not path.is_dir() and not path.is_file():
            self.faults.append(f"{path}: a pipe, socket or device cannot be part of a job. {ADVICE}")
        else:
            return real
        return None


def _read_ccwfignore(folder: Path) -> Patterns | None:
    return Patterns.read(folder / IGNORE_FILE) if os.path.lexists(folder / IGNORE_FILE) else None


def path_faults(names: Iterable[str]) -> Iterator[str]:
    """Yield a fault for each path that could leave its folder, or clash where case and Unicode form are ignored."""
    seen: dict[str, str] = {}
    for name in names:
        parts = name.split("/")
        if CONTROLS.search(name) or "\\" in name or {"", ".", ".."} & set(parts):
            yield f"the path {name!r:.200} holds a control character, a backslash or a part that is no name."
        elif len(name.encode()) > MAX_NAME_BYTES or len(parts) > MAX_DEPTH:
            yield f"the path {name!r:.200} has more than {MAX_NAME_BYTES} bytes or {MAX_DEPTH} parts."
        else:
            for depth in range(1, len(parts) + 1):
                path = "/".join(parts[:depth]) + ("/" if depth < len(parts) else "")
                key = unicodedata.normalize("NFC", path.rstrip("/")).casefold()
                if key in seen and (seen[key] != path or path == name):
                    yield f"the path {path!r} would be the same as {seen[key]!r} on some systems."
                seen[key] = path
        if len(seen) > MAX_PATHS:
            yield f"there are more than {MAX_PATHS:,} files and directories."
            return
