"""What the console's commands and `ccwf submit` work with: a connection, and a place for answers."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

import msgspec

from ..console.text import printable
from ..errors import Error
from ..job.overrides import parse_flags
from ..kit.kit import expiry_warning, open_kit
from ..protocol.events import JobFinished, RoundFinished, Status
from ..report.recorder import Recorder
from ..report.result import result_from
from ..report.terminal.progress import show_progress
from ..report.terminal.summary import failure_line, summary
from . import jobs
from . import render as views
from .api import Admin
from .arguments import as_path
from .connection import Connection
from .submit import PreparedJob

PATIENCE = 5.0
SIMULATED = "The job's sites are simulated by the server. No real site takes part."


class ConsoleSession:
    """It dials when a command first needs the server, so help and a job's faults do without one."""

    def __init__(self, kit: Path, show: Callable[[str, TextIO], None], as_json: bool, plain: bool) -> None:
        self.kit, self.as_json, self.interactive = open_kit(kit, "admin"), as_json, False
        self._show, self._plain = show, plain
        if warning := expiry_warning(self.kit.identity, time.time()):
            self.note(f"warning: {warning}")

    @cached_property
    def link(self) -> Connection:
        return Connection(self.kit, PATIENCE)

    @property
    def admin(self) -> Admin:
        return Admin(self.link)

    def close(self) -> None:
        if "link" in vars(self):
            self.link.close()

    def answer(self, value: object, text: str) -> None:
        """`text` must be safe for a terminal already."""
        if self.as_json:
            text = json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda nan: None))
        if text:
            self._show(text, sys.stdout)

    def note(self, text: str) -> None:
        self._show(printable(text), sys.stderr)

    def submit(self, folder: str | Path, flags: Sequence[str]) -> str:
        submission = PreparedJob.prepare(as_path("JOB", folder), parse_flags(flags))
        for note in submission.spec.notes:
            self.note(f"note: {note}")
        return submission.submit(self.link, lambda message: self.note(f"warning: {message}"))

    def note_if_simulated(self, job: str) -> None:
        with suppress(Error):  # the job is submitted all the same
            if jobs.find(self.link, job).simulated:
                self.note(SIMULATED)

    def watch(self, prefix: str, stream: TextIO) -> bool:
        """Show a job to its end, and return whether it completed."""
        info, recorder = jobs.find(self.link, prefix), Recorder()
        job = info.job_id
        try:
            for reasons in jobs.waits(self.link, info):
                if self.as_json:
                    self.answer({"type": "Queued", "job_id": job, "waiting_for": reasons}, "")
                else:
                    self._show(printable(f"Job {info.job_name} is queued: it {views.waiting(reasons)}."), stream)
            with self._progress(stream) as show:
                for event in jobs.events(self.link, job):
                    recorder.add(event)
                    show(event)
        except KeyboardInterrupt:
            short = job[: views.SHORT_ID]
            self.note(f"The job goes on. In 'ccwf admin', watch_job {short} shows it and abort_job {short} ends it.")
            raise
        result = result_from(recorder.document())
        if not self.as_json:
            self._show(f"\n{summary(result).rstrip()}", stream)
            if result.error is not None:
                self._show(failure_line(result), sys.stderr)
            if any(result.models.values()):
                self._show(f"\nIn 'ccwf admin', download_job {job[: views.SHORT_ID]} fetches the models.", stream)
        return result.error is None

    @contextmanager
    def _progress(self, stream: TextIO) -> Iterator[Callable[[Any], None]]:
        if self.as_json:
            yield lambda event: self.answer(msgspec.to_builtins(event) | _derived(event), "")
        else:
            with show_progress(stream, self._plain) as show:
                yield show


def _derived(event: object) -> dict[str, Any]:
    """What a reader of JSON would otherwise have to work out."""
    if isinstance(event, RoundFinished):
        return {"metrics": event.record.metrics}
    if isinstance(event, JobFinished):
        return {"status": event.failure.status if event.failure else Status.COMPLETED}
    return {}
