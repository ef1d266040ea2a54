"""The executor's side of a script: it hands over one task at a time, and starts the script whenever it needs one."""

import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...client.messages import ScriptAnswer, ScriptTask, Setting
from ...errors import Error, describe, outline
from ...tables.shapes import TableShape
from ...tensors.packed import Weights
from ...tensors.snapshot_file import SnapshotFile
from ...workflow.context import NO_COUNT, Context, Result, RoundedUp
from ...workflow.pooling.parts import joined
from ...workflow.value_codec import NO_STATE


@dataclass
class ScriptRun:
    """One run of a script, from its start to its end."""

    running: bool = False
    tasks: int = 0
    """How many tasks it has received."""
    told_running: int = 0
    """How often `is_running` has been true at its rank 0."""
    loop_ended: bool = False
    """Whether its rank 0 takes no more tasks."""
    between_tasks: bool = True
    """False from its answer to a task until it asks for the next."""
    owes_state: bool = False
    """Whether it uses `ccwf.client.state`, and has not handed that over since its last answer."""
    dismissed: bool = False
    """Whether it is being stopped on purpose, in which case its failure is ignored."""
    failure: BaseException | None = None


class ScriptHost:
    """The meeting point of an executor and its script. A subclass says how the script is run.

    The executor's thread offers a task with `execute`, and waits. The script's threads take and answer it through the
    methods of `ExecutorLink`. One condition guards all that the two sides share.
    """

    def __init__(self, title: str, setting: Setting, ctx: Context) -> None:
        self.title = title
        self.setting = setting
        self.run = ScriptRun()
        self.saved_state: SnapshotFile = NO_STATE
        """`ccwf.client.state`, as the script last handed it over or as its next run will find it."""
        self.ends_after_each_task: bool | None = None if setting.launch_once else True
        """Whether each run of the script takes one task only. None until the script has shown it."""
        self.takes_whole_models = False
        """What the script's last answer said of that."""
        self._changed = threading.Condition()
        self._ctx = ctx  # of the task that the script works on or last answered, to which its logged values belong
        self._task: ScriptTask | None = None
        self._task_ctx = ctx
        self._weights: Weights | None = None  # None once the script has taken them
        self._result: Result | None = None
        self._holding = False  # whether the script must wait in `answer`, since its weights are still being read
        self._over = False  # whether the site has had its last task

    def prepare(self) -> Callable[[], None]:
        """Set up one run of the script. What it returns is called in a thread, and lasts as long as that run."""
        raise NotImplementedError

    def start(self) -> None:
        work = self.prepare()
        self.run = ScriptRun(running=True)
        threading.Thread(target=self._watch, args=(work, self.run), name="script", daemon=True).start()

    def execute(self, task: ScriptTask, weights: Weights, ctx: Context) -> Result:
        """Offer the task to the script, start that if it is not running, and return its answer."""
        self.release()
        with self._changed:
            self._task = task
            self._task_ctx = ctx
            self._weights = dict(weights)
            weights.clear()  # from here on, the script alone decides how long they live
            if not self.run.tasks:
                self._ctx = ctx
            self._changed.notify_all()
            try:
                return self._await_result(task)
            finally:
                self._task = self._weights = self._result = None

    def release(self) -> None:
        """Let the script go on from its `send`. The weights of its last answer are no longer read."""
        with self._changed:
            if self._holding:
                self._holding = False
                self._changed.notify_all()

    def settle(self) -> None:
        """After an answer, wait for what else belongs to its task: the script's state, or the end of its process."""
        self.release()
        run = self.run
        if not self.setting.launch_once:
            self._await_end("its task")
        with self._changed:
            if self.setting.launch_once and not run.owes_state and self.saved_state is NO_STATE:
                return
            self._changed.wait_for(lambda: run.between_tasks or not run.running or run.dismissed)
            self._raise_failure()
            if run.owes_state:
                raise Error(f"{self.title} ended before its ccwf.client.state was saved, as it does by os._exit()")

    def dismiss(self) -> None:
        """End the current run where it is, without what follows its loop. The next task starts another."""
        self.release()
        self._stop_run()
        with self._changed:
            self._changed.wait_for(lambda: not self.run.running)
            self.run = ScriptRun()

    def close(self) -> None:
        """Let the script run to its end. No task is left to fail, so what goes wrong there is a warning."""
        self.release()
        with self._changed:
            self._over = True
            self._changed.notify_all()
        self._await_end("its last task")
        try:
            self._raise_failure()
        except BaseException as error:
            traceback.print_exception(error)
            what = (describe if self._ctx._shares_logs else outline)(error, Path(self.setting.folder))
            self.warn(f"{self.title} failed after its last task, so it may have left work undone: {what}")

    def wait(self, timeout: float | None) -> ScriptTask | None:
        with self._changed:
            run = self.run
            run.between_tasks = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._task or self._over or run.dismissed, timeout)
            if run.dismissed:
                raise SystemExit
            if self._task is not None:
                self._ctx = self._task_ctx
            return self._task

    def tell_ranks(self, running: bool) -> None:
        with self._changed:
            if running:
                self.run.told_running += 1
            else:
                self.run.loop_ended = True
            self._changed.notify_all()

    def ask_rank_zero(self, call: int) -> bool:
        with self._changed:
            run = self.run

            def is_running() -> bool:
                return call <= (run.told_running or run.tasks)  # a rank 0 that only calls `receive` counts by its tasks

            self._changed.wait_for(lambda: is_running() or run.loop_ended or self._over or run.dismissed)
            if run.dismissed:
                raise SystemExit
            return is_running()

    def take(self) -> Weights:
        with self._changed:
            weights = self._weights
            if weights is None:
                raise Error("another process has received this task. Give each its own rank: init(rank=...)")
            self._weights = None
            if self.run.tasks:
                self.ends_after_each_task = False
            self.run.tasks += 1
            self._changed.notify_all()
        return weights

    def answer(self, answer: ScriptAnswer, weights: Weights) -> None:
        with self._changed:
            self._result = Result(
                weights=weights or None,
                examples=NO_COUNT if answer.steps is None else RoundedUp(answer.steps),
                metrics=joined(answer.metrics, answer.pooled),
                difference=answer.difference,
                scores_input=bool(answer.metrics),
            )
            self._task = None
            self._holding = True
            self.run.between_tasks = False
            self.run.owes_state = answer.uses_state
            self.takes_whole_models = answer.takes_whole_models
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._holding)

    def log(self, values: dict[str, float], step: int | None) -> None:
        for name, value in values.items():
            self._ctx.log(name, value, step)

    def warn(self, message: str) -> None:
        self._ctx._warn(message)

    def compare_table(self, shape: TableShape) -> None:
        self._ctx._on_table(shape)

    def load_state(self) -> SnapshotFile:
        with self._changed:
            run = self.run
            self._changed.wait_for(lambda: self._task or run.tasks or self._over or run.dismissed)
            return self.saved_state

    def save_state(self, state: SnapshotFile) -> None:
        with self._changed:
            if not self.run.dismissed:
                self.saved_state = state
                self.run.owes_state = False

    def _await_result(self, task: ScriptTask) -> Result:
        started = False
        while True:
            self._changed.wait_for(lambda: self._result or not self.run.running)
            if self._result is not None:
                return self._result
            self._raise_failure()
            if self._weights is None:
                raise Error(f"{self.title} ended without answering {task.name}. Call send() after each receive()")
            if started:
                raise Error(f"{self.title} ended without taking a task. It must call receive(), and then send()")
            if self.run.tasks == 1:
                self.ends_after_each_task = True
            self._ctx = self._task_ctx
            self.start()
            started = True

    def _await_end(self, after: str) -> None:
        """Wait for the run to end, and stop it with a warning if `shutdown_timeout` passes first."""
        seconds = self.setting.shutdown_timeout
        with self._changed:
            if self._changed.wait_for(lambda: not self.run.running or self.run.dismissed, seconds):
                return
        self.warn(
            f"{self.title} was still running {seconds:g} s after {after}, and was stopped. "
            "To let it finish, raise the executor's shutdown_timeout."
        )
        self._stop_run()

    def _stop_run(self) -> None:
        """Mark the run as dismissed. A thread cannot be killed: it ends when it next asks for a task, or at exit."""
        with self._changed:
            self.run.dismissed = True
            self._changed.notify_all()

    def _raise_failure(self) -> None:
        failure = self.run.failure
        self.run.failure = None
        if failure is not None:
            raise failure

    def _watch(self, work: Callable[[], None], run: ScriptRun) -> None:
        """The body of a run's thread: do its work, and record how that ended."""
        failure = None
        try:
            work()
        except BaseException as error:
            failure = error
        with self._changed:
            run.running = False
            run.failure = None if run.dismissed else failure
            self._changed.notify_all()
