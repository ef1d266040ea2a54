"""A pool's worker: an executor's process that runs batches of calls, for any of the job's sites."""

import io
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from msgspec import Struct, structs

from ...errors import Error, is_disk_fault
from ...execution.calls import Call, KeptOutputs, Outcome, Task
from ...execution.disclosure import Disclosure
from ...execution.loaded_job import LoadedJob
from ...execution.user_code import UserCode
from ...job.files.bundle import extract_bundle
from ...job.load import load_job
from ...job.orders import job_of
from ...logs.job_log import MAX_LOG_MIB, open_log
from ...logs.routing import Field, route_logs
from ...protocol.events import Warned
from ...protocol.messages import FromCode
from ...protocol.order import Order
from ...storage.site_files import has_files
from ...trust.credentials import SERVER
from .job_copies import REMEDY, JobCopies
from .printed_lines import PrintedLines

# After this many seconds, or bytes of results, a worker leaves the rest of its batch for whichever worker is free.
TURN = 0.1
TURN_BYTES = 8 * 2**20
CACHES = 8  # sites whose ctx.cache a worker always keeps
LOST_VARIABLES = (
    "a worker died, and with it what the job kept in its modules' variables, "
    "so the model may differ from that of an undisturbed job"
)

FILES_OUT_OF_REACH = (
    "the job writes files with ctx.output on a node that does not share the workspace, where they would be lost. "
    "Put the workspace on a file system that all nodes have, or use the backend pool"
)


class Batch(Struct, frozen=True):
    """A request to a worker. The worker answers with a `TaskResult` for each of the first calls."""

    calls: list[Call]
    lost_variables: frozenset[str] = frozenset()
    """The sites whose modules' variables were kept by a worker that has died."""


class TaskResult(Struct, frozen=True, array_like=True):
    """The outcome of one call of a batch, and what the dispatcher has to know besides."""

    outcome: Outcome
    output: str = ""
    """What the task printed, if the worker cannot reach the site's log."""
    logged: list[FromCode] = []
    """What it logged, if the worker cannot send that at once."""
    kept: bool = False
    """Whether the worker keeps a copy of the job for this site, whose tasks must then come back to it."""
    own_variables: bool = False
    """Whether that copy has variables that the site's tasks have changed."""


class WorkerSetup(Struct, frozen=True):
    """The first message to a worker: the job, and where its sites have their folders and data."""

    order: Order
    bundle: bytes
    server_directory: str
    sites_directory: str
    scratch: str
    """A directory that is removed after the job, on the same file system as the sites'."""
    data: dict[str, str]
    max_log_mib: int = MAX_LOG_MIB
    reaches_logs: bool = True
    """False on a node that does not share the workspace."""
    share_logs: bool = True
    """The rule of the sites' policy."""
    node_config: dict[str, bool | int | float | str] = {}


class PoolWorker:
    """The work of a process that serves many sites: it runs each call in a copy of the job, and logs its output.

    With `on_logged`, values go out as they are logged, and so count as progress during a long task.
    """

    def __init__(self, setup: WorkerSetup, on_logged: Callable[[FromCode], None] | None = None) -> None:
        order = setup.order
        folder = Path(tempfile.mkdtemp(prefix="worker-", dir=setup.scratch), "code").resolve()
        extract_bundle(setup.bundle, folder)
        self._setup = structs.replace(setup, bundle=b"")
        self._logged: list[FromCode] = []
        self._on_logged = on_logged or self._logged.append
        self._places: dict[str, tuple[Path | None, Path]] = {}
        self._outputs = KeptOutputs()
        self._site: str | None = None  # whose code is running
        self._lines: list[str] = []  # of output that is in no log yet
        self._output = PrintedLines(self._log_output)
        self._stream = io.TextIOWrapper(self._output, "utf-8", "replace", write_through=True)
        self._route_logs()
        with self._capturing():
            spec = load_job(folder, order.overrides_in_force, order.sites, started=True)
            self._job = job_of(spec, order.job, order.sites, attempt=order.attempt)
            self._copies = JobCopies(self._job, self._make_code, self._directory_of, self._serve)
            with suppress(Error):  # the first task meets the same fault, and can report it
                self._copies.prepare(order.sites[0])

    def run(self, batch: Batch) -> list[TaskResult]:
        results = []
        size = 0
        deadline = time.monotonic() + TURN
        for call in list(map(self._outputs.complete, batch.calls)):
            outcome = self._run(call, call.site in batch.lost_variables)
            results.append(self._result(call.site, outcome))
            size += outcome.model.layout.nbytes if outcome.model else 0
            size += outcome.value.nbytes if outcome.value else 0
            if outcome.error is not None or size > TURN_BYTES or time.monotonic() > deadline:
                break
        return results

    def close(self) -> None:
        """The job is over."""
        with self._capturing():
            self._copies.close()

    def _run(self, call: Call, lost_variables: bool) -> Outcome:
        try:
            if lost_variables:
                self._stop_or_warn(call)
            with self._capturing():
                outcome = self._copies.run(call)
            if not self._setup.reaches_logs and has_files(self._directory_of(call.site)):
                raise Error(FILES_OUT_OF_REACH)
            return outcome
        except Error as error:
            return Outcome(error=str(error).encode(errors="replace").decode(), by_disk=is_disk_fault(error))
        except OSError as error:
            why = f"cannot copy the job's folder for this site: {error.strerror}"
            return Outcome(error=why, by_disk=is_disk_fault(error))

    def _result(self, site: str, outcome: Outcome) -> TaskResult:
        self._log_output([])
        output = "\n".join(self._lines)
        self._lines.clear()
        return TaskResult(
            outcome,
            output=output,
            logged=self._take_logged(),
            kept=self._copies.keeps(site),
            own_variables=self._copies.keeps_variables(site),
        )

    def _route_logs(self) -> None:
        route_logs(self._print_entry, logging.WARNING)

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        try:
            with redirect_stdout(self._stream), redirect_stderr(self._stream):
                yield
        finally:
            self._output.end_line()

    def _serve(self, site: str) -> None:
        self._output.end_line()
        self._site = site

    def _print_entry(self, level: int, event: str, fields: dict[str, Field]) -> None:
        print(*filter(None, [event, fields.get("exception")]), sep="\n", file=self._stream)

    def _log_output(self, lines: list[str]) -> None:
        self._lines += lines
        if self._lines and self._site is not None and self._setup.reaches_logs:
            directory = self._directory_of(self._site)
            with suppress(OSError), open_log(directory, self._site, self._job.id, self._setup.max_log_mib) as log:
                for line in self._lines:
                    log.write(logging.INFO, line, source="output")
            self._lines.clear()

    def _make_code(self, job: LoadedJob) -> UserCode:
        return UserCode(
            job,
            self._place,
            self._on_logged,
            Disclosure(share_logs=self._setup.share_logs, job=self._setup.order.job),
            CACHES,
            node_config=self._setup.node_config,
            has_spare_memory=self._copies.has_spare_memory,
        )

    def _stop_or_warn(self, call: Call) -> None:
        """Deal with the loss of a site's variables. As with a script's, only a strict job that has state stops."""
        name, _, controller, _ = self._job.workflows[call.workflow]
        if self._job.stateless or call.task in (Task.FINISH, Task.EXPORT):  # which follow all training
            return
        if not controller.min_clients:
            raise Error(f"{LOST_VARIABLES}. A resume goes on without them. {REMEDY}")
        self._on_logged(Warned(None, name, call.round, LOST_VARIABLES))

    def _take_logged(self) -> list[FromCode]:
        logged = self._logged.copy()
        self._logged.clear()
        return logged

    def _directory_of(self, site: str) -> Path:
        return self._place(site)[1]

    def _place(self, site: str) -> tuple[Path | None, Path]:
        if site not in self._places:
            setup = self._setup
            data = setup.data.get(site)
            directory = Path(setup.server_directory) if site == SERVER else Path(setup.sites_directory, site)
            directory = directory.resolve()  # as the working directory will be
            (directory / "work").mkdir(parents=True, exist_ok=True)  # on another node it is not there yet
            self._places[site] = Path(data) if data else None, directory
        return self._places[site]
