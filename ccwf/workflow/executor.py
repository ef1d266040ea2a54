"""The seam between workflows and a job's training code."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .arguments import Configurable
from .context import Context, Result
from .sources import defined_names

if TYPE_CHECKING:
    from ..tensors.packed import Weights


class Executor(Configurable):
    """Runs the tasks `train` and `evaluate` at a site, one at a time, in the main thread of its job process.

    The entry point group `ccwf.executors` maps a key of `executor:` in job.yaml to a subclass, whose annotated
    attributes are the keys of that mapping.
    """

    def check(self, folder: Path) -> Iterable[tuple[str, str]]:
        """Yield (argument, fault) for what can be found wrong without running the job's code."""
        return ()

    def tasks(self, folder: Path) -> set[str] | None:
        """The tasks that the job's code offers, or None if only running it would tell."""
        return None

    def load(self) -> set[str]:
        """Load the job's code, which is importable by now, and return the tasks that it offers."""
        raise NotImplementedError

    def execute(self, task: str, weights: Weights, ctx: Context) -> Result:
        raise NotImplementedError

    @staticmethod
    def defined_names(folder: Path, module: str) -> set[str] | None:
        """A module's top-level names, read from its source; None if only importing it would tell."""
        return defined_names(folder, module)
