"""One run of a script: it turns tasks into `FLModel`s, and `FLModel`s into answers."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, Self

from ..errors import Error, shareable
from ..tensors.arrays import as_array
from ..tensors.entries import named_values
from ..tensors.extra_state import is_extra_state
from ..tensors.packed import Weights, to_torch
from .link import Answer, Link, Setting, Task
from .model import FLModel, MetaKey, ModelName, ParamsType


class Session:
    """Without a link it is a rank other than 0, which gets its work from rank 0 and none from the job."""

    def __init__(self, setting: Setting, link: Link | None) -> None:
        self.setting, self._link = setting, link
        self._task: Task | None = None
        self._received: FLModel | None = None
        self._names: list[str] = []
        self._stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._stopped = True

    def wait(self, timeout: float | None = None) -> bool:
        if self._link is None or self._stopped:
            return False
        if self._received is not None:
            return True
        task = self._link.wait(timeout)
        self._task = task or self._task
        return task is not None

    def task(self) -> Task:
        """The latest task, answered or not."""
        self._rank_zero("ask about the task")
        if self._task is None:
            self.wait()
        if self._task is None:
            raise Error("there is no task, as the job is over. Ask is_running() first")
        return self._task

    def receive(self, timeout: float | None) -> FLModel | None:
        if self._link is None or not self.wait(timeout):
            return None
        if self._received is None:
            task, weights = self.task(), self._link.take()
            meta: dict[str, Any] = {MetaKey.SITE_NAME: self.setting.site, MetaKey.JOB_ID: self.setting.job_id}
            meta |= {MetaKey.CURRENT_ROUND: task.round, MetaKey.TOTAL_ROUNDS: task.total_rounds}
            if task.kind == "submit_model":
                meta[MetaKey.SUBMIT_MODEL_NAME] = ModelName.BEST_MODEL
            self._names = list(weights) or self._names
            params = (to_torch(weights) if self.setting.torch else weights) or None
            self._received = FLModel(params=params, current_round=task.round, total_rounds=task.total_rounds, meta=meta)
        return self._received

    def send(self, model: FLModel, clear: bool) -> None:
        if self._link is None or self._stopped:
            return
        if not isinstance(model, FLModel):
            raise Error(f"send() takes an FLModel, not {type(model).__name__}")
        if self._received is None:
            raise Error("send() has no task to answer. Call receive() before each send()")
        task = self.task()
        weights = {} if task.kind == "evaluate" else _weights(model.params, task, self._names)
        metrics = numbers(model.metrics or model.meta.get(MetaKey.INITIAL_METRICS) or {})
        answer = Answer(_examples(model.meta), metrics, model.params_type == ParamsType.DIFF)
        if answer.difference and task.kind == "submit_model":
            raise Error(f"the answer to {task.name} must be a whole model, not ParamsType.DIFF")
        if clear:  # a script's variables would otherwise keep two models alive until the next one has arrived
            model.params = self._received.params = None
        self._received = None
        self._link.answer(answer, weights)

    def log(self, values: Mapping[str, Any]) -> None:
        link = self._rank_zero("log")
        for name, value in numbers(values).items():
            link.log(name, value)

    def _rank_zero(self, action: str) -> Link:
        if self._link is None:
            raise Error(f"only rank 0 can {action}")
        return self._link


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(values, Mapping):
        raise Error(f"metrics must be a dict from names to numbers, not {type(values).__name__}")
    return {str(name): number for name, value in values.items() if (number := _number(value)) is not None}


def _number(value: Any) -> float | None:
    try:
        value = value.item() if hasattr(value, "item") else value
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def _examples(meta: Mapping[str, Any]) -> int | None:
    key = MetaKey.NUM_STEPS_CURRENT_ROUND
    if meta.get(key) is None:
        return None
    steps = _number(meta[key])
    if steps is None or not 0 <= steps <= 2**53:
        rule = f"{key} must be a number of 0 or more"
        raise shareable(Error(f"{rule}, not {meta[key]!r}"), rule)
    if not steps.is_integer():
        warnings.warn(f"{key} is {steps}, and counts as {math.ceil(steps)}", stacklevel=4)
    return math.ceil(steps)


def _weights(params: object, task: Task, names: list[str]) -> Weights:
    """Arrays on the script's own memory, wherever that is the CPU's. A list takes the `names` that were received."""
    if isinstance(params, list | tuple):
        params = named_values(params, names or None)[0]
    if not isinstance(params, Mapping):
        raise Error(f"the answer to {task.name} needs params, a dict or a list of tensors, not {type(params).__name__}")
    return {name: value if is_extra_state(name, value) else as_array(name, value) for name, value in params.items()}
