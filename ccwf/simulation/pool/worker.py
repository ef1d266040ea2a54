"""A pool's worker: it runs batches of any sites' calls. Batches and results are plain bytes, for a pipe or for Ray."""

import io
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, structs

from ...codec import decode, encode
from ...errors import Error
from ...execution.disclosure import Disclosure
from ...execution.loaded_job import LoadedJob
from ...execution.user_code import Call, UserCode
from ...job.bundle import extract_bundle
from ...job.load import load_job
from ...job.orders import job_of
from ...logs.job_log import open_log
from ...logs.routing import Field, route_logs
from ...protocol.events import Warned
from ...protocol.messages import FromCode
from ...protocol.order import Order
from ...tensors.layout import Tensor, layout_of
from ...tensors.packed import Packed
from ...tensors.snapshot_file import SnapshotFile
from ...trust.credentials import SERVER
from ...workflow.records import Score
from .job_copies import REMEDY, JobCopies
from .printed_lines import PrintedLines

TURN = 0.1  # seconds, and
TURN_BYTES = 8 * 2**20  # bytes, after which the rest of a batch is left for whichever worker is free
CACHES = 8  # sites whose ctx.cache a worker keeps
PIECE = 2**30  # bytes of a model in one string, which MessagePack limits to 4 GiB
LOST_VARIABLES = (
    "a worker died, and with it what the job kept in its modules' variables, "
    "so the model may differ from that of an undisturbed job"
)


class Blob(Struct, frozen=True, array_like=True):
    """A model on its way to or from a worker."""

    tensors: tuple[Tensor, ...]
    pieces: list[memoryview]

    @classmethod
    def of(cls, model: Packed) -> "Blob":
        data = model.data.data
        return cls(model.layout.tensors, [data[at : at + PIECE] for at in range(0, len(data) or 1, PIECE)])

    @property
    def size(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    def model(self) -> Packed:
        data = np.concatenate([np.frombuffer(piece, np.uint8) for piece in self.pieces])  # a copy, which aligns it
        return Packed(layout_of(self.tensors), data)


class Snapshot(Struct, frozen=True, array_like=True):
    body: bytes
    arrays: list[Blob]

    @classmethod
    def of(cls, state: SnapshotFile) -> "Snapshot":
        return cls(state.body, list(map(Blob.of, state.models)))

    def state(self) -> SnapshotFile:
        return SnapshotFile(self.body, [blob.model() for blob in self.arrays])


class Task(Struct, frozen=True, array_like=True):
    task: str
    site: str
    workflow: int
    round: int
    model: int | None
    state: Snapshot
    turn: int = 0
    lost_variables: bool = False
    """Whether the worker that kept the site's variables has died."""


class Batch(Struct, frozen=True):
    models: list[Blob]
    tasks: list[Task]


class TaskResult(Struct, frozen=True, array_like=True):
    output: str
    """What the task printed, if the worker cannot reach the site's log."""
    logged: list[FromCode]
    error: str | None = None
    model: Blob | None = None
    score: Score = Score()
    state: Snapshot | None = None
    offered: frozenset[str] = frozenset()
    kept: bool = False
    """Whether the worker keeps a copy of the job for this site, whose tasks must then come back to it."""
    own_variables: bool = False
    """Whether that copy has variables that the site's tasks have changed."""


class WorkerSetup(Struct, frozen=True):
    """What a worker needs."""

    order: Order
    bundle: bytes
    server_directory: str
    sites_directory: str
    scratch: str
    """A directory that is removed after the job, on the same file system as the sites'."""
    data: dict[str, str]
    reaches_logs: bool = True
    """False on a node that does not share the workspace."""


class PoolWorker:
    """With `on_logged`, values go out as they are logged, and so count as progress during a long task."""

    def __init__(self, workshop: WorkerSetup, on_logged: Callable[[FromCode], None] | None = None) -> None:
        order = workshop.order
        folder = Path(tempfile.mkdtemp(prefix="worker-", dir=workshop.scratch), "code").resolve()
        extract_bundle(workshop.bundle, folder)
        self._workshop = structs.replace(workshop, bundle=b"")
        self._logged: list[FromCode] = []
        self._on_logged = on_logged or self._logged.append
        self._places: dict[str, tuple[Path | None, Path]] = {}
        self._site: str | None = None  # whose code is running
        self._lines: list[str] = []  # of output that is in no log yet
        self._output = PrintedLines(self._log_output)
        self._stream = io.TextIOWrapper(self._output, "utf-8", "replace", write_through=True)
        route_logs(self._print_entry, logging.WARNING)
        with self._capturing():
            self._job = job_of(load_job(folder, order.overrides, order.sites, started=True), order.job, order.sites)
            self._copies = JobCopies(self._job, self._make_code, self._directory_of, self._serve)
            with suppress(Error):  # the first task meets the same fault, and can report it
                self._copies.prepare(order.sites[0])

    def run(self, data: bytes) -> bytes:
        """A `Batch` in, and a `TaskResult` for each of its first tasks out."""
        batch: Batch = decode(data, Batch)
        models, results, size, began = [blob.model() for blob in batch.models], list[TaskResult](), 0, time.monotonic()
        for task in batch.tasks:
            results.append(done := self._run(task, None if task.model is None else models[task.model]))
            size += done.model.size if done.model else 0
            if done.error is not None or size > TURN_BYTES or time.monotonic() > began + TURN:
                break
        return encode(results)

    def close(self) -> None:
        """The job is over."""
        with self._capturing():
            self._copies.close()

    def _run(self, task: Task, model: Packed | None) -> TaskResult:
        call = Call(task.task, task.site, task.workflow, task.round, model, task.state.state(), turn=task.turn)
        try:
            if task.lost_variables:
                self._stop_or_warn(call)
            with self._capturing():
                outcome = self._copies.run(call)
        except Error as error:
            return self._done(task.site, error=str(error).encode(errors="replace").decode())
        except OSError as error:
            return self._done(task.site, error=f"cannot copy the job's folder for this site: {error.strerror}")
        made = Blob.of(outcome.model) if isinstance(outcome.model, Packed) else None
        state = Snapshot.of(outcome.state)
        return self._done(task.site, model=made, score=outcome.score, state=state, offered=outcome.offered)

    def _done(self, site: str, **fields: Any) -> TaskResult:
        self._log_output([])
        output = "\n".join(self._lines)
        self._lines.clear()
        kept = self._copies.keeps(site)
        return TaskResult(
            output, self._take_logged(), kept=kept, own_variables=self._copies.keeps_variables(site), **fields
        )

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
        if self._lines and self._site is not None and self._workshop.reaches_logs:
            with suppress(OSError), open_log(self._directory_of(self._site), self._site, self._job.id) as log:
                for line in self._lines:
                    log.write(logging.INFO, line, source="output")
            self._lines.clear()

    def _make_code(self, job: LoadedJob) -> UserCode:
        return UserCode(job, self._place, self._on_logged, Disclosure(share_logs=True), CACHES)

    def _stop_or_warn(self, call: Call) -> None:
        """The site's variables are lost. As for a script's, only a strict job that is not stateless stops."""
        name, _, controller = self._job.workflows[call.workflow]
        if self._job.stateless or call.task.startswith(("finish", "export ")):  # those come after all training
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
            workshop = self._workshop
            data = workshop.data.get(site)
            directory = Path(workshop.server_directory) if site == SERVER else Path(workshop.sites_directory, site)
            directory = directory.resolve()  # as the working directory will be
            (directory / "work").mkdir(parents=True, exist_ok=True)  # on another node it is not there yet
            self._places[site] = Path(data) if data else None, directory
        return self._places[site]
