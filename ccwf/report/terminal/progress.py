"""Showing a job as it runs: a live display on a terminal, plain lines anywhere else."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from ...console.text import label
from ...errors import listing
from ...protocol import events
from ..text import counted, counted_sites, duration, notice_line, write_line
from .rounds import round_metrics, round_name


@contextmanager
def show_progress(stream: TextIO, plain: bool = False) -> Iterator[Callable[[events.Event], None]]:
    """Yields the function to call with each of a job's events."""
    if not plain and stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        from .live import show_live

        with show_live(stream) as add:
            yield add
    else:
        yield _Lines(stream).add


class _Lines:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._workflows: dict[str, events.WorkflowStarted] = {}

    def add(self, event: events.Event) -> None:
        match event:
            case events.JobStarted():
                self._write(f"Job {label(event.name)} started on {counted_sites(event.sites, event.simulated)}")
            case events.WorkflowStarted():
                self._workflows[event.name] = event
                self._write(f"{label(event.name)}: started")
            case events.RoundFinished():
                self._write(self._round(event))
            case events.Evaluated():
                self._write(f"{label(event.workflow)}: scored at {counted(len(event.record.scores), 'site')}")
            case events.Notice():
                self._write(f"notice: {notice_line(event.kind, event.site, event.round, event.detail)}")
            case events.Warned():
                self._write(f"warning: {notice_line(event.workflow, event.site, event.round, event.message)}")

    def _round(self, event: events.RoundFinished) -> str:
        record, name = event.record, round_name(self._workflows[event.workflow], event.round)
        parts = [
            f"{label(event.workflow)}: {name} in {duration(event.seconds)}",
            round_metrics(record, limit=6),
            f"best {label(record.best)} so far" if record.best else "",
            f"round {event.round - 1} is best so far" if record.previous and record.previous.best else "",
            f"absent: {listing([label(site) for site in record.absent], 3)}" if record.absent else "",
        ]
        return "; ".join(filter(None, parts))

    def _write(self, line: str) -> None:
        with suppress(OSError, ValueError):  # a full disk or a closed stream costs a line, and must not cost the job
            write_line(line, self._stream)
