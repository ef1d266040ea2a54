"""The command line and the environment with which ccwf starts its child processes."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import structs

from ..sandbox.settings import ExecutorSettings
from .malloc import malloc_environment


def python_command(module: str) -> list[str]:
    """-P keeps the working directory, which is a job's folder, from hiding the modules that the engine imports."""
    return [sys.executable, "-P", "-u", "-m", module]


def with_environment(changes: Mapping[str, str]) -> dict[str, str]:
    """This process's environment with `changes`. Its import paths are made absolute, for another working directory."""
    paths = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    imports = {"PYTHONPATH": os.pathsep.join(paths)} if paths else {}
    return {**os.environ, **imports, **malloc_environment(), **changes}


def with_own_variables(settings: ExecutorSettings, changes: Iterable[str]) -> ExecutorSettings:
    """Let into the sandbox the variables that `with_environment` has set, given the names of its `changes`."""
    return structs.replace(settings, environment=(*malloc_environment(), *changes, *settings.environment))
