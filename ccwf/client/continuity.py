"""What a script carries from task to task, and what becomes of that when the job goes back to a commit.

A script carries its variables, its `ccwf.client.state`, and the tensors that it leaves out of its updates. A record of
them is kept in `ctx.state`, so it goes back with the job. Where record and running script differ, there was a recovery.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import Error, listing
from ..tensors.packed import Weights
from ..workflow.context import Context, Result
from ..workflow.values import NO_STATE
from .host import Host
from .link import Task
from .script_state import arrays_of, joined_state

_REMEDY = (
    "To recover exactly, keep such things in ccwf.client.state. "
    "If it carries nothing from round to round, say so: 'stateless: true', or --set job.stateless=true"
)


@dataclass
class _Record:
    """What is known of a script after a task. Its fields are stored, so they keep their names and meanings."""

    trained: bool = False
    attempt: int = 0
    """The job's, in which that task ran."""
    ends_after_each_task: bool = False
    left_out: list[str] = field(default_factory=list)
    """The tensors that its last update left out, unless that was a difference."""
    state_digest: bytes = b""
    """Empty if the script keeps no state. The state itself is kept as bytes and arrays, which need no framework."""
    state_body: bytes = NO_STATE.body
    state_arrays: Weights = field(default_factory=dict)


class Continuity:
    """Gives a script its tasks by way of its `Host`, and keeps its record under `key` in `ctx.state`.

    With `keeps_left_out_tensors`, even a new run of the script is taken to have values of its own for those.
    """

    def __init__(self, host: Host, *, key: str, submits_models: bool, keeps_left_out_tensors: bool) -> None:
        self.host = host
        self._keeps_left_out_tensors = keeps_left_out_tensors
        self._key = key
        self._submits_models = submits_models
        self._state_digest = b""  # of the state that the host has
        self._has_variables = False  # whether this process has the training that the record tells of, or goes without
        self._has_worked = False
        self._sent_difference = False
        self._overwritten = False  # whether an evaluation has handed it other values for its left-out tensors

    def execute(self, task: Task, weights: Weights, ctx: Context) -> Result:
        record = self._record(ctx)
        self._restore_state(record)
        self._check_variables(record, ctx)
        left_out = self._not_to_hand_over(task, record, ctx)
        # A script that has just started has no values for them, unless it is one that keeps its own.
        keeps_them = bool(record.state_digest) or self._keeps_left_out_tensors
        for name in left_out if keeps_them else ():
            weights.pop(name, None)
        try:
            result = self.host.execute(task, weights, ctx, first_only=left_out)
        except BaseException:
            if left_out and (keeps_them or self.host.run.tasks > 1):
                ctx._warn(
                    f"{self.host.title} left {_names(left_out)} out of its update, and so was not given that again. "
                    "If it failed for that, load the model with strict=False."
                )
            raise
        if left_out and self.host.run.tasks == 1:
            self._warn_of_new_run(left_out, keeps_them, ctx)
        self._has_worked = True
        self._sent_difference = result.difference
        return result

    def settle(self, kind: str, ctx: Context, left_out: Sequence[str] | None) -> None:
        """Record the task that was just answered. `left_out` is None unless it gave an update."""
        host = self.host
        host.settle()
        record = self._record(ctx)
        record.attempt = ctx._recovery.attempt
        if kind == "train":
            record.trained = self._has_variables = True
        if host.ends_after_each_task is not None:
            record.ends_after_each_task = host.ends_after_each_task
        if left_out is not None:
            record.left_out = [] if self._sent_difference else list(left_out)
        if left_out and self._sent_difference:
            ctx._warn(
                f"{host.title} leaves {_names(left_out)} out of a difference, and so is given the first values again "
                "in each round. To go on training such tensors at the site, send the others as ParamsType.FULL."
            )
        state = host.saved_state
        record.state_digest = self._state_digest = b"" if state is NO_STATE else state.digest()
        record.state_body = state.body
        record.state_arrays = arrays_of(state)
        ctx.state[self._key] = vars(record)

    def finish(self, ctx: Context) -> None:
        """The site has no more tasks in this job."""
        record = self._record(ctx)
        if record.trained and not record.ends_after_each_task and not self._has_worked:
            self.host.dismiss()  # it would go on to save or score a model that it never trained
            ctx._warn(
                f"the site restarted after the last task of {self.host.title}, "
                "so what follows the script's loop may not have run."
            )
        self.host.close()

    def _record(self, ctx: Context) -> _Record:
        return _Record(**ctx.state.get(self._key, {}))

    def _restore_state(self, record: _Record) -> None:
        """If the state has gone back, the script starts again, since it may have read it into variables."""
        if record.state_digest == self._state_digest:
            return
        if self.host.run.tasks:
            self._start_afresh()
        self.host.saved_state = joined_state(record.state_body, record.state_arrays)
        self._state_digest = record.state_digest

    def _check_variables(self, record: _Record, ctx: Context) -> None:
        """Stop the job or warn, if the script's variables are not those that it had at this point of the job."""
        recovery = ctx._recovery
        if recovery.stateless or record.state_digest or record.ends_after_each_task:
            return
        if not record.trained:
            if recovery.repeats_training and self.host.run.tasks:
                self._start_afresh()  # none of its training counts, so nothing is lost
            return
        if not self._has_variables:
            what = "has to start again, without its variables, such as an optimizer or a schedule"
            resumed = recovery.attempt > record.attempt
        elif recovery.repeats_training:
            what = "has to train a round again, and its variables, such as an optimizer or a schedule, cannot go back"
            resumed = False
        else:
            return
        fact = f"{self.host.title} {what}, so the model may differ from that of an undisturbed job"
        if recovery.strict and not resumed:
            raise Error(f"{fact}. Resume the job to go on all the same. {_REMEDY}")
        ctx._warn(f"{fact}. {_REMEDY}.")
        self._has_variables = True

    def _start_afresh(self) -> None:
        self.host.dismiss()
        self._has_variables = False

    def _not_to_hand_over(self, task: Task, record: _Record, ctx: Context) -> list[str]:
        """The model has only the first values of the tensors that the script leaves out, and those would reset them."""
        if ctx._recovery.stateless or not record.left_out:
            return []
        if ctx._compares_sites_models and self._submits_models:  # those are whole, and are scored as they are
            self._overwritten |= task.kind == "evaluate"
            return []
        if self._overwritten and task.kind == "train":
            ctx._warn(
                f"{self.host.title} trains after it has scored whole models, which may have replaced its own "
                f"{_names(record.left_out)}. Score with a copy of the network, or evaluate in the last workflow."
            )
        return record.left_out

    def _warn_of_new_run(self, left_out: Sequence[str], keeps_them: bool, ctx: Context) -> None:
        start = f"{self.host.title} leaves {_names(left_out)} out of its updates, and has started anew."
        if keeps_them:
            ctx._warn(f"{start} It is not given such tensors again, so it has to keep or load their values itself.")
        else:
            ctx._warn(
                f"{start} It is given their first values. To go on training them, keep them in ccwf.client.state."
            )


def _names(tensors: Sequence[str]) -> str:
    return listing([repr(name) for name in tensors], limit=3)
