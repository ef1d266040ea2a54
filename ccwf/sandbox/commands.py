"""The three ways to start Python for a job's code: by itself, through a launcher, and under bubblewrap."""

import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import IO

from ..errors import ConfigError
from .mounts import mount_arguments
from .settings import ExecutorSettings, JobFolders
from .system_calls import system_call_filter

HOME = "/tmp"  # in the sandbox, where it is private and starts empty
HOST_NAME = "sandbox"
LAUNCHER_DESCRIPTOR = 3  # the first after the standard ones, which is what `podman --preserve-fds=1` passes
PLACEHOLDERS = JobFolders._fields
_PLACEHOLDER = re.compile(rf"\{{({'|'.join(PLACEHOLDERS)})\}}")
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
_ISOLATION = (
    "--unshare-all",  # its own network with only a loopback, its own processes, users and shared memory
    *("--cap-drop", "ALL"),  # which a daemon that runs as root would otherwise hand on
    "--new-session",  # no terminal to type into, and no process group in common with the engine
    "--die-with-parent",  # and the kernel ends all other processes of the sandbox with its first
    *("--hostname", HOST_NAME),
)


@dataclass(frozen=True, kw_only=True)
class PythonCommand:
    """A way to start an interpreter that is handed one socket. This one starts it directly."""

    python: str
    environment: Mapping[str, str]

    def start(
        self, arguments: Sequence[str], end: socket.socket, output: IO[bytes] | None = None
    ) -> subprocess.Popen[bytes]:
        """Run Python with `arguments` and then the descriptor of `end`. Without `output`, it prints where we do."""
        return self._run([*self._python_with(arguments), str(end.fileno())], output, inherited=[end.fileno()])

    def exit_code(self, code: int) -> int:
        """Python's own exit code, or minus the signal that killed it, given the code of what `start` returned."""
        return code

    def _python_with(self, arguments: Sequence[str]) -> list[str]:
        return [self.python, "-P", "-u", *arguments]

    def _run(
        self, words: Sequence[str], output: IO[bytes] | None, inherited: Sequence[int], stdin: int = subprocess.DEVNULL
    ) -> subprocess.Popen[bytes]:
        """It starts in /, so that no relative path leads into a job's folder, and no launcher shows that by itself."""
        return subprocess.Popen(
            words, cwd="/", env=self.environment, stdin=stdin, stdout=output, stderr=output, pass_fds=inherited
        )


def plain_python() -> PythonCommand:
    """This process's own Python, with its environment."""
    return PythonCommand(python=sys.executable, environment=os.environ)


class _WrappedCommand(PythonCommand):
    """A command in which another program starts Python, and reports a signal as a shell does: as 128 and its number."""

    def exit_code(self, code: int) -> int:
        return 128 - code if 128 < code <= 128 + 64 else code


@dataclass(frozen=True, kw_only=True)
class LauncherCommand(_WrappedCommand):
    """Python behind the words of a site's `launcher`, such as those that enter a container."""

    launcher: Sequence[str]
    folders: JobFolders

    def start(
        self, arguments: Sequence[str], end: socket.socket, output: IO[bytes] | None = None
    ) -> subprocess.Popen[bytes]:
        # For a job without data, `{data}` is the code, so that an option which shows it stays valid.
        paths = self.folders._replace(data=self.folders.data or self.folders.code)._asdict()
        launcher = [_PLACEHOLDER.sub(lambda found: str(paths[found[1]]), word) for word in self.launcher]
        # `subprocess` cannot choose a descriptor's number, so a shell moves the socket there from its standard input.
        shell = ["/bin/sh", "-c", f'exec "$@" {LAUNCHER_DESCRIPTOR}<&0 </dev/null', "launcher"]
        words = [*shell, *launcher, *self._python_with(arguments), str(LAUNCHER_DESCRIPTOR)]
        return self._run(words, output, inherited=[], stdin=end.fileno())


@dataclass(frozen=True, kw_only=True)
class SandboxCommand(_WrappedCommand):
    """Python under bubblewrap. That gets the sandbox's environment too, since its own can be read from inside."""

    bubblewrap: str
    mounts: Sequence[str]
    seccomp: bytes = field(repr=False)

    def start(
        self, arguments: Sequence[str], end: socket.socket, output: IO[bytes] | None = None
    ) -> subprocess.Popen[bytes]:
        """The sandbox ends when the thread that calls this does."""
        with ExitStack() as stack:
            inherited = [end.fileno()]

            def descriptor_for(contents: bytes) -> str:
                file = stack.enter_context(FileIO(os.memfd_create("ccwf-sandbox"), "r+"))
                file.write(contents)
                file.seek(0)
                inherited.append(file.fileno())
                return str(file.fileno())

            words = [self.bubblewrap, *_ISOLATION, "--seccomp", descriptor_for(self.seccomp), *self.mounts]
            for path, text in _name_files().items():
                words += ["--ro-bind-data", descriptor_for(text.encode()), path]
            words += ["--remount-ro", "/", "--", *self._python_with(arguments), str(end.fileno())]
            return self._run(words, output, inherited)


def sandbox_command(
    settings: ExecutorSettings, folders: JobFolders, python: str, needed: Iterable[str], variables: Mapping[str, str]
) -> SandboxCommand:
    """`needed` are the paths that `python` is made of, and `variables` what the sandbox gets besides the basic ones."""
    if sys.platform != "linux":
        raise ConfigError("the sandbox needs Linux. Run the site there, or remove `sandbox: true`.")
    if (bubblewrap := shutil.which("bwrap")) is None:
        raise ConfigError("the sandbox needs the program bwrap, which is not on PATH. Install the package bubblewrap.")
    for path in settings.read_only:
        if not os.path.exists(path):  # noqa: PTH110 (Path's can raise)
            raise ConfigError(f"read_only names {path}, which does not exist. Create it, or remove it from the list.")
    return SandboxCommand(
        python=python,
        environment={
            "PATH": f"{Path(python).parent}:{_SYSTEM_PATH}",
            "HOME": HOME,
            "LANG": "C.UTF-8",
            **variables,
        },
        bubblewrap=str(Path(bubblewrap).absolute()),
        mounts=mount_arguments(settings, folders, needed),
        seccomp=system_call_filter(),
    )


def named_variables(entries: Iterable[str], environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that a site's `environment:` lists. One that is given only by name is taken from `environment`."""
    variables = {}
    for entry in entries:
        name, has_value, value = entry.partition("=")
        if has_value or name in environment:
            variables[name] = value if has_value else environment[name]
    return variables


def _name_files() -> dict[str, str]:
    """Stand-ins for the machine's lists of users and hosts. PyTorch looks up both its user's name and its host's."""
    return {
        "/etc/passwd": f"ccwf:x:{os.getuid()}:{os.getgid()}::{HOME}:/bin/sh\n",
        "/etc/group": f"ccwf:x:{os.getgid()}:\n",
        "/etc/hosts": f"127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    }
