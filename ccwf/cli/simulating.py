"""What `ccwf simulate` shows while its job runs and after it, and how it takes signals."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from ..console.text import printable
from ..errors import Error
from ..integrations.tracked_values import Tracker
from ..job.integration import integration_of
from ..process.malloc import keep_free_memory
from ..protocol.events import Event, JobFinished, Status
from ..report.terminal.kept_cause import kept_cause
from ..report.terminal.progress import show_progress
from ..report.terminal.summary import failure_line, outcome, summary
from ..simulation.simulate import Simulation
from ..storage.local_copies import SITES
from .logs import is_verbose
from .output import say, show
from .queued_output import drain, queued_output
from .tracking import warn

NOTES_PATIENCE = 0.5  # seconds for the notes to be written, so that the live display does not draw over them
SITES_SHOWN = 4  # in the table of what they have sent


def run_and_show(simulation: Simulation, trackers: Sequence[Tracker] = ()) -> None:
    debug = simulation.backend.debug
    status: Status | None = None
    display = ExitStack()
    after_display = ExitStack()  # for warnings, which the live display would draw over
    show_event: Callable[[Event], None]

    def on_start(earlier: Path | None) -> None:
        nonlocal show_event
        if earlier is not None:
            say(f"note: the workspace's earlier run is now in {earlier}", sys.stderr)
        with suppress(Error):
            drain(sys.stderr, NOTES_PATIENCE)
        show_event = display.enter_context(show_progress(sys.stdout, plain=debug or is_verbose()))

    def watch(event: Event) -> None:
        nonlocal status
        if isinstance(event, JobFinished):
            status = event.failure.status if event.failure else Status.COMPLETED
        show_event(event)

    def warn_later(message: str) -> None:
        after_display.callback(warn, message)

    keep_free_memory()
    with _signals_as_interrupts(), nullcontext() if debug else queued_output():  # a debugger needs the real streams
        for note in simulation.spec.notes:
            say(f"note: {note}", sys.stderr)
        try:
            with after_display, display:
                result = simulation.run(watch, on_start, None, trackers, warn_later)
            show(f"\n{summary(result)}")
            if simulation.policy is not None:
                show(f"\n{_what_the_sites_sent(simulation, result.job_id)}")
            drain(sys.stdout)
        except KeyboardInterrupt:
            say(f"Interrupted. {_what_became_of_it(simulation, status)}", sys.stderr)
            raise
        if result.error is not None:
            show(failure_line(result), sys.stderr)
            if cause := kept_cause(result):
                show(cause, sys.stderr)
            sys.exit(1)


def _what_the_sites_sent(simulation: Simulation, job: str) -> str:
    from ..report.terminal.sent import sites_overview
    from ..simulation.policy import sent_by

    shown = {site: sent_by(simulation.workspace, site, job) for site in simulation.sites[:SITES_SHOWN]}
    folder = printable(str(simulation.workspace / SITES / "<site>"))
    return f"{sites_overview(shown)}\n\nEvery message and metric is listed in {folder}/sent/, beside the site's log."


def _what_became_of_it(simulation: Simulation, status: Status | None) -> str:
    workspace = simulation.workspace
    if status is None:
        return "The job had not begun."
    if status == Status.COMPLETED:
        return f"The job in {workspace} had completed by then."
    if integration_of(simulation.spec.layout).why_no_resume:
        return f"The job in {workspace} {outcome(status)}."
    return f"The job in {workspace} {outcome(status)}; add --resume to go on with it."


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # a signal that is ignored, as under nohup, stays so
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
