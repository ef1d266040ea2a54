"""A daemon's side of one job: it runs the job process, and reports on it to the server."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from msgspec import structs

from ..protocol.events import MAX_LOGGED, Logged, Notice
from ..protocol.messages import (
    FINISHED,
    Activity,
    Answer,
    Blocked,
    Close,
    Closed,
    Commit,
    Configure,
    Died,
    Done,
    Down,
    End,
    Failed,
    FromJobProcess,
    Frozen,
    Joined,
    LogLine,
    Logs,
    Progressed,
    Pulse,
    Renewed,
    Report,
    Start,
    Up,
    View,
)
from ..protocol.pieces import Piece, in_pieces
from ..trust.certificates import Signed
from ..trust.credentials import renewed_card
from ..workflow.records import StatusReport

REPORT_SPACING = 0.1  # seconds; changes that come faster are merged into one report
HEARTBEATS = 5  # per max_status_report_interval, so that a few may be late
BATCH = 2000  # values from `ctx.log` that are sent at once, without waiting for the next report


class ProcessRunner(Protocol):
    """What runs the job process that a `JobReporter` speaks for.

    It is a `Launcher` (process/launch.py), except on the backends `pool` and `ray`, whose sites share one process.
    """

    @property
    def card(self) -> Signed | None:
        """The process's public keys, signed by its daemon. Sites that share a process have no keys."""

    async def run_process(self, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> Died:
        """Run the job process on the queue's messages. Returns if the process dies, and stops it when cancelled."""


class JobReporter:
    """The daemon's link between one job process and the server's supervisor.

    It passes messages both ways, and turns the process's activity into status reports and heartbeats. These come from
    the daemon so that a busy process is not taken for a dead one.

    `to_server` sends a message. `congested` says that the server is not taking what it is sent: routine reports are
    then held back, since they would only pile up.
    """

    def __init__(
        self,
        site: str,
        card: Signed | None,
        to_server: Callable[[Up], object],
        congested: Callable[[], bool] = lambda: False,
    ) -> None:
        self._site = site
        self._card = card
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Down] = asyncio.Queue()  # needs no bound: the server sends a few a round
        self._closing = asyncio.Event()
        self._report: Report | None = None  # None unless a workflow with this site in it is running
        self._workflow: int | None = None
        self._view = 0
        self._frozen = False
        self._blocked = False
        self._values_logged = 0
        self._unsent_values: list[Logged] = []
        self._heartbeat_interval = 0.0
        self._last_sent = -REPORT_SPACING
        self._timer: asyncio.TimerHandle | None = None
        self._to_server = to_server
        self._congested = congested
        self.alive = True
        """False once the process has died or the job is closed."""
        self.rejoin(to_server, congested)

    def rejoin(self, to_server: Callable[[Up], object], congested: Callable[[], bool]) -> None:
        """Introduce the process to the server over a new stream, at the start or after the server has restarted."""
        self._to_server = to_server
        self._congested = congested
        self._stop_reporting()
        if self._card is not None:  # sites that share a process have no keys
            to_server(Joined(self._card))

    def renew(self, certificate: bytes) -> None:
        """Put the process's card under the daemon's renewed certificate, for peers that start after the old expires."""
        if self.alive and self._card is not None:
            self._card = renewed_card(self._card, certificate)
            self._to_server(Renewed(self._card))
            self._inbox.put_nowait(Renewed(self._card))

    def pause(self, to_server: Callable[[Up], object], congested: Callable[[], bool]) -> None:
        """End the process's work while the job waits for sites, and take the new stream. `rejoin` ends the pause."""
        self._to_server = to_server
        self._congested = congested
        self._stop_reporting()
        if self.alive and self._workflow is not None:  # a site that was cut off has missed the server's end task
            self._inbox.put_nowait(End(0, self._workflow))

    async def run(self, runner: ProcessRunner, after: asyncio.Task[None] | None = None) -> None:
        """Run the job process until the job is closed and the process is gone.

        `after` is the run of the job's previous process here, which must have ended before this one starts.
        """
        try:
            async with asyncio.TaskGroup() as group:
                process = group.create_task(self._run_process(runner, after))
                await self._closing.wait()
                process.cancel()
            if after is not None:
                await asyncio.wait([after])
        finally:
            self._stop_reporting()
        self._to_server(Closed())

    async def _run_process(self, runner: ProcessRunner, after: asyncio.Task[None] | None) -> None:
        if after is not None:
            await asyncio.wait([after])
        self.from_job_process(await runner.run_process(self._inbox, self.from_job_process))

    def from_server(self, message: Down) -> None:
        """Pass a message on to the job process. `Start` and `End` are answered here, since it may be busy."""
        match message:
            case Close():
                self.alive = False
                self._stop_reporting()
                self._closing.set()
            case End(task) if not self.alive:
                self._to_server(Answer(task))
            case _ if not self.alive:
                pass
            case Configure(plan=plan):
                self._workflow = plan.index
                self._heartbeat_interval = max(plan.report_interval / HEARTBEATS, 1)
                status = StatusReport(time.time(), "loading the job")
                self._report = Report(plan.index, 0, status, working=True, frozen=self._frozen, blocked=self._blocked)
                self._send_report()
            case View(number):
                self._view = number
            case Start(task, _, view) if task:
                self._to_server(Answer(task, None if view == self._view else f"view {view} is not the current one"))
            case End(task, workflow):
                known = workflow == self._workflow
                self._send_values()
                self._to_server(Answer(task, None if known else "it was never configured for this workflow"))
                self._stop_reporting()
        if self.alive:
            self._inbox.put_nowait(message)

    def from_job_process(self, message: FromJobProcess) -> None:
        """Take a message of the job process into the status report, or pass it on to the server."""
        match message:
            case Activity(view, action, round, working, silent):
                done = self._report is not None and self._report.view == view and self._report.status.all_done
                changes = {"action": action, "last_round": round, "all_done": done}
                self._update_report(changes, urgent=action == FINISHED, view=view, working=working, silent=silent)
            case Done(view, files):
                self._update_report(
                    {"action": FINISHED, "all_done": True}, urgent=True, view=view, working=False, files=files
                )
            case Failed(text, round, blame, unfit):
                self._update_report({"error": text, "last_round": round}, urgent=True, blame=blame, unfit=unfit)
            case Frozen(frozen):
                self._frozen = frozen
                self._report_halt()
            case Blocked(blocked):
                self._blocked = blocked
                self._report_halt()
            case Logged():
                self._collect_value(message)
            case Progressed():
                self._update_report({}, urgent=False)
            case Died() if self.alive:
                self._report_death(message)
            case Commit() if self._card is not None:  # a site with keys reaches the server over the network
                self._send_values()
                for part in in_pieces(message):
                    self._to_server(part)
                    if isinstance(part, Piece):  # on a slow link, the pieces must not make this site seem silent
                        self._send_report()
            case LogLine() | Pulse() | Died():
                pass
            case _:
                self._send_values()
                self._to_server(message)

    def _collect_value(self, message: Logged) -> None:
        """Keep a value from `ctx.log` to go with the next message, up to the limit for a job."""
        self._values_logged += 1
        if self._values_logged <= MAX_LOGGED:
            self._unsent_values.append(message)
        elif self._values_logged == MAX_LOGGED + 1:
            detail = f"values after the first {MAX_LOGGED:,} are left out of the result"
            self._to_server(Notice(time.time(), "log_limit", self._site, message.round, detail))
        self._update_report({}, urgent=len(self._unsent_values) >= BATCH)

    def _report_halt(self) -> None:
        """Say whether the process is frozen or blocked. That is no progress, so the status stays as it is."""
        self._report = self._report and structs.replace(self._report, frozen=self._frozen, blocked=self._blocked)
        self._send_report()

    def _report_death(self, message: Died) -> None:
        """Tell the server that the process is gone, in which round, and what it was doing if it was killed."""
        status = self._report.status if self._report else StatusReport()
        during = f" while {status.action}" if message.killed and status.action not in ("", FINISHED) else ""
        self.alive = False
        self._stop_reporting()
        self._to_server(structs.replace(message, reason=f"{message.reason}{during}", round=status.last_round))

    def _send_values(self) -> None:
        if self._unsent_values:
            values = self._unsent_values
            self._unsent_values = []
            self._to_server(Logs(values))

    def _stop_reporting(self) -> None:
        self._send_values()
        self._report = None
        if self._timer is not None:
            self._timer.cancel()

    def _update_report(self, status_changes: dict[str, Any], *, urgent: bool, **changes: Any) -> None:
        """Count progress, change the report, and send it now or soon. A report with an error stays as it is."""
        if self._report is None or self._report.status.error is not None:
            return
        status = self._report.status
        status = replace(status, timestamp=time.time(), progress=status.progress + 1, **status_changes)
        self._report = structs.replace(self._report, status=status, **changes)
        due = self._last_sent + REPORT_SPACING
        if urgent or (due <= self._loop.time() and not self._congested()):
            self._send_report()
        elif self._timer is not None and self._timer.when() > max(due, self._loop.time() + REPORT_SPACING):
            self._schedule(REPORT_SPACING)  # in place of a heartbeat that would come later

    def _send_report(self) -> None:
        if self._report is not None:
            self._last_sent = self._loop.time()
            self._schedule(self._heartbeat_interval)
            self._send_values()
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
