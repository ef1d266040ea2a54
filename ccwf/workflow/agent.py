"""A daemon's side of one job. It speaks for the job process, so that a busy one is not taken for a dead one."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec import structs

from .events import Logged, Notice
from .protocol import (
    FINISHED,
    Activity,
    Answer,
    Configure,
    Died,
    Done,
    Down,
    End,
    Failed,
    FromWorker,
    LogLine,
    Report,
    Start,
    Up,
    View,
)
from .records import StatusReport

REPORT_SPACING = 0.1  # changes that come faster are merged into one report
HEARTBEATS = 5  # per max_status_report_interval, so that a few may be late
MAX_LOGGED = 1_000_000  # values from `ctx.log` that a site adds to a job's result


class Agent:
    """`congested` says that the server is not taking what it is sent, when more reports would only pile up."""

    def __init__(
        self,
        site: str,
        to_server: Callable[[Up], None],
        to_worker: Callable[[Down], None],
        congested: Callable[[], bool] = lambda: False,
    ) -> None:
        self._site, self._to_server, self._to_worker, self._congested = site, to_server, to_worker, congested
        self._loop = asyncio.get_running_loop()
        self._report: Report | None = None  # while a workflow that this site takes part in goes on
        self._workflow: int | None = None
        self._view = 0
        self._heartbeat = 0.0
        self._last_sent = -REPORT_SPACING
        self._timer: asyncio.TimerHandle | None = None
        self._logged = 0

    def from_server(self, message: Down) -> None:
        match message:
            case Configure(plan=plan):
                self.stop()
                self._workflow, self._heartbeat = plan.index, max(plan.report_interval / HEARTBEATS, 1)
                self._report = Report(plan.index, 0, StatusReport(time.time(), "loading the job"), working=True)
                self._send_report()
            case View(number):
                self._view = number
            case Start(task, _, view):
                self._to_server(Answer(task, None if view == self._view else f"view {view} is not the current one"))
            case End(task, workflow):
                known = workflow == self._workflow
                self._to_server(Answer(task, None if known else "it was never configured for this workflow"))
                self.stop()
        self._to_worker(message)

    def from_worker(self, message: FromWorker) -> None:
        match message:
            case Activity(view, action, round, working):
                done = self._report is not None and self._report.view == view and self._report.status.all_done
                status = {"action": action, "last_round": round, "all_done": done}
                self._change(status, action == FINISHED, view=view, working=working)
            case Done(view, files):
                self._change({"action": FINISHED, "all_done": True}, True, view=view, working=False, files=files)
            case Failed(text, round, blame):
                self._change({"error": text, "last_round": round}, True, blame=blame)
            case Logged():
                self._change({}, False)
                self._logged += 1
                if self._logged <= MAX_LOGGED:
                    self._to_server(message)
                elif self._logged == MAX_LOGGED + 1:
                    detail = f"values after the first {MAX_LOGGED:,} are left out of the result"
                    self._to_server(Notice(time.time(), "log_limit", self._site, message.round, detail))
            case LogLine():
                pass
            case _:
                self._to_server(message)

    def worker_died(self, reason: str, killed: bool) -> None:
        status = self._report.status if self._report else StatusReport()
        during = f" while {status.action}" if status.action not in ("", FINISHED) else ""
        self._to_server(Died(f"{reason}{during}", status.last_round, killed))
        self.stop()

    def stop(self) -> None:
        self._report = None
        if self._timer is not None:
            self._timer.cancel()

    def _change(self, fields: dict[str, Any], urgent: bool, **rest: Any) -> None:
        if self._report is None or self._report.status.error is not None:
            return
        status = self._report.status
        status = replace(status, timestamp=time.time(), progress=status.progress + 1, **fields)
        self._report = structs.replace(self._report, status=status, **rest)
        due = self._last_sent + REPORT_SPACING
        if urgent or (due <= self._loop.time() and not self._congested()):
            self._send_report()
        elif self._timer is not None and self._timer.when() > max(due, self._loop.time() + REPORT_SPACING):
            self._schedule(REPORT_SPACING)

    def _send_report(self) -> None:
        if self._report is not None:
            self._last_sent = self._loop.time()
            self._schedule(self._heartbeat)
            self._to_server(self._report)

    def _schedule(self, delay: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, self._on_timer)

    def _on_timer(self) -> None:
        if self._congested():
            self._schedule(1)
        else:
            self._send_report()
