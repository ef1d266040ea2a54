"""Calls into a job's training code, and checks of what comes back. A call depends on nothing but its arguments."""

import copy
import functools
import itertools
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Error, SiteError, listing, shareable
from ..protocol.events import Logged, Warned
from ..protocol.messages import FromCode
from ..tables.settings import TableSettings
from ..tables.site import SiteTables
from ..tensors.layout import TensorError
from ..tensors.packed import Packed, Source, pack
from ..tensors.snapshot_file import SnapshotFile
from ..tensors.update import pack_update
from ..workflow.context import NO_COUNT, Context, Recovery, Result, RoundedUp, derive_seed
from ..workflow.executor import Executor
from ..workflow.metrics import MAX_METRICS, as_number, checked_name, flatten
from ..workflow.records import Score
from ..workflow.value_codec import NO_STATE, freeze, thaw
from .disclosure import Disclosure
from .first_model import load_first_model, pack_first_model
from .loaded_job import LoadedJob

MAX_EXAMPLES = 2**53  # up to which float64 counts exactly
# The templates of release 0.1.0 invent rows by code of their own, also at a deployed site.
_OLD_TEMPLATE = "the job has make_up_data: true and this site has no data path, so it trains on invented rows"


class Call(NamedTuple):
    task: str
    """One of the executor's, or `load`, `finish`, `export last` or `export best`."""
    site: str
    workflow: int = 0
    round: int = 0
    model: Packed | None = None
    state: SnapshotFile = NO_STATE
    repeats_training: bool = False
    """Whether it follows training in this process that the job has thrown away."""
    turn: int = 0
    """How many calls of this task the site has made before in this round and view."""


class Outcome(NamedTuple):
    model: Source | None = None
    """None for an update that is refused or has no examples."""
    score: Score = Score()
    state: SnapshotFile = NO_STATE
    offered: frozenset[str] = frozenset()


class UserCode:
    """The job's code in this process. `places` gives a site's data path and its directory."""

    def __init__(
        self,
        job: LoadedJob,
        places: Callable[[str], tuple[Path | None, Path]],
        on_logged: Callable[[FromCode], None],
        disclosure: Disclosure,
        caches: int = 1,
        table_settings: TableSettings | None = None,
    ) -> None:
        self._tables = SiteTables(
            default=job.table, settings=table_settings or TableSettings(), deployed=disclosure.deployed
        )
        self._disclosure = disclosure
        self._job, self._places, self._on_logged = job, places, on_logged
        self._cache: Callable[[str], dict[Any, Any]] = functools.lru_cache(caches)(lambda site: {})
        self._offered: frozenset[str] | None = None

    def run(self, call: Call) -> Outcome:
        try:
            ctx, executor = self._context(call), self._job.executor
            if self._offered is None:
                self._offered = frozenset(executor.load(ctx) if executor else ())
            try:
                outcome = self._run(call, ctx, self._offered)
                return outcome._replace(state=_frozen(ctx.state))
            finally:
                if executor is not None:
                    executor.release()
        except BaseException as error:  # sys.exit too
            # Worded here, since a workflow may catch the error and pass its text on.
            text = self._disclosure.put_in_words(error, self._job.folder)
        raise SiteError(call.site, text)

    def _run(self, call: Call, ctx: Context, offered: frozenset[str]) -> Outcome:
        task, executor = call.task, self._job.executor
        if task == "load":
            return Outcome(offered=offered)
        if task == "model" and (self._job.model or task not in offered):
            return Outcome(pack_first_model(load_first_model(self._job, ctx, self._tables), self._job, ctx))
        if executor is not None and task.startswith("export "):
            executor._export(
                call.site,
                task.split()[1],
                call.model.copy() if call.model else None,
                self._places(call.site)[1] / "models",
            )
            return Outcome()
        if executor is not None and task == "finish":
            executor._finish(ctx)
            return Outcome()
        if executor is None or task not in offered:
            raise Error(f"the workflow needs `{task}`, which the job's executor does not offer")
        outcome = self._execute(executor, call, ctx)
        left_out = outcome.score.omitted if task == "train" and outcome.model is not None else None
        if left_out:
            tensors = listing([repr(name) for name in left_out], limit=3)
            message = f"updates leave out {tensors}, so the job's models keep the first values of those tensors"
            if not executor._runs_scripts:
                message += ", and every task is given them. To train them at a site, keep them in ctx.state"
            self._on_logged(Warned(None, self._job.workflows[call.workflow].name, call.round, message))
        executor._settle(task, ctx, left_out)
        return outcome

    def _execute(self, executor: Executor, call: Call, ctx: Context) -> Outcome:
        task = call.task
        if task == "train" and ctx.data is None and ctx.params.get("make_up_data") is True:
            ctx._warn(_OLD_TEMPLATE)
        began = time.perf_counter()
        result = executor.execute(task, call.model.copy() if call.model else {}, ctx)
        if not isinstance(result, Result):
            raise Error(f"{task} must return a ccwf.Result, not {type(result).__name__}")
        if task == "evaluate":
            return Outcome(score=_score(result, {}))
        if task == "model":
            return Outcome(pack_first_model(result.weights, self._job, ctx))
        if call.model is None:
            return Outcome(pack(result.weights))
        try:
            return self._update(call, call.model, result, time.perf_counter() - began, ctx)
        except TensorError as error:
            return Outcome(score=Score(refused=self._disclosure.put_in_words(error)))

    def _update(self, call: Call, base: Packed, result: Result, seconds: float, ctx: Context) -> Outcome:
        """Raises a TensorError for an update that is to be refused."""
        score = _score(result, {"train": seconds})
        if score.examples == 0:
            return Outcome(score=score)
        first_round = call.round == self._job.workflows[call.workflow].controller.start_round
        buffers = self._job.buffers
        trained, omitted = pack_update(result.weights, base, result.difference, buffers, ctx._warn, first_round)
        return Outcome(trained, replace(score, omitted=omitted, scores_input=bool(result.scores_input)))

    def _context(self, call: Call) -> Context:
        job, site, round = self._job, call.site, call.round
        (workflow, _, controller), (data, directory) = job.workflows[call.workflow], self._places(site)
        task = f"{call.task} {call.turn}"
        run = secrets.randbits(31)
        numbers = itertools.count(1)
        return Context(
            site=site,
            sites=job.sites,
            round=round,
            total_rounds=controller.num_rounds,
            job_id=job.id,
            params=copy.deepcopy(job.params),
            data=data,
            workdir=directory / "work",
            seed=derive_seed(job.seed, workflow, round, site),
            job_seed=job.seed,
            state={} if call.state == NO_STATE else thaw(call.state),
            cache=self._cache(site),
            _tables=self._tables,
            _on_table=self._on_logged,
            _recovery=Recovery(
                attempt=job.attempt,
                strict=not controller.min_clients,
                stateless=job.stateless,
                repeats_training=call.repeats_training,
                unrecorded_past=job.from_first_release and (call.workflow > 0 or round > controller.start_round),
            ),
            _compares_sites_models="own_model" in controller.needs(),
            _sink=lambda name, value, step: self._on_logged(
                Logged(site, workflow, round, name, value, step, task, run, next(numbers))
            ),
            _shares_logs=self._disclosure.share_logs,
            _warn=lambda message: self._on_logged(
                Warned(site, workflow, round, self._disclosure.without_data_paths(message))
            ),
        )


def _frozen(state: object) -> SnapshotFile:
    if not isinstance(state, dict):
        raise Error(f"ctx.state must stay a dict, not become a {type(state).__name__}")
    return freeze(state, "ctx.state") if state else NO_STATE


def _score(result: Result, seconds: dict[str, float]) -> Score:
    examples = as_number(result.examples)
    if examples is None:
        raise Error(f"examples must be one number, not {type(result.examples).__name__}")
    if not (0 <= examples <= MAX_EXAMPLES and examples.is_integer()):
        rule = "examples must be a whole number of 0 or more"
        raise shareable(TensorError(f"{rule}, not {result.examples}"), rule)
    if not isinstance(result.metrics, Mapping) or len(result.metrics) > MAX_METRICS:
        raise Error(f"metrics must be a dict from at most {MAX_METRICS:,} names to numbers")
    metrics, faults = flatten({checked_name(name): value for name, value in result.metrics.items()})
    for name, fault in faults.items():
        raise Error(f"the metric {name!r} {fault}")
    counted = result.examples is not NO_COUNT
    rounded_up_by = result.examples.by if isinstance(result.examples, RoundedUp) else 0.0
    return Score(int(examples), metrics, seconds, counted=counted, rounded_up_by=rounded_up_by)
