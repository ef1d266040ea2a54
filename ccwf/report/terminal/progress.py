"""Showing a job as it runs: a live display on a terminal, plain lines anywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from ...console.streams import write_line
from ...console.text import label
from ...errors import listing
from ...protocol import events
from ..text import counted, counted_sites, duration, notice_line
from .rounds import round_metrics, round_name


@contextmanager
def show_progress(stream: TextIO, plain: bool = False) -> Iterator[Callable[[events.Event], None]]:
    """Show a job's progress on `stream`, and yield the function to call with each of its events."""
    if not plain and stream.isatty():
        from .live import console_for, show_live  # late, since plain lines do without rich

        console = console_for(stream)
        if not console.is_dumb_terminal:
            with show_live(console) as add:
                yield add
            return
    yield _Lines(stream).add


class _Lines:
    """Progress as one line for each event that matters, for a pipe, a file or a terminal that cannot redraw."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._workflows: dict[str, events.WorkflowStarted] = {}
        self._current = ""  # the workflow that was last started

    def add(self, event: events.Event) -> None:
        match event:
            case events.JobStarted():
                self._current = ""
                self._write(f"Job {label(event.name)} started on {counted_sites(event.sites, event.simulated)}")
            case events.WorkflowStarted():
                self._workflows[event.name] = event
                if event.name != self._current:  # the server says it anew whenever it takes the job up
                    self._write(f"{label(event.name)}: started")
                self._current = event.name
            case events.RoundFinished():
                self._write(self._round(event))
            case events.Evaluated():
                sites = max([len(event.record.scores), *(total.sites for total in event.record.totals.values())])
                self._write(f"{label(event.workflow)}: scored at {counted(sites, 'site')}")
            case events.Notice() if event.kind != events.HAS_BUDGET:
                self._write(f"notice: {notice_line(event.kind, event.site, event.round, event.detail)}")
            case events.Warned():
                self._write(f"warning: {notice_line(event.workflow, event.site, event.round, event.message)}")

    def _round(self, event: events.RoundFinished) -> str:
        record = event.record
        name = round_name(self._workflows[event.workflow], event.round)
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
