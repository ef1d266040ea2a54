"""What a script carries from task to task, and what becomes of that when the job goes back to a commit.

A script carries its variables, its `ccwf.client.state`, and the tensors that it leaves out of its updates. A record of
them is kept in `ctx.state`, so it goes back with the job. Where record and running script differ, there was a recovery.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...client.messages import ScriptTask
from ...client.script_state import arrays_of, joined_state
from ...errors import Error
from ...tensors.packed import Weights
from ...workflow.context import Context, Result
from ...workflow.value_codec import NO_STATE
from .host import ScriptHost
from .left_out_tensors import LeftOutTensors

_STARTS_AGAIN = "has to start again, without its variables, such as an optimizer or a schedule"
_MAY_DIFFER = "so the model may differ from that of an undisturbed job"
_REMEDY = (
    "To recover exactly, keep such things in ccwf.client.state. "
    "If it carries nothing from round to round, say so: 'stateless: true', or the override job.stateless=true"
)
_REMEDY_FOR_PARAMS = (
    "Keep such things in ccwf.client.state, or take those params off the command line and read them in each task, "
    "from meta['job_params'] of the received model"
)


@dataclass
class _ScriptRecord:
    """What is known of a script after a task. Its fields are stored, so they keep their names and meanings."""

    trained: bool = False
    attempt: int = 0
    """The attempt of the job in which that task ran."""
    ends_after_each_task: bool = False
    left_out: list[str] = field(default_factory=list)
    """The tensors that its last update left out, and that it is not to be given again."""
    state_digest: bytes = b""
    """Empty if the script keeps no state. The state itself is kept as bytes and arrays, which need no framework."""
    state_body: bytes = NO_STATE.body
    state_arrays: Weights = field(default_factory=dict)
    placed_params: str = ""
    """The values of the params on its command line."""
    replaced_since_training: bool = False
    """Whether the run that trained has made way for one with other params, or for another stage."""
    stage: int = 0


class Continuity:
    """The layer over a `ScriptHost` that keeps a script in step with its job across recoveries.

    Before each task it compares the script with its record, which is under `key` in `ctx.state`. It then restores
    the script's state, or warns, or fails the job. After each task it updates the record.
    """

    def __init__(self, host: ScriptHost, key: str, left_out: LeftOutTensors, placed_params: str, stage: int) -> None:
        self.host = host
        self.placed_params = placed_params
        """The values of the params on the script's command line. A workflow with others needs another run of it."""
        self.stage = stage
        """See `Context._stage`."""
        self._key = key
        self._left_out = left_out
        self._state_digest: bytes | None = b""  # of the state that the host has, unless that is in doubt
        # Whether the script's variables hold the training that is on record, or their loss has been warned of.
        self._has_variables = False
        self._has_worked = False  # whether the script has answered a task since this process began

    def execute(self, task: ScriptTask, weights: Weights, ctx: Context) -> Result:
        record = self._record(ctx)
        self._restore_state(record)
        self._check_variables(task, record, ctx)
        keeps_state = bool(record.state_digest)
        with self._forgetting_a_failed_run():
            result = self._left_out.execute(task, weights, ctx, record.left_out, keeps_state)
        self._has_worked = True
        return result

    def settle(self, kind: str, ctx: Context, left_out: Sequence[str] | None) -> None:
        """Record the task that was just answered. `left_out` is None unless it gave an update."""
        host = self.host
        with self._forgetting_a_failed_run():
            host.settle()
        record = self._record(ctx)
        record.attempt = ctx._recovery.attempt
        record.replaced_since_training = kind != "train" and self._was_replaced(record)
        record.placed_params = self.placed_params
        record.stage = self.stage
        if kind == "train":
            record.trained = self._has_variables = True
        if host.ends_after_each_task is not None:
            record.ends_after_each_task = host.ends_after_each_task
        if left_out is not None:
            record.left_out = self._left_out.to_hold_back(left_out, ctx)
        state = host.saved_state
        record.state_digest = self._state_digest = b"" if state is NO_STATE else state.digest()
        record.state_body = state.body
        record.state_arrays = arrays_of(state)
        ctx.state[self._key] = vars(record)

    def finish(self, ctx: Context) -> None:
        """Let the script end, since the site has no more tasks in this job."""
        record = self._record(ctx)
        if record.trained and not record.ends_after_each_task and not self._has_worked:
            self.host.dismiss()  # it would go on to save or score a model that it never trained
            ctx._warn(
                f"the site restarted after the last task of {self.host.title}, "
                "so what follows the script's loop may not have run."
            )
        self.host.close()

    def make_way(self) -> None:
        """Let the script end as after its last task, since a workflow needs a run of its own."""
        if not self._has_worked:
            self.host.dismiss()  # it would go on to save or score a model that it never trained
        self.host.close()

    @contextmanager
    def _forgetting_a_failed_run(self) -> Iterator[None]:
        """If the script ends in an error and the job goes on, its next task starts it from the recorded state."""
        try:
            yield
        except BaseException:
            if not self.host.run.running:
                self._start_afresh()
                self._state_digest = None
            raise

    def _was_replaced(self, record: _ScriptRecord) -> bool:
        has_other_params = record.placed_params not in ("", self.placed_params)
        return record.replaced_since_training or has_other_params or record.stage != self.stage

    def _record(self, ctx: Context) -> _ScriptRecord:
        return _ScriptRecord(**ctx.state.get(self._key, {}))

    def _restore_state(self, record: _ScriptRecord) -> None:
        """Give the host the recorded state. If that differs, restart the script, which may have copied the other."""
        if record.state_digest == self._state_digest:
            return
        if self.host.run.tasks:
            self._start_afresh()
        self.host.saved_state = joined_state(record.state_body, record.state_arrays)
        self._state_digest = record.state_digest

    def _check_variables(self, task: ScriptTask, record: _ScriptRecord, ctx: Context) -> None:
        """Stop the job or warn, if the script's variables are not those that it had at this point of the job."""
        recovery = ctx._recovery
        if recovery.stateless or record.state_digest or record.ends_after_each_task:
            return
        if recovery.unrecorded_past and self._key not in ctx.state and self.host.setting.launch_once:
            ctx._warn(f"{self.host.title} {_STARTS_AGAIN}, {_MAY_DIFFER}.")
        trains_again = recovery.repeats_training and task.kind == "train"
        if not record.trained:
            if trains_again and self.host.run.tasks:
                self._start_afresh()  # none of its training counts, so nothing is lost
            return
        if record.stage != self.stage or (not self._has_variables and self._was_replaced(record)):
            self._check_replaced_run(task, record, ctx)
            return
        if not self._has_variables:
            what = _STARTS_AGAIN
            resumed = recovery.attempt > record.attempt
        elif trains_again:
            what = "has to train a round again, and its variables, such as an optimizer or a schedule, cannot go back"
            resumed = False
        else:
            return
        fact = f"{self.host.title} {what}, {_MAY_DIFFER}"
        if recovery.strict and not resumed:
            raise Error(f"{fact}. Resume the job to go on all the same. {_REMEDY}")
        ctx._warn(f"{fact}. {_REMEDY}.")
        self._has_variables = True

    def _check_replaced_run(self, task: ScriptTask, record: _ScriptRecord, ctx: Context) -> None:
        """Stop the job or warn, if a run that was started for a workflow's params needs what an earlier one had.

        That happens alike in every run of the job, so it is no reason to stop a strict job, unless a score is wrong.
        """
        fact = f"{self.host.title} was started again, since a workflow's params change its command line"
        remedy = _REMEDY_FOR_PARAMS
        if self.stage and record.placed_params == self.placed_params:
            fact = f"{self.host.title} has a run of its own for training alone"
            remedy = "Keep such things in ccwf.client.state"
        if task.kind == "train":
            ctx._warn(f"{fact}, and trains on without its variables, such as an optimizer. {remedy}.")
        elif task.kind == "submit_model":
            raise Error(f"{fact}, and no longer has the model that it trained. {remedy}")
        elif record.left_out:
            raise Error(f"{fact}, and has lost the tensors that it leaves out of its updates. {remedy}")

    def _start_afresh(self) -> None:
        self.host.dismiss()
        self._has_variables = False
