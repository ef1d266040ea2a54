"""Giving each site, within a worker that serves many, what it would have to itself in a process of its own.

That is the job's folder as its working directory, the job's modules, the executor, the environment, and the random
generators that an import has seeded. Together they are a *copy* of the job. Sites share one copy for as long as their
tasks leave it unchanged, so that a site costs nothing. A site whose task changes the shared copy keeps that copy, and
the others get a new one.
"""

import copy
import functools
import gc
import itertools
import os
import pkgutil
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import psutil

from ...errors import Error
from ...execution.calls import Call, Outcome, Task
from ...execution.loaded_job import LoadedJob
from ...execution.user_code import UserCode
from ...logs import log
from ...workflow.executor import Executor
from . import random_generators as generators
from .module_variables import digest_of, places_of

KEPT_BYTES = 512 * 2**20  # of memory that the sites' own copies and caches may always take in a worker
FEWEST_KEPT = 8  # beyond KEPT_BYTES, a worker keeps only this many of the copies that can be made again
SPARE_BYTES = 2**30  # of the machine's memory, which the copies that cannot be made again must leave free
LINKED_FROM = 2**28  # a job's file that would take this many bytes at all sites together is hard-linked, not copied
REMEDY = (
    "Keep loaded data in ctx.cache, and what must last in ctx.state. If the variables carry nothing from round to "
    "round, say so: 'stateless: true', or the override job.stateless=true"
)
NO_ROOM = f"the job changes its modules' variables, and there is no memory to keep those of every site. {REMEDY}"


class _Owner(NamedTuple):
    """Whose a kept copy is. A site has another for each workflow that trains alone, so that no variable passes."""

    site: str
    alone: int | None


class JobCopy:
    """One copy of the job: a folder, the modules imported from it, and the process-wide state that goes with them.

    Only one copy at a time is entered, and only that copy's modules are in `sys.modules`.
    """

    def __init__(
        self, job: LoadedJob, make_code: Callable[[LoadedJob], UserCode], environment: dict[bytes, bytes]
    ) -> None:
        self.folder = job.folder
        self._executor = copy.deepcopy(job.executor)
        self._code = make_code(replace(job, executor=self._executor))
        self._roots: tuple[str, ...] = (f"{job.folder}/",)
        self._modules: dict[str, ModuleType] = {}
        self._known_modules: set[str] = set()
        self._import_path = [str(job.folder)]
        self._directory = str(job.folder)
        self._environment = environment
        self._generators: dict[str, object] = {}
        self._watched: list[str] = []
        self._files: list[int] | None = None  # when each watched path was last changed
        self._variables: bytes | None = None  # their digest after loading
        self.has_own_variables = False
        """Whether a task has changed what only this process holds, so that a new copy would not do as well."""

    def enter(self) -> None:
        """Put this copy's directory, environment, generators and modules in place for the whole process."""
        os.chdir(self._directory)
        if _environment() != self._environment:
            for name in os.environb.keys() - self._environment.keys():
                del os.environb[name]
            os.environb.update(self._environment)
        generators.restore(self._generators)
        sys.path[:0] = self._import_path
        sys.modules.update(self._modules)
        self._known_modules = set(sys.modules)

    def leave(self) -> None:
        """Save what `enter` puts in place, and take this copy's modules out of reach of imports."""
        self._directory = os.getcwd()  # noqa: PTH109 (it is asked for after every task, and a Path takes longer)
        self._environment = _environment()
        self._generators = generators.states(self._generators)
        for name in self._own_modules():
            sys.modules.pop(name, None)
        self._import_path = [entry for entry in sys.path if self._is_own(entry) or _is_relative(str(entry))]
        sys.path[:] = [entry for entry in sys.path if entry not in self._import_path]
        for entry in self._import_path:
            sys.path_importer_cache.pop(entry, None)

    def load(self, site: str) -> None:
        """Import the job's code, and note which generators that has seeded and what the variables hold then."""
        fresh = generators.reseed()
        self._code.run(Call(Task.LOAD, site))
        self._generators = generators.states(generators.used_since(fresh))
        self._variables = self._digest()

    def run(self, call: Call) -> Outcome:
        try:
            return self._code.run(call)
        finally:
            if not (self.has_own_variables or _shares_modules(self._executor)):
                self.has_own_variables = self._variables is None or self._digest() != self._variables

    def close(self) -> None:
        try:
            if self._executor is not None:
                self._executor.close()
        except BaseException:  # also the SystemExit of a job that calls sys.exit
            log.exception("the executor failed to close")

    def watch_files(self) -> None:
        """Note when each file in the folder was last changed, for `has_own_files` to compare with."""
        paths = [self.folder, *(path for path in self.folder.rglob("*") if "__pycache__" not in path.parts)]
        self._watched = list(map(str, paths))
        for path in self._watched:
            _backdate(path)
        self._files = self._times_of_change()

    def has_own_files(self) -> bool:
        """Whether a task has changed the folder since `watch_files`, or may have."""
        return self._files is None or self._times_of_change() != self._files

    def move_to(self, folder: Path) -> None:
        """Move the copy's folder. A symbolic link stays behind, since the modules know their files by the old path."""
        self.folder.rename(folder)
        self.folder.symlink_to(folder)
        self._roots = (*self._roots, f"{folder}/")

    def _times_of_change(self) -> list[int] | None:
        try:
            return [os.lstat(path).st_mtime_ns for path in self._watched]
        except OSError:
            return None

    def _digest(self) -> bytes | None:
        try:
            surroundings = (os.getcwd(), _environment(), generators.states(self._generators))  # noqa: PTH109
        except OSError:
            return None
        return digest_of(self._own_modules(), surroundings, None if _is_shareable(self._executor) else self._executor)

    def _own_modules(self) -> dict[str, ModuleType]:
        if len(sys.modules) != len(self._known_modules):
            for name in sorted(sys.modules.keys() - self._known_modules):
                module = sys.modules[name]
                if any(map(self._is_own, places_of(module))):
                    self._modules[name] = module
            self._known_modules = set(sys.modules)
        return self._modules

    def _is_own(self, path: str) -> bool:
        return f"{path}/".startswith(self._roots)


class JobCopies:
    """All copies of the job in one worker: the shared one, and those that sites keep. A call runs in its site's.

    Their folders are copied from `job.folder`. `directory_of` gives a site's directory, and `on_site` is called before
    any code runs whose output belongs to that site.
    """

    def __init__(
        self,
        job: LoadedJob,
        make_code: Callable[[LoadedJob], UserCode],
        directory_of: Callable[[str], Path],
        on_site: Callable[[str], None],
    ) -> None:
        self._job = job
        self._make_code = make_code
        self._directory_of = directory_of
        self._on_site = on_site
        self._shareable = _is_shareable(job.executor)
        self._environment = _environment()
        self._numbers = itertools.count(1)
        self._shared: JobCopy | None = None
        self._kept: dict[_Owner, JobCopy] = {}  # the least recently used first
        self._entered: JobCopy | None = None
        self._memory_before: int | None = None
        files = (path for path in job.folder.rglob("*") if path.is_file())
        self._linked = {path: _backdate(path) for path in files if path.stat().st_size * len(job.sites) >= LINKED_FROM}

    def prepare(self, site: str) -> None:
        """Import the job's code ahead of the first task, if sites can share it. What that prints goes to `site`."""
        if self._shareable:
            self._shared_copy(site)

    def run(self, call: Call) -> Outcome:
        outcome = self._run(call)
        for path, changed in self._linked.items():
            if path.stat().st_mtime_ns != changed:
                name = path.relative_to(self._job.folder)
                raise Error(
                    f"the job changed its file {name}, which is too large for each site to have its own. "
                    "Copy it to ctx.workdir first."
                )
        return outcome

    def leave(self) -> None:
        """Leave the copy that is entered, if one is. The next call enters its own again."""
        if self._entered is not None:
            self._entered.leave()
            self._entered = None

    def keeps(self, site: str) -> bool:
        return bool(self._kept_by(site))

    def keeps_variables(self, site: str) -> bool:
        return any(kept.has_own_variables for kept in self._kept_by(site))

    def has_spare_memory(self) -> bool:
        """Whether the worker has grown by at most KEPT_BYTES since this was first asked."""
        if self._memory_before is None:  # the libraries are loaded by now
            self._memory_before = _memory()
            gc.freeze()  # so that collecting a closed copy need not go through the libraries' objects
        return _memory() - self._memory_before <= KEPT_BYTES

    def _kept_by(self, site: str) -> list[JobCopy]:
        owners = {_Owner(site, self._job.alone_index(index)) for index in range(len(self._job.workflows))}
        return [self._kept[owner] for owner in owners if owner in self._kept]

    def close(self) -> None:
        for owner in list(self._kept):
            self._close(owner)
        if self._shared is not None:
            self._enter(self._shared).close()

    def _run(self, call: Call) -> Outcome:
        site = call.site
        self._on_site(site)
        owner = _Owner(site, self._job.alone_index(call.workflow) if call.is_of_a_workflow else None)
        folder = self._directory_of(site) / ("code" if owner.alone is None else f"code-alone-{owner.alone + 1}")
        if owner in self._kept:
            self._kept[owner] = self._kept.pop(owner)
            return self._enter(self._kept[owner]).run(call)
        if not self._shareable or folder.exists():
            self._kept[owner] = self._new_copy(folder, site)
            return self._kept[owner].run(call)
        shared = self._shared_copy(site)
        try:
            return shared.run(call)
        finally:
            if shared.has_own_variables or shared.has_own_files():
                self._shared = None
                shared.move_to(folder)
                self._kept[owner] = shared

    def _shared_copy(self, site: str) -> JobCopy:
        if self._shared is None:
            self._shared = self._new_copy(self._job.folder.with_name(f"copy-{next(self._numbers)}"), site)
            self._shared.watch_files()
        return self._enter(self._shared)

    def _new_copy(self, folder: Path, site: str) -> JobCopy:
        self._make_room(site)
        if not folder.exists():
            shutil.copytree(self._job.folder, folder, copy_function=self._copy_file)
        job_copy = self._enter(JobCopy(replace(self._job, folder=folder), self._make_code, self._environment))
        try:
            job_copy.load(site)
        except BaseException:
            job_copy.close()
            raise
        return job_copy

    def _copy_file(self, source: str, target: str) -> None:
        if Path(source) in self._linked:
            with suppress(OSError):  # the file system may have no hard links, or this file as many as it can
                os.link(source, target)
                return
        shutil.copy2(source, target)

    def _enter(self, job_copy: JobCopy) -> JobCopy:
        if job_copy is not self._entered:
            self.leave()
            self._entered = job_copy
            job_copy.enter()
        return job_copy

    def _make_room(self, site: str) -> None:
        """Make room for one more copy. Only a copy that can be made again from its folder is given up for it."""
        if not self._kept or self.has_spare_memory():
            return
        spare = [name for name, kept in self._kept.items() if self._job.stateless or not kept.has_own_variables]
        if len(spare) >= FEWEST_KEPT:
            self._close(spare[0])
            self._on_site(site)
            gc.collect()
        elif len(spare) < len(self._kept) and psutil.virtual_memory().available < SPARE_BYTES:
            raise Error(NO_ROOM)

    def _close(self, owner: _Owner) -> None:
        self._on_site(owner.site)
        self._enter(self._kept.pop(owner)).close()
        self.leave()


def _is_shareable(executor: Executor | None) -> bool:
    """Whether sites can share this executor. Most may keep the `ctx` of their `load`, which is one site's."""
    return executor is None or type(executor) is _module_executor() or _shares_modules(executor)


def _shares_modules(executor: Executor | None) -> bool:
    return executor is not None and executor._shares_modules


@functools.cache
def _module_executor() -> object:
    """The class of the executor `module`. It is looked up by name, since the executors are plugins of the core."""
    return pkgutil.resolve_name("ccwf.executors:FunctionExecutor")


def _is_relative(entry: str) -> bool:
    """Whether an entry of sys.path leads from the working directory. Editable installs add some that do not."""
    return not entry.startswith("/") and Path(entry).is_dir()


def _backdate(path: str | Path) -> int:
    """Set a recent time of change back, so that a change within the same clock tick will show. Returns that time."""
    earlier = time.time() - 10
    if os.lstat(path).st_mtime > earlier + 5:
        os.utime(path, (earlier, earlier), follow_symlinks=False)
    return os.lstat(path).st_mtime_ns


def _environment() -> dict[bytes, bytes]:
    """A copy of the environment, as bytes. `os.environ.copy()` decodes it, which takes as long as a light task."""
    return dict(vars(os.environ)["_data"])


def _memory() -> int:
    return int(psutil.Process().memory_info().rss)
