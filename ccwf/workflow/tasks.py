"""Calls into a job's training code, and checks of what comes back."""

import copy
import logging
import operator
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from ..errors import Error, describe
from ..tensors.files import read_model
from ..tensors.layout import TensorError
from ..tensors.packed import Packed, pack
from .context import Context, Result, derive_seed
from .events import Logged
from .executor import Executor
from .plan import Workflow
from .records import Score
from .values import check_value

T = TypeVar("T")
MAX_EXAMPLES = 2**53  # up to which float64 counts exactly
MAX_METRICS = 1000
MAX_NAME = 200
log = logging.getLogger("ccwf.engine")


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job as every participant derives it from the signed order and bundle."""

    folder: Path
    sites: tuple[str, ...]
    seed: int
    model: str | None
    executor: Executor | None
    params: dict[str, Any]
    workflows: tuple[Workflow, ...]


@dataclass(kw_only=True)
class Tasks:
    """`call` runs a function in the thread that belongs to the job's code, so that the loop goes on serving peers."""

    job: Job
    site: str
    data: Path | None
    workdir: Path
    call: Callable[[Callable[[], Any]], Awaitable[Any]]
    on_logged: Callable[[Logged], None]
    offered: set[str] | None = None
    _state: dict[str, Any] = field(default_factory=dict)
    _cache: dict[Any, Any] = field(default_factory=dict)

    async def load(self) -> None:
        if self.offered is None:
            self.offered = await self.guarded(self.job.executor.load) if self.job.executor else set()

    async def initial_model(self, workflow: str, round: int) -> Packed:
        return await self.guarded(lambda: self._initial_model(self._context(workflow, round)))

    async def train(self, model: Packed, workflow: str, round: int) -> tuple[Packed, Score]:
        """With no examples, or a score that says `refused`, the model that comes back is `model` itself."""
        return await self.guarded(lambda: self._train(model, self._context(workflow, round)))

    async def evaluate(self, model: Packed, workflow: str, round: int) -> Score:
        return await self.guarded(lambda: _score(self._execute("evaluate", model, self._context(workflow, round)), {}))

    async def guarded(self, function: Callable[[], T]) -> T:
        def run() -> T:
            try:
                return function()
            except BaseException as error:  # sys.exit too
                if not isinstance(error, Error):
                    log.error("the job's code raised an exception", exc_info=error)
                raise Error(describe(error, self.job.folder)) from None

        result: T = await self.call(run)
        return result

    def _context(self, workflow: str, round: int) -> Context:
        return Context(
            site=self.site,
            sites=self.job.sites,
            round=round,
            params=copy.deepcopy(self.job.params),
            data=self.data,
            workdir=self.workdir,
            seed=derive_seed(self.job.seed, workflow, round, self.site),
            job_seed=self.job.seed,
            state=self._state,
            cache=self._cache,
            _sink=lambda name, value: self.on_logged(Logged(self.site, workflow, round, _name(name), value)),
        )

    def _keep(self, ctx: Context) -> None:
        if not isinstance(ctx.state, dict):
            raise Error(f"ctx.state must stay a dict, not become a {type(ctx.state).__name__}")
        check_value(ctx.state, "ctx.state")
        self._state, self._cache = ctx.state, ctx.cache

    def _initial_model(self, ctx: Context) -> Packed:
        source = self.job.model
        if source is None:
            raise Error("the workflow needs a model to start from, but job.yaml has no `model`")
        if source.lower().endswith((".safetensors", ".npz")):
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

    def _execute(self, task: str, model: Packed, ctx: Context) -> Result:
        if self.job.executor is None or task not in (self.offered or ()):
            raise Error(f"the workflow needs `{task}`, which the job's executor does not offer")
        result = self.job.executor.execute(task, model.copy(), ctx)
        if not isinstance(result, Result):
            raise Error(f"{task} must return a ccwf.Result, not {type(result).__name__}")
        self._keep(ctx)
        return result

    def _train(self, model: Packed, ctx: Context) -> tuple[Packed, Score]:
        began = time.perf_counter()
        result = self._execute("train", model, ctx)
        seconds = {"train": time.perf_counter() - began}
        try:
            score = _score(result, seconds)
            if score.examples == 0:
                return model, score
            trained = pack(result.weights, like=model.layout)
            trained.check_finite()
        except TensorError as error:
            return model, Score(refused=str(error))
        return trained, score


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
