"""The seam between workflows and a job's training code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ..config.arguments import Configurable
from ..errors import Error
from .filters import TaskFilters
from .source_scan import defined_names

if TYPE_CHECKING:
    from ..tensors.packed import Weights
    from .context import Context, Result


class Executor(Configurable):
    """The runner of a job's code at a site. It gets one task at a time, in the main thread of the executor's process.

    The entry point group `ccwf.executors` maps a key of `executor:` in job.yaml to a subclass, whose annotated
    attributes are the keys of that mapping. It may offer:

    - `train` and `evaluate`;
    - `score`, if `evaluate` does or if its updates have `scores_input`;
    - `model`, the initial model, for a job that has no `model:`;
    - `submit_model`, the site's own model, in place of the one that it last trained.

    The tasks `model` and `submit_model` are given no weights.
    """

    poolable: ClassVar[bool] = True
    """Whether one process can run the tasks of many sites, as on the backends `pool` and `ray`."""
    _shares_modules: ClassVar[bool] = False
    """Whether the sites of a worker on `pool` and `ray` share the job's modules, even if their tasks change them."""
    _runs_scripts: ClassVar[bool] = False
    """Whether the job's code is a script, which keeps variables between tasks and has code after its last task.

    Only then is `_finish` called.
    """

    def check(self, folder: Path, params: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
        """Yield (argument, fault) for what can be found wrong without running the job's code."""
        return ()

    def offers(self, folder: Path) -> set[str] | None:
        """The tasks that the job's code offers, or None if only running it would tell."""
        return None

    def load(self, ctx: Context) -> set[str]:
        """Load the job's code, and return the tasks that it offers. The job folder is the working directory."""
        raise NotImplementedError

    def execute(self, task: str, weights: Weights, ctx: Context) -> Result:
        """Run one task. `weights` are a copy, which the task may keep or change."""
        raise NotImplementedError

    def release(self) -> None:
        """Called once the result of the last `execute` has been copied, so that its arrays may change again."""

    def close(self) -> None:
        """Called when the job is over and no task is running."""

    @staticmethod
    def defined_names(folder: Path, module: str) -> set[str] | None:
        """A module's top-level names, read from its source; None if only importing it would tell."""
        return defined_names(folder, module)

    def _starts(self, folder: Path) -> tuple[Path, list[str]] | None:
        """For an executor of scripts: the directory that they run in, and the words of the commands that start them."""
        return None

    def _filters_of(self, site: str) -> TaskFilters:
        """The filters that the site's gate applies. This is called in the job process, without `load`."""
        return TaskFilters()

    def _functions(self, folder: Path) -> set[str] | None:
        """The names that `_call` may know, or None if only running the job's code would tell."""
        return set()

    def _call(self, name: str, value: Any, ctx: Context) -> object:
        """Run the function that a workflow's `call` names, after `load`. The result may be wrapped in `Counted`."""
        raise Error(
            f"the workflow calls the function {name!r}, but the job's executor runs no functions. "
            "`call` takes 'executor: {module: ...}'"
        )

    def _settle(self, task: str, ctx: Context, left_out: Sequence[str] | None) -> None:
        """Called after the result of `execute` has been copied, and before `ctx.state` is.

        `left_out` names the tensors that the task's update lacks, and is None if the task gave no update.
        """

    def _finish(self, ctx: Context) -> None:
        """Called after the site's last task. The job waits for this call, and records what it logs and warns of."""

    def _export(self, site: str, which: str, weights: Weights | None, directory: Path) -> None:
        """Write the `last` or `best` model to `directory` in further formats. Without `weights`, remove those files.

        It is called without `load` too, for a job that did not complete.
        """
