"""Tensors that a script leaves out of its updates, such as personal or frozen layers.

The job's model has only their first values, and to hand those over again would undo the site's training of them.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ..errors import listing
from ..tensors.packed import Weights
from ..workflow.context import Context, Result
from .host import Host
from .link import Task
from .strict_loading import loads_strictly

_NOT_GIVEN = "It is not given them again, so it has to keep their values itself, and load the model with strict=False."
_NOT_GIVEN_ANEW = "It has started anew, and is not given them, so it has only the values that it restores itself."
_SCORED_AHEAD = "It has scored a round again after a recovery, with values that it had trained further since."
_GIVEN_ANEW = (
    "It has started anew, and is given their first values. To go on training them, keep them in ccwf.client.state."
)


class LeftOutTensors:
    """Decides in which tasks one script is given them, and warns wherever that could change a model."""

    def __init__(self, host: Host, *, submits_models: bool, as_nvflare: bool) -> None:
        self._host = host
        self._submits_models = submits_models
        self._as_nvflare = as_nvflare
        self._sent_difference = False
        self._overwritten = False  # whether an evaluation has handed the script other values for them

    def to_hold_back(self, left_out: Sequence[str], ctx: Context) -> list[str]:
        """Of the tensors that the last update has left out, those that later tasks go without."""
        if not left_out or ctx._recovery.stateless:
            return []
        if self._sent_difference:  # NVFlare adds it to the whole model, and sends that
            cause = "sends a difference"
            remedy = "send ParamsType.FULL"
        elif self._loads_strictly:
            cause = "loads the model strictly"
            remedy = "load it with strict=False"
        else:
            return list(left_out)
        outcome = f"It {cause}, and so is given their first values in each task. To go on training them, {remedy}."
        self._warn(ctx, left_out, outcome)
        return []

    def execute(self, task: Task, weights: Weights, ctx: Context, held_back: list[str], keeps_state: bool) -> Result:
        host = self._host
        if held_back and ctx._compares_sites_models and self._submits_models:  # whole models, to be scored as they are
            self._overwritten |= task.kind == "evaluate"
            held_back = []
        if held_back and self._overwritten and task.kind == "train":
            self._warn(ctx, held_back, "It has scored whole models since, which may have replaced its own values.")
        # A script that has just started has no values for them, unless it is of a kind that keeps its own.
        keeps_its_own = keeps_state or (self._as_nvflare and not host.setting.launch_once)
        for name in held_back if keeps_its_own else ():
            weights.pop(name, None)
        try:
            result = host.execute(task, weights, ctx, first_only=held_back)
        finally:  # since the script may have failed for lack of them
            if held_back and host.run.tasks > 1:
                self._warn(ctx, held_back, _NOT_GIVEN)
            elif held_back:
                self._warn(ctx, held_back, _NOT_GIVEN_ANEW if keeps_its_own else _GIVEN_ANEW)
        if held_back and task.kind == "evaluate" and ctx._recovery.repeats_training and not keeps_state:
            self._warn(ctx, held_back, _SCORED_AHEAD)
        self._sent_difference = result.difference
        return result

    @cached_property
    def _loads_strictly(self) -> bool:
        return not self._as_nvflare and loads_strictly(Path(self._host.setting.folder))

    def _warn(self, ctx: Context, tensors: Sequence[str], outcome: str) -> None:
        names = listing([repr(name) for name in tensors], limit=3)
        ctx._warn(f"{self._host.title} leaves {names} out of its updates. {outcome}")
