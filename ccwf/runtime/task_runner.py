"""A site's tasks, one at a time, with what recovery needs of them: state that rolls back, and updates done once."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from ..errors import TaskError
from ..execution.call_values import PackedValue
from ..execution.calls import Call, Outcome, Task
from ..execution.failed_tasks import TASKS_OF_A_ROUND, absent_on_error
from ..execution.loaded_job import LoadedJob
from ..execution.starting_values import with_starting_values
from ..gate.filter_gate import FilterGate
from ..gate.task_gate import TaskGate, examples_of
from ..protocol.events import Warned
from ..storage.recovery_files import RECOVERY, STATE, Point, RecoveryFiles, line_up_to
from ..storage.starting_weights import read_starting_weights
from ..tensors.average import Offload
from ..tensors.buffers import LARGE
from ..tensors.frozen.known_parts import KnownParts
from ..tensors.frozen.split_model import content_checksum
from ..tensors.local_tensors import LocalTensors, local_tensors_in, with_other_local_tensors
from ..tensors.packed import Packed, Source
from ..tensors.patients.terms import PatientSumTerms
from ..tensors.snapshot_file import SnapshotFile
from ..workflow.executor import Executor
from ..workflow.records import Score
from .alone_models import AloneModels, KeptModel
from .kept_updates import KeptUpdates, TrainingInputs
from .own_models import OwnModels, examples_in
from .repeated_training import RepeatedTraining
from .task_state import Emit, TaskPosition, TaskState

T = TypeVar("T")
Runner: TypeAlias = Callable[[Call], Awaitable[Outcome]]
"""Runs a call in another process, and may raise a TaskError.

It leads to `ExecutorProcess.run` in process/executor_process.py, or on the backends `pool` and `ray` to
`Dispatcher.run` in simulation/pool/dispatcher.py. Either way the call ends in `UserCode.run`.
"""
STRAGGLER_PATIENCE = 5.0  # seconds that the end of a job waits for a task whose result nobody wants


class TaskRunner:
    """The engine's way to a site's training code. It turns each task into a `Call`, and saves the state that results.

    Each outcome passes the `gate` and the job's filters before anything else sees it.

    With `reuse`, an update is kept until its round is committed, and a new view does not train it again.
    """

    def __init__(
        self,
        job: LoadedJob,
        site: str,
        directory: Path,
        run: Runner,
        offload: Offload,
        emit: Emit,
        *,
        gate: TaskGate,
        reuse: bool = True,
        known_parts: KnownParts | None = None,
    ) -> None:
        self.job = job
        self.site = site
        self.directory = directory
        self.offload = offload
        self.known_parts = known_parts or KnownParts(offload)
        self.offered: frozenset[str] | None = None
        """The tasks that the job's code offers, once it is loaded."""
        self.earlier_outputs: dict[str, Packed] = {}
        """What tasks get as `ctx.results`, by workflow name. The site's role fetches them before a workflow runs."""
        self._run = run
        self._emit = emit
        self._gate = gate
        self._filters = FilterGate(job, site, directory, offload, emit, self.known_parts)
        self._reuse = reuse
        self._state_files = RecoveryFiles(directory / RECOVERY, STATE)
        self._own_models = OwnModels(directory, offload)
        self._alone = AloneModels(directory, offload)
        self._state = TaskState(job, site, self._state_files, offload, emit)
        self.await_note_in = self._state.await_note_in
        self.stop_awaiting_note = self._state.stop_awaiting_note
        self._updates = KeptUpdates()
        self._repeats = RepeatedTraining()
        self._counted_view = 0
        self._calls: Counter[tuple[Task, int]] = Counter()  # in that view, by task and round
        self._finishing = False
        self._had_large_model = False
        self._turn = asyncio.Lock()
        self._current: asyncio.Task[Any] | None = None

    @property
    def runs_scripts(self) -> bool:
        return self.job.executor is not None and self.job.executor._runs_scripts

    @property
    def exports(self) -> bool:
        """Whether the executor writes results in formats of its own."""
        return self.job.executor is not None and type(self.job.executor)._export is not Executor._export

    async def load(self) -> None:
        if self.offered is None:
            self.offered = (await self._run(Call(Task.LOAD, self.site))).offered

    async def export(self, result: str, model: Packed | None) -> None:
        """Have the executor write a result in its own formats, if it has any. With None, it removes those files."""
        if self.exports:
            await self._run(Call(Task.EXPORT, self.site, model=model, result=result))

    async def free_memory(self) -> None:
        """Have the executor's process give back what it keeps for the next round, unless it is still busy."""
        if self._had_large_model and self._current is None:
            self._had_large_model = False
            await self._run(Call(Task.FREE_MEMORY, self.site))

    async def initial_model(self, position: TaskPosition) -> Source:
        # The function may also set up ctx.state, which would undo what a site has trained alone.
        has_trained = self._is_alone(position) and await self._alone.latest(position) is not None
        work = self._build_apart(position) if has_trained else self._call(Task.MODEL, None, position)
        model = (await self._in_turn(work)).model
        assert model is not None
        return model

    async def train(self, model: Packed, position: TaskPosition, stored: Outcome | None = None) -> Outcome:
        """Return the update, its score and the state that it left. It has no model without examples, or if refused.

        A `stored` outcome of this very training takes its place, and the site goes on with that one's state.
        """
        return await self._in_turn(self._train(model, position, stored))

    async def evaluate(self, model: Packed, position: TaskPosition, local: LocalTensors | None = None) -> Score:
        """`local` stands in for the site's latest local tensors, for this task only."""
        return (await self._in_turn(self._call(Task.EVALUATE, model, position, local))).score

    async def evaluate_as_alone(self, model: Packed, position: TaskPosition) -> Score:
        """Score with the state and the local tensors of the site's model trained alone. Its own stay as they are."""
        kept = await self._alone.chosen(position.line)
        assert kept is not None
        return (await self._in_turn(self._call(Task.EVALUATE, model, position, apart=kept.ctx_state))).score

    async def keep(self, model: Packed, state: Mapping[str, Any], position: TaskPosition, best: bool) -> None:
        await self._in_turn(self._alone.keep(model, state, position, best))

    async def kept(self, position: TaskPosition) -> KeptModel | None:
        return await self._with_known_parts(await self._alone.latest(position))

    async def chosen_alone(self, line: Mapping[int, int]) -> KeptModel | None:
        """What stands for this site's training alone, for the site's own use."""
        return await self._with_known_parts(await self._alone.chosen(line))

    async def alone_model(self, position: TaskPosition) -> Source | None:
        """The model that this site trained alone, after the same filters and rules as its own model."""
        if (kept := await self.chosen_alone(position.line)) is None:
            return None
        model = await self._filters.as_own_model(kept.model, position.workflow, position.round, "alone")
        return self._if_it_may_leave(model, [kept.body.examples], position)

    async def _with_known_parts(self, kept: KeptModel | None) -> KeptModel | None:
        return kept and kept._replace(model=await self.known_parts.from_file(kept.model))

    async def call(self, function: str, value: PackedValue, position: TaskPosition, has_deadline: bool) -> PackedValue:
        """Return what a function of the job returns. Raises a TaskError if it fails, or if its result must stay."""
        work = self._call(Task.CALL, None, position, function=function, value=value, has_deadline=has_deadline)
        outcome = await self._in_turn(work)
        if outcome.value is None:
            raise TaskError(self.site, f"the result of {function} was kept back: {outcome.score.refused}")
        return outcome.value

    async def sum_of_patients(
        self, function: str, value: PackedValue, position: TaskPosition, terms: PatientSumTerms
    ) -> PackedValue:
        """Return the clipped sum of the rows that a function yields. It has no noise, so no workflow may get it."""
        work = self._call(Task.CALL, None, position, function=function, value=value, private_sum=terms)
        outcome = await self._in_turn(work)
        if outcome.value is None:
            raise TaskError(self.site, "the function of a private_sum gave no sum")
        return outcome.value

    async def prepare_local_tensors(self, position: TaskPosition) -> None:
        await self._in_turn(self._state_with_local_tensors(position))

    async def first_local_tensors(self, position: TaskPosition) -> LocalTensors:
        """Their first values, for a model from before the site had any. The site's own stay as they are."""
        local = local_tensors_in((await self._in_turn(self._build_apart(position))).state)
        assert local is not None
        return local

    async def own_model(self, position: TaskPosition) -> Source | None:
        """The model that this site trained last, or that its code submits. None if it has none that may leave."""
        point = self._own_models.files.latest(position.line)
        if not self._submits_model:
            if point is None:
                return None
            saved = await self._own_models.read(point)
            update = await self.known_parts.from_file(saved.models[0])
            own = await self._filters.as_own_model(update, position.workflow, position.round)
            return self._if_it_may_leave(own, [examples_in(saved)], position)
        earlier = self.job.workflows[: position.workflow]
        others_trained = any("train" in workflow.controller.needs() for workflow in earlier)
        if point is None and others_trained and not self.job.from_first_release:
            return None
        submitted = await self._in_turn(self._call(Task.SUBMIT_MODEL, None, position))
        counts = [examples_of(Task.SUBMIT_MODEL, submitted.score)]
        if point is not None and self._gate.counts_examples:
            counts.append(examples_in(await self._own_models.read(point)))
        return self._if_it_may_leave(submitted.model, counts, position)

    def _if_it_may_leave(
        self, model: Source | None, counts: list[float | None], position: TaskPosition
    ) -> Source | None:
        return model if self._gate.lets_own_model_pass(counts, position.workflow, position.round) else None

    async def finish(self, position: TaskPosition) -> bool:
        """Let the site's scripts run to their ends. False if one is still busy with a task that was left behind."""
        if self._current is not None and not self._finishing:
            _, busy = await asyncio.wait([self._current], timeout=STRAGGLER_PATIENCE)
            if busy:
                return False
        self._finishing = True
        await self._in_turn(self._call(Task.FINISH, None, position))
        return True

    async def close(self) -> None:
        if (task := self._current) is not None:
            task.cancel()
            await asyncio.wait([task])

    def warn_as_code(self, warning: Warned) -> None:
        """Give the gate a warning, as if it came from the job's code."""
        self._gate.from_code(warning)

    def forget_updates(self, through: float) -> None:
        self._updates.forget(through)

    def release_files(
        self, now: Point, line: Mapping[int, int], commits: Sequence[Point], ends: Sequence[Point]
    ) -> Iterator[Path]:
        """The files of states and of own models that no recovery can need any more.

        The `commits` may yet become results, and so need the states that hold their local tensors. A resume may go
        back to any of the `ends`.
        """
        earlier_views = {view: round for view, round in line.items() if view != now.view}
        of_commits = [line_up_to(commit, line) for commit in commits if self.job.local]
        of_ends = [line_up_to(end, line) for end in ends]
        models = (self._own_models.files, self._alone.latest_files, self._alone.best_files)
        for files, more in ((self._state_files, of_commits + of_ends), *((each, of_ends) for each in models)):
            yield from files.release(now, [files.latest(each) for each in (line, earlier_views, *more)])

    @property
    def _submits_model(self) -> bool:
        """Whether the site's own model comes from its code. That no longer has it, once it has trained alone since."""
        if Task.SUBMIT_MODEL not in (self.offered or ()) or not self._filters.lets_code_submit_model:
            return False
        alone = [each.controller._trains_alone for each in self.job.workflows if "train" in each.controller.needs()]
        return alone == sorted(alone, reverse=True)

    def _is_alone(self, position: TaskPosition) -> bool:
        return self.job.alone_index(position.workflow) is not None

    def _state_for(self, position: TaskPosition) -> TaskState | AloneModels:
        return self._alone if self._is_alone(position) else self._state

    async def _in_turn(self, work: Coroutine[Any, Any, T]) -> T:
        """Do `work` after the task before it. Once begun, it is finished even if its caller is cancelled.

        The job's code cannot be interrupted anyway, and its state and its update must not be lost half-way.
        """
        try:
            await self._turn.acquire()
        except BaseException:
            work.close()
            raise
        task = asyncio.create_task(work)
        self._current = task
        task.add_done_callback(self._end_turn)
        await asyncio.wait([task])  # unlike asyncio.shield, it never logs the error of a task whose caller has left
        return task.result()

    def _end_turn(self, task: asyncio.Task[Any]) -> None:
        self._current = None
        self._turn.release()
        if not task.cancelled():
            task.exception()  # marks the error as seen: it is in the log, and its caller may be gone

    async def _state_with_local_tensors(self, position: TaskPosition) -> SnapshotFile:
        """Return the site's state, which gets its local tensors first if it has none: they come from no other site."""
        state = await self._state_for(position).at(position)
        if self.job.local and local_tensors_in(state) is None:
            state = (await self._call(Task.MODEL, None, self._at_start(position))).state
        return state

    async def _build_apart(self, position: TaskPosition) -> Outcome:
        """Build the first model with an empty state, and save nothing."""
        await self._state_for(position).at(position)  # which fails a strict job if the site has lost its state
        call = Call(Task.MODEL, self.site, position.workflow, self._at_start(position).round)
        return await self._gate.run(call, self._run_and_complete)

    def _at_start(self, position: TaskPosition) -> TaskPosition:
        """Where the first model is built, so that its `ctx.seed` does not depend on when the site joins."""
        return position._replace(round=self.job.plans[position.workflow].start_round)

    async def _call(
        self,
        task: Task,
        model: Packed | None,
        position: TaskPosition,
        stand_in: LocalTensors | None = None,
        *,
        function: str = "",
        value: PackedValue | None = None,
        has_deadline: bool = False,
        private_sum: PatientSumTerms | None = None,
        apart: SnapshotFile | None = None,
    ) -> Outcome:
        """With `apart`, the task gets that in place of the site's state, and what it makes of it is dropped."""
        if apart is not None:
            state = apart
        elif task in (Task.MODEL, Task.CALL, Task.FINISH):  # which are given no local tensors
            state = await self._state_for(position).at(position)
        else:
            state = await self._state_with_local_tensors(position)
        self._repeats.enter(position.workflow, position.view, position.line)
        repeats_training = self._repeats.is_ahead
        if task is Task.TRAIN and self._reuse:
            self._repeats.train(position.round)
        self._had_large_model |= model is not None and model.layout.nbytes >= LARGE
        controller = self.job.workflows[position.workflow].controller
        call = Call(
            task=task,
            site=self.site,
            workflow=position.workflow,
            round=position.round,
            model=model,
            state=state if stand_in is None else with_other_local_tensors(state, stand_in),
            repeats_training=repeats_training,
            turn=self._next_turn(task, position),
            function=function,
            value=value,
            has_deadline=has_deadline or controller.leaves_stragglers,
            of_workflow=task is Task.CALL and function in controller.site_functions(),
            private_sum=private_sum,
        )
        outcome = await self._filters.run(call, lambda filtered: self._gate.run(filtered, self._run_and_complete))
        self._had_large_model |= any(each and each.nbytes >= LARGE for each in (value, outcome.value))
        if stand_in is not None:
            outcome = outcome._replace(state=with_other_local_tensors(outcome.state, local_tensors_in(state)))
        if task is not Task.FINISH and apart is None:  # nothing reads the state after FINISH
            await self._state_for(position).save(outcome.state)
        return outcome

    async def _run_and_complete(self, call: Call) -> Outcome:
        """Have the job's code do a call, and give its update the frozen part that it has left out.

        The first model gets the values of the other job's model that this one starts from, if it does.
        """
        plan = self.job.plans[call.workflow]
        call = call._replace(outputs=dict(self.earlier_outputs))
        if plan.absent_on_error and call.task in TASKS_OF_A_ROUND:
            outcome = await absent_on_error(
                call, self._run, lambda message: self._emit(Warned(self.site, plan.name, call.round, message))
            )
        else:
            outcome = await self._run(call)
        if call.task is Task.MODEL and self.job.start_from is not None:
            start, were_local = await self.offload(read_starting_weights, self.directory, self.job.start_from)
            sets_local = local_tensors_in(call.state) is None
            outcome = await self.offload(with_starting_values, outcome, start, were_local, sets_local)
        if call.model is None or outcome.model is None:
            return outcome
        return outcome._replace(model=await self.known_parts.complete(outcome.model, call.model))

    def _next_turn(self, task: Task, position: TaskPosition) -> int:
        """Count the calls of a task in a round. A call that is done again after a fault gets the same number."""
        if position.view != self._counted_view:
            self._counted_view = position.view
            self._calls.clear()
        turn = self._calls[task, position.round]
        self._calls[task, position.round] += 1
        return turn

    async def _train(self, model: Packed, position: TaskPosition, stored: Outcome | None) -> Outcome:
        """Train, unless an earlier view has left an update that was trained from the same model and state."""
        if stored is not None:
            await self._state_for(position).at(position)  # so that the state is saved under this view and round
            whole = stored.model and await self.known_parts.complete(stored.model, model)
            outcome = await self._use_again(stored._replace(model=whole), position)
        elif self._reuse:
            inputs = await self._inputs(model, position)
            kept = self._updates.take(position.round, position.view, inputs)
            if kept is None:
                self._updates.make_room(position.round)
                outcome = await self._call(Task.TRAIN, model, position)
            else:
                outcome = await self._use_again(kept, position)
            self._updates.keep(position.round, position.view, inputs, outcome)
        else:
            outcome = await self._call(Task.TRAIN, model, position)
        if self._is_alone(position):
            self._alone.note_training(outcome)
        else:
            await self._save_own_model(outcome, position)
        return outcome

    async def _use_again(self, trained: Outcome, position: TaskPosition) -> Outcome:
        self._repeats.enter(position.workflow, position.view, position.line)
        self._repeats.reuse(position.round)
        await self._state_for(position).save(trained.state)
        return trained

    async def _inputs(self, model: Packed, position: TaskPosition) -> TrainingInputs:
        await self._state_with_local_tensors(position)  # which sets the state's digest
        is_large = model.layout.nbytes >= LARGE
        digest = await self.offload(content_checksum, model) if is_large else content_checksum(model)
        return TrainingInputs(position.workflow, self._state_for(position).digest, digest)

    async def _save_own_model(self, trained: Outcome, position: TaskPosition) -> None:
        """Keep what a later workflow needs, if one will ask for this site's own model."""
        if not any("own_model" in later.controller.needs() for later in self.job.workflows[position.workflow + 1 :]):
            return
        if self._submits_model:
            await self._own_models.save_count(trained, position, lowest=self._gate.counts_examples)
        else:
            await self._own_models.save(trained, position)
