"""The command line and the environment with which ccwf starts its child processes."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import structs

from ..sandbox.settings import ExecutorSettings
from .malloc import malloc_environment

REFUSE_BREAKPOINTS = "ccwf.errors.refuse_breakpoint"


def python_command(module: str) -> list[str]:
    """-P keeps the working directory, which is a job's folder, from hiding the modules that the engine imports."""
    return [sys.executable, "-P", "-u", "-m", module]


def with_environment(changes: Mapping[str, str]) -> dict[str, str]:
    """This process's environment with `changes`. Its import paths are made absolute, for another working directory."""
    paths = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    imports = {"PYTHONPATH": os.pathsep.join(paths)} if paths else {}
    return {**os.environ, **imports, **malloc_environment(), **breakpoint_environment(), **changes}


def breakpoint_environment() -> dict[str, str]:
    """Make `breakpoint()` an error that names `--debug`, unless the user has turned it off or chosen a debugger."""
    return {"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT") or REFUSE_BREAKPOINTS}


def with_own_variables(settings: ExecutorSettings, changes: Iterable[str]) -> ExecutorSettings:
    """Let into the sandbox the variables that `with_environment` has set, given the names of its `changes`."""
    own = (*malloc_environment(), *breakpoint_environment(), *changes)
    return structs.replace(settings, environment=(*own, *settings.environment))
