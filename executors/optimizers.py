"""Noticing that an optimizer which a job's functions keep in a variable has been lost, or has run ahead.

Only `ctx.state` goes back with the job. An optimizer in a module's variable or in `ctx.cache` starts afresh when its
site restarts, and the job would end with another model in silence. So after each `train` such an optimizer gets a
mark, which is also kept in `ctx.state`. Where the two differ before the next `train`, there was a recovery.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import ccwf

_KEY = "ccwf: optimizer"  # in ctx.state, where the job's code never sees it
_PARTS = 100  # how many items of one variable are looked at, so that a large data set costs no time
_FACT = (
    "an optimizer in a variable or in ctx.cache is not as the last round left it, as after a restart, "
    "so the model may differ from that of an undisturbed job"
)
_REMEDY = "To recover exactly, keep its state_dict() in ctx.state. If each round resets it, say 'stateless: true'"

_marks: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()


@contextmanager
def watching_optimizers(task: str, module: ModuleType, ctx: ccwf.Context) -> Iterator[None]:
    """Check the optimizers' mark before a task, and renew it after.

    A lost optimizer stops a strict job, unless that has been resumed since. Any other job gets a warning.
    """
    record = ctx.state.pop(_KEY, None)
    if task != "train" or ctx._recovery.stateless:
        yield
    else:
        before = _optimizers(module, ctx)
        if record is not None and not any(_marks.get(optimizer) == record["mark"] for optimizer in before):
            if ctx._recovery.strict and ctx._recovery.attempt == record["attempt"]:
                raise ccwf.Error(f"{_FACT}. Resume the job to go on all the same. {_REMEDY}")
            ctx._warn(f"{_FACT}. {_REMEDY}.")
        yield
        # Mark only optimizers that last: one that has replaced another is made anew in each task.
        # A job that keeps anything in ctx.state is taken to restore its optimizer from there.
        carried = [
            found for found in _optimizers(module, ctx) if _has_memory(found) and (found in before or not before)
        ]
        record = None
        if carried and not ctx.state:
            mark = os.urandom(8)
            _marks.update(dict.fromkeys(carried, mark))
            record = {"mark": mark, "attempt": ctx._recovery.attempt}
    if record is not None:
        ctx.state[_KEY] = record


def _optimizers(module: ModuleType, ctx: ccwf.Context) -> list[Any]:
    """PyTorch's optimizers among the module's variables and in `ctx.cache`, or one level within those."""
    kind = getattr(sys.modules.get("torch.optim"), "Optimizer", None)
    if kind is None:
        return []
    variables = [*vars(module).values(), *islice(ctx.cache.values(), _PARTS)]
    parts = [part for variable in variables for part in islice(_parts(variable), _PARTS)]
    return [value for value in (*variables, *parts) if issubclass(type(value), kind)]


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    return () if isinstance(value, ModuleType | type) else getattr(value, "__dict__", {}).values()


def _has_memory(optimizer: Any) -> bool:
    """Whether the optimizer has moments or a schedule. Plain SGD at a fixed rate has neither."""
    return bool(optimizer.state) or any("initial_lr" in group for group in optimizer.param_groups)
