"""The executor of a job in NVFlare's layout. It picks its site's app, and hands each task to that app's trainer."""

import functools
import os
import random
import re
import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, cast

from ...errors import Error, listing
from ...workflow.context import Context, Result
from ...workflow.executor import Executor
from ...workflow.filters import Filter, TaskFilters
from .keras_persistor import LAYER_SEPARATOR
from .persistors import NUMPY_KEY, Persistor

EVERYONE = "@ALL"
_NOT_A_PLACEHOLDER = re.compile(r"(?<!\$)\{(?!(?:site|data|workdir|job_id)\})[A-Za-z_][\w.-]*\}")


@dataclass(frozen=True)
class Trainer:
    """The description of one of an app's executors, from which `make` builds the same in ccwf's terms."""

    kind: str
    """`script`, `command`, `learner`, `toy` or `toy validator`."""
    words: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    tasks: dict[str, str] = field(default_factory=dict)
    """NVFlare's name for each of our tasks that it takes."""
    sends_differences: bool = False
    """Whether NVFlare would turn its updates into differences, by `params_transfer_type`."""
    by_layer: bool = False
    """Whether its params are a list of arrays for each of a Keras model's layers."""
    learner: dict[str, Any] = field(default_factory=dict)
    """For a learner, whose file is the one word: the components, as `run_learner` takes them."""
    details: dict[str, Any] = field(default_factory=dict)
    """What `get_config` and the decorators know of the job."""
    train_meta: dict[str, Any] = field(default_factory=dict)
    """What comes in `meta` with each task to train."""

    def make(self, app: str, fill: Callable[[str], str] = str) -> Executor:
        if self.kind == "toy":
            return _ToyTrainer(**self.options)
        if self.kind == "toy validator":
            return _ToyValidator(**self.options)
        words = [_NOT_A_PLACEHOLDER.sub(r"{\g<0>}", fill(word)) for word in self.words]
        arguments: dict[str, Any] = {"command": shlex.join(words)}
        if self.kind != "command":
            arguments = {"script": str(Path("custom", words[0])), "args": shlex.join(words[1:])}
        cls = resolve_name(f"ccwf.executors:{'Command' if self.kind == 'command' else 'Script'}Executor")
        executor = cls(directory=app, tasks=list(self.tasks), task_names=self.tasks, **arguments, **self.options)
        executor._params_are_for_script = False  # they are the variables of the app's config files
        executor._withholds_left_out_tensors = True  # NVFlare drops them from the model that it sends on
        executor._counts_repeated_examples = True
        executor._integration_details = self.details
        executor._train_meta = self.train_meta
        executor._layer_separator = LAYER_SEPARATOR if self.by_layer else ""
        if self.kind == "learner":
            executor._main = functools.partial(self._run_learner, fill)
        return cast(Executor, executor)

    def _run_learner(self, fill: Callable[[str], str], home: Path, ctx: Context) -> None:
        from .learners.loop import run_learner

        def fill_with_data(text: str) -> str:
            if "{data}" in text and ctx.data is None:
                raise Error("the learner's arguments have {data}, and this site has no data path")
            return fill(text).replace("{data}", str(ctx.data))

        run_learner(**self.learner, app=home, workdir=ctx.workdir.absolute(), fill=fill_with_data)


@dataclass
class Program:
    """All that the sites of one app run."""

    app: str
    trainers: list[Trainer] = field(default_factory=list)
    persistor: Persistor | None = None
    not_averaged: list[str] = field(default_factory=list)
    """Patterns of tensors that are left out of updates."""
    not_shared: list[str] = field(default_factory=list)
    """Patterns of tensors that a trainer is not given either."""
    filters: TaskFilters = field(default_factory=TaskFilters)


class AppExecutor(Executor):
    """The executor of a whole job in NVFlare's layout. `programs` has what each site runs, by site or as `EVERYONE`.

    An app may give its tasks to several executors, and sites may have different apps. A ccwf job has one executor, so
    this one passes each task on.
    """

    poolable: ClassVar[bool] = False
    _runs_scripts: ClassVar[bool] = True

    def __init__(self, folder: Path, programs: dict[str, Program]) -> None:
        self.folder = folder
        self.programs = programs
        self._program = Program("")
        self._executors: dict[str, Executor] = {}
        self._variables: dict[str, str] = {}
        self._kept_back: list[str] = []  # the tensors that the gate's filters will take out of the latest update

    def load(self, ctx: Context) -> set[str]:
        self._program = program = self._program_of(ctx.site)
        self._variables = {
            "SITE_NAME": ctx.site,
            "JOB_ID": ctx.job_id,
            "WORKSPACE": str(ctx.workdir),
            "JOB_CUSTOM_DIR": str(self.folder / program.app / "custom"),
            "JOB_CONFIG_DIR": str(self.folder / program.app / "config"),
            "SECURE_MODE": "True",
        }
        for trainer in program.trainers:
            executor = trainer.make(program.app, self._fill)
            os.chdir(self.folder)  # the previous executor has changed to the app's directory
            executor.load(ctx)
            self._executors |= dict.fromkeys(trainer.tasks, executor)
        return {*self._executors, "score", *(["model"] if program.persistor else [])}

    def execute(self, task: str, weights: dict[str, Any], ctx: Context) -> Result:
        program = self._program
        if task == "model" and program.persistor:
            return Result(weights=program.persistor.initial_model(self.folder, program.app, ctx.job_seed, self._fill))
        for name in _dropped(weights, program.filters.given.get(task, ()), differences=False):
            del weights[name]
        result = self._executors[task].execute(task, _without(weights, program.not_shared), ctx)
        if task == "train":
            differences = result.difference or program.filters.updates_are_differences
            self._kept_back = _dropped(result.weights or (), program.filters.returned.get(task, ()), differences)
        if task == "train" and result.weights and (patterns := program.not_shared + program.not_averaged):
            return replace(result, weights=_without(dict(result.weights), patterns))
        return result

    def _settle(self, task: str, ctx: Context, left_out: Sequence[str] | None) -> None:
        if left_out is not None:
            left_out = list(dict.fromkeys([*left_out, *self._kept_back]))
        if left_out and any(task in trainer.tasks and trainer.sends_differences for trainer in self._program.trainers):
            # A difference is added to the whole model, so NVFlare goes on sending those tensors.
            if sent_again := _without(dict.fromkeys(left_out), self._program.not_shared):
                ctx._warn(
                    f"updates leave out {listing([*map(repr, sent_again)], 3)}, and with params_transfer_type DIFF "
                    "the script is given the first values again in each round. To keep them at the site, use FULL."
                )
            left_out = ()
        if task in self._executors:
            self._executors[task]._settle(task, ctx, left_out)

    def _finish(self, ctx: Context) -> None:
        for executor in dict.fromkeys(self._executors.values()):
            executor._finish(ctx)

    def _export(self, site: str, which: str, weights: dict[str, Any] | None, directory: Path) -> None:
        if persistor := self._program_of(site).persistor:
            persistor.write(which, weights, directory)

    def _filters_of(self, site: str) -> TaskFilters:
        return self._program_of(site).filters

    def release(self) -> None:
        for executor in dict.fromkeys(self._executors.values()):
            executor.release()

    def close(self) -> None:
        for executor in dict.fromkeys(self._executors.values()):
            executor.close()

    def _program_of(self, site: str) -> Program:
        return self.programs.get(site) or self.programs[EVERYONE]

    def _fill(self, text: str) -> str:
        """Replace the variables that only a site knows, such as `{SITE_NAME}`."""
        return re.sub(r"\{(\w+)\}", lambda match: self._variables.get(match[1], match[0]), text)


class _ToyTrainer(Executor):
    """The stand-in for NVFlare's NPTrainer, which adds `delta` to every weight and makes up its scores."""

    delta: float
    sleep_time: float

    def load(self, ctx: Context) -> set[str]:
        return {"train", "evaluate"}

    def execute(self, task: str, weights: dict[str, Any], ctx: Context) -> Result:
        if NUMPY_KEY not in weights:
            raise Error("NPTrainer needs the model of a NumPy persistor")
        time.sleep(max(self.sleep_time, 0))
        metrics = {"val_accuracy": random.Random(ctx.seed).uniform(0.1, 1)}
        if task == "evaluate":
            return Result(metrics=metrics)
        return Result(weights={NUMPY_KEY: weights[NUMPY_KEY] + self.delta}, metrics=metrics, scores_input=True)


class _ToyValidator(Executor):
    """The stand-in for NVFlare's NPValidator, which scores the weights' sum over their largest, plus noise."""

    sleep_time: float

    def load(self, ctx: Context) -> set[str]:
        return {"evaluate"}

    def execute(self, task: str, weights: dict[str, Any], ctx: Context) -> Result:
        if task != "evaluate" or NUMPY_KEY not in weights:
            raise Error("NPValidator only validates, and needs the model of a NumPy persistor")
        time.sleep(max(self.sleep_time, 0))
        array = weights[NUMPY_KEY]
        return Result(metrics={"accuracy": float((array / array.max()).sum()) + random.Random(ctx.seed).random()})


def _dropped(names: Iterable[str], chain: Sequence[Filter], differences: bool) -> list[str]:
    """Those of the `names` that the chain does not keep, of whole weights or of `differences`."""
    steps = [step for step in chain if step.is_for(difference=differences)]
    return [name for name in names if not all(step.keeps(name) for step in steps)]


def _without(weights: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    """Delete from `weights` the tensors whose names match a pattern, and return it."""
    for name in [name for name in weights if any(re.search(pattern, name) for pattern in patterns)]:
        del weights[name]
    return weights
