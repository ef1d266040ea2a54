"""Showing a job's progress to its end, for `watch_job` and `ccwf submit --follow`."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TextIO

import msgspec

from ...console.output import Output
from ...console.text import printable
from ...protocol.events import Event, JobFinished, JobStarted, RoundFinished, Status
from ...report.recorder import Recorder
from ...report.result import result_from
from ...report.terminal.progress import show_progress
from ...report.terminal.summary import failure_line, has_outputs, summary
from .. import jobs
from . import render
from .session import AdminSession


def watch(
    session: AdminSession, prefix: str, stream: TextIO, on_event: Callable[[Event], None] = lambda event: None
) -> bool:
    """Show on `stream` the job whose id begins with `prefix`, and return whether it completed."""
    output = session.output
    info = jobs.find(session.connection, prefix)
    short_id = info.job_id[: render.SHORT_ID]
    recorder = Recorder()
    try:
        for reasons in jobs.waits(session.connection, info):
            if output.as_json:
                output.answer({"type": "Queued", "job_id": info.job_id, "waiting_for": reasons})
            else:
                output.show(printable(f"Job {info.job_name} is queued: it {jobs.waiting(reasons)}."), stream)
        has_started = jobs.find(session.connection, info.job_id, patient=True).start_time is not None
        with _progress(output, stream, session.plain_progress) as show:
            for event in jobs.events(session.connection, info.job_id):
                recorder.add(event)
                on_event(event)
                if has_started or output.as_json or not isinstance(event, JobStarted):  # a queued job has one too
                    show(event)
    except KeyboardInterrupt:
        output.note(
            f"The job goes on. In 'ccwf admin', watch_job {short_id} shows it and abort_job {short_id} ends it."
        )
        raise
    result = result_from(recorder.document())
    if not output.as_json:
        output.show(f"\n{summary(result).rstrip()}", stream)
        if result.error is not None:
            output.show(failure_line(result), sys.stderr)
        kinds = ["models"] * any(result.models.values())
        kinds += ["outputs"] * has_outputs(result)
        if kinds:
            output.show(f"\nIn 'ccwf admin', download_job {short_id} fetches the {' and '.join(kinds)}.", stream)
    return result.error is None


def _progress(output: Output, stream: TextIO, plain: bool) -> AbstractContextManager[Callable[[Event], None]]:
    if output.as_json:
        return nullcontext(lambda event: output.answer(_as_value(event)))
    return show_progress(stream, plain)


def _as_value(event: Event) -> dict[str, Any]:
    """The event's fields, and what a reader of JSON would otherwise have to work out from them."""
    value: dict[str, Any] = msgspec.to_builtins(event)
    if isinstance(event, RoundFinished):
        value["metrics"] = event.record.metrics
    elif isinstance(event, JobFinished):
        value["status"] = event.failure.status if event.failure else Status.COMPLETED
    return value
