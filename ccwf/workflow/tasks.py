"""Calls into a job's training code, and checks of what comes back."""

import copy
import logging
import operator
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..errors import Error, describe
from ..tensors.files import read_model
from ..tensors.layout import TensorError
from ..tensors.packed import Packed, pack, pack_update
from ..tensors.stored import Stored
from .context import Context, Result, derive_seed
from .events import Logged
from .executor import Executor
from .plan import Workflow
from .records import Score
from .shelf import RECOVERY, Point, Shelf
from .sources import MODEL_FILES
from .state import State

T = TypeVar("T")
MAX_EXAMPLES = 2**53  # up to which float64 counts exactly
MAX_METRICS = 1000
MAX_NAME = 200
log = logging.getLogger("ccwf.engine")


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job as every participant derives it from the signed order and bundle."""

    id: str = ""
    folder: Path
    sites: tuple[str, ...]
    seed: int
    model: str | None
    executor: Executor | None
    params: dict[str, Any]
    workflows: tuple[Workflow, ...]


class Moment(NamedTuple):
    """When a task runs."""

    workflow: int
    view: int
    line: Mapping[int, int]
    round: int


class _Finished(NamedTuple):
    """An update that is kept until its round is committed, with what it was made from and the state that it left."""

    inputs: tuple[int, bytes, bytes]
    model: Packed | None
    score: Score
    state: Stored


class Tasks:
    """`call` runs a function in the thread that belongs to the job's code, so that the loop goes on serving peers."""

    def __init__(
        self,
        job: Job,
        site: str,
        data: Path | None,
        directory: Path,
        call: Callable[[Callable[[], Any]], Awaitable[Any]],
        on_logged: Callable[[Logged], None],
    ) -> None:
        self.job, self.site, self.data, self.directory = job, site, data, directory
        self._call, self._on_logged = call, on_logged
        self.offered: set[str] | None = None
        self._states, self._own = Shelf(directory / RECOVERY, "state"), Shelf(directory / RECOVERY, "own")
        self._state = State(self._states)
        self._cache: dict[Any, Any] = {}
        self._finished: dict[int, _Finished] = {}

    async def load(self) -> None:
        if self.offered is None and (executor := self.job.executor):
            self.offered = await self.guarded(lambda: executor.load(self._blank_context(Moment(0, 0, {}, 0))))
        self.offered = self.offered or set()

    async def export(self, which: str, model: Packed | None) -> None:
        executor, directory = self.job.executor, self.directory / "models"
        if executor is not None and type(executor).export is not Executor.export:
            await self.load()
            await self.guarded(lambda: executor.export(which, None if model is None else model.copy(), directory))

    async def initial_model(self, moment: Moment) -> Packed:
        return await self.guarded(lambda: self._initial_model(self._context(moment)))

    async def train(self, model: Packed, moment: Moment) -> tuple[Packed, Score]:
        """With no examples, or a score that says `refused`, the model that comes back is `model` itself."""
        return await self.guarded(lambda: self._train_once(model, moment))

    async def evaluate(self, model: Packed, moment: Moment) -> Score:
        return await self.guarded(lambda: _score(self._execute("evaluate", model, self._context(moment)), {}))

    async def own_model(self, moment: Moment) -> Packed | None:
        if "submit_model" in (self.offered or ()):
            return await self.guarded(lambda: pack(self._execute("submit_model", None, self._context(moment)).weights))
        point = self._own.latest(moment.line)
        return None if point is None else (await self.guarded(lambda: self._own.read(point))).models[0]

    def forget_updates(self, through: float) -> None:
        for round in list(self._finished):
            if round <= through:
                self._finished.pop(round, None)

    def prune(self, now: Point, line: Mapping[int, int]) -> None:
        for shelf in filter(None, (self._states, self._own)):
            shelf.prune(now, [shelf.latest(line), shelf.latest({v: r for v, r in line.items() if v != now.view})])

    async def guarded(self, function: Callable[[], T]) -> T:
        def run() -> T:
            try:
                return function()
            except BaseException as error:  # sys.exit too
                if not isinstance(error, Error):
                    log.error("the job's code raised an exception", exc_info=error)
                raise Error(describe(error, self.job.folder)) from None
            finally:
                if self.job.executor is not None and self.offered is not None:
                    self.job.executor.release()

        result: T = await self._call(run)
        return result

    def _context(self, moment: Moment) -> Context:
        self._state.enter(moment.view, moment.line, moment.round)
        return self._blank_context(moment)

    def _blank_context(self, moment: Moment) -> Context:
        (workflow, _, controller), round = self.job.workflows[moment.workflow], moment.round
        return Context(
            site=self.site,
            sites=self.job.sites,
            round=round,
            total_rounds=controller.num_rounds,
            job_id=self.job.id,
            params=copy.deepcopy(self.job.params),
            data=self.data,
            workdir=self.directory / "work",
            seed=derive_seed(self.job.seed, workflow, round, self.site),
            job_seed=self.job.seed,
            state=self._state.values,
            cache=self._cache,
            _sink=lambda name, value: self._on_logged(Logged(self.site, workflow, round, _name(name), value)),
        )

    def _keep(self, ctx: Context) -> None:
        self._state.save(ctx.state)
        self._cache = ctx.cache

    def _initial_model(self, ctx: Context) -> Packed:
        source = self.job.model
        if source is None and "model" in (self.offered or ()):
            return pack(self._execute("model", None, ctx).weights)
        if source is None:
            raise Error("the workflow needs a model to start from, but job.yaml has no `model`")
        if source.lower().endswith(MODEL_FILES):
            if "{data}" in source and self.data is None:
                raise Error(f"the model is {source}, but this site has no data path; give one with --data")
            path = source.replace("{site}", self.site).replace("{data}", str(self.data))
            model = pack(read_model(self.job.folder / path))
        else:
            module, _, name = source.partition(":")
            model = pack(operator.attrgetter(name)(import_module(module))(ctx))
            self._keep(ctx)
        if not model.layout.tensors:
            raise Error(f"the model {source} has no tensors")
        return model

    def _execute(self, task: str, model: Packed | None, ctx: Context) -> Result:
        if self.job.executor is None or task not in (self.offered or ()):
            raise Error(f"the workflow needs `{task}`, which the job's executor does not offer")
        result = self.job.executor.execute(task, model.copy() if model else {}, ctx)
        if not isinstance(result, Result):
            raise Error(f"{task} must return a ccwf.Result, not {type(result).__name__}")
        self._keep(ctx)
        return result

    def _train_once(self, model: Packed, moment: Moment) -> tuple[Packed, Score]:
        """After a recovery, an update whose model and state are what they were is not trained again."""
        ctx = self._context(moment)
        inputs = (moment.workflow, Stored(b"", [model]).digest(), self._state.digest)
        done = self._finished.pop(moment.round, None)
        self.forget_updates(moment.round - 2)  # for workflows that commit seldom
        if done is not None and done.inputs == inputs:
            self._state.adopt(done.state)
        else:
            done = _Finished(inputs, *self._train(model, ctx), self._state.snapshot)
        self._finished[moment.round] = done
        later = self.job.workflows[moment.workflow + 1 :]
        wanted = any("own_model" in workflow.controller.needs() for workflow in later)
        if done.model is not None and wanted and "submit_model" not in (self.offered or ()):
            self._own.write(Point(moment.view, moment.round), Stored(b"", [done.model]))
        return done.model or model, done.score

    def _train(self, model: Packed, ctx: Context) -> tuple[Packed | None, Score]:
        began = time.perf_counter()
        result = self._execute("train", model, ctx)
        seconds = {"train": time.perf_counter() - began}
        try:
            score = _score(result, seconds)
            if score.examples == 0:
                return None, score
            trained, omitted = pack_update(result.weights, model, result.difference)
            trained.check_finite()
        except TensorError as error:
            return None, Score(refused=str(error))
        return trained, replace(score, omitted=omitted, scores_input=bool(result.scores_input))


def _score(result: Result, seconds: dict[str, float]) -> Score:
    examples = _number(result.examples, "examples")
    if not (0 <= examples <= MAX_EXAMPLES and examples.is_integer()):
        raise TensorError(f"examples must be a whole number of 0 or more, not {result.examples}")
    if not isinstance(result.metrics, Mapping) or len(result.metrics) > MAX_METRICS:
        raise Error(f"metrics must be a dict from at most {MAX_METRICS:,} names to numbers")
    metrics = {_name(name): _number(value, f"the metric {name!r}") for name, value in result.metrics.items()}
    return Score(int(examples), metrics, seconds)


def _name(name: object) -> str:
    if not isinstance(name, str) or len(name) > MAX_NAME:
        raise Error(f"a metric's name must be text of at most {MAX_NAME} characters, not {repr(name)[:MAX_NAME]}")
    return name.encode(errors="replace").decode()


def _number(value: Any, what: str) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise Error(f"{what} must be one number, not {type(value).__name__}")
