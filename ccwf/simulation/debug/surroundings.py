"""What a job's code shares with the program that debugs it, and how that program gets it back."""

import gc
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...job.plugins import unload_modules
from ..pool import random_generators as generators


@contextmanager
def keeping_surroundings(folder: Path) -> Iterator[None]:
    """Hide the modules that are named as those in `folder`. After the block, drop any new ones and put these back.

    The working directory, the import path and the environment are put back too.
    """
    directory = Path.cwd()
    path = list(sys.path)
    environment = dict(os.environ)
    hidden = unload_modules(folder)
    sys.path[:] = [entry for entry in path if entry != str(folder)]
    try:
        yield
    finally:
        unload_modules(folder)
        sys.modules.update(hidden)
        sys.path[:] = path
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        os.chdir(directory)


@contextmanager
def as_engine_process(folder: Path, environment: Mapping[str, str]) -> Iterator[None]:
    """Make this process like one that was started in `folder` with `environment`, until the block ends."""
    with ExitStack() as stack:
        stack.enter_context(keeping_surroundings(folder))
        names = ["random", "numpy", *["torch"] * ("torch" in sys.modules)]
        stack.callback(generators.restore, generators.states(names))
        if not gc.get_freeze_count():
            stack.callback(gc.unfreeze)  # `JobCopies` may freeze
        # An entry such as "" would lead into whichever copy of the job is the working directory.
        sys.path[:] = [
            str(folder),
            *(str(Path(entry).absolute()) if entry in ("", ".") else entry for entry in sys.path),
        ]
        os.chdir(folder)
        os.environ.update(environment)
        if threads := environment.get("OMP_NUM_THREADS"):
            _limit_threads(stack, int(threads))
        yield


def _limit_threads(stack: ExitStack, threads: int) -> None:
    """Libraries that are loaded already have read the environment, and the last bits of a sum depend on threads."""
    from threadpoolctl import threadpool_limits  # late, since importing it changes the environment

    if torch := sys.modules.get("torch"):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
    stack.enter_context(threadpool_limits(threads))
