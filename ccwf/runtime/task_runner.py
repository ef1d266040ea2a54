"""A site's tasks, one at a time, with what recovery needs of them: state that rolls back, and updates done once."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ..execution.loaded_job import LoadedJob
from ..execution.user_code import Call, Outcome
from ..storage.recovery_files import RECOVERY, Point, RecoveryFiles
from ..tensors.average import Offload
from ..tensors.buffers import LARGE
from ..tensors.packed import Packed, Source
from ..tensors.snapshot_file import SnapshotFile
from ..workflow.executor import Executor
from ..workflow.records import Score
from .repeated_training import RepeatedTraining
from .task_state import Emit, TaskPosition, TaskState

Runner: TypeAlias = Callable[[Call], Awaitable[Outcome]]
"""Runs a call off the loop: in the job process's main thread, or at a pool's worker."""
CHEAP = 1.0  # seconds of training that are not worth a second copy of a large model
STRAGGLER_PATIENCE = 5.0  # seconds that the end of a job waits for a task whose result nobody wants


class _Finished(NamedTuple):
    inputs: tuple[int, bytes, bytes]
    outcome: Outcome
    view: int
    """The last in which it was asked for. A workflow that asks again in the same view means to train again."""


class TaskRunner:
    """With `reuse`, an update is kept until its round is committed, and a new view does not train it again."""

    def __init__(
        self, job: LoadedJob, site: str, directory: Path, run: Runner, offload: Offload, emit: Emit, reuse: bool = True
    ) -> None:
        self.job, self.site, self.directory = job, site, directory
        self._run, self.offload, self._reuse = run, offload, reuse
        self.offered: frozenset[str] | None = None
        self._states, self._own = (
            RecoveryFiles(directory / RECOVERY, "state"),
            RecoveryFiles(directory / RECOVERY, "own"),
        )
        self._state = TaskState(job, site, self._states, offload, emit)
        self._finished: dict[int, _Finished] = {}
        self._repeats = RepeatedTraining()
        self._counted_view = 0
        self._calls: Counter[tuple[str, int]] = Counter()  # in that view, by task and round
        self._finishing = False
        self._turn = asyncio.Lock()
        self._current: asyncio.Task[Outcome] | None = None

    async def load(self) -> None:
        if self.offered is None:
            self.offered = (await self._run(Call("load", self.site))).offered

    async def export(self, which: str, model: Packed | None) -> None:
        if self.job.executor is not None and type(self.job.executor)._export is not Executor._export:
            await self._run(Call(f"export {which}", self.site, model=model))

    async def initial_model(self, moment: TaskPosition) -> Source:
        model = (await self._in_turn(self._task("model", None, moment))).model
        assert model is not None
        return model

    async def train(self, model: Packed, moment: TaskPosition) -> tuple[Source, Score]:
        """With no examples, or a score that says `refused`, the model that comes back is `model` itself."""
        outcome = await self._in_turn(self._train(model, moment))
        return outcome.model or model, outcome.score

    async def evaluate(self, model: Packed, moment: TaskPosition) -> Score:
        return (await self._in_turn(self._evaluate(model, moment))).score

    async def own_model(self, moment: TaskPosition) -> Source | None:
        """None if the job has trained a model, and this site had no part in that."""
        point = self._own.latest(moment.line)
        if "submit_model" not in (self.offered or ()):
            return None if point is None else (await self.offload(self._own.read, point)).models[0]
        earlier = self.job.workflows[: moment.workflow]
        others_trained = any("train" in workflow.controller.needs() for workflow in earlier)
        if point is None and others_trained and not self.job.from_first_release:
            return None
        return (await self._in_turn(self._task("submit_model", None, moment))).model

    @property
    def runs_scripts(self) -> bool:
        return self.job.executor is not None and self.job.executor._runs_scripts

    async def finish(self, moment: TaskPosition) -> bool:
        """Let the site's scripts run to their ends. False if one is still busy with a task that was left behind."""
        if self._current is not None and not self._finishing:
            _, busy = await asyncio.wait([self._current], timeout=STRAGGLER_PATIENCE)
            if busy:
                return False
        self._finishing = True
        await self._in_turn(self._finish(moment))
        return True

    async def close(self) -> None:
        if (task := self._current) is not None:
            task.cancel()
            await asyncio.wait([task])

    def forget_updates(self, through: float) -> None:
        self._finished = {round: done for round, done in self._finished.items() if round > through}

    def release_files(self, now: Point, line: Mapping[int, int]) -> Iterator[Path]:
        for shelf in filter(None, (self._states, self._own)):
            before = {view: round for view, round in line.items() if view != now.view}
            yield from shelf.release(now, [shelf.latest(line), shelf.latest(before)])

    async def _in_turn(self, work: Coroutine[Any, Any, Outcome]) -> Outcome:
        """A task that has begun runs to its end even if its caller is cancelled, as its thread does anyway."""
        try:
            await self._turn.acquire()
        except BaseException:
            work.close()
            raise
        task = self._current = asyncio.create_task(work)
        task.add_done_callback(self._end_turn)
        await asyncio.wait([task])  # unlike asyncio.shield, it never logs the error of a task whose caller has left
        return task.result()

    def _end_turn(self, task: asyncio.Task[Outcome]) -> None:
        self._current = None
        self._turn.release()
        if not task.cancelled():
            task.exception()  # it is in the log, and its caller may be gone

    async def _evaluate(self, model: Packed, moment: TaskPosition) -> Outcome:
        self._repeats.enter(moment.workflow, moment.view, moment.line)
        return await self._task("evaluate", model, moment, self._repeats.is_ahead)

    async def _finish(self, moment: TaskPosition) -> Outcome:
        state = await self._state.at(moment)
        return await self._run(Call("finish", self.site, moment.workflow, moment.round, state=state))

    async def _task(
        self, task: str, model: Packed | None, moment: TaskPosition, repeats_training: bool = False
    ) -> Outcome:
        state = await self._state.at(moment)
        turn = self._next_turn(task, moment)
        call = Call(task, self.site, moment.workflow, moment.round, model, state, repeats_training, turn)
        outcome = await self._run(call)
        await self._state.save(outcome.state)
        return outcome

    def _next_turn(self, task: str, moment: TaskPosition) -> int:
        """The number of this call among its like, by which a call that is done again after a fault is recognised."""
        if moment.view != self._counted_view:
            self._counted_view = moment.view
            self._calls.clear()
        self._calls[task, moment.round] += 1
        return self._calls[task, moment.round] - 1

    async def _train(self, model: Packed, moment: TaskPosition) -> Outcome:
        outcome = await (self._train_once(model, moment) if self._reuse else self._task("train", model, moment))
        wanted = any("own_model" in later.controller.needs() for later in self.job.workflows[moment.workflow + 1 :])
        if outcome.model is not None and wanted:
            # Code that answers `submit_model` keeps its own model, so the file only shows that it has trained one.
            own = SnapshotFile(b"", [] if "submit_model" in (self.offered or ()) else [await outcome.model.load()])
            await self.offload(self._own.write, Point(moment.view, moment.round), own)
        return outcome

    async def _train_once(self, model: Packed, moment: TaskPosition) -> Outcome:
        large, given = model.layout.nbytes >= LARGE, SnapshotFile(b"", [model])
        await self._state.at(moment)
        self._repeats.enter(moment.workflow, moment.view, moment.line)
        before = (moment.workflow, self._state.digest)
        hashing = asyncio.ensure_future(self.offload(given.digest)) if large else None  # beside the training

        async def inputs() -> tuple[int, bytes, bytes]:
            return *before, await hashing if hashing else given.digest()

        done = self._finished.pop(moment.round, None)
        if done and done.view != moment.view and done.inputs == await inputs():
            await self._state.save(done.outcome.state)
            self._repeats.reuse(moment.round)
        else:
            done = self._finished.get(moment.round - 1)
            cheap = large and done is not None and done.outcome.score.seconds.get("train", 0) < CHEAP
            cheap = cheap and (self.job.stateless or not self.runs_scripts)  # a script cannot train a round twice
            del done
            self.forget_updates(moment.round - (1 if cheap else 2))  # older ones are of workflows that commit seldom
            outcome = await self._task("train", model, moment, self._repeats.train(moment.round))
            done = _Finished(await inputs(), outcome, moment.view)
        self._finished[moment.round] = done._replace(view=moment.view)
        return done.outcome
