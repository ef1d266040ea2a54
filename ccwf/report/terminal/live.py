"""The live display. Events only update a few fields; rich's own thread draws them, at its own pace."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from statistics import median
from threading import Lock
from typing import TextIO

from msgspec import structs
from rich.console import Console, ConsoleOptions, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ...console.text import label
from ...errors import listing
from ...protocol import events
from ..recorder import chosen_by
from ..text import counted, counted_sites, duration, extreme, notice_line, number
from .rounds import round_metrics, round_name

_ACTIONS_SHOWN = 4
_NOTICES_SHOWN = 3


def console_for(terminal: TextIO) -> Console:
    return Console(file=terminal, force_terminal=True, force_interactive=True, force_jupyter=False)


@contextmanager
def show_live(console: Console) -> Iterator[Callable[[events.Event], None]]:
    """Draw the display until the block ends, and then erase it. Yields the function to call with each event."""
    board = Board()
    live = Live(
        board, console=console, refresh_per_second=5, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    try:
        live.start(refresh=True)
        yield board.add
    finally:
        with suppress(OSError):  # the terminal may be gone
            live.stop()


class Board:
    """What is on the screen, as a rich renderable. Its height does not depend on the number of sites."""

    def __init__(self) -> None:
        self._lock = Lock()  # held for copying only, so that a slow terminal never holds up the job
        self._began = time.monotonic()
        self._title = "Starting"
        self._workflow: events.WorkflowStarted | None = None
        self._latest: events.RoundFinished | None = None
        self._best: events.RoundFinished | None = None
        self._seconds: deque[float] = deque(maxlen=20)  # of the latest rounds
        self._working: dict[str, str] = {}  # each working site's action
        self._notices: deque[str] = deque(maxlen=_NOTICES_SHOWN)  # warnings too

    def add(self, event: events.Event) -> None:
        with self._lock:
            match event:
                case events.JobStarted():
                    self._title = f"{label(event.name)} on {counted_sites(event.sites, event.simulated)}"
                case events.WorkflowStarted():
                    self._workflow = event
                    self._latest = None
                    self._best = None
                    self._seconds.clear()
                case events.RoundFinished():
                    self._seconds.append(event.seconds)
                    self._latest = _later(self._latest, event)
                    if (before := event.record.previous) and before.best:
                        self._best = _later(self._best, structs.replace(event, round=event.round - 1, record=before))
                    if event.record.best:
                        self._best = _later(self._best, event)
                case events.SiteActive(working=True):
                    self._working[event.site] = event.action
                case events.SiteActive():
                    self._working.pop(event.site, None)
                case events.Warned():
                    self._notices.append(notice_line("warning", event.site, event.round, event.message))
                case events.Notice() if event.kind != events.HAS_BUDGET:
                    self._notices.append(notice_line(event.kind, event.site, event.round, event.detail))
                    if event.kind == "site_lost" and event.site:
                        self._working.pop(event.site, None)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        with self._lock:
            workflow = self._workflow
            latest = self._latest
            best = self._best
            seconds = list(self._seconds)
            working = dict(self._working)
            notices = list(self._notices)

        def line(text: str, style: str = "") -> Text:
            # Escape here what the stream would escape, or rich would take the line for shorter and let it wrap.
            text = text.encode(console.encoding, "backslashreplace").decode(console.encoding)
            return Text(text, style, no_wrap=True, overflow="crop" if options.ascii_only else "ellipsis")

        minutes, rest = divmod(int(time.monotonic() - self._began), 60)
        yield line(f"{self._title}, {minutes}:{rest:02} elapsed", "bold")
        done = latest.round - workflow.start_round + 1 if latest and workflow else 0
        if workflow and workflow.num_rounds == 1:
            yield line(label(workflow.name), "cyan")
        elif workflow and workflow.num_rounds < max(done, 1):  # its length is not known
            yield line(f"{label(workflow.name, 20)} {round_name(workflow, workflow.start_round + done)}", "cyan")
        elif workflow:
            current = workflow.start_round + min(done, workflow.num_rounds - 1)
            # The time left is judged by the median round, because the first round also loads the data.
            left = f"{duration(max(1, round(median(seconds) * (workflow.num_rounds - done))))} left" if seconds else ""
            name = line(f"{label(workflow.name, 20)} {round_name(workflow, current)}", "cyan")
            width = min(30, max(4, options.max_width - name.cell_len - 18))
            row = Table.grid(padding=(0, 1))
            row.add_row(name, ProgressBar(total=workflow.num_rounds, completed=done, width=width), line(left))
            yield row
        if latest and (metrics := round_metrics(latest.record, limit=4)):
            yield line(f"  after round {latest.round}: {metrics}")
        if best and (metric := best.record.best):
            value = number(chosen_by(best.record))
            yield line(f"  best is round {best.round}: {extreme(metric, best.record.best_mode)} {value}")
        for text in _activity(working, options.max_width - 2):
            yield line(f"  {text}", "dim")
        for notice in notices:
            yield line(f"  {label(notice, 400)}", "yellow")


def _later(known: events.RoundFinished | None, event: events.RoundFinished) -> events.RoundFinished:
    """Whichever is of the later round. Events may come out of order, since different sites commit the rounds."""
    return known if known and known.round > event.round else event


def _activity(working: dict[str, str], width: int) -> Iterator[str]:
    """A line per action, with as many of its sites as fit. The commonest actions come first."""
    by_action: dict[str, list[str]] = {}
    for site, action in working.items():
        by_action.setdefault(action, []).append(label(site, 20))
    groups = sorted(by_action.items(), key=lambda group: (-len(group[1]), group[0]))
    for action, sites in groups[:_ACTIONS_SHOWN]:
        sites.sort(key=lambda site: (len(site), site))  # site-2 before site-10
        lines = [f"{label(action, 24)}: {listing(sites, shown)}" for shown in range(8, 0, -1)]
        yield next((text for text in lines if len(text) <= width), lines[-1])
    if others := sum(len(sites) for _, sites in groups[_ACTIONS_SHOWN:]):
        yield f"other work: {counted(others, 'site')}"
