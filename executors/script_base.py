"""What the script and command executors share: their arguments, and the surroundings that a script runs in.

These executors are the other end of `ccwf.client`. So, unlike the other built-ins, they use private modules: those of
that package, and the hosts of scripts. They import them late, since `ccwf check` must not load NumPy.
"""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from msgspec import Meta, structs

import ccwf
from ccwf.workflow.source_scan import imports_in

from . import placeholders

if TYPE_CHECKING:
    from ccwf.client.messages import Setting
    from ccwf.execution.scripts.continuity import Continuity
    from ccwf.execution.scripts.host import ScriptHost

TASK_NAMES = {"train": "train", "evaluate": "validate", "submit_model": "submit_model"}


class ScriptBase(ccwf.Executor):
    """The base of the executors whose training code uses `ccwf.client`.

    It sets the working directory, the environment and the import path. A subclass checks its own kind of code, and
    makes the host that runs it.
    """

    tasks: list[Literal["train", "evaluate", "submit_model"]] = ["train"]  # noqa: RUF012
    tensors: Literal["auto", "numpy", "torch"] = "auto"
    task_names: dict[str, str] = {}  # noqa: RUF012
    directory: str = ""
    env: dict[str, str] = {}  # noqa: RUF012
    shutdown_timeout: Annotated[float, Meta(ge=0, le=10**6)] = 120
    """Seconds that a script may run on after its last task."""

    poolable: ClassVar[bool] = False
    _runs_scripts: ClassVar[bool] = True
    _line_argument: ClassVar[str]
    """The argument that may hold placeholders."""
    _params_are_for_script = True
    """False where the job's params have another use, so that one that does not reach the script is no mistake."""
    _withholds_left_out_tensors = False
    _counts_repeated_examples = False
    _layer_separator = ""
    _train_meta: Mapping[str, Any] = {}
    _integration_details: Mapping[str, Any] = {}
    """See `Setting` for these five. An integration sets them and the above on its executors."""

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self._script: Continuity | None = None
        self._checked_params: set[str] = set()

    @property
    def _launch_once(self) -> bool:
        return True

    def _check_code(self, home: Path) -> Iterable[tuple[str, str]]:
        raise NotImplementedError

    def _make_host(self, home: Path, setting: Setting, ctx: ccwf.Context) -> ScriptHost:
        raise NotImplementedError

    def check(self, folder: Path, params: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
        if not self.tasks:
            yield "tasks", f"tasks must list at least one of {', '.join(TASK_NAMES)}."
        for task in sorted(self.task_names.keys() - TASK_NAMES.keys()):
            yield "task_names", f"task_names has the key {task!r}, which is none of {', '.join(TASK_NAMES)}."
        for name, value in self.env.items():
            if not name or "=" in name or "\0" in name + value:
                yield "env", f"env cannot set {name!r} to {value!r}."
        for fault in placeholders.faults(getattr(self, self._line_argument), params):
            yield self._line_argument, fault
        if not (is_inside(self.directory) and (folder / self.directory).is_dir()):
            yield "directory", f"the job folder has no directory {self.directory!r}."
            return
        try:
            yield from self._check_code(folder / self.directory)
        except ccwf.Error as error:
            yield self._line_argument, str(error)

    def offers(self, folder: Path) -> set[str]:
        tasks: set[str] = set(self.tasks)
        return tasks | {"score"} if tasks & {"train", "evaluate"} else tasks

    def load(self, ctx: ccwf.Context) -> set[str]:
        from ccwf.client.messages import Setting
        from ccwf.job.integration import integrations

        folder = Path.cwd()
        home = folder / self.directory
        shim = ctx.workdir.absolute() / ".imports"
        for integration in integrations():
            integration.prepare_scripts(shim)
        roots = [str(root) for root in (shim, home / "custom", home) if root.is_dir()]
        os.environ.update(self.env)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))
        sys.path[:0] = roots
        os.chdir(home)
        if ctx.site != "server":  # the server may build the initial model, but runs no script
            setting = Setting(
                site=ctx.site,
                sites=ctx.sites,
                job_id=ctx.job_id,
                job_seed=ctx.job_seed,
                folder=str(folder),
                torch=self._gives_torch(folder),
                shutdown_timeout=self.shutdown_timeout,
                data=None if ctx.data is None else os.fsencode(ctx.data),
                workdir=os.fsencode(ctx.workdir.absolute()),
                tables=ctx._tables,
                shares_logs=ctx._shares_logs,
                tasks=tuple(self.tasks),
                launch_once=self._launch_once,
                withholds_left_out_tensors=self._withholds_left_out_tensors,
                counts_repeated_examples=self._counts_repeated_examples,
                layer_separator=self._layer_separator,
                train_meta=dict(self._train_meta),
                integration_details=dict(self._integration_details),
            )
            self._warn_of_unused_params(folder, ctx)
            self._script = self._make_script(setting, ctx)
        return self.offers(folder)

    def _make_script(self, setting: Setting, ctx: ccwf.Context) -> Continuity:
        """The script, with the command line that the params of `ctx` give it."""
        from ccwf.execution.scripts.continuity import Continuity
        from ccwf.execution.scripts.left_out_tensors import LeftOutTensors

        setting = structs.replace(setting, workdir=os.fsencode(ctx.workdir.absolute()))
        host = self._make_host(Path(setting.folder) / self.directory, setting, ctx)
        left_out = LeftOutTensors(host, submits_models="submit_model" in self.tasks)
        key = f"script for {' '.join(self.tasks)}"  # an integration may run a script for each task
        return Continuity(host, key, left_out, self._placed_params(ctx), ctx._stage)

    def _placed_params(self, ctx: ccwf.Context) -> str:
        return placeholders.placed_params(getattr(self, self._line_argument), ctx.params)

    def execute(self, task: str, weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
        from ccwf.client.messages import ScriptTask

        assert self._script is not None
        setting = self._script.host.setting
        self._warn_of_unused_params(Path(setting.folder), ctx)
        # A workflow's own params may change the command line. Only the run that trained can submit its model, though.
        is_for_the_last_run = task == "submit_model" and setting.launch_once
        has_other_params = self._placed_params(ctx) != self._script.placed_params
        if ctx._stage != self._script.stage or (has_other_params and not is_for_the_last_run):
            earlier = self._script
            self._script = None
            earlier.make_way()
            self._script = self._make_script(setting, ctx)
        name = (TASK_NAMES | self.task_names)[task]
        script_task = ScriptTask(task, name, ctx.round, ctx.total_rounds, workflow=ctx.workflow, params=ctx.params)
        return self._script.execute(script_task, weights, ctx)

    def release(self) -> None:
        if self._script is not None:
            self._script.host.release()

    def close(self) -> None:
        script = self._script
        self._script = None
        if script is not None:
            script.host.close()

    def _gives_torch(self, folder: Path) -> bool:
        """Whether the script gets PyTorch tensors. With `auto` it does if any Python file of the job imports torch.

        All files count, since a command may reach its code in ways that cannot be followed from here.
        """
        if self.tensors != "auto":
            return self.tensors == "torch"
        return imports_in((path.read_bytes() for path in folder.rglob("*.py") if path.is_file()), "torch")

    def _warn_of_unused_params(self, folder: Path, ctx: ccwf.Context) -> None:
        unchecked = {name: value for name, value in ctx.params.items() if name not in self._checked_params}
        if not self._params_are_for_script or not unchecked:
            return
        self._checked_params.update(unchecked)
        for name in placeholders.unused(getattr(self, self._line_argument), unchecked, folder):
            ctx._warn(f"the param {name!r} does not reach the script. Pass it as {{{name}}} in {self._line_argument}.")

    def _settle(self, task: str, ctx: ccwf.Context, left_out: Sequence[str] | None) -> None:
        assert self._script is not None
        self._script.settle(task, ctx, left_out)

    def _finish(self, ctx: ccwf.Context) -> None:
        script = self._script
        self._script = None
        if script is not None:
            script.finish(ctx)


def is_inside(path: str) -> bool:
    """Whether a path, by its spelling, stays within the folder from which it starts."""
    return not Path(path).is_absolute() and ".." not in Path(path).parts


def script_faults(path: Path, shown: str) -> Iterator[str]:
    """Yield a fault if the script is missing or does not parse. `shown` is its name in the message."""
    try:
        ast.parse(path.read_bytes(), shown)
    except SyntaxError as error:
        yield f"{shown}:{error.lineno or 1}: {error.msg}."
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        nearby = sorted(other.name for other in path.parent.glob("*.py"))[:10]
        yield f"the job folder has no script {shown!r}." + (f" It has {', '.join(nearby)}." if nearby else "")
    except (OSError, ValueError, RecursionError, MemoryError) as error:
        yield f"cannot read {shown}: {error}."
