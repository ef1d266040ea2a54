"""Giving a job's values to TensorBoard and MLflow, while it runs or afterwards.

This happens only in the program of whoever follows the job, and only to the places that they name or to a simulation's
workspace. No job's file can name a place, and no daemon imports this.
"""

import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

from ..console.text import label
from ..errors import ConfigError, Error
from ..options import called_from_python, option
from ..protocol.events import Event, SiteActive
from ..report.recorder import Recorder
from ..report.result import JobResult, result_from
from .tracked_values import Tracker, without_secrets

Where: TypeAlias = str | os.PathLike[str]
CONNECT_PATIENCE = 30.0  # seconds for MLflow's first answer, in which it may have to make a database
END_PATIENCE = 30.0  # seconds without progress, after the job, before a tracker is given up
INTERRUPT_PATIENCE = 3.0  # seconds in all, after an interrupt or an error
SPACING = 1.0  # seconds between two updates, at least
_REST = 5  # times as long as an update took, before the next. Each goes through the whole result.


@called_from_python()
def track(run: JobResult | Iterable[Event], *, tensorboard: Where | None = None, mlflow: str | None = None) -> None:
    """Give TensorBoard or MLflow a job's values: those of its result, or of `admin.follow(job_id)` as they come."""
    if isinstance(run, str | bytes) or not isinstance(run, JobResult | Iterable):
        raise ConfigError(f"track takes a JobResult or the events of Admin.follow, not {run!r:.60}.")
    if not (trackers := open_trackers(tensorboard, mlflow)):
        raise ConfigError("track needs tensorboard= or mlflow=.")
    if isinstance(run, JobResult):
        export(run, trackers)
        return
    faults: list[str] = []
    with following(trackers, faults.append) as add:
        for event in run:
            if not isinstance(event, Event):
                raise ConfigError(f"track takes a JobResult or the events of Admin.follow, not {event!r:.60}.")
            add(event)
    if faults:
        raise Error(" ".join(faults))


def open_trackers(tensorboard: Where | None, mlflow: str | None) -> list[Tracker]:
    """The trackers that these options name. Raises a ConfigError if one cannot be used."""
    trackers: list[Tracker] = []
    if tensorboard is not None:
        directory = os.fspath(tensorboard) if isinstance(tensorboard, os.PathLike) else tensorboard
        _check("tensorboard", directory, "a folder")
        from .tensorboard_files import TensorBoardFiles

        trackers.append(TensorBoardFiles(directory))
    if mlflow is not None:
        _check("mlflow", mlflow, "a tracking URI")
        trackers.append(_open_mlflow(mlflow))
    return trackers


def in_workspace(wanted: Iterable[str], workspace: Path, on_fault: Callable[[str], None]) -> Iterator[Tracker]:
    """A tracker with its files in the workspace, for each package that a job asks for. The job can do without one."""
    for package in wanted:
        try:
            _require(package, "it")
            if package == "tensorboard":
                yield from open_trackers(workspace / "tb_events", None)
            elif set(str(workspace)) & set("?#%"):  # a URI would lead elsewhere, and the job's name is in the path
                raise ConfigError(f"a URI cannot name the workspace. Give {option('--mlflow')} or another workspace.")
            else:
                yield from open_trackers(None, f"sqlite:///{workspace}/mlflow.db")
        except ConfigError as error:
            on_fault(f"the job asks for {package}, which gets no values: {error}")


def export(result: JobResult, trackers: Sequence[Tracker]) -> None:
    """Bring each tracker up to date with a result. One that fails does not keep the values from the others."""
    faults = []
    for tracker in trackers:
        try:
            tracker.update(result)
        except Exception as error:
            faults.append(f"cannot write to {tracker.title}: {_in_words(error)}.")
    if faults:
        raise Error(" ".join(faults))


def warn(message: str) -> None:
    """How a caller in Python hears of a tracker that lacks values."""
    warnings.warn(message, RuntimeWarning, stacklevel=1)


@contextmanager
def following(trackers: Sequence[Tracker], on_fault: Callable[[str], None]) -> Iterator[Callable[[Event], None]]:
    """Yield the function to call with each of a job's events, from its first. That function never waits or raises.

    At the end of the block the trackers get the rest, and `on_fault` is told of each that could not be given all.
    """
    feeds = [_Feed(tracker) for tracker in trackers]

    def add(event: Event) -> None:
        for feed in feeds:
            feed.add(event)

    deadline: float | None = None
    try:
        yield add
    except BaseException:
        deadline = time.monotonic() + INTERRUPT_PATIENCE
        raise
    finally:
        for feed in feeds:
            feed.end()
        for feed in feeds:
            if fault := feed.wait(deadline):
                remedy = "'ccwf report DIR' with the same option adds them, as does ccwf.track"
                on_fault(f"{feed.title} lacks some of the job's values: {fault}. {remedy}.")


class _Feed:
    """A thread that keeps one tracker up to date, so that a slow one holds up neither the job nor another tracker."""

    def __init__(self, tracker: Tracker) -> None:
        self.title = tracker.title
        self._tracker = tracker
        self._waiting: deque[Event] = deque()
        self._ended = threading.Event()
        self._fault: str | None = None  # of the latest update
        self._last_progress = 0.0
        self._thread = threading.Thread(target=self._run, name="ccwf tracker", daemon=True)
        self._thread.start()

    def add(self, event: Event) -> None:
        if not isinstance(event, SiteActive):
            self._waiting.append(event)

    def end(self) -> None:
        self._progressed()
        self._ended.set()

    def wait(self, deadline: float | None) -> str | None:
        """Wait for the last update until the deadline, or else while it makes progress. Returns what went wrong."""
        while self._thread.is_alive():
            if (left := (deadline or self._last_progress + END_PATIENCE) - time.monotonic()) <= 0:
                return self._fault or "it did not answer in time"
            self._thread.join(left)
        return self._fault

    def _run(self) -> None:
        recorder = Recorder()
        rest = SPACING
        is_last = False
        while not is_last:
            is_last = self._ended.wait(rest)
            if self._waiting or self._fault:
                began = time.thread_time()
                try:
                    for _ in range(len(self._waiting)):
                        recorder.add(self._waiting.popleft())
                    self._tracker.update(result_from(recorder.document()), self._progressed)
                    self._fault = None
                except Exception as error:
                    self._fault = _in_words(error)
                rest = max(SPACING, _REST * (time.thread_time() - began))

    def _progressed(self) -> None:
        self._last_progress = time.monotonic()


def _check(package: str, value: object, wanted: str) -> None:
    flag = option(f"--{package}")
    if not isinstance(value, str) or not value or not value.isprintable():
        raise ConfigError(f"{flag} takes {wanted}, not {value!r:.60}.")
    _require(package, flag)


def _require(package: str, needed_by: str) -> None:
    found = find_spec(package)
    if found is None or found.origin is None:  # a folder of that name, such as one of logs, is no package
        raise ConfigError(f"{needed_by} needs the package {package}. Install it with: pip install 'ccwf[{package}]'")


def _open_mlflow(uri: str) -> Tracker:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # before the import, at which it would begin
    from .mlflow_runs import MlflowRuns

    tracker = MlflowRuns(uri)
    connected: Future[None] = Future()

    def connect() -> None:
        try:
            tracker.connect()
            connected.set_result(None)
        except Exception as error:
            connected.set_exception(error)

    threading.Thread(target=connect, name="ccwf tracker", daemon=True).start()
    if wait([connected], CONNECT_PATIENCE).not_done:
        raise ConfigError(f"cannot use {tracker.title}: it did not answer within {CONNECT_PATIENCE:g} s.")
    if (error := connected.exception()) is not None:
        raise ConfigError(f"cannot use {tracker.title}: {_in_words(error)}.")
    return tracker


def _in_words(error: BaseException) -> str:
    """The text of a library's error on one line, without an address's password. A system's error in it says most."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.strerror and isinstance(cause.errno, int):
            return cause.strerror
        cause = cause.__context__
    return label(without_secrets(" ".join(str(error).split()) or type(error).__name__), 500).removesuffix(".")
