"""`run_job` and `run_workflow`: from a job's folder or its objects to its result."""

import asyncio
import copy
import logging
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from ..errors import ConfigError, Error, TaskError, first_of
from ..execution.disclosure import Disclosure
from ..execution.loaded_job import LoadedJob
from ..job.load import load_job
from ..job.locate import job_file
from ..job.orders import job_of
from ..job.overrides import from_values
from ..job.plugins import importable
from ..job.spec import MIN_SITES, choose_sites, match_sites
from ..logs.logger import ENGINE
from ..options import called_from_python
from ..protocol.events import Status
from ..protocol.plan import Workflow
from ..protocol.policy import ALLOW_ALL
from ..protocol.results import output_name
from ..report.recorder import Recorder
from ..report.result import JobResult, result_from
from ..simulation.inputs import data_paths
from ..simulation.policy import settings_to_try
from ..storage.local_copies import SITES
from ..storage.receipts import read_receipt
from ..workflow.context import Context, Result
from ..workflow.server_controller import ServerSideController
from . import clock
from .faults import AnyFault, Delay, FaultyFederation
from .federation import MemoryFederation
from .functions import GivenFunctions, faults_of
from .network import JOB, MemoryNetwork

Where = str | os.PathLike[str]
MEMORY_DISK = "/dev/shm"  # on a real disk, syncing the sites' files takes most of a run
MIN_FREE = 2**30  # bytes. A container's is too small for the checkpoints of many a model


def run_job(
    job: Where,
    *,
    sites: int | Sequence[str] | None = None,
    data: Where | None = None,
    overrides: Mapping[str, Any] | None = None,
    policy: Where | None = None,
    faults: Sequence[AnyFault] = (),
    timing: int = 0,
    check: bool = True,
) -> JobResult:
    """Run a job folder in memory, with the `faults`. The arguments before those are as for `ccwf.simulate`.

    Each `timing` gives another order of messages. With `check`, a job that does not complete raises an Error.
    """
    if not isinstance(job, str | os.PathLike):
        raise ConfigError(f"job must be a folder's path, not {job!r:.60}. For a workflow's object, use run_workflow.")
    path = Path(job).expanduser()
    with called_from_python(), importable(job_file(path).parent.resolve(), afresh=True):
        spec = load_job(path, from_values(overrides or {}), sites)
        names = choose_sites(spec, sites)
        run = _Run(spec.name, names, data, policy, faults, timing, check)
    if spec.layout or (spec.executor is not None and spec.executor._runs_scripts):
        raise ConfigError("ccwf.testing runs jobs with 'executor: {module: ...}'. Give this one to ccwf.simulate.")
    stdout = sys.stdout
    with importable(spec.folder, afresh=True), redirect_stdout(stdout), chdir(spec.folder):
        # Load it again, so that its workflows and its functions see the same modules.
        spec = load_job(spec.folder, from_values(overrides or {}), names)
        return run.result_of(replace(job_of(spec, JOB, names, attempt=0), from_first_release=False))


def run_workflow(
    *workflows: ServerSideController,
    model: Mapping[str, Any] | Callable[[Context], Any] | None = None,
    train: Callable[[Any, Context], Result] | None = None,
    evaluate: Callable[[Any, Context], Result] | None = None,
    functions: Mapping[str, Callable[[Any, Context], Any]] | None = None,
    params: Mapping[str, Any] | None = None,
    seed: int = 0,
    secure: bool = False,
    sites: int | Sequence[str] = 3,
    data: Where | None = None,
    policy: Where | None = None,
    faults: Sequence[AnyFault] = (),
    timing: int = 0,
    check: bool = True,
) -> JobResult:
    """As `run_job`, for workflows such as `Mine(num_rounds=3)` and plain functions. `functions` are those for `call`.

    A workflow's name is that of its class in lower case, with `-2` and so on after a name that is taken.
    """
    if not workflows or not all(isinstance(workflow, ServerSideController) for workflow in workflows):
        raise ConfigError("run_workflow takes one or more objects of a ccwf.ServerSideController, such as Mine().")
    if not isinstance(functions or {}, Mapping):
        raise ConfigError("functions must be a dict from names to functions.")
    if not isinstance(params, Mapping | None):
        raise ConfigError(f"params must be a dict, not {params!r:.60}.")
    given = {**(functions or {}), **{name: f for name, f in (("train", train), ("evaluate", evaluate)) if f}}
    if wrong := [f"{name} must be a function, not {f!r:.60}." for name, f in given.items() if not callable(f)]:
        raise ConfigError(*wrong)
    executor = GivenFunctions(given, model)
    named = tuple(_named(workflows, secure))
    with called_from_python():
        names = match_sites(MIN_SITES, sites)
        run = _Run(named[0].name, names, data, policy, faults, timing, check)
    if wrong := list(faults_of(named, names, executor)):
        raise ConfigError(*wrong)
    job = LoadedJob(
        id=JOB,
        folder=Path.cwd(),
        sites=names,
        seed=_whole_number("seed", seed),
        model=None,
        executor=executor,
        params=dict(params or {}),
        workflows=named,
    )
    return run.result_of(job)


def _whole_number(name: str, value: object) -> int:
    if not isinstance(value, Integral):
        raise ConfigError(f"{name} must be a whole number, not {value!r:.60}.")
    return int(value)


def _named(controllers: Sequence[ServerSideController], secure: bool) -> Iterator[Workflow]:
    uses = [type(controller).__name__ for controller in controllers]
    for index, (use, controller) in enumerate(zip(uses, map(copy.copy, controllers), strict=True)):
        controller._secure = bool(secure)
        number = [earlier.lower() for earlier in uses[: index + 1]].count(use.lower())
        yield Workflow(use.lower() if number == 1 else f"{use.lower()}-{number}", use, controller)


@dataclass(frozen=True, kw_only=True)
class _KeptErrors(Disclosure):
    """A `Disclosure` that keeps each exception by its words, so that a test's failure can show the traceback."""

    errors: dict[str, BaseException] = field(default_factory=dict)

    def put_in_words(self, error: BaseException, folder: Path | None = None) -> str:
        words = super().put_in_words(error, folder)
        if not isinstance(first_of(error), TaskError):  # which only repeats the words of another
            self.errors.setdefault(words, first_of(error))
        return words


class _Run:
    """The options that both functions have, and the run itself."""

    def __init__(
        self,
        name: str,
        sites: Sequence[str],
        data: Where | None,
        policy: Where | None,
        faults: Sequence[AnyFault],
        timing: int,
        check: bool,
    ) -> None:
        self._name = name
        self._data = data_paths(data, sites)
        self._rules = ALLOW_ALL if policy is None else settings_to_try(Path(policy)).policy
        self._faults = faults
        self._timing = _whole_number("timing", timing)
        self._check = check

    def result_of(self, job: LoadedJob) -> JobResult:
        """The sites' files last as long as the result, which reads its models and outputs from them."""
        directory = Path(tempfile.mkdtemp(prefix="ccwf-test-", dir=scratch_folder()))
        disclosure = _KeptErrors(share_logs=True)
        network = MemoryNetwork(self._timing)
        federation = FaultyFederation(
            job, directory / SITES, network, disclosure, name=self._name, rules=self._rules, data=self._data
        )
        try:
            federation.expect(self._faults)
            _run_to_end(federation)
            result = result_from(document_of(federation), directory)
            if result.status == Status.COMPLETED:
                _require_all_happened(federation)
            elif self._check:
                words = _failure_in_words(result)
                # The words of a private job do not name its error, and it ends at the first.
                causes = (error for text, error in disclosure.errors.items() if text in words or job.privacy)
                raise Error(words) from next(causes, None)
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        weakref.finalize(result, shutil.rmtree, directory, ignore_errors=True)
        return result


def scratch_folder() -> str | None:
    """Where the sites' files go. None stands for the system's folder of temporary files."""
    has_room = os.access(MEMORY_DISK, os.W_OK) and shutil.disk_usage(MEMORY_DISK).free >= MIN_FREE
    return MEMORY_DISK if has_room else None


def document_of(federation: MemoryFederation) -> dict[str, Any]:
    """The contents of result.json, with the hashes that only the sites know."""
    recorder = Recorder()
    for event in federation.events:
        recorder.add(event)
    document = recorder.document()
    for name, entry in _entries_of(document):
        if receipt := read_receipt(federation.directory / entry["sites"][0], name):
            entry["sha256"] = receipt.sha256
    return document


def _entries_of(document: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    outputs = {output_name(index): workflow.get("output") for index, workflow in enumerate(document["workflows"])}
    yield from ((name, entry) for name, entry in (document["models"] | outputs).items() if entry and entry["sites"])


def _run_to_end(federation: FaultyFederation) -> None:
    with _quiet_engine():
        if _has_running_loop():  # as in a notebook
            with ThreadPoolExecutor(1) as pool:
                try:
                    pool.submit(clock.run, federation.run()).result()
                finally:  # only this thread sees Ctrl-C, and leaving the pool waits for the other
                    federation.interrupted = True
        else:
            clock.run(federation.run())


def _has_running_loop() -> bool:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        return True
    return False


@contextmanager
def _quiet_engine() -> Iterator[None]:
    """Keep the engine's log off the terminal. A handler that the caller has set up, such as pytest's, still gets it."""
    handler = logging.NullHandler()
    logging.getLogger(ENGINE).addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger(ENGINE).removeHandler(handler)


def _require_all_happened(federation: FaultyFederation) -> None:
    """A test whose fault never came would pass without having tested anything."""
    for fault in federation.pending:
        why = f"{fault.site} ran no task in" if isinstance(fault, Delay) else "the workflow did not commit"
        raise Error(f"{fault} never happened, since {why} round {fault.round}")
    for lost in federation.away:
        raise Error(f"{lost}: the site never came back, since the workflow did not commit the round before")


def _failure_in_words(result: JobResult) -> str:
    error = result.error or {}
    places = [
        error.get("workflow"),
        None if error.get("round") is None else f"round {error['round']}",
        error.get("site"),
    ]
    where = ", ".join(filter(None, places))
    return f"the job failed{f' ({where})' if where else ''}: {error.get('message', result.status)}"
