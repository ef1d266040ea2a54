"""The executor's side of a script: it hands over one task at a time, and starts the script whenever it needs one."""

import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from ..errors import Error
from ..tensors.packed import Weights
from ..workflow.context import NO_COUNT, Context, Result
from ..workflow.sources import imports_in
from .link import Answer, Setting, Task


def imports_torch(folder: Path) -> bool:
    return imports_in((path.read_bytes() for path in folder.rglob("*.py") if path.is_file()), "torch")


class Host:
    """A `Link` for the script's threads. `start`, `execute`, `release` and `close` are for the main thread."""

    def __init__(self, title: str, setting: Setting, ctx: Context) -> None:
        self.title, self.setting, self._ctx = title, setting, ctx
        self._changed = threading.Condition()
        self._task: Task | None = None
        self._weights: Weights | None = None  # None once the script has taken them
        self._result: Result | None = None
        self._failure: BaseException | None = None
        self._running = self._has_taken = self._holding = self._over = False

    def prepare(self) -> Callable[[], None]:
        """Set up one run of the script. What it returns is called in a thread, and lasts as long as that run."""
        raise NotImplementedError

    def start(self) -> None:
        run = self.prepare()
        self._running, self._has_taken = True, False
        threading.Thread(target=self._watch, args=(run,), name="script", daemon=True).start()

    def execute(self, task: Task, weights: Weights, ctx: Context) -> Result:
        self.release()
        with self._changed:
            self._task, self._weights, self._ctx = task, dict(weights), ctx
            weights.clear()  # from here on, the script alone decides how long they live
            self._changed.notify_all()
            try:
                return self._await_result(task)
            finally:
                self._task = self._weights = self._result = None

    def release(self) -> None:
        with self._changed:
            self._holding = False
            self._changed.notify_all()

    def close(self, patience: float | None = None) -> None:
        """Let the script run to its end. No task is left to fail, so an exception there is only logged."""
        self.release()
        with self._changed:
            self._over = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running, patience)
            if self._failure is not None:
                traceback.print_exception(self._failure)

    def wait(self, timeout: float | None) -> Task | None:
        with self._changed:
            self._changed.wait_for(lambda: self._task or self._over, timeout)
            return self._task

    def take(self) -> Weights:
        with self._changed:
            weights, self._weights, self._has_taken = self._weights, None, True
        if weights is None:
            raise Error("another process has received this task. Give each its own rank: init(rank=...)")
        return weights

    def answer(self, answer: Answer, weights: Weights) -> None:
        with self._changed:
            self._result = Result(
                weights=weights or None,
                examples=NO_COUNT if answer.examples is None else answer.examples,
                metrics=answer.metrics,
                difference=answer.difference,
                scores_input=bool(answer.metrics),
            )
            self._task, self._holding = None, True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._holding)

    def log(self, name: str, value: float) -> None:
        self._ctx.log(name, value)

    def _await_result(self, task: Task) -> Result:
        started = False
        while True:
            self._changed.wait_for(lambda: self._result or not self._running)
            if self._result is not None:
                return self._result
            if self._failure is not None:
                failure, self._failure = self._failure, None
                raise failure
            if self._weights is None:
                raise Error(f"{self.title} ended without answering {task.name}. Call send() after each receive()")
            if started and not self._has_taken:
                raise Error(f"{self.title} ended without taking a task. It must call receive(), and then send()")
            self.start()
            started = True

    def _watch(self, run: Callable[[], None]) -> None:
        failure = None
        try:
            run()
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                failure = error
        with self._changed:
            self._running, self._failure = False, failure
            self._changed.notify_all()
