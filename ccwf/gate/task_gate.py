"""The gate between a site's training code and its workflows, where `min_examples` and `secure` are enforced."""

import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from msgspec import structs

from ..execution.call_values import NONE
from ..execution.calls import Call, Outcome, Task
from ..protocol.events import MAX_LOGGED, Logged, Warned
from ..protocol.messages import Died, Failed, FromCode, LogLine, Progressed
from ..protocol.plan import Plan
from ..protocol.policy import SiteRules
from ..tables.shapes import ColumnShape, TableShape
from ..tables.site import INVENTED
from ..workflow.records import Score
from .own_figures import WARNINGS_STAY, entry_for_score, entry_for_value, entry_for_warning
from .private_tasks import PrivateTasks
from .rules import KEPT_BACK, logged_values_stay, too_few_examples

PROGRESS_SPACING = 1.0  # seconds; a sign of progress for each held value would tell the server how many there are
Note: TypeAlias = FromCode | LogLine | Died
"""What comes from the executor's process, or about it, other than an outcome."""


class _TaskName(NamedTuple):
    """What ties a logged value to its task. The `Call` itself is not kept for that, since it holds a model."""

    workflow: str
    round: int
    label: str


class TaskGate:
    """The check of all that the job's code returns or logs at a site, before any workflow gets it.

    What is kept back here is in no message, average, checkpoint or download, since those are made of what has passed.
    The check is in the job process, so code in the executor's process cannot turn it off. It can claim any count.

    In a secure job the site's logged values, warnings and scores are written to its own log, and none is passed on to
    the server. A workflow still gets the scores, to add them up under masks. In a private job `PrivateTasks` decides.
    """

    def __init__(
        self, site: str, rules: SiteRules, plans: Sequence[Plan], emit: Callable[[Note | Progressed | Failed], None]
    ) -> None:
        self._site = site
        self._rules = rules
        self._plans = plans
        self._secure = any(plan.secure for plan in plans)
        self._private = PrivateTasks(site, emit) if any(plan.privacy for plan in plans) else None
        self._emit = emit
        self._lock = threading.Lock()  # logged values come from another thread
        self._running: _TaskName | None = None
        self._passed: _TaskName | None = None  # the latest task to train or evaluate, if its result has passed
        self._held: list[Logged] = []
        self._values_in_log = 0
        self._last_progress = -math.inf
        self._warned: set[tuple[str, str]] = set()

    async def run(self, call: Call, run: Callable[[Call], Awaitable[Outcome]]) -> Outcome:
        """Have `run` do the call. Returns as much of its outcome as may leave the site.

        In place of a score, an update or a value that must stay, the outcome has a score with nothing but `refused`.
        """
        if self._private is not None:
            return await self._private.run(call, run)
        with self._lock:
            self._running = self._name_of(call)
        outcome = None
        try:
            outcome = await run(call)
        finally:
            self._settle_logged_values(call, None if outcome is None else examples_of(call.task, outcome.score))
        examples = examples_of(call.task, outcome.score)
        if call.task is Task.CALL:
            return self._value_as_it_may_leave(call, outcome, examples)
        if call.task not in (Task.TRAIN, Task.EVALUATE):
            return outcome
        if outcome.score.refused is not None:
            return Outcome(score=Score(refused=outcome.score.refused), state=outcome.state)
        if self._secure:
            self._emit(entry_for_score(call, self._plans[call.workflow].name, outcome.score))
        reason = too_few_examples(self._rules, examples)
        if reason is None:
            return outcome._replace(score=self._without_small_groups(call, outcome.score))
        if examples == 0:  # that a site has nobody tells of no person, but metrics that come with it may
            return Outcome(state=outcome.state)
        plan = self._plans[call.workflow]
        if call.task is Task.EVALUATE:
            self._warn(plan.name, call.round, f"its score was left out: {reason}")
        elif plan.min_clients or self._secure:  # a strict job fails with the reason
            self._warn(plan.name, call.round, f"its update was left out: {reason}")
        return Outcome(score=Score(refused=KEPT_BACK if self._secure else reason), state=outcome.state)

    def _value_as_it_may_leave(self, call: Call, outcome: Outcome, examples: float | None) -> Outcome:
        """A function that returns None says nothing of the data, and so needs no count.

        Nor does a workflow's own function at a site that has nobody, which must still give zeros to the sums.
        """
        has_nobody = call.of_workflow and examples == 0
        needs_count = (examples is not None or outcome.value != NONE) and not has_nobody
        reason = too_few_examples(self._rules, examples) if needs_count else None
        if reason is None:
            return outcome
        self._warn(self._plans[call.workflow].name, call.round, f"its result of {call.function} was left out: {reason}")
        return Outcome(score=Score(refused=KEPT_BACK if self._secure else reason), state=outcome.state)

    def _without_small_groups(self, call: Call, score: Score) -> Score:
        """Leave out each `Mean` whose count is too small, and each `AUC` with too few cases of a class."""
        kept_back = set()
        for name, part in score.pooled.items() if self.counts_examples else ():
            if reason := too_few_examples(self._rules, part.smallest_count()):
                self._warn(self._plans[call.workflow].name, call.round, f"its metric {name!r} was left out: {reason}")
                kept_back.add(name)
        if not kept_back:
            return score
        return replace(
            score,
            metrics={name: value for name, value in score.metrics.items() if name not in kept_back},
            pooled={name: part for name, part in score.pooled.items() if name not in kept_back},
        )

    @property
    def counts_examples(self) -> bool:
        return self._rules.min_examples > 0

    def lets_own_model_pass(self, counts: Iterable[float | None], workflow: int, round: int) -> bool:
        """Whether a workflow may have this site's own model. Each of the `counts` that is known of it must do."""
        reason = too_few_examples(self._rules, min((count for count in counts if count is not None), default=None))
        if reason is not None:
            self._warn(self._plans[workflow].name, round, f"its own model was left out: {reason}")
        return reason is None

    def from_code(self, note: Note) -> None:
        """Pass on what the job's code says beside its result. A logged value waits for the count of its task."""
        if self._private is not None:
            self._private.from_code(note)
        elif isinstance(note, TableShape):
            self._emit(structs.replace(note, columns=tuple(map(self._as_it_may_leave, note.columns))))
        elif isinstance(note, Logged) and self._secure:
            self._keep_logged_value(note)
        elif isinstance(note, Warned) and self._secure and note.site is not None and note.message != INVENTED:
            self._keep_warning(note)
        elif isinstance(note, Logged) and self._rules.min_examples:
            self._take_logged_value(note)
        else:
            self._emit(note)

    def _keep_logged_value(self, value: Logged) -> None:
        with self._lock:
            self._values_in_log += 1
            if self._values_in_log <= MAX_LOGGED:
                self._emit(entry_for_value(value))
            self._show_progress()

    def _keep_warning(self, warning: Warned) -> None:
        """Write a warning of the job's code to the log, and tell the server only that there is one."""
        self._warn(warning.workflow, warning.round, warning.message)
        if self._is_new(warning.workflow, WARNINGS_STAY):
            self._emit(Warned(self._site, warning.workflow, None, WARNINGS_STAY))

    def _as_it_may_leave(self, column: ColumnShape) -> ColumnShape:
        """A column with too few values is described as an empty one, or it would show what those few rows hold."""
        if too_few_examples(self._rules, column.filled):
            return structs.replace(column, holds=None, case=None, filled=0)
        return structs.replace(column, filled=0)

    def _take_logged_value(self, value: Logged) -> None:
        """Hold a value of the running task. One that comes after its task, as a script's may, goes by that task."""
        task = _TaskName(value.workflow, value.round, value._task)
        with self._lock:
            if task == self._running:
                self._hold(value)
            elif task == self._passed:
                self._emit(value)
            else:
                self._warn_of_logged_values(value)

    def _name_of(self, call: Call) -> _TaskName:
        return _TaskName(self._plans[call.workflow].name, call.round, call.label)

    def _hold(self, value: Logged) -> None:
        if len(self._held) <= MAX_LOGGED:  # one over the limit, so that the daemon says that it was reached
            self._held.append(value)
        self._show_progress()

    def _show_progress(self) -> None:
        if (now := time.monotonic()) >= self._last_progress + PROGRESS_SPACING:
            self._last_progress = now
            self._emit(Progressed())

    def _settle_logged_values(self, call: Call, examples: float | None) -> None:
        """Send the values that a task has logged, or drop them, now that its count is known."""
        passes = too_few_examples(self._rules, examples) is None
        with self._lock:
            held = self._held
            self._held = []
            self._running = None
            if call.task in (Task.TRAIN, Task.EVALUATE):
                self._passed = self._name_of(call) if passes else None
            if passes:
                for value in held:
                    self._emit(value)
            elif held:
                self._warn_of_logged_values(held[0])

    def _warn_of_logged_values(self, value: Logged) -> None:
        reason = logged_values_stay(self._rules)
        self._warn(value.workflow, value.round, f"values that it logged were left out: {reason}")

    def _warn(self, workflow: str, round: int | None, message: str) -> None:
        """Warn once. In a secure job even the fact that a count is too small stays in the log."""
        if self._is_new(workflow, message):
            warning = Warned(self._site, workflow, round, message)
            self._emit(entry_for_warning(warning) if self._secure else warning)

    def _is_new(self, workflow: str, message: str) -> bool:
        is_new = (workflow, message) not in self._warned
        self._warned.add((workflow, message))
        return is_new


def examples_of(task: Task, score: Score) -> float | None:
    """Return the count that the job's code gave with the result of a task, if it gave one."""
    gives_count = task in (Task.TRAIN, Task.EVALUATE, Task.SUBMIT_MODEL, Task.CALL)
    has_count = gives_count and score.counted and not score.refused
    return score.examples - score.rounded_up_by if has_count else None
