"""What a notebook shows of a job: the live display in one output that is updated in place, and the summary."""

import io
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from html import escape
from typing import Any, TypeVar

from ..console.text import label
from ..protocol.events import Event, JobFinished, Status
from .baselines import scores_alone
from .recorded_result import RecordedResult
from .terminal.kept_cause import kept_cause
from .terminal.summary import failure_line, outcome, sites_of, summary
from .text import counted, extreme, number

_Result = TypeVar("_Result", bound=RecordedResult)
_REDRAW = 0.5  # seconds
_WIDTH = 100  # columns
_PRE = '<pre style="white-space: {wrap}; overflow-x: auto; line-height: 1.3; margin: 0">{code}</pre>'


def summary_html(result: RecordedResult) -> str:
    """The summary that the commands print, with the cause of a failure."""
    cause = _as_html(failure_line(result), "pre-wrap") if result.error else ""
    return _as_html(summary(result) + "\n\n" * bool(cause), "pre") + cause


def run_with_progress(run: Callable[[Callable[[Event], None]], _Result]) -> _Result:
    """Call `run` with a function that takes the job's events. In a notebook that shows them; elsewhere it is silent."""
    ipython = sys.modules.get("IPython")  # which a notebook's kernel has imported
    if not hasattr(getattr(ipython, "get_ipython", lambda: None)(), "kernel"):
        return run(lambda event: None)
    output = _Output(sys.modules["IPython.display"].DisplayHandle())
    try:
        with output.live():
            result = run(output.add)
    except BaseException:
        output.end(f"Job {outcome(output.status)}." if output.status else "")
        raise
    output.end(_last_line(result))
    return result


def _last_line(result: RecordedResult) -> str:
    """The line that stays. It names the workspace and the best value, since a sweep leaves one for each run."""
    start = f"{label(result.directory.name, 60)}: " if result.directory else ""
    if result.error:
        return "\n".join(filter(None, [start + failure_line(result), kept_cause(result)]))
    parts = [f"{outcome(result.status)} on {sites_of(result)}"]
    for workflow in result.workflows:
        if best := workflow.get("best"):
            parts.append(f"{extreme(best['metric'], workflow.get('best_mode'))} {number(best['value'])}")
        elif len(workflow.get("alone", ())) == 1:  # such as the pooled baseline
            head, row = scores_alone(workflow, 1)
            parts += [f"{metric} alone {value}" for metric, value in zip(head[2:], row[2:], strict=True)]
    if result.warnings:
        parts.append(counted(len(result.warnings), "warning"))
    return f"{start}{'; '.join(parts)}."


class _Output:
    """One output of the running cell. Events only update the board, and a thread draws it, so none waits for that."""

    def __init__(self, handle: Any) -> None:
        from .terminal.live import Board  # late, since rich takes a while to import

        self._handle = handle
        self._board = Board()
        self.status: Status | None = None
        """How the job has ended, if it has."""

    def add(self, event: Event) -> None:
        if isinstance(event, JobFinished):
            self.status = event.failure.status if event.failure else Status.COMPLETED
        self._board.add(event)

    @contextmanager
    def live(self) -> Iterator[None]:
        over = threading.Event()
        self._handle.display(first := self._picture(), raw=True)

        def redraw() -> None:
            shown = first
            while not over.wait(_REDRAW):
                if (picture := self._picture()) != shown:
                    self._handle.update(shown := picture, raw=True)

        # The kernel knows the running cell by a context variable.
        thread = threading.Thread(target=copy_context().run, args=(redraw,), name="ccwf progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def end(self, text: str) -> None:
        self._handle.update({"text/plain": text, "text/html": _as_html(text, "pre-wrap")}, raw=True)

    def _picture(self) -> dict[str, str]:
        from rich.console import Console

        console = Console(
            file=io.StringIO(), width=_WIDTH, record=True, color_system="truecolor", no_color=False, force_jupyter=False
        )
        console.print(self._board)
        text = console.export_text(clear=False)
        html = console.export_html(code_format=_PRE.format(wrap="pre", code="{code}"), inline_styles=True)
        return {"text/plain": text, "text/html": html}


def _as_html(text: str, wrap: str) -> str:
    return _PRE.format(wrap=wrap, code=escape(text))
