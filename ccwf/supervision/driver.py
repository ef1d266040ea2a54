"""The server's side of one job: it runs a `Supervisor` for each workflow against the real clock and the store."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from msgspec import structs

from ..logs import log
from ..protocol import events
from ..protocol.events import Event, Failure, Status
from ..protocol.messages import (
    Answer,
    Close,
    Closed,
    Commit,
    Copied,
    Died,
    Down,
    Joined,
    Logs,
    Planned,
    Report,
    StateSaved,
    Up,
    View,
)
from ..protocol.pieces import Joiner, Piece
from ..protocol.plan import Plan
from ..tables.shapes import TableComparison, TableShape
from ..trust.certificates import Signed
from ..trust.credentials import SERVER, process_id
from ..workflow.server_controller import ServerSideController
from . import commands as flow
from .commit_ledger import CommitLedger
from .state_machine import Supervisor
from .warning_filter import WarningFilter

CLOSE_PATIENCE = 5.0  # seconds to wait for the sites' word that their job processes are gone
STALL = 0.5  # a timer that is this late shows that the server was not running

Journal: TypeAlias = Callable[[Sequence[Event], CommitLedger | None], None]
"""Stores events and, if one is given, the ledger with them: all or nothing."""


class SupervisorDriver:
    """`send` must deliver exactly once and in order, and never call back before it has returned."""

    def __init__(
        self,
        sites: Sequence[str],
        ledger: CommitLedger,
        journal: Journal,
        send: Callable[[str, Down], None],
        redeploy: Callable[[str], None],
    ) -> None:
        self._sites, self._ledger, self._journal, self._send, self._redeploy = sites, ledger, journal, send, redeploy
        self._loop = asyncio.get_running_loop()
        self.activity: dict[str, events.SiteActive] = {}
        self.heard: dict[str, float] = {}
        self._cards: dict[str, Signed] = {}
        self._disconnected: set[str] = set()
        self._redeployed: set[str] = set()
        self._warnings = WarningFilter()
        self._joiners: dict[str, Joiner] = {}
        self._tables = TableComparison()
        self._deaths: dict[str, Died] = {}
        self._supervisor: Supervisor | None = None
        self._planned: asyncio.Future[tuple[Plan, ...] | Failure] = self._loop.create_future()
        self._ended: asyncio.Future[Failure | None] = self._loop.create_future()
        self._abort: str | None = None
        self._open = {*sites, SERVER}
        self._closed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._stalled = self._last_event = 0.0

    async def run(self) -> None:
        ledger = self._ledger
        try:
            if ledger.outcome is None:
                # Stored before the sites hear of it: a site never runs a job again that it was told is over.
                ledger.outcome = events.JobFinished(await self._run_workflows(), ledger.models())
                self._journal([], ledger)
        finally:
            self._supervisor = None
            self._stop_timer()
        for site in (*self._sites, SERVER):
            self._send(site, Close())
        try:
            async with asyncio.timeout(CLOSE_PATIENCE):
                while not self._open <= self._disconnected:
                    self._closed.clear()
                    await self._closed.wait()
        except TimeoutError:
            log.warning("no word that the job has stopped at %s", ", ".join(sorted(self._open)))
        self._journal([ledger.outcome], ledger)

    def receive(self, site: str, message: Up) -> None:
        match message:
            case Joined(card):
                self._cards[site] = card
                again = site in self._redeployed
                self._redeployed.discard(site)
                self._joiners.pop(site, None)  # the rest of those pieces went with the old stream
                if site != SERVER:
                    self._note_process(site, card, again)
                    self._handle(flow.Arrived(site, again))
            case Planned(plans) if site == SERVER:
                self._settle_plans(plans)
            case Logs(values):
                self._journal([structs.replace(value, site=site) for value in values], None)
            case events.Notice():
                self._journal([structs.replace(message, site=site)], None)  # the sender is who the transport says
            case events.Warned():
                self._journal(self._warnings.admit(message), None)
            case StateSaved():
                self._ledger.add_state(site, message)  # it is stored with the commit that makes it count
            case TableShape():
                if difference := self._tables.difference(site, message):
                    self._handle(flow.Fault(site, difference))
            case Closed():
                self._open.discard(site)
                self._closed.set()
            case Died(reason) if site not in self._deaths:
                self._deaths[site] = message
                if site == SERVER:
                    self._settle_plans(Failure(Status.FAILED_TO_RUN, reason, SERVER))
                self._handle(flow.Received(site, message))
            case Report(status=status):
                self.heard[site] = self._loop.time()
                active = events.SiteActive(site, status.last_round, status.action, message.working)
                if site != SERVER and self.activity.get(site) != active:
                    self.activity[site] = active
                    self._journal([active], None)
                self._handle(flow.Received(site, message))
            case Piece():
                if commit := self._joiners.setdefault(site, Joiner(Commit)).add(message):
                    self._handle(flow.Received(site, commit))
            case Answer() | Commit() | Copied():
                self._handle(flow.Received(site, message))

    def link(self, site: str, connected: bool) -> None:
        (self._disconnected.discard if connected else self._disconnected.add)(site)
        self._closed.set()
        self._handle(flow.Connectivity(site, connected))

    def forgotten(self, site: str) -> None:
        """The site's daemon does not know the job, as after a restart."""
        if self._ledger.outcome is not None:
            self.receive(site, Closed())
        else:
            self._deploy_again(site)
            self.link(site, True)

    def abort(self, reason: str) -> None:
        self._abort = reason
        self._settle_plans(Failure(Status.ABORTED, reason))
        self._handle(flow.AbortRequested(reason))

    async def _run_workflows(self) -> Failure | None:
        patience, ledger = ServerSideController.configure_task_timeout, self._ledger
        late = Failure(Status.FAILED_TO_RUN, f"the job's workflows did not load within {patience:g} s", SERVER)
        self._timer = self._loop.call_later(patience, self._settle_plans, late)
        plans = await self._planned
        self._stop_timer()
        if isinstance(plans, Failure):
            return plans
        for plan in plans[ledger.workflow :]:
            if self._abort is not None:
                return Failure(Status.ABORTED, self._abort)
            self._journal([events.WorkflowStarted(plan.name, plan.use, plan.start_round, plan.num_rounds)], ledger)
            self._supervisor = Supervisor(plan, self._sites, ledger, self._disconnected)
            self._ended = self._loop.create_future()
            self._handle(flow.Begin())
            for site, died in list(self._deaths.items()):
                self._handle(flow.Received(site, died))
            if failure := await self._ended:
                return failure
            ledger.next_workflow()
        return None

    def _note_process(self, site: str, card: Signed, again: bool) -> None:
        """Record a site's restart that fell into one of the server. The supervisor records those that it sees."""
        process = process_id(card)
        before = self._ledger.processes.get(site, process)
        self._ledger.processes[site] = process
        if before != process and not again and self._ledger.outcome is None:
            detail = "it restarted while the server was away; the job goes on from the last commit"
            self._journal([events.Notice(time.time(), "site_restarted", site, None, detail)], self._ledger)

    def _deploy_again(self, site: str) -> None:
        self._deaths.pop(site, None)
        self._redeployed.add(site)
        self._redeploy(site)

    def _settle_plans(self, outcome: tuple[Plan, ...] | Failure) -> None:
        if not self._planned.done():
            self._planned.set_result(outcome)

    def _handle(self, event: flow.Input) -> None:
        if self._supervisor is None:
            return
        now = self._loop.time()
        stalled = self._timer is not None and now - self._timer.when() > STALL
        if stalled:  # the server itself stood still, as when it is suspended, which counts against no site
            self._stalled += now - self._last_event
        if stalled or isinstance(event, flow.Tick):
            self._stop_timer()
        self._last_event = now
        commands = self._supervisor.handle(event, now - self._stalled)
        self._store(commands)
        for command in commands:
            self._carry_out(command)
        due = max(self._supervisor.deadline() + self._stalled + 1e-6, now)  # never early by a rounding error
        if due < (self._timer.when() if self._timer else math.inf):
            self._stop_timer()
            self._timer = self._loop.call_at(due, self._handle, flow.Tick())

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _store(self, commands: Sequence[flow.Command]) -> None:
        happened: list[Event] = []
        for command in commands:
            if isinstance(command, flow.Note):
                happened.append(events.Notice(time.time(), command.kind, command.site, command.round, command.detail))
            elif isinstance(command, events.RoundFinished | events.Evaluated):
                happened.append(command)
        if happened or flow.Save() in commands:
            self._journal(happened, self._ledger)

    def _carry_out(self, command: flow.Command) -> None:
        match command:
            case flow.Send(sites, message):
                if isinstance(message, View):
                    message = structs.replace(message, cards=dict(self._cards))
                for site in sites:
                    self._send(site, message)
            case flow.Redeploy(site):
                self._deploy_again(site)
            case flow.Ignore(site, what):
                log.info("ignored %s (from %s)", what, site)
            case flow.Finish(failure) if not self._ended.done():
                self._ended.set_result(failure)
