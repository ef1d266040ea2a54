"""Choosing the command for a job's code, and trying it before any is run."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..errors import ConfigError, escaped
from ..version import __version__
from .commands import LAUNCHER_DESCRIPTOR, LauncherCommand, PythonCommand, named_variables, sandbox_command
from .settings import ExecutorSettings, JobFolders

PATIENCE = 120  # seconds for a trial; a launcher may have to unpack an image
_MAX_ANSWER = 2**20  # bytes
_QUOTED = 600  # characters, from the end of what a failed trial has printed
_ADVICE_ON_PYTHON = "Set `python` to an interpreter of version 3.11 or later that has ccwf installed."
_ADVICE_ON_LAUNCHER = (
    f"A launcher must run the words after it, and pass descriptor {LAUNCHER_DESCRIPTOR} on. "
    "In a container, `python` must name the container's interpreter."
)
_ADVICE_ON_SANDBOX = (
    "The daemon's user must be allowed to create user namespaces: see the sysctls user.max_user_namespaces and "
    "kernel.apparmor_restrict_unprivileged_userns, systemd's RestrictNamespaces, and a container's security options. "
    "If a file is missing, add its folder to `read_only`."
)


class _Facts(msgspec.Struct):
    """The answer of probe.py."""

    ccwf: str | None
    executable: str
    paths: list[str]
    """Where the interpreter and its packages are."""
    user_base: str | None
    """The prefix of `pip install --user`, if it has packages."""
    packages: dict[str, str]
    readable: list[str]
    writable: list[str]


class TriedCommand(NamedTuple):
    """A command that has been seen to start the right ccwf, with a job's folders within its reach."""

    command: PythonCommand
    exposed: tuple[str, ...]
    """The files of the kit and the state folder that it can read. In a sandbox there are none."""


def try_command(settings: ExecutorSettings, folders: JobFolders, environment: Mapping[str, str]) -> TriedCommand:
    """Raises a ConfigError that says what to fix. A sandbox gets only those of `environment` that are named."""
    python = settings.python or sys.executable
    command: PythonCommand
    if settings.sandbox:
        command = _sandbox(settings, folders, python, environment)
        place = "in the sandbox"
        advice = _ADVICE_ON_SANDBOX
    elif settings.launcher:
        command = LauncherCommand(python=python, environment=environment, launcher=settings.launcher, folders=folders)
        place = "through the launcher"
        advice = _ADVICE_ON_LAUNCHER
    else:
        command = PythonCommand(python=python, environment=environment)
        place = "here"
        advice = _ADVICE_ON_PYTHON
    private_files = [str(path) for path in _files_in(settings.private) if path != folders.data]
    facts = _ask(command, [str(folders.code), str(folders.work), *private_files], place, advice)
    if str(folders.code) not in facts.readable or str(folders.work) not in facts.writable:
        raise ConfigError(
            f"a job cannot read its code and write to its work folder {place}. "
            "A launcher must show {code} and {work} at those same paths, to a user who may use them."
        )
    exposed = tuple(path for path in private_files if path in facts.readable)
    if exposed and settings.sandbox:
        raise ConfigError(f"the sandbox would show {exposed[0]}. Take it out of `read_only`, or move it.")
    return TriedCommand(command, exposed)


def try_site(
    settings: ExecutorSettings, state: Path, data: Iterable[str], environment: Mapping[str, str]
) -> tuple[str, ...]:
    """Try the command for a job with each of a site's data paths. Returns the private files that it can read."""
    if settings.is_plain:
        return ()
    exposed: tuple[str, ...] = ()
    with _empty_job(state) as folders:
        for path in dict.fromkeys(map(JobFolders.data_path, data)) or [None]:
            exposed += try_command(settings, folders._replace(data=path), environment).exposed
    return tuple(dict.fromkeys(exposed))


def packages_for_jobs(settings: ExecutorSettings, state: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """The version of each package that a job's code finds at a site, by name."""
    with _empty_job(state) as folders:
        command = try_command(settings, folders, environment).command
        return _ask(command, [], "here", _ADVICE_ON_PYTHON, packages=True).packages


@contextmanager
def _empty_job(state: Path) -> Iterator[JobFolders]:
    try:
        with tempfile.TemporaryDirectory(prefix=".trial-", dir=state) as job:
            folders = JobFolders(Path(job, "code"), Path(job, "work"))
            folders.code.mkdir()
            folders.work.mkdir()
            yield folders
    except OSError as error:
        raise ConfigError(
            f"cannot try a job in {state}: {error.strerror}. Let the daemon's user write there."
        ) from None


def _sandbox(
    settings: ExecutorSettings, folders: JobFolders, python: str, environment: Mapping[str, str]
) -> PythonCommand:
    """The interpreter is first asked, outside the sandbox, which folders it is made of."""
    variables = named_variables(settings.environment, environment)
    for_the_question = variables | named_variables(["PATH", "HOME", "PYTHONUSERBASE"], environment)
    advice_on_path = "If it finds ccwf through PYTHONPATH, list that under `environment`." * (
        "PYTHONPATH" in environment
    )
    outside = PythonCommand(python=python, environment=for_the_question)
    facts = _ask(outside, [], "here", _ADVICE_ON_PYTHON, advice_on_path)
    needed = facts.paths
    if facts.user_base is not None:
        variables = variables | {"PYTHONUSERBASE": facts.user_base}
        needed = [*needed, f"{facts.user_base}/bin"]
    return sandbox_command(settings, folders, facts.executable, needed, variables)


def _ask(
    command: PythonCommand,
    paths: Sequence[str],
    place: str,
    advice: str,
    if_no_ccwf: str = "",
    *,
    packages: bool = False,
) -> _Facts:
    """Run probe.py with `command`, and check that it finds this very release of ccwf."""
    try:
        answer, printed = _run_probe(command, ["packages" if packages else "-", *paths])
        facts = msgspec.json.decode(answer, type=_Facts)
    except OSError as error:
        raise ConfigError(f"{command.python} cannot be started {place}: {error.strerror}. {advice}") from None
    except msgspec.DecodeError:
        raise ConfigError(f"{command.python} does not run {place}: {printed.rstrip('.')}. {advice}") from None
    if facts.ccwf != __version__:
        found = "no ccwf" if facts.ccwf is None else f"ccwf {escaped(facts.ccwf)}"
        raise ConfigError(
            f"{command.python} has {found} {place}, and the daemon has {__version__}. "
            f"Install that same release for it. {if_no_ccwf}".rstrip()
        )
    return facts


def _run_probe(command: PythonCommand, arguments: Sequence[str]) -> tuple[bytes, str]:
    """Return its answer, and the end of what it printed or else how it ended."""
    source = Path(__file__).with_name("probe.py").read_text()
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryFile() as output:
        process = command.start(["-c", source, *arguments], theirs, output)
        theirs.close()
        ours.settimeout(PATIENCE)
        try:
            with ours.makefile("rb") as stream:
                answer = stream.readline(_MAX_ANSWER)
            ending = f"it exited with code {process.wait(PATIENCE)}"
        except (TimeoutError, subprocess.TimeoutExpired):
            return b"", f"it had not ended after {PATIENCE} s"
        finally:
            process.kill()
            process.wait()
        output.seek(max(output.seek(0, os.SEEK_END) - _QUOTED, 0))
        return answer, escaped(" ".join(output.read().decode(errors="replace").split())) or ending


def _files_in(folders: Iterable[str]) -> list[Path]:
    files: list[Path] = []
    for folder in dict.fromkeys(folders):
        with suppress(OSError):
            files += sorted(path for path in Path(folder).iterdir() if path.is_file())
    return files
