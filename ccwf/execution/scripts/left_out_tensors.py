"""Tensors that a script leaves out of its updates, such as personal or frozen layers.

The job's model has only their first values, and to hand those over again would undo the site's training of them.
So each run of a script is given them once, and not at all if it restores what it carries by itself.
"""

from collections.abc import Sequence

from msgspec import structs

from ...client.messages import ScriptTask
from ...errors import listing
from ...tensors.packed import Weights
from ...workflow.context import Context, Result
from .host import ScriptHost

_NOT_GIVEN = (
    "Its later params lack them, so it has to keep their values itself. "
    "If they are frozen and it needs them in every task, set 'stateless: true'."
)
_NOT_GIVEN_ANEW = "It has started anew, and is not given them, so it has only the values that it restores itself."
_GIVEN_ANEW = (
    "It has started anew, and is given their first values. To go on training them, keep them in ccwf.client.state."
)
_GIVEN_FOR_DIFFERENCE = (
    "It sends a difference, and so is given their first values in each task. "
    "To go on training them, send ParamsType.FULL."
)
_SCORED_AHEAD = "It has scored a round again after a recovery, with values that it had trained further since."
_OVERWRITTEN = "It has scored whole models since, which may have replaced its own values."


class LeftOutTensors:
    """The rule for which tasks give one script its left-out tensors. It warns wherever that could change a model."""

    def __init__(self, host: ScriptHost, *, submits_models: bool) -> None:
        self._host = host
        self._submits_models = submits_models
        self._sent_difference = False
        self._overwritten = False  # whether an evaluation has handed the script other values for them

    def to_hold_back(self, left_out: Sequence[str], ctx: Context) -> list[str]:
        """Of the tensors that the last update has left out, those that later tasks go without."""
        if not left_out or ctx._recovery.stateless:
            return []
        if self._sent_difference:  # a difference is added to the whole model, so no tensor is missing from that
            self._warn(ctx, left_out, _GIVEN_FOR_DIFFERENCE)
            return []
        return list(left_out)

    def execute(
        self, task: ScriptTask, weights: Weights, ctx: Context, held_back: list[str], keeps_state: bool
    ) -> Result:
        """Give the script its task, without the tensors in `held_back` where it has its own values for them."""
        host = self._host
        # Where sites score each other's models, each model is given whole, since it must be scored as it is.
        if held_back and ctx._compares_sites_models and self._submits_models:
            self._overwritten |= task.kind == "evaluate"
            held_back = []
        if held_back and self._overwritten and task.kind == "train":
            self._warn(ctx, held_back, _OVERWRITTEN)
        restores_itself = keeps_state or (host.setting.withholds_left_out_tensors and not host.setting.launch_once)
        task = structs.replace(task, held_back=tuple(held_back), restores_itself=restores_itself)
        try:
            result = host.execute(task, weights, ctx)
        finally:  # warn after a failure too, since the lack of these tensors may be its cause
            if held_back and host.run.tasks > 1:
                self._warn(ctx, held_back, _NOT_GIVEN)
            elif held_back:
                self._warn(ctx, held_back, _NOT_GIVEN_ANEW if restores_itself else _GIVEN_ANEW)
        if held_back and task.kind == "evaluate" and ctx._recovery.repeats_training and not keeps_state:
            self._warn(ctx, held_back, _SCORED_AHEAD)
        self._sent_difference = result.difference
        return result

    def _warn(self, ctx: Context, tensors: Sequence[str], outcome: str) -> None:
        if self._host.takes_whole_models:  # it keeps its own values of those that it trains
            return
        names = listing([repr(name) for name in tensors], limit=3)
        ctx._warn(f"{self._host.title} leaves {names} out of its updates. {outcome}")
