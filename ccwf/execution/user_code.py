"""Calls into a job's training code, and checks of what comes back. A call depends on nothing but its arguments."""

import copy
import functools
import itertools
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from ..errors import Error, TaskError, is_disk_fault, shareable
from ..protocol.events import Logged, Warned
from ..protocol.messages import FromCode
from ..tables.settings import TableSettings
from ..tables.site import SiteTables
from ..tensors.entries import matcher
from ..tensors.layout import TensorError
from ..tensors.local_tensors import with_local_tensors, without_local_tensors
from ..tensors.packed import Packed, copy_into_layout, pack
from ..tensors.patients.clipped_sum import sum_of_patients
from ..tensors.snapshot_file import SnapshotFile
from ..tensors.update import Store, pack_update
from ..trust.credentials import SERVER
from ..workflow.context import NO_COUNT, Context, Recovery, Result, RoundedUp, derive_seed
from ..workflow.executor import Executor
from ..workflow.metrics import MAX_METRICS, as_number, checked_name, flatten
from ..workflow.pooling.parts import separated
from ..workflow.records import Score
from ..workflow.task_results import ResultsOfTask
from ..workflow.value_codec import NO_STATE, freeze, thaw
from .call_values import Counted, pack_call_value, tensor_names, value_for_function
from .calls import Call, Outcome, Task
from .disclosure import Disclosure
from .first_model import frozen_parameters, load_first_model, pack_first_model
from .left_out_warnings import left_out_warnings
from .lent_file import LentFile
from .loaded_job import LoadedJob
from .local_split import LocalSplit

MAX_EXAMPLES = 2**53  # up to which float64 counts exactly
_INVENTED_ROWS = "the job has make_up_data: true and this site has no data path, so it trains on invented rows"
_MODEL_WITHOUT_DATA = "A private job builds its first model without the site's data."


class _NoTables(SiteTables):
    """The tables of a call that must not see the site's data."""

    def locate(self, path: object, site: str, data: Path | None) -> NoReturn:
        raise Error("only the function of a private_sum may read a table")


class UserCode:
    """A job's code in this process: it makes each call's `Context`, runs the executor, and checks the result.

    `places` gives a site's data path and its directory. `caches` is the number of sites whose `ctx.cache` is kept.
    A workflow's own functions, which all sites call many times in turn, keep more of them while `has_spare_memory`.
    """

    def __init__(
        self,
        job: LoadedJob,
        places: Callable[[str], tuple[Path | None, Path]],
        on_logged: Callable[[FromCode], None],
        disclosure: Disclosure,
        caches: int = 1,
        table_settings: TableSettings | None = None,
        node_config: dict[str, bool | int | float | str] | None = None,
        has_spare_memory: Callable[[], bool] = lambda: False,
    ) -> None:
        self._tables = SiteTables(
            default=job.table, settings=table_settings or TableSettings(), deployed=disclosure.deployed
        )
        self._disclosure = disclosure
        self._job = job
        self._node_config = node_config or {}
        self._places = places
        self._on_logged = on_logged
        self._caches: dict[tuple[str, int | None], dict[Any, Any]] = {}  # the least recently used first
        self._kept_caches = caches
        self._has_spare_memory = has_spare_memory
        self._offered: frozenset[str] | None = None
        self._store: Store | None = None  # for the update of the call that is running
        self._unchecked_packages = job.requires
        self._has_summed_privately = False

    def run(self, call: Call, lent_file: LentFile | None = None) -> Outcome:
        """Raises a TaskError, whose text may leave the site. A large update is made in `lent_file`."""
        executor = self._job.executor
        self._store = None if lent_file is None or self._job.local else lent_file.store  # local tensors stay out of it
        try:
            state, local = without_local_tensors(call.state)
            ctx = self._context(call._replace(state=state))
            if self._job.privacy and call.private_sum is None:
                ctx = _without_data(ctx, call)
            split = LocalSplit(self._job.local, local)
            self._check_packages(call.site)
            if call.task is Task.CHECK_PACKAGES:
                return Outcome()
            if self._offered is None:
                self._offered = frozenset(executor.load(ctx) if executor else ())
            try:
                outcome = self._run(call, ctx, self._offered, split)
                if self._job.privacy and ctx.state:
                    raise Error("a private job has no ctx.state. Keep what is slow to make in ctx.cache")
                return outcome._replace(state=with_local_tensors(_frozen(ctx.state), split.local))
            finally:
                self._store = None
                if executor is not None:
                    executor.release()
        except BaseException as error:  # sys.exit too
            # The error is put in words here, since a workflow may catch it and pass its text on.
            text = self._disclosure.put_in_words(error, self._job.folder)
            if self._job.privacy and call.task is Task.MODEL:
                text = f"{text.removesuffix('.')}. {_MODEL_WITHOUT_DATA}"
            by_disk = is_disk_fault(error, of_jobs_code=True)
        raise TaskError(call.site, text, by_disk=by_disk)

    def close(self) -> None:
        """The job is over, and no call is running."""
        if self._job.executor is not None:
            self._job.executor.close()

    def _cache(self, call: Call, alone: int | None) -> dict[Any, Any]:
        key = call.site, alone
        cache = self._caches[key] = self._caches.pop(key, {})
        # An executor's caches never go by `has_spare_memory`, which does not see a GPU's memory.
        while len(self._caches) > self._kept_caches and not (call.of_workflow and self._has_spare_memory()):
            del self._caches[next(iter(self._caches))]
        return cache

    def _check_packages(self, site: str) -> None:
        """Check the job's `requires`, once. The server needs none of them."""
        if self._unchecked_packages and site != SERVER:
            from .requirements import check_requirements

            check_requirements(self._unchecked_packages)
            self._unchecked_packages = ()

    def _run(self, call: Call, ctx: Context, offered: frozenset[str], split: LocalSplit) -> Outcome:
        executor = self._job.executor
        match call.task:
            case Task.LOAD:
                return Outcome(offered=offered)
            case Task.FREE_MEMORY:  # which the process does around every rare task
                return Outcome()
            case Task.MODEL if self._job.model or Task.MODEL not in offered:
                # A private sum may have left something of the data in a module's variable, such as a fitted scaler.
                with self._job.modules_set_aside() if self._has_summed_privately else nullcontext():
                    return self._first_model(load_first_model(self._job, ctx, self._tables), call, ctx, split)
            case Task.EXPORT if executor is not None:
                _, directory = self._places(call.site)
                weights = call.model.copy() if call.model else None
                executor._export(call.site, call.result, weights, directory / "models")
                return Outcome()
            case Task.FINISH if executor is not None:
                executor._finish(ctx)
                return Outcome()
            case Task.CALL:
                return self._call_function(call, ctx, split)
            case task if executor is not None and task in offered:
                return self._run_offered(executor, call, ctx, split)
            case task:
                raise Error(f"the workflow needs `{task}`, which the job's executor does not offer")

    def _first_model(self, weights: object, call: Call, ctx: Context, split: LocalSplit) -> Outcome:
        if self._job.privacy:
            self._job.workflows[call.workflow].controller._check_frozen(frozen_parameters(weights))
        return Outcome(split.split_first_model(pack_first_model(weights, self._job, ctx)))

    def _call_function(self, call: Call, ctx: Context, split: LocalSplit) -> Outcome:
        assert call.value is not None
        if call.of_workflow:
            function = self._job.workflows[call.workflow].controller.site_functions()[call.function]
        elif (executor := self._job.executor) is None:
            raise Error("the workflow calls a function, so the job needs a line such as 'executor: {module: task}'")
        else:
            self._check_invented_rows(call, ctx)
            function = functools.partial(executor._call, call.function)
        if call.private_sum is not None:
            self._has_summed_privately = True
            given = call.value
            total = sum_of_patients(lambda: function(value_for_function(given), ctx), call.private_sum, ctx.workdir)
            return Outcome(score=Score(counted=False), value=pack_call_value(total, "a sum", copy_into_layout))
        returned = function(value_for_function(call.value), ctx)
        value, examples = returned if isinstance(returned, Counted) else (returned, _count_in(returned))
        packed = pack_call_value(value, f"the result of {call.function}", self._store or copy_into_layout)
        if self._job.local and not call.of_workflow:
            matches = matcher(self._job.local)
            if any(matches(name) or split.is_local(name) for name in tensor_names(value)):
                raise Error(f"the result of {call.function} has a tensor that weights.local keeps at the site")
        score = Score(counted=False) if examples is None else _score(Result(examples=examples), {})
        return Outcome(score=score, value=packed)

    def _run_offered(self, executor: Executor, call: Call, ctx: Context, split: LocalSplit) -> Outcome:
        if call.model is not None:
            self._check_invented_rows(call, ctx)
        outcome = self._execute(executor, call, ctx, split)
        left_out = outcome.score.omitted if call.task is Task.TRAIN and outcome.model is not None else None
        if left_out and call.model is not None:
            for message in left_out_warnings(left_out, call.model.layout, split, by_script=executor._runs_scripts):
                self._on_logged(Warned(None, self._job.workflows[call.workflow].name, call.round, message))
        executor._settle(call.task.value, ctx, left_out)
        if left_out and split.local is not None:  # other sites know of the shared tensors only
            omitted = tuple(name for name in left_out if not split.is_local(name))
            return outcome._replace(score=replace(outcome.score, omitted=omitted))
        return outcome

    def _check_invented_rows(self, call: Call, ctx: Context) -> None:
        """A job from the templates of release 0.1.0 invents rows by code of its own, wherever a site has no data."""
        if ctx.data is not None or not ctx.params.get("make_up_data"):
            return
        if self._tables.deployed:
            raise self._tables.no_data("the job has make_up_data: true, and would invent rows in place of real ones")
        if call.task is Task.TRAIN:
            ctx._warn(_INVENTED_ROWS)

    def _execute(self, executor: Executor, call: Call, ctx: Context, split: LocalSplit) -> Outcome:
        task = call.task
        began = time.perf_counter()
        result = executor.execute(task.value, split.weights_for_code(call.model) if call.model else {}, ctx)
        if not isinstance(result, Result):
            raise Error(f"{task} must return a ccwf.Result, not {type(result).__name__}")
        if task is Task.EVALUATE:
            return Outcome(score=_score(result, {}))
        if task is Task.MODEL:
            return self._first_model(result.weights, call, ctx, split)
        if call.model is None:
            return Outcome(split.split_submitted_model(pack(result.weights)), _score(replace(result, metrics={}), {}))
        try:
            return self._update(call, call.model, result, time.perf_counter() - began, ctx, split)
        except TensorError as error:
            return Outcome(score=Score(refused=self._disclosure.put_in_words(error)))

    def _update(
        self, call: Call, shared: Packed, result: Result, seconds: float, ctx: Context, split: LocalSplit
    ) -> Outcome:
        """Raises a TensorError for an update that is to be refused."""
        score = _score(result, {"train": seconds})
        if score.examples == 0:
            return Outcome(score=score)
        first_round = call.round == self._job.workflows[call.workflow].controller.start_round
        buffers = self._job.buffers
        base = split.whole(shared)
        trained, omitted = pack_update(
            result.weights, base, result.difference, buffers, ctx._warn, first_round, partial=True, store=self._store
        )
        score = replace(score, omitted=omitted, scores_input=bool(result.scores_input))
        return Outcome(split.split_update(trained), score, difference=bool(result.difference))

    def _context(self, call: Call) -> Context:
        job = self._job
        site = call.site
        round = call.round
        workflow, _, controller, _ = job.workflows[call.workflow]
        data, directory = self._places(site)
        alone = job.alone_index(call.workflow)
        workdir = directory / "work"
        if alone is not None:  # a file there may be a checkpoint, which must not pass to or from the other workflows
            workdir /= f"alone-{alone + 1}"
            if call.is_of_a_workflow:
                workdir.mkdir(parents=True, exist_ok=True)
        seed = job.first_model_seed(call.workflow, site) if call.task is Task.MODEL else None
        # These tell the values that a call logs from those of another run of the same call, which replace them.
        task = call.label
        run = secrets.randbits(31)
        numbers = itertools.count(1)
        return Context(
            site=site,
            sites=job.sites,
            workflow=workflow,
            round=round,
            total_rounds=controller.num_rounds,
            job_id=job.id,
            params=copy.deepcopy(job.workflows[call.workflow].params_over(job.params)),
            data=data,
            workdir=workdir,
            seed=derive_seed(job.seed, workflow, round, site) if seed is None else seed,
            job_seed=job.seed,
            state={} if call.state == NO_STATE else thaw(call.state),
            cache=self._cache(call, alone) if call.is_of_a_workflow or alone is None else {},
            results=ResultsOfTask(site, call.outputs),
            _node_config=dict(self._node_config),
            _tables=self._tables,
            _in_private_sum=call.private_sum is not None,
            _patient_column=call.private_sum.patient_column if call.private_sum else None,
            _protects_rows=any(cost.unit == "row" for cost in job.privacy),
            _on_table=self._on_logged,
            _recovery=Recovery(
                attempt=job.attempt,
                strict=not controller.min_clients,
                stateless=job.stateless,
                repeats_training=call.repeats_training,
                unrecorded_past=job.from_first_release and (call.workflow > 0 or round > controller.start_round),
            ),
            _compares_sites_models="own_model" in controller.needs(),
            _stage=job.stage(call.workflow),
            _sink=lambda name, value, step: self._on_logged(
                Logged(site, workflow, round, name, value, step, task, run, next(numbers))
            ),
            _shares_logs=self._disclosure.share_logs,
            _warn=lambda message: self._on_logged(
                Warned(site, workflow, round, self._disclosure.without_paths(message))
            ),
        )


def _without_data(ctx: Context, call: Call) -> Context:
    """The context of a call whose result is public: it has no data, and nothing that a call with data has left."""
    workdir = ctx.workdir / "without-data"
    if call.task is Task.MODEL:
        workdir.mkdir(parents=True, exist_ok=True)
    return replace(ctx, data=None, workdir=workdir, cache={}, _tables=_NoTables())


def _frozen(state: object) -> SnapshotFile:
    if not isinstance(state, dict):
        raise Error(f"ctx.state must stay a dict, not become a {type(state).__name__}")
    return freeze(state, "ctx.state") if state else NO_STATE


def _count_in(returned: object) -> int | None:
    """The count of a function's result: the whole number under "examples" in a dict. Anything else there is none."""
    count = returned.get("examples") if isinstance(returned, Mapping) else None
    number = None if getattr(count, "ndim", 0) else as_number(count)  # an array of one value may be a row
    return int(number) if number is not None and 0 <= number <= MAX_EXAMPLES and number.is_integer() else None


def _score(result: Result, seconds: dict[str, float]) -> Score:
    examples = as_number(result.examples)
    if examples is None:
        raise Error(f"examples must be one number, not {type(result.examples).__name__}")
    if not (0 <= examples <= MAX_EXAMPLES and examples.is_integer()):
        rule = "examples must be a whole number of 0 or more"
        raise shareable(TensorError(f"{rule}, not {result.examples}"), rule)
    if not isinstance(result.metrics, Mapping) or len(result.metrics) > MAX_METRICS:
        raise Error(f"metrics must be a dict from at most {MAX_METRICS:,} names to numbers")
    numbers, faults = flatten({checked_name(name): value for name, value in result.metrics.items()})
    for name, fault in faults.items():
        raise Error(f"the metric {name!r} {fault}")
    metrics, pooled = separated(numbers)
    counted = result.examples is not NO_COUNT
    rounded_up_by = result.examples.by if isinstance(result.examples, RoundedUp) else 0.0
    return Score(int(examples), metrics, seconds, counted=counted, rounded_up_by=rounded_up_by, pooled=pooled)
