"""How a child process of ours is started."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path


def python_command(module: str) -> list[str]:
    """-P keeps the working directory, which is a job's folder, from hiding the modules that the engine imports."""
    return [sys.executable, "-P", "-u", "-m", module]


def with_environment(changes: Mapping[str, str]) -> dict[str, str]:
    """This process's, with import paths that still hold in another working directory."""
    paths = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return {**os.environ, **({"PYTHONPATH": os.pathsep.join(paths)} if paths else {}), **changes}
