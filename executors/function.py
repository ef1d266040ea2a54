"""Training code as plain functions: `train(weights, ctx)` and `evaluate(weights, ctx)`."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

import ccwf

TASKS = {"train", "evaluate"}


class FunctionExecutor(ccwf.Executor):
    module: str

    def check(self, folder: Path) -> Iterable[tuple[str, str]]:
        try:
            self.defined_names(folder, self.module)
        except ccwf.Error as error:
            yield "module", str(error)

    def tasks(self, folder: Path) -> set[str] | None:
        try:
            names = self.defined_names(folder, self.module)
        except ccwf.Error:
            return None  # `check` says why
        return None if names is None else TASKS & names

    def load(self) -> set[str]:
        module = import_module(self.module)
        return {task for task in TASKS if callable(getattr(module, task, None))}

    def execute(self, task: str, weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
        result: ccwf.Result = getattr(import_module(self.module), task)(weights, ctx)
        return result
