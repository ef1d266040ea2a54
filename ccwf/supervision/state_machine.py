"""The server's decisions about one workflow, as a pure state machine: inputs in, commands out, time as an argument.

Recovery is one move: whenever the set of job processes has changed, issue a new view from the last commit.
`phases.py` and `site_states.py` have the tables of transitions, `lost_sites.py` says how a lost site is noticed, and
`attendance/` what becomes of it. docs/explanation/architecture.md lists each wait, with what ends it.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..errors import listing
from ..protocol.events import Evaluated, Failure, RoundFinished, Status
from ..protocol.messages import (
    FINISHED,
    Answer,
    Commit,
    Configure,
    Copied,
    Died,
    End,
    Hook,
    Observe,
    Recorded,
    Report,
    Start,
    View,
)
from ..protocol.plan import Plan
from ..trust.credentials import SERVER
from .attendance.holders import HolderWatch
from .attendance.keeper import AttendanceKeeper, WorkflowControls
from .commands import Command, Finish, Ignore, LogState, Note, Save, Send
from .commit_ledger import CommitLedger
from .input_history import InputHistory
from .inputs import AbortRequested, Arrived, Begin, Connectivity, Fault, Input, Received, Tick
from .lost_sites import SilenceWatch, why_silent
from .pending_requests import PendingRequest, PendingRequests, RequestKind
from .phases import PHASE_TRANSITIONS, Milestone, Phase
from .progress import ProgressWatch, Stall
from .site_states import SiteChange, SiteState, SiteStates
from .transitions import next_state
from .waiting.absences import Absences
from .waiting.rules import Need

GRACE = 5.0  # seconds that a job with `min_clients` waits for the other sites, once enough are configured
LULL = 15.0  # seconds without progress, after which status names the sites that the others wait for


class Supervisor:
    """The state machine that takes one workflow from its config task to its end task.

    It decides which sites are in each view, which commits count, and when the workflow has finished or failed. It does
    no I/O and reads no clock: `SupervisorDriver` feeds it inputs, and carries out the commands that it returns.
    """

    def __init__(
        self, plan: Plan, sites: Sequence[str], ledger: CommitLedger, disconnected: Iterable[str] = ()
    ) -> None:
        self.plan = plan
        self.phase = Phase.NEW
        self._job_sites = sites  # also those that take no part in this workflow, which may hold checkpoints
        self._ledger = ledger
        self._now = 0.0
        self._commands: list[Command] = []
        self._failure: Failure | None = None
        self._needs: tuple[Need, ...] = ()
        self._history = InputHistory()

        self._sites = SiteStates(plan)
        self._silence = SilenceWatch(plan.report_interval)
        self._progress = ProgressWatch(plan.progress_timeout)
        self._requests = PendingRequests(disconnected)
        self._holders = HolderWatch(plan, ledger, self._sites, self._requests)
        self._attendance = AttendanceKeeper(
            plan,
            ledger,
            sites=self._sites,
            silence=self._silence,
            requests=self._requests,
            holders=self._holders,
            controls=WorkflowControls(lambda: self._now, self._emit, self._configure, self._end_view, self._fail),
        )
        self._absences = Absences(
            plan=plan,
            ledger=ledger,
            sites=self._sites,
            silence=self._silence,
            progress=self._progress,
            requests=self._requests,
            holders=self._holders,
        )
        # A task's number is unique within the job, over all workflows and restarts of the server.
        self._task_numbers = itertools.count((ledger.epoch << 40 | plan.index << 32) + 1)

        self._extra_config: bytes | None = None  # what prepare_config returned, once it has
        self._configure_by = math.inf
        self._grace_by = math.inf
        self._end_by = math.inf  # a task's own timeout begins anew each time that its site connects
        self._started = ledger.final  # the start task has succeeded, or is not needed any more
        self._stopped_by_server = False  # is_sub_flow_done has returned True
        self._committers: dict[int, str] = {}  # by round
        self._round_began = 0.0

        self._view: View | None = None  # None while a new one is due
        self._unfinished: set[str] = set()  # who has not finished their work in the view
        self._files: dict[str, dict[str, str]] = {}  # the digests of the files that each site wrote in a closing view

    def handle(self, event: Input, now: float) -> list[Command]:
        """Take one input, and return what must be done about it, in order."""
        if self.phase is Phase.OVER:
            return []
        self._now = now
        if not self._is_heartbeat(event):
            self._history.add(event, self.phase, now)
        self._dispatch(event)
        self._advance()
        commands = self._commands
        self._commands = []
        return commands

    def deadline(self) -> float:
        """When the next `Tick` is due."""
        if self.phase is Phase.OVER:
            return math.inf
        deadlines = [self._silence.deadline, self._requests.deadline, self._end_by]
        if self.phase is Phase.CONFIGURING:  # a restart can undo the quorum after the grace has begun
            deadlines.append(self._grace_by if self._sites.has_quorum else self._configure_by)
        elif self._has_views:
            deadlines += [self._holders.deadline, self._progress.halfway, self._progress.deadline]
            deadlines.append(self._attendance.setbacks.deadline)
        return min(deadlines)

    def sites_to_restart(self) -> list[str]:
        """The lost sites whose job process is of no more use: the suspended and the frozen ones."""
        frozen = filter(self._progress.is_frozen, filter(self._sites.is_silent, self.plan.participants))
        return [*self._sites.in_state(SiteState.SUSPENDED), *frozen]

    def delayed_by(self, now: float) -> dict[str, str]:
        """Whom the workflow waits for, and why. It is empty while rounds go on and all live sites are heard."""
        awaited = {request.to: request.why_awaited() for request in self._requests}
        if self._view is not None and self._has_views:  # which goes on without the sites that are late
            awaited = {site: why for site, why in awaited.items() if site in self._sites.live}
            if self._progress.seconds_without(now) >= LULL:
                awaited |= self._stall().actions
            awaited |= dict.fromkeys(sorted(self._unfinished) if self._closing else (), "writing the results")
        elif self._has_views and (checkpoint := self._holders.unreachable(closing=self._closing)):
            awaited |= dict.fromkeys(checkpoint.holders, f"holds the checkpoint of round {checkpoint.round}")
        if self.phase is Phase.ENDING:
            return awaited
        repeated = self._attendance.setbacks.repeated(lambda site: not self._sites.is_lost(site))
        return repeated | awaited | self._absences.of_watched_sites(now)

    def why_lost(self, site: str) -> str | None:
        """Why a tolerant workflow goes on without this participant, if it does."""
        return self._sites.absent[site] if self._sites.is_lost(site) and self._failure is None else None

    def describe(self) -> str:
        """Lines for the server's log: what the workflow waits for, and its latest inputs other than heartbeats."""
        view = "no current view" if self._view is None else f"view {self._view.number}"
        groups = {state.name.lower(): self._sites.in_state(state) for state in SiteState}
        groups["unfinished in the view"] = sorted(self._unfinished) if self._view is not None else []
        groups["unanswered tasks"] = [f"{request.kind} of {request.about}" for request in self._requests]
        lines = [f"workflow {self.plan.name} is {self.phase.name.lower()}, with {view}"]
        lines += [f"{title}: {listing(names)}" for title, names in groups.items() if names]
        return "\n".join([*lines, *self._history.lines(self._now)])

    def _is_heartbeat(self, event: Input) -> bool:
        match event:
            case Received(site, Report() as report):
                returns = self._sites.is_silent(site) and not report.frozen
                return not self._progress.is_news(site, report) and not returns
        return False

    def _dispatch(self, event: Input) -> None:
        match event:
            case Begin():
                self._pass(Milestone.BEGUN)
            case Received(site, Answer() as answer):
                self._on_answer(site, answer)
            case Received(site, Died()) if self.phase is Phase.ENDING:
                self._requests.forget(site)
            case Received(site, Died() as died):
                self._attendance.on_death(site, died)
            case Received(site, message) if site != SERVER and site not in self.plan.members:
                self._emit(Ignore(site, f"a {type(message).__name__.lower()} from a site that takes no part"))
            case Received(site, Report() as report):
                self._on_report(site, report)
            case Received(site, Commit() as commit):
                self._on_commit(site, commit)
            case Received(site, Copied(view, round)):
                self._ledger.add_holder(site, view, round)
                self._emit(Save())
            case Arrived(site, again):
                self._on_arrival(site, again)
            case Connectivity(site, True):
                self._requests.connect(site, self._now)
            case Connectivity(site, False):
                self._on_disconnection(site)
            case Tick():
                self._check_answers()
                self._check_for_silent_sites()
                self._check_configuration()
                self._check_holders()
                self._check_progress()
                self._check_pauses()
            case AbortRequested(reason):
                self._fail(Status.ABORTED, reason)
            case Fault(site, reason):
                self._fail(Status.EXECUTION_EXCEPTION, reason, site)

    # Phases

    @property
    def _closing(self) -> bool:
        return self.phase is Phase.CLOSING

    @property
    def _has_views(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.CLOSING)

    def _advance(self) -> None:
        """Leave each phase that has all that it waits for, and issue a view if one is due."""
        if self.phase is Phase.CONFIGURING and self._sites.has_quorum:
            self._grace_by = min(self._grace_by, self._configure_by, self._now + GRACE)
        while (milestone := self._milestone_reached()) is not None:
            self._pass(milestone)
        if self._has_views and self._view is None and self._sites.can_begin_view:
            self._begin_view()

    def _milestone_reached(self) -> Milestone | None:
        sites = self._sites
        view_is_done = self._view is not None and not self._unfinished
        match self.phase:
            case Phase.CONFIGURING if sites.num_ready == sites.num_left:
                return Milestone.SITES_CONFIGURED
            case Phase.CONFIGURING if sites.has_quorum and self._now >= self._grace_by:
                return Milestone.SITES_CONFIGURED
            case Phase.RUNNING if self._started and (self._ledger.final or self._stopped_by_server or view_is_done):
                return Milestone.WORK_DONE
            case Phase.CLOSING if view_is_done:
                return Milestone.FILES_WRITTEN
            case Phase.ENDING if not self._requests or self._now >= self._end_by:
                return Milestone.END_ANSWERED
        return None

    def _pass(self, milestone: Milestone) -> None:
        """Move to the phase that the table names, and do what begins that phase. Nothing else changes the phase."""
        before = self.phase
        self.phase = next_state(PHASE_TRANSITIONS, before, milestone)
        match self.phase:
            case Phase.CONFIGURING:
                self._configure_by = self._now + self.plan.configure_timeout
                self._ask("prepare", SERVER, self._config_task(b""))
            case Phase.RUNNING:
                self._progress.progressed(self._now)
            case Phase.CLOSING:
                self._ledger.conclude()
                self._view = None
            case Phase.ENDING if before is not Phase.ENDING:
                self._send_end_tasks()
                if milestone is Milestone.FILES_WRITTEN:
                    self._record_files()
            case Phase.OVER:
                self._emit(Finish(self._failure, self._needs))

    def _fail(
        self,
        status: Status,
        message: str,
        site: str | None = None,
        round: int | None = None,
        *,
        timed_out: bool = False,
        lacks_sites: bool = False,
    ) -> None:
        """End the workflow with a failure. Only the first counts, since whatever goes wrong later is a consequence.

        `lacks_sites` says that the cause may be that sites are away. If it is, the job can wait for them.
        """
        if self._failure is not None:
            return
        if lacks_sites:
            self._needs = self._absences.needs(self._now)
            if self._needs and (outage := self._absences.outage(self._now)):
                message = outage
                site = None
        if timed_out:
            self._emit(LogState("a timeout interrupts the job", self.describe()))
        elif status is Status.ABORTED:  # an admin may have given up on a job that is stuck
            self._emit(LogState("the job is aborted", self.describe()))
        if not self._ledger.begun:
            status = status if status in (Status.ABORTED, Status.CAN_NOT_SCHEDULE) else Status.FAILED_TO_RUN
            round = None
        elif round is None and not self._ledger.final:
            round = self._round()
        self._failure = Failure(status, message, site, self.plan.name, round)
        self._pass(Milestone.FAILED)
        for participant in self.plan.participants:
            self._silence.forget(participant)
            if not self._requests.is_connected(participant):
                self._requests.forget(participant)

    # Tasks: config, start and end, and the hooks that go with them

    def _ask(
        self, kind: RequestKind, about: str, message: Configure | Hook | Start | End, timeout: float = math.inf
    ) -> None:
        to = SERVER if isinstance(message, Hook) else about
        self._requests.add(message.task, PendingRequest(kind, about, to, timeout), self._now)
        self._emit(Send([to], message))

    def _config_task(self, extra: bytes) -> Configure:
        return Configure(next(self._task_numbers), f"{self.plan.prefix}_config", self.plan, extra)

    def _configure(self, site: str) -> None:
        """Send the site its config task, unless that must still wait for `prepare_config`."""
        if self._extra_config is not None:
            self._silence.watch(site, self._now)
            # A tolerant workflow's next view waits only so long for a live site that has restarted.
            timeout = self.plan.configure_timeout if site in self._sites.live else math.inf
            self._ask("config", site, self._config_task(self._extra_config), timeout)

    def _on_answer(self, sender: str, answer: Answer) -> None:
        request = self._requests.pop(sender, answer.task)
        if request is None:
            self._emit(Ignore(sender, f"a reply to the unknown task {answer.task}"))
            return
        site = request.about
        match request.kind:
            case "end":
                if answer.error is not None and site in self._sites.live:
                    self._fail(Status.ABNORMAL, f"it refused to end the workflow: {answer.error}", site)
            case _ if answer.error is not None:
                self._fail(Status.EXECUTION_EXCEPTION, answer.error, sender)
            case "prepare":
                self._extra_config = answer.data
                for participant in self.plan.participants:
                    if not self._sites.is_lost(participant):
                        self._configure(participant)
            case "config" if "process_config_reply" in self.plan.hooks:
                self._ask("vet", site, Hook(next(self._task_numbers), "process_config_reply", site, answer.data))
            case "vet" if not answer.accepted:
                reason = "process_config_reply rejected its reply"
                self._attendance.lose(site, SiteChange.DROPPED, reason, Status.FAILED_TO_RUN)
            case "config" | "vet":
                self._attendance.on_configured(site)
            case "start" if "client_started" in self.plan.hooks and not self._started:
                self._ask("started", site, Hook(next(self._task_numbers), "client_started", site))
            case "started" if not answer.accepted:
                self._fail(Status.FAILED_TO_RUN, "client_started rejected its reply to the start task", site)
            case "start" | "started":
                self._on_started()

    def _on_started(self) -> None:
        self._started = True
        if self._view is not None and not self._view.closing:
            self._emit(Send([SERVER], Start(task=0, name="sub_flow", view=self._view.number)))

    def _send_end_tasks(self) -> None:
        self._requests.clear()
        self._end_by = self._now + self.plan.report_interval + self.plan.end_timeout
        for site in (SERVER, *self.plan.participants):
            self._ask("end", site, End(next(self._task_numbers), self.plan.index), self.plan.end_timeout)
            took_no_part = site not in self._sites.live and not self._sites.is_ready(site)
            if self._sites.is_lost(site) or (took_no_part and self.plan.tolerates_faults_of(site)):
                self._requests.forget(site)  # it is told, but not waited for

    def _check_answers(self) -> None:
        for request in self._requests.overdue(self._now):
            site = request.about
            why = request.why_overdue()
            request.due = math.inf
            if self._failure is not None and request.kind != "end":
                break  # an earlier one of these has failed the workflow
            if request.kind != "end" and self._sites.can_spare([site]):
                self._attendance.suspend(site, why, Status.ABNORMAL, time_lost=request.timeout)
            elif request.kind != "config":  # for which a workflow that needs the site waits until `progress_timeout`
                self._requests.forget(request.to)
                if site in self._sites.live and not (request.kind == "end" and self.plan.min_clients):
                    self._fail(Status.ABNORMAL, why, site, timed_out=True)

    def _check_configuration(self) -> None:
        if self.phase is Phase.CONFIGURING and self._now >= self._configure_by and not self._sites.has_quorum:
            late = [SERVER] if self._requests.awaits(SERVER) else self._sites.in_state(SiteState.CONFIGURING)
            named = listing([self._progress.with_action(site) for site in late])
            why = f"not configured within configure_task_timeout ({self.plan.configure_timeout:g} s): {named}"
            self._fail(Status.ABNORMAL, why, late[0], timed_out=True, lacks_sites=True)

    # Reports and commits

    def _on_report(self, site: str, report: Report) -> None:
        status = report.status
        if report.workflow != self.plan.index or self._sites.is_gone(site):
            self._emit(Ignore(site, "a report for another workflow"))
            return
        if self._sites.is_suspended(site):
            return
        if status.error is not None:
            self._on_error(site, report, status.error)
            return
        if report.frozen and self.plan.tolerates_faults_of(site):  # so its daemon's heartbeats do not count
            self._progress.add(site, report, self._now)
            return
        is_back = self._sites.is_silent(site) and self.phase is not Phase.ENDING
        if is_back and not self._attendance.on_heard_again(site):
            return
        self._silence.heard(site, self._now)
        is_progress = self._progress.add(site, report, self._now)
        if is_progress and site != SERVER and "is_sub_flow_done" in self.plan.hooks:
            self._emit(Send([SERVER], Observe(site, status)))
        if self._view is None or report.view != self._view.number:
            return
        if self.phase is Phase.RUNNING:
            if site == SERVER and status.all_done:
                self._stopped_by_server = True
            if status.action == FINISHED:
                self._unfinished.discard(site)
        elif self._closing and status.all_done and site in self._unfinished:
            self._unfinished.remove(site)
            self._files[site] = report.files

    def _on_error(self, site: str, report: Report, error: str) -> None:
        if not (report.unfit and self.plan.tolerates_faults_of(site)):
            culprit = report.blame if report.blame in self.plan.members else site
            self._fail(Status.EXECUTION_EXCEPTION, error, culprit, report.status.last_round)
        elif self.phase is not Phase.ENDING:
            lost = self._now - self._round_began if self._view is not None and site in self._sites.live else 0
            self._attendance.suspend(site, error, Status.EXECUTION_EXCEPTION, time_lost=lost)

    def _on_commit(self, site: str, commit: Commit) -> None:
        ledger = self._ledger
        if self.phase is not Phase.RUNNING or self._view is None or commit.view != ledger.view or ledger.final:
            # Ignore a commit from an outdated view, or one after the final commit. Its checkpoint is not in the
            # ledger, so the sites delete it when the next view begins.
            return
        if other := self._committers.get(commit.round):
            why = f"round {commit.round} was committed by {other} and again by {site}; one site commits a round"
            self._fail(Status.EXECUTION_EXCEPTION, why, site, commit.round)
            return
        self._committers[commit.round] = site
        ledger.record(site, commit, self.plan)
        self._attendance.setbacks.committed(self._sites.absent)
        self._emit(Save())
        if commit.record is not None:
            record = replace(commit.record, absent=self._sites.absent | commit.record.absent)
            self._emit(RoundFinished(self.plan.name, commit.round, self._now - self._round_began, record))
        if commit.evaluations is not None:
            self._emit(Evaluated(self.plan.name, commit.evaluations))
        if commit.stopped:
            self._emit(Note("stopped", None, commit.round, f"{self.plan.name} ends with this round"))
        self._round_began = self._now
        self._progress.progressed(self._now)
        if self._sites.num_ready > len(self._sites.live) and not ledger.final:
            self._end_view()  # so that the next one takes in the sites that came late, or came back
        else:
            recorded = Recorded(ledger.view, ledger.line[ledger.view], ledger.needed())
            self._emit(Send([*self._sites.live, SERVER], recorded))
        if commit.record is not None:
            self._attendance.on_round(commit.round, commit.record)

    def _check_progress(self) -> None:
        if not self._has_views:
            return
        if self._now >= self._progress.deadline:
            self._on_stall()
        elif self._progress.passes_halfway(self._now):
            self._emit(LogState(f"no progress for {self.plan.progress_timeout / 2:g} s", self.describe()))

    def _stall(self) -> Stall:
        if self._view is None:
            return self._progress.stall_between_views(self._sites.unready(), self._sites.live)
        server_works = "sub_flow" in self.plan.hooks and not self._closing
        workers = [*self._sites.live, SERVER] if server_works else self._sites.live
        return self._progress.stall_in_view(workers, self._view.number)

    def _on_stall(self) -> None:
        """Go on without the sites that hold the others up, if the workflow can spare them, and otherwise fail."""
        timeout = self.plan.progress_timeout
        stall = self._stall()
        no_progress = f"no progress within progress_timeout ({timeout:g} s)"
        if stall.is_their_fault and self._sites.can_spare(stall.actions):
            self._emit(LogState("a timeout suspends sites", self.describe()))
            self._progress.progressed(self._now)
            for site, action in stall.actions.items():
                self._attendance.suspend(site, f"it made {no_progress}: {action}", Status.ABNORMAL, time_lost=timeout)
            return
        waited = listing([f"{site} ({action})" for site, action in stall.actions.items()])
        culprit = next(iter(stall.actions)) if len(stall.actions) == 1 else None
        self._fail(Status.ABNORMAL, f"{no_progress}; waited for {waited}", culprit, timed_out=True, lacks_sites=True)

    # Sites that are lost, and sites that come back

    def _check_for_silent_sites(self) -> None:
        while (site := self._silence.silent_site(self._now)) is not None:
            if self.phase is Phase.ENDING:  # the results are written, so the server merely stops waiting for the site
                self._silence.forget(site)
                self._requests.forget(site)
            else:
                why = why_silent(self.plan, frozen=self._progress.is_frozen(site))
                self._attendance.lose(site, SiteChange.FELL_SILENT, why, Status.ABNORMAL)

    def _check_pauses(self) -> None:
        if self._has_views:
            self._attendance.retry(self._attendance.setbacks.may_be_tried(by=self._now))

    def _on_disconnection(self, site: str) -> None:
        self._requests.disconnect(site)
        if self._failure is not None:  # a failed job waits for nobody who is away
            self._requests.forget(site)
        elif self._has_views and site not in self.plan.members:
            self._await_holders()  # such a site sends no reports, so only this shows that its checkpoints are lost

    def _on_arrival(self, site: str, again: bool) -> None:
        if self.phase is Phase.ENDING:
            if again:
                self._requests.forget(site)
        elif site in self.plan.members:
            if again:
                self._attendance.on_restart(site)
        else:
            is_wanted = self._has_views and self._holders.is_wanted(site, closing=self._closing)
            if is_wanted and (not again or self._attendance.accepts_restart(site)):
                self._end_view()  # the others need its new keys to fetch the checkpoint

    # Views

    def _end_view(self) -> None:
        """Give up the current view. `_advance` begins the next one as soon as the sites are ready for it."""
        self._view = None
        self._requests.forget_kinds("start", "started")
        self._progress.progressed(self._now)

    def _begin_view(self) -> None:
        plan = self.plan
        if self._await_holders():
            return
        if self._closing and self._ledger.produced:
            self._ledger.forget_replaced_files()
            if plan.result_sites and not any(map(self._sites.is_ready, plan.result_sites)):
                self._attendance.retry_any_of(plan.result_sites)
                if all(map(self._sites.is_lost, plan.result_sites)):  # if not, the view waits for a config task
                    why = f"none of the result_clients is left: {listing(plan.result_sites)}"
                    self._fail(Status.ABNORMAL, why, lacks_sites=True)
                return
        self._sites.begin_view()
        view = self._ledger.begin_view(plan.index, self._sites.live, self._holders.can_hand_over, closing=self._closing)
        self._view = view
        self._unfinished = set(view.live) if view.closing else {*view.live, SERVER}
        self._files = {}
        self._holders.end_wait()
        self._round_began = self._now
        self._progress.progressed(self._now)
        self._emit(Save())
        self._emit(Send([*self._job_sites, SERVER], view))
        if view.closing:
            return
        if starter := plan.starter_among(view.live):
            start = Start(next(self._task_numbers), f"{plan.prefix}_start", view.number)
            self._ask("start", starter, start, plan.start_timeout)
        else:
            self._on_started()

    def _await_holders(self) -> bool:
        """If no site can hand over a checkpoint that is needed, start the wait for its holders and return True."""
        if (checkpoint := self._holders.unreachable(closing=self._closing)) is None:
            return False
        self._holders.begin_wait(self._now)
        self._attendance.retry_any_of(checkpoint.holders)
        return True

    def _check_holders(self) -> None:
        if self._has_views and self._now >= self._holders.deadline:
            self._holders.end_wait()  # a holder may be back while the view still waits for another site
            if checkpoint := self._holders.unreachable(closing=self._closing):
                self._fail(Status.ABNORMAL, self._holders.failure_for(checkpoint), timed_out=True, lacks_sites=True)

    def _record_files(self) -> None:
        if fault := self._ledger.record_files({site: self._files[site] for site in self._sites.live}):
            self._fail(Status.ABNORMAL, fault)

    def _round(self) -> int:
        return self._ledger.round_under_way(self.plan)

    def _emit(self, command: Command) -> None:
        self._commands.append(command)
