"""Training code as plain functions: `train(weights, ctx)` and `evaluate(weights, ctx)`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import ccwf

from .optimizers import watching_optimizers

TASKS = {"train", "evaluate"}


class FunctionExecutor(ccwf.Executor):
    """The executor of `executor: {module: ...}`. For each task it calls the module's function of that name."""

    module: str
    tensors: Literal["numpy", "torch"] = "numpy"

    def check(self, folder: Path, params: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
        try:
            self.defined_names(folder, self.module)
        except ccwf.Error as error:
            yield "module", str(error)

    def offers(self, folder: Path) -> set[str] | None:
        names = self._functions(folder)
        return None if names is None else _offered(TASKS & names)

    def load(self, ctx: ccwf.Context) -> set[str]:
        module = import_module(self.module)
        return _offered({task for task in TASKS if callable(getattr(module, task, None))})

    def execute(self, task: str, weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
        given = ccwf.to_torch(weights) if self.tensors == "torch" else weights
        module = import_module(self.module)
        with watching_optimizers(task, module, ctx):
            result: ccwf.Result = getattr(module, task)(given, ctx)
        return result

    def _functions(self, folder: Path) -> set[str] | None:
        try:
            return self.defined_names(folder, self.module)
        except ccwf.Error:
            return None  # `check` says why

    def _call(self, name: str, value: Any, ctx: ccwf.Context) -> object:
        function = getattr(import_module(self.module), name, None)
        if not callable(function):
            raise ccwf.Error(f"the workflow calls the function {name!r}, which the job's module lacks")
        takes_weights = name == "gradients" and isinstance(value, Mapping)
        return function(ccwf.to_torch(value) if takes_weights and self.tensors == "torch" else value, ctx)


def _offered(functions: set[str]) -> set[str]:
    """The tasks that a module with these functions can do. With `evaluate` it can also score rounds."""
    return functions | {"score"} if "evaluate" in functions else functions
