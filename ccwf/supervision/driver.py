"""The shell around the state machine: the real clock, the store, and the messages that concern no one workflow."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from msgspec import structs

from ..logs import log
from ..protocol.events import (
    Evaluated,
    Event,
    Failure,
    JobFinished,
    Notice,
    RoundFinished,
    SiteActive,
    Status,
    Warned,
    WorkflowStarted,
)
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
    Renewed,
    Report,
    StateNoted,
    StateSaved,
    Stop,
    Up,
    View,
)
from ..protocol.pieces import Joiner, Piece
from ..protocol.plan import Plan
from ..tables.shapes import TableComparison, TableShape
from ..trust.certificates import Signed
from ..trust.credentials import SERVER, process_id
from ..workflow.server_controller import ServerSideController
from .attendance.setbacks import MAX_SETBACKS_IF_NEEDED
from .commands import Command, Finish, Ignore, LogState, Note, Redeploy, Save, Send
from .commit_ledger import CommitLedger
from .inputs import AbortRequested, Arrived, Begin, Connectivity, Fault, Input, Received, Tick
from .state_machine import Supervisor
from .stopping import note_stop
from .warning_filter import WarningFilter

CLOSE_PATIENCE = 5.0  # seconds to wait for the sites' word that their job processes are gone
STALL = 0.5  # seconds; a timer that is this late shows that the server itself was not running
INTERNAL_ERROR = "the server met an internal error, which it has logged"

Journal: TypeAlias = Callable[[Sequence[Event], CommitLedger | None], None]
"""Stores events and, if one is given, the ledger with them: all or nothing."""
RunWorkflows: TypeAlias = Callable[[], Awaitable[Finish]]
"""Deploys a job and runs its workflows from the last commit, until they are done or one fails."""


async def _try_once(run_workflows: RunWorkflows) -> Failure | None:
    return (await run_workflows()).failure


class SupervisorDriver:
    """The server's side of one job. It runs a `Supervisor` for each workflow in turn, and carries out its commands.

    It knows no transport. Its owner passes in what the sites say, and gives it two functions, of which neither may
    call the driver before it returns. `send` delivers a message exactly once and in order. `deploy` has a site start
    the job, and drops whatever is still on its way to or from that site.
    """

    def __init__(
        self,
        job: str,
        sites: Sequence[str],
        ledger: CommitLedger,
        journal: Journal,
        send: Callable[[str, Down], None],
        deploy: Callable[[str], None],
    ) -> None:
        self._job = job
        self._sites = sites
        self._ledger = ledger
        self._journal = journal
        self._send = send
        self._deploy = deploy
        self._loop = asyncio.get_running_loop()

        self.activity: dict[str, SiteActive] = {}
        """What each site is doing."""
        self.heard: dict[str, float] = {}
        """The event loop's time of each site's latest report."""
        self._reported: dict[str, SiteActive] = {}
        self._cards: dict[str, Signed] = {}
        self._disconnected: set[str] = set()
        self._redeployed: set[str] = set()  # and not joined again yet
        self._noted_views: dict[str, int] = {}  # by site, the view of its latest `StateNoted`
        self._deaths: dict[str, Died] = {}  # each later workflow is told of them too
        self._joiners: dict[str, Joiner] = {}
        self._warnings = WarningFilter()
        self._tables = TableComparison()

        self._plans: asyncio.Future[tuple[Plan, ...] | Failure] = self._loop.create_future()
        self._supervisor: Supervisor | None = None
        self._workflow_ended: asyncio.Future[Finish] = self._loop.create_future()
        self._abort_reason: str | None = None
        self._not_closed = {SERVER}  # those whose job process may still be running
        self._closing_changed = asyncio.Event()

        self._timer: asyncio.TimerHandle | None = None
        self._stalled_seconds = 0.0  # how far the supervisors' clock is behind the event loop's
        self._last_input_at = 0.0
        self._supervised_at = 0.0  # that moment, by the supervisors' clock

    async def run(self, keep_trying: Callable[[RunWorkflows], Awaitable[Failure | None]] = _try_once) -> None:
        """Deploy the job, run those of its workflows that are not done, and stop its processes.

        `keep_trying` decides whether another try follows a failure, and returns the failure that ends the job.
        """
        ledger = self._ledger
        if ledger.outcome is None:
            self._not_closed.update(self._sites)
            failure = await keep_trying(self._deploy_and_run)
            # Stored before the sites hear of it: a site never runs a job again that it was told is over.
            ledger.outcome = JobFinished(failure, ledger.models())
            self._journal([], ledger)
        await self._close_processes()
        self._journal([ledger.outcome], ledger)

    def receive(self, site: str, message: Up) -> None:
        """Take a message. `site` is its sender as the transport knows it, and overrides what the message claims."""
        match message:
            case Joined(card):
                self._on_joined(site, card)
            case Renewed(card) if site in self._cards and process_id(card) == process_id(self._cards[site]):
                self._cards[site] = card
            case Planned(plans) if site == SERVER:
                self._settle_plans(plans)
            case Logs(values):
                self._journal([structs.replace(value, site=site) for value in values], None)
            case Notice():
                self._journal([structs.replace(message, site=site)], None)
            case Warned():
                self._journal(self._warnings.admit(message), None)
            case StateSaved(view):
                self._ledger.add_state(site, message)  # it is stored with the commit that makes it count
                if self._noted_views.get(site) != view:
                    self._noted_views[site] = view
                    self._send(site, StateNoted(view))
            case TableShape():
                if difference := self._tables.difference(site, message):
                    self._handle(Fault(site, difference))
            case Closed():
                self._on_closed(site)
            case Died(reason) if site not in self._deaths:
                self._deaths[site] = message
                if site == SERVER:
                    self._settle_plans(Failure(Status.FAILED_TO_RUN, reason, SERVER))
                self._handle(Received(site, message))
            case Report():
                self._note_activity(site, message)
                self._handle(Received(site, message))
            case Piece():
                if commit := self._joiners.setdefault(site, Joiner(Commit)).add(message):
                    self._handle(Received(site, commit))
            case Answer() | Commit() | Copied():
                self._handle(Received(site, message))

    def set_connected(self, site: str, connected: bool) -> None:
        if connected:
            self._disconnected.discard(site)
        else:
            self._disconnected.add(site)
        self._closing_changed.set()
        self._handle(Connectivity(site, connected))

    def session_lost(self, site: str) -> None:
        """Take note that the site's daemon no longer knows the job, as after its restart."""
        if self._ledger.outcome is not None:
            self._on_closed(site)
        else:
            self._deploy_again(site)
            self.set_connected(site, True)

    def abort(self, reason: str) -> None:
        self._abort_reason = reason
        self._settle_plans(Failure(Status.ABORTED, reason))
        self._handle(AbortRequested(reason))

    def delayed_by(self) -> dict[str, str]:
        """Whom the job waits for, and why, unless its rounds simply go on."""
        if self._supervisor is not None:
            return self._supervisor.delayed_by(self._loop.time() - self._stalled_seconds)
        if self._ledger.outcome is not None:
            return dict.fromkeys(sorted(self._not_closed - self._disconnected), "stopping its job process")
        return {} if self._plans.done() else {SERVER: "loading the job"}

    def stop(self, by: str) -> None:
        """Have the training end at its next commit. `by` names the admin."""
        if events := note_stop(self._ledger, by):
            self._journal(events, self._ledger)
            for site in (*self._sites, SERVER) if self._supervisor else ():  # each later view tells them too
                self._send(site, Stop(self._ledger.view))

    # The course of the job

    async def _deploy_and_run(self) -> Finish:
        """One try at the job. It begins a new session with each site, and drops what the earlier ones showed."""
        self._not_closed.update(self._sites)
        self._disconnected.clear()
        self._redeployed.clear()
        for site in self._sites:
            self._deaths.pop(site, None)
            self._deploy(site)
        try:
            return await self._run_workflows()
        finally:
            self._supervisor = None
            self._stop_timer()
            self.activity.clear()
            self._reported.clear()

    async def _run_workflows(self) -> Finish:
        starts = self._ledger.add_setback(SERVER)  # each start of the server begins all timeouts anew
        self._journal([], self._ledger)
        if starts > MAX_SETBACKS_IF_NEEDED:
            why = f"it has taken the job up more than {MAX_SETBACKS_IF_NEEDED} times without a commit"
            return Finish(Failure(Status.ABNORMAL, f"{why}, as it does in a restart loop", SERVER))
        plans = await self._wait_for_plans()
        if isinstance(plans, Failure):
            return Finish(plans)
        for plan in plans[self._ledger.workflow :]:
            if self._abort_reason is not None:
                return Finish(Failure(Status.ABORTED, self._abort_reason))
            rounds = plan.num_rounds if plan.expected_rounds is None else plan.expected_rounds
            self._journal([WorkflowStarted(plan.name, plan.use, plan.start_round, rounds)], self._ledger)
            self._supervisor = Supervisor(plan, self._sites, self._ledger, self._disconnected)
            self._workflow_ended = self._loop.create_future()
            self._handle(Begin())
            for site, died in list(self._deaths.items()):
                self._handle(Received(site, died))
            if (finish := await self._workflow_ended).failure:
                return finish
            self._ledger.next_workflow()
            if plan is not plans[-1]:
                self._restart_failed_processes(self._supervisor)
        return Finish(None)

    async def _wait_for_plans(self) -> tuple[Plan, ...] | Failure:
        """The plans come from the server's own job process, since the daemon loads no job code."""
        patience = ServerSideController.configure_task_timeout
        late = Failure(Status.FAILED_TO_RUN, f"the job's workflows did not load within {patience:g} s", SERVER)
        self._timer = self._loop.call_later(patience, self._settle_plans, late)
        plans = await self._plans
        self._stop_timer()
        return plans

    def _settle_plans(self, outcome: tuple[Plan, ...] | Failure) -> None:
        if not self._plans.done():
            self._plans.set_result(outcome)

    def _end_workflow(self, finish: Finish) -> None:
        if not self._workflow_ended.done():
            self._workflow_ended.set_result(finish)

    async def _close_processes(self) -> None:
        """Tell all to stop their job process, and wait a little for those that are connected."""
        outcome = self._ledger.outcome
        status = outcome.failure.status if outcome and outcome.failure else Status.COMPLETED
        for site in (*self._sites, SERVER):
            self._send(site, Close(status))
        try:
            async with asyncio.timeout(CLOSE_PATIENCE):
                while not self._not_closed <= self._disconnected:
                    self._closing_changed.clear()
                    await self._closing_changed.wait()
        except TimeoutError:
            log.warning("no word that the job has stopped at %s", ", ".join(sorted(self._not_closed)), job=self._job)

    # The sites' processes

    def _on_joined(self, site: str, card: Signed) -> None:
        self._cards[site] = card
        again = site in self._redeployed
        self._redeployed.discard(site)
        self._joiners.pop(site, None)  # the rest of a commit's pieces was lost with the old session
        if site != SERVER:
            self._note_process(site, card, again)
            self._handle(Arrived(site, again))

    def _note_process(self, site: str, card: Signed, again: bool) -> None:
        """Record and count a restart while the server was down or the job waited. The supervisor sees all others."""
        process = process_id(card)
        before = self._ledger.processes.get(site, process)
        self._ledger.processes[site] = process
        if before != process and not again and self._ledger.outcome is None:
            self._ledger.add_setback(site)
            when = "the server was away" if self._ledger.wait is None else "the job waited"
            detail = f"it restarted while {when}; the job goes on from the last commit"
            self._journal([Notice(time.time(), "site_restarted", site, None, detail)], self._ledger)

    def _restart_failed_processes(self, supervisor: Supervisor | None) -> None:
        """Give a new job process to each site that has lost one to its machine, since the next workflow may need it."""
        dead = [site for site, died in self._deaths.items() if site != SERVER and (died.killed or died.unfit)]
        for site in dict.fromkeys([*dead, *(supervisor.sites_to_restart() if supervisor else ())]):
            self._deploy_again(site)

    def _note_activity(self, site: str, report: Report) -> None:
        self.heard[site] = self._loop.time()
        if site != SERVER:
            self._reported[site] = SiteActive(site, report.status.last_round, report.action, report.working)
            self._show_activity(site)

    def _show_activity(self, site: str) -> None:
        """Publish what the site has last reported, or why the workflow goes on without it."""
        active = self._reported.get(site)
        if absence := self._supervisor and self._supervisor.why_lost(site):
            active = SiteActive(site, active.round if active else None, f"absent: {absence}", working=False)
        if active is not None and self.activity.get(site) != active:
            self.activity[site] = active
            self._journal([active], None)

    def _on_closed(self, site: str) -> None:
        self._not_closed.discard(site)
        self._closing_changed.set()

    def _deploy_again(self, site: str) -> None:
        self._deaths.pop(site, None)
        self._redeployed.add(site)
        self._deploy(site)

    # One step of the state machine

    def _handle(self, event: Input) -> None:
        supervisor = self._supervisor
        if supervisor is None:
            return
        now = self._loop.time()
        stalled = self._timer is not None and now - self._timer.when() > STALL
        if stalled:  # the server itself stood still, as when it is suspended. That time counts against no site.
            self._stalled_seconds += now - self._last_input_at
        if stalled or isinstance(event, Tick):
            self._stop_timer()
        self._last_input_at = now
        self._supervised_at = max(self._supervised_at, now - self._stalled_seconds)  # which rounding could set back
        try:
            commands = supervisor.handle(event, self._supervised_at)
        except Exception:  # its state is in doubt, and a job that nobody supervises would never end
            fields = self._log_fields(supervisor.plan)
            log.exception("the supervisor met an internal error: %s", supervisor.describe(), **fields)
            self._supervisor = None
            self._end_workflow(Finish(Failure(Status.ABNORMAL, INTERNAL_ERROR, workflow=supervisor.plan.name)))
            return
        self._store(commands)
        for command in commands:
            self._carry_out(command, supervisor.plan)
        due = max(supervisor.deadline() + self._stalled_seconds + 1e-6, now)  # never early by a rounding error
        if due < (self._timer.when() if self._timer else math.inf):
            self._stop_timer()
            self._timer = self._loop.call_at(due, self._handle, Tick())

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _store(self, commands: Sequence[Command]) -> None:
        """Store the events among the commands with the ledger, before anything is sent that relies on them."""
        events: list[Event] = []
        for command in commands:
            if isinstance(command, Note):
                events.append(Notice(time.time(), command.kind, command.site, command.round, command.detail))
            elif isinstance(command, RoundFinished | Evaluated):
                events.append(command)
        if events or Save() in commands:
            self._journal(events, self._ledger)

    def _carry_out(self, command: Command, plan: Plan) -> None:
        match command:
            case Send(sites, message):
                if isinstance(message, View):
                    message = structs.replace(message, cards=dict(self._cards))
                for site in sites:
                    self._send(site, message)
            case Redeploy(site):
                self._deploy_again(site)
            case Note(site=site):
                self._show_activity(site)
            case Ignore(site, what):
                log.info("ignored %s (from %s)", what, site, site=site, **self._log_fields(plan))
            case LogState(occasion, state):
                log.info("%s: %s", occasion, state, **self._log_fields(plan))
            case Finish():
                self._end_workflow(command)

    def _log_fields(self, plan: Plan) -> dict[str, Any]:
        under_way = self._ledger.begun and not self._ledger.final
        round = self._ledger.round_under_way(plan) if under_way else None
        return {"job": self._job, "workflow": plan.name, "round": round}
