"""A pool's worker: it runs batches of any sites' calls. Batches and results are plain bytes, for a pipe or for Ray."""

import io
import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from ..errors import Error
from ..job.load import load_job
from ..job.orders import job_of
from ..tensors.layout import Tensor, layout_of
from ..tensors.packed import Packed
from ..tensors.stored import Stored
from ..trust.encoding import decode, encode
from ..workflow.code import Call, Code
from ..workflow.disclosure import Disclosure
from ..workflow.events import Logged, Warned
from ..workflow.protocol import Order
from ..workflow.records import Score

TURN = 0.1  # seconds, and
TURN_BYTES = 8 * 2**20  # bytes, after which the rest of a batch is left for whichever worker is free
CACHES = 8  # sites whose ctx.cache a worker keeps
MAX_OUTPUT = 2**20  # bytes of one task's output


class Blob(Struct, frozen=True, array_like=True):
    tensors: tuple[Tensor, ...]
    data: memoryview

    @classmethod
    def of(cls, model: Packed) -> "Blob":
        return cls(model.layout.tensors, model.data.data)

    def model(self) -> Packed:
        return Packed(layout_of(self.tensors), np.frombuffer(self.data, np.uint8).copy())  # which aligns it


class Snapshot(Struct, frozen=True, array_like=True):
    body: bytes
    arrays: list[Blob]

    @classmethod
    def of(cls, state: Stored) -> "Snapshot":
        return cls(state.body, list(map(Blob.of, state.models)))

    def state(self) -> Stored:
        return Stored(self.body, [blob.model() for blob in self.arrays])


class Task(Struct, frozen=True, array_like=True):
    task: str
    site: str
    workflow: int
    round: int
    model: int | None
    state: Snapshot


class Batch(Struct, frozen=True):
    models: list[Blob]
    tasks: list[Task]


class Done(Struct, frozen=True, array_like=True):
    output: str
    logged: list[Logged | Warned]
    error: str | None = None
    model: Blob | None = None
    score: Score = Score()
    state: Snapshot | None = None
    offered: frozenset[str] = frozenset()


class Workshop(Struct, frozen=True):
    """What a worker needs besides the job's folder."""

    order: Order
    sites_directory: str
    data: dict[str, str]


class _Output(io.RawIOBase):
    """One for all tasks, since a logging handler keeps the stream that it first saw."""

    name = "<output>"

    def __init__(self) -> None:
        self._data = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._data.extend(data)
        del self._data[:-MAX_OUTPUT]
        return memoryview(data).nbytes

    def fileno(self) -> int:
        """For faulthandler and subprocesses, which then write to the worker's own stderr."""
        return 2

    def close(self) -> None:
        """The next site needs it too."""

    def take(self) -> str:
        data, self._data = self._data, bytearray()
        return data.decode(errors="replace")


class Bench:
    """With `on_logged`, values go out as they are logged, and so count as progress during a long task."""

    def __init__(
        self, folder: Path, workshop: Workshop, on_logged: Callable[[Logged | Warned], None] | None = None
    ) -> None:
        os.chdir(folder)
        sys.path.insert(0, str(folder))
        order, self._workshop, self._logged = workshop.order, workshop, list[Logged | Warned]()
        job = job_of(load_job(folder, order.overrides, order.sites), order.job, order.sites)
        self._code = Code(job, self._place, on_logged or self._logged.append, Disclosure(share_logs=True), CACHES)
        self._places: dict[str, tuple[Path | None, Path]] = {}
        self._output = _Output()
        self._stream = io.TextIOWrapper(self._output, "utf-8", "replace", write_through=True)
        logging.getLogger("ccwf.engine").addHandler(logging.StreamHandler(self._stream))
        logging.getLogger("ccwf.engine").propagate = False

    def run(self, data: bytes) -> bytes:
        """A `Batch` in, and a `Done` for each of its first tasks out."""
        batch: Batch = decode(data, Batch)
        models, results, size, began = [blob.model() for blob in batch.models], list[Done](), 0, time.monotonic()
        for task in batch.tasks:
            results.append(done := self._run(task, None if task.model is None else models[task.model]))
            size += len(done.model.data) if done.model else 0
            if done.error is not None or size > TURN_BYTES or time.monotonic() > began + TURN:
                break
        return encode(results)

    def _run(self, task: Task, model: Packed | None) -> Done:
        try:
            with redirect_stdout(self._stream), redirect_stderr(self._stream):
                outcome = self._code.run(
                    Call(task.task, task.site, task.workflow, task.round, model, task.state.state())
                )
        except Error as error:
            return Done(
                self._output.take(), self._take_logged(), str(error)[-MAX_OUTPUT:].encode(errors="replace").decode()
            )
        made = Blob.of(outcome.model) if isinstance(outcome.model, Packed) else None
        state = Snapshot.of(outcome.state)
        return Done(self._output.take(), self._take_logged(), None, made, outcome.score, state, outcome.offered)

    def _take_logged(self) -> list[Logged | Warned]:
        logged = self._logged.copy()
        self._logged.clear()
        return logged

    def _place(self, site: str) -> tuple[Path | None, Path]:
        if site not in self._places:
            data, directory = self._workshop.data.get(site), Path(self._workshop.sites_directory, site)
            (directory / "work").mkdir(parents=True, exist_ok=True)  # on another node it is not there yet
            self._places[site] = Path(data) if data else None, directory
        return self._places[site]
