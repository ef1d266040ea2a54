"""The one interface through which ccwf reaches the formats of other frameworks.

Each package in `ccwf.integrations` has a module `integration`, whose `INTEGRATION` is an instance of the class below.
Every command that reads a job imports all of these modules, so they import the rest of their package late.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, NamedTuple

from ..config.text_file import MAX_TEXT_BYTES

if TYPE_CHECKING:
    from ..config.tree import Findings
    from ..protocol.plan import Workflow
    from .spec import JobSpec

_PACKAGE = "ccwf.integrations"


class ProvidedPackage(NamedTuple):
    """A package that ccwf provides to scripts, described so that `ccwf check` can tell which names it lacks."""

    name: str
    client: str
    """The name by which `ccwf.client` is imported from this package."""
    modules: Callable[[], Mapping[str, object]]
    """Returns every module of the package, and those above it, by dotted name. It is slow, as it imports NumPy."""
    usual_names: Mapping[str, Sequence[str]]
    """Much-used names outside `client`, by module. They are taken on trust, which spares the call of `modules`."""


class Integration:
    """The support for one other framework: its job folders, its result files, and the imports of its scripts.

    A subclass overrides the parts that its framework has. The defaults add nothing.
    """

    name = ""
    """The `layout` of each job that it loads is this name, or begins with it and a slash."""
    job_files: tuple[str, ...] = ()
    """The files that stand in the place of job.yaml. The first that a folder has counts."""
    job_file_title = ""
    """What a message calls those files."""
    provided_package: ProvidedPackage | None = None
    """The framework's package, if `prepare_scripts` makes it lead to ccwf."""
    archive_suffix: str | None = None
    """The ending of a file that may be given in place of a job's folder."""
    can_bring_classes = True
    """False if no file and no override of its jobs can put a workflow, a strategy or a plugin into the job process."""
    first_site_is_special = False
    """Whether a job's first site may be shown more than the others, so that an approval must name it."""
    why_no_starting_model = ""
    """Why its jobs cannot start from another job's model. Empty if they can."""
    why_no_resume = ""
    """Likewise, why they cannot be resumed."""
    why_no_stop = ""
    """Likewise, why their training cannot be ended at its next commit."""
    printed_file = ""
    """The file of a job's output that has what its program has printed, if any does. The summary shows its end."""

    def is_job_file(self, contents: bytes) -> bool:
        """Whether a file with one of the names `job_files` is one. Sites ask this before approval, so it is cheap."""
        return True

    def is_job(self, folder: Path) -> bool:
        """Whether a folder that has one of `job_files` is worth suggesting as a job."""
        return True

    def advice(self, folder: Path) -> str:
        """What to do about a folder that holds parts of such a job and no job file. Empty for any other folder."""
        return ""

    def unpack(self, archive: Path) -> Path:
        """The job's folder, for as long as this process lives, of a file with `archive_suffix`."""
        raise NotImplementedError

    def load(
        self, job_file: Path, overrides: Mapping[str, str], sites: int | Sequence[str] | None, findings: Findings
    ) -> JobSpec:
        """Read the job into the spec that a job.yaml would give. Raises one ConfigError that lists every fault."""
        raise NotImplementedError

    def configuration_files(self, folder: Path) -> Iterable[Path]:
        """The files that `load` may read besides the job file. A bundle must not leave them out."""
        return ()

    def exclusions(self, folder: Path) -> Callable[[str], str | None]:
        """The job's own rule for what stays out of its bundle: it gives the reason for a path, or None.

        Paths are relative, and a directory's ends in a slash.
        """
        return lambda name: None

    def cautions(self, overrides: Mapping[str, str], sites: Sequence[str] | None) -> list[str]:
        """Sentences on who sees what in such a job, for its author and for owners. `sites` is None while unknown."""
        return []

    def check_can_simulate(self) -> None:
        """Raise a ConfigError if this Python lacks what every such job needs, before a simulation starts anything."""

    def could_configure(self, path: Path) -> bool:
        """Whether `load` might read this file, or one in this directory, if it were added to a job's folder."""
        return False

    def base_directories(self, folder: Path) -> Iterable[Path]:
        """The directories within a job's folder from which its relative paths may start."""
        return ()

    def as_in_first_release(self, workflow: Workflow) -> Workflow:
        """The workflow as release 0.1.0 read it, for a job that that release began."""
        return workflow

    def result_files(self, document: Mapping[str, Any]) -> Mapping[str, dict[str, Any]]:
        """The JSON files to write beside result.json, by relative path. `document` is what result.json holds."""
        return {}

    def prepare_scripts(self, shim_directory: Path) -> None:
        """Make `provided_package` importable, before any script of any job runs in this process.

        A module that is written to `shim_directory` comes first on the import path of the scripts' own processes.
        """


@functools.cache
def integrations() -> tuple[Integration, ...]:
    """All integrations, in the order of their packages' names."""
    names = sorted(found.name for found in iter_modules(import_module(_PACKAGE).__path__) if found.ispkg)
    return tuple(import_module(f"{_PACKAGE}.{name}.integration").INTEGRATION for name in names)


def foreign_job_files() -> dict[str, Integration]:
    """The names that a job's file may have besides job.yaml, in order of precedence, and who reads each."""
    return {name: integration for integration in integrations() for name in integration.job_files}


def foreign_job_file(read: Callable[[str], bytes | memoryview | None]) -> tuple[str, Integration] | None:
    """The name of the job file among a job's files, and who reads it. `read` gives a file's contents, or None."""
    for name, integration in foreign_job_files().items():
        if (contents := read(name)) is not None and integration.is_job_file(bytes(contents[:MAX_TEXT_BYTES])):
            return name, integration
    return None


def foreign_job_file_in(folder: Path) -> tuple[str, Integration] | None:
    """As `foreign_job_file`, for the files of a folder. Raises an OSError if one cannot be read."""
    # Asking the file system would find Meta.json on macOS, and the job would then fail at a Linux site.
    names = {path.name for path in folder.iterdir()}

    def read(name: str) -> bytes | None:
        if name not in names:
            return None
        if not (folder / name).is_file():  # opening a pipe would block
            return b""
        with (folder / name).open("rb") as file:
            return file.read(MAX_TEXT_BYTES)

    return foreign_job_file(read)


def integration_of(layout: str) -> Integration:
    """The integration that loads the jobs of this layout. For any other layout, one that adds nothing."""
    name = layout.partition("/")[0]
    return next((integration for integration in integrations() if integration.name == name), Integration())
