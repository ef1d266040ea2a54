"""The server's flow for one workflow, as a pure state machine: events in, commands out, time as an argument.

Recovery is one move: whenever the set of job processes has changed, issue a new view from the last commit.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from ..errors import listing
from ..protocol.events import Evaluated, Failure, ModelFile, RoundFinished, Status
from ..protocol.messages import (
    FINISHED,
    Answer,
    CheckpointRef,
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
from . import commands as flow
from .commands import Ignore, Note, Save, Send
from .commit_ledger import CommitLedger
from .deadlines import Kind, Liveness, PendingRequest, PendingRequests
from .site_states import SiteStates

GRACE = 5.0  # seconds that a tolerant job waits for the other sites, once enough are configured
MAX_RESTARTS = 3


class Phase(Enum):
    CONFIGURING = auto()
    RUNNING = auto()
    CLOSING = auto()  # the result sites write their files
    ENDING = auto()
    OVER = auto()


class Supervisor:
    def __init__(
        self, plan: Plan, sites: Sequence[str], ledger: CommitLedger, disconnected: Iterable[str] = ()
    ) -> None:
        self.plan, self._sites, self._ledger = plan, sites, ledger
        self.phase = Phase.CONFIGURING
        self._roll, self._requests, self._watch = SiteStates(plan), PendingRequests(disconnected), Liveness()
        self._tasks = ledger.epoch << 40 | plan.index << 32
        self._extra: bytes | None = None  # what prepare_config returned
        self._view: View | None = None  # None while a new one is due
        self._committers: dict[int, str] = {}
        self._unfinished: set[str] = set()
        self._files: dict[str, dict[str, str]] = {}
        self._configure_by = self._grace_by = self._holders_by = math.inf
        self._round_began = self._now = 0.0
        self._started = ledger.final
        self._enough = False
        self._failure: Failure | None = None
        self._commands: list[flow.Command] = []

    def handle(self, event: flow.Input, now: float) -> list[flow.Command]:
        self._now = now
        match event:
            case _ if self.phase == Phase.OVER:
                pass
            case flow.Begin():
                self._configure_by = now + self.plan.configure_timeout
                self._ask("prepare", SERVER, Configure, name=f"{self.plan.prefix}_config", plan=self.plan)
            case flow.Received(site, Answer() as answer):
                self._on_answer(site, answer)
            case flow.Received(site, Died() as died):
                self._on_death(site, died)
            case flow.Received(site, message) if site != SERVER and site not in self.plan.members:
                self._emit(Ignore(site, f"a {type(message).__name__.lower()} from a site that takes no part"))
            case flow.Received(site, Report() as report):
                self._on_report(site, report)
            case flow.Received(site, Commit() as commit):
                self._on_commit(site, commit)
            case flow.Received(site, Copied(view, round)):
                self._ledger.add_holder(site, view, round)
                self._emit(Save())
            case flow.Arrived(site, again):
                self._on_arrival(site, again)
            case flow.Connectivity(site, True):
                self._requests.connect(site, now)
            case flow.Connectivity(site, False):
                self._requests.disconnect(site)
                if self._failure is not None:  # a failed job waits for nobody who is away
                    self._requests.forget(site)
                elif self._underway and site not in self.plan.members:  # it sends no reports to be missed
                    self._await_holders()
            case flow.Tick():
                self._on_tick()
            case flow.AbortRequested(reason):
                self._fail(Status.ABORTED, reason)
            case flow.Fault(site, reason):
                self._fail(Status.EXECUTION_EXCEPTION, reason, site)
        self._advance()
        commands, self._commands = self._commands, []
        return commands

    def deadline(self) -> float:
        """When the next `Tick` is due."""
        if self.phase == Phase.OVER:
            return math.inf
        deadlines = [self._watch.longest_silent()[1] + self.plan.report_interval, self._requests.due]
        if self.phase == Phase.CONFIGURING:  # a restart can undo the quorum
            deadlines.append(self._grace_by if self._roll.quorate else self._configure_by)
        elif self._underway:
            deadlines += [self._holders_by, self._watch.progressed + self.plan.progress_timeout]
        return min(deadlines)

    @property
    def _closing(self) -> bool:
        return self.phase == Phase.CLOSING

    @property
    def _underway(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.CLOSING)

    def _advance(self) -> None:
        """Move on, if the phase has all that it waits for."""
        ledger, roll = self._ledger, self._roll
        if roll.quorate:
            self._grace_by = min(self._grace_by, self._configure_by, self._now + GRACE)
        waited = roll.quorate and self._now >= self._grace_by
        if self.phase == Phase.CONFIGURING and (len(roll.ready) == roll.left or waited):
            self.phase, self._watch.progressed = Phase.RUNNING, self._now
        complete = ledger.final or self._enough or (self._view is not None and not self._unfinished)
        if self.phase == Phase.RUNNING and self._started and complete:
            ledger.conclude()
            self.phase, self._view = Phase.CLOSING, None
        if self._underway and self._view is None and not roll.rejoining and roll.quorate:
            self._new_view()
        if self._closing and self._view is not None and not self._unfinished:
            self._record_files()
            self._end()
        if self.phase == Phase.ENDING and not self._requests:
            self.phase = Phase.OVER
            self._emit(flow.Finish(self._failure))

    def _on_answer(self, sender: str, answer: Answer) -> None:
        request = self._requests.pop(sender, answer.task)
        if request is None:
            self._emit(Ignore(sender, f"a reply to the unknown task {answer.task}"))
            return
        site, plan = request.site, self.plan
        match request.kind:
            case "end":
                if answer.error is not None and site in self._roll.live:
                    self._fail(Status.ABNORMAL, f"it refused to end the workflow: {answer.error}", site)
            case _ if answer.error is not None:
                self._fail(Status.EXECUTION_EXCEPTION, answer.error, sender)
            case "prepare":
                self._extra = answer.data
                for participant in filter(self._roll.counts, plan.participants):
                    self._configure(participant)
            case "config" if "process_config_reply" in plan.hooks:
                self._ask("vet", site, Hook, name="process_config_reply", site=site, data=answer.data)
            case "vet" if not answer.accepted:
                self._lose(site, "process_config_reply rejected its reply", Status.FAILED_TO_RUN, for_good=True)
            case "config" | "vet":
                self._roll.configure(site)
            case "start" if "client_started" in plan.hooks and not self._started:
                self._ask("started", site, Hook, name="client_started", site=site)
            case "started" if not answer.accepted:
                self._fail(Status.FAILED_TO_RUN, "client_started rejected its reply to the start task", site)
            case "start" | "started":
                self._on_started()

    def _configure(self, site: str) -> None:
        self._watch.expect(site, self._now)
        self._ask("config", site, Configure, name=f"{self.plan.prefix}_config", plan=self.plan, extra=self._extra)

    def _on_started(self) -> None:
        self._started = True
        if self._view is not None and not self._view.closing:
            self._emit(Send([SERVER], Start(0, "sub_flow", self._view.number)))

    def _on_arrival(self, site: str, again: bool) -> None:
        if site not in self.plan.members:
            wanted = self._ledger.wanted(self.plan, closing=self._closing)
            if self._underway and any(site in kept.holders for kept in wanted):
                self._renew_view()
            return
        if not again or site in self._roll.gone:
            return
        self._requests.forget(site)
        if self.phase != Phase.ENDING:
            self._hear(site)
            self._roll.restart(site)
            if self._extra is not None:
                self._configure(site)
            if site in self._roll.live:
                self._emit(Note("site_restarted", site, self._round(), "the job goes on from the last commit"))
                self._renew_view()

    def _hear(self, site: str) -> None:
        if self.phase != Phase.ENDING and self._roll.hear(site):
            self._watch.expect(site, self._now)
            self._emit(Note("site_returned", site, self._round(), "it enters at the next round"))

    def _on_report(self, site: str, report: Report) -> None:
        status = report.status
        if report.workflow != self.plan.index or site in self._roll.gone:
            self._emit(Ignore(site, "a report for another workflow"))
            return
        if status.error is not None:
            culprit = report.blame if report.blame in self.plan.members else site
            self._fail(Status.EXECUTION_EXCEPTION, status.error, culprit, status.last_round)
            return
        self._hear(site)
        if self._watch.hear(site, report, self._now) and site != SERVER and "is_sub_flow_done" in self.plan.hooks:
            self._emit(Send([SERVER], Observe(site, status)))
        if self._view is None or report.view != self._view.number:
            return
        if self.phase == Phase.RUNNING:
            self._enough |= site == SERVER and status.all_done
            if status.action == FINISHED:
                self._unfinished.discard(site)
        elif self._closing and status.all_done and site in self._unfinished:
            self._unfinished.remove(site)
            self._files[site] = report.files

    def _on_commit(self, site: str, commit: Commit) -> None:
        ledger, name = self._ledger, self.plan.name
        if self.phase != Phase.RUNNING or self._view is None or commit.view != ledger.view or ledger.final:
            return  # off the line; its files go with the next view
        if other := self._committers.get(commit.round):
            why = f"round {commit.round} was committed by {other} and again by {site}; one site commits a round"
            self._fail(Status.EXECUTION_EXCEPTION, why, site, commit.round)
            return
        self._committers[commit.round] = site
        ledger.record(site, commit, self.plan)
        self._emit(Save())
        if commit.record is not None:
            record = replace(commit.record, absent=self._roll.absent | commit.record.absent)
            self._emit(RoundFinished(name, commit.round, self._now - self._round_began, record))
        if commit.evaluations is not None:
            self._emit(Evaluated(name, commit.evaluations))
        self._round_began = self._watch.progressed = self._now
        if len(self._roll.ready) > len(self._roll.live) and not ledger.final:
            self._renew_view()  # with those who came late, or came back
        else:
            self._emit(
                Send([*self._roll.live, SERVER], Recorded(ledger.view, ledger.line[ledger.view], ledger.needed()))
            )

    def _on_death(self, site: str, died: Died) -> None:
        tolerant, restarts = self.plan.min_clients and site != SERVER, self._ledger.restarts.get(site, 0)
        outsider = site != SERVER and site not in self.plan.members
        if self.phase == Phase.ENDING:
            self._requests.forget(site)
        elif died.refused and not (tolerant and self._ledger.view):
            self._fail(Status.CAN_NOT_SCHEDULE, died.reason, site)
        elif died.killed and (tolerant or outsider) and restarts < MAX_RESTARTS:
            self._ledger.restarts[site] = restarts + 1
            round = self._round() if died.round is None else died.round  # training runs ahead of the commits
            self._emit(Note("process_killed", site, round, f"{died.reason}; restart {restarts + 1}"))
            self._emit(flow.Redeploy(site))
        elif outsider:
            self._roll.dead.add(site)
            self._emit(Note("site_lost", site, self._round(), died.reason))
        elif tolerant and (died.killed or died.refused):
            self._lose(site, died.reason, Status.EXECUTION_EXCEPTION, for_good=True)
        else:
            self._fail(Status.EXECUTION_EXCEPTION, died.reason, site, died.round)

    def _on_tick(self) -> None:
        plan, now, roll = self.plan, self._now, self._roll
        for request in self._requests.overdue(now):
            self._requests.forget(request.to)
            if request.site in roll.live:
                argument = "start_task_timeout" if request.kind == "start" else "end_workflow_timeout"
                why = f"it did not acknowledge the {request.kind} within {argument} ({request.timeout:g} s)"
                self._fail(Status.ABNORMAL, why, request.site)
        while (silent := self._watch.longest_silent())[1] + plan.report_interval <= now:
            why = f"it sent no report within max_status_report_interval ({plan.report_interval:g} s)"
            self._lose(silent[0], why, Status.ABNORMAL, for_good=False)
        if self.phase == Phase.CONFIGURING and now >= self._configure_by and not roll.quorate:
            late = [site for site in plan.participants if site not in roll.ready and roll.counts(site)]
            late = [SERVER] if self._requests.awaits(SERVER) else late
            why = f"not configured within configure_task_timeout ({plan.configure_timeout:g} s): {listing(late)}"
            self._fail(Status.ABNORMAL, why, late[0])
        if self._underway and now >= self._holders_by:
            self._holders_by = math.inf  # a holder may be back while the view still waits for another site
            if kept := self._unreachable():
                holders = " and ".join(kept.holders)
                why = f"the checkpoint of round {kept.round} is only at {holders}, which are lost"
                self._fail(Status.ABNORMAL, why)
        if self._underway and self._watch.progressed + plan.progress_timeout <= now:
            holdouts = self._watch.holdouts([*roll.live, SERVER] if "sub_flow" in plan.hooks else roll.live)
            waited = listing([f"{site} ({action})" for site, action in holdouts.items()])
            why = f"no progress within progress_timeout ({plan.progress_timeout:g} s); waited for {waited}"
            self._fail(Status.ABNORMAL, why, next(iter(holdouts)) if len(holdouts) == 1 else None)

    def _lose(self, site: str, reason: str, status: Status, *, for_good: bool) -> None:
        roll, quorum = self._roll, self.plan.quorum
        self._watch.forget(site)
        if for_good or self.phase == Phase.ENDING:
            self._requests.forget(site)
        if self.phase == Phase.ENDING:  # the models are written, so it is only no longer waited for
            return
        roll.lose(site, reason, for_good)
        if not self.plan.min_clients:
            self._fail(status, reason, site)
        elif roll.left < quorum:
            self._fail(status, f"{reason}, which leaves {roll.left} of the {quorum} sites of min_clients", site)
        else:
            self._emit(Note("site_lost", site, self._round(), reason))
            if site in roll.live:
                self._renew_view()

    def _renew_view(self) -> None:
        self._view = None
        self._requests.forget_kinds("start", "started")
        self._watch.progressed = self._now

    def _holds(self, site: str) -> bool:
        if site in self.plan.members:
            return site in self._roll.ready
        return self._requests.is_connected(site) and site not in self._roll.dead

    def _unreachable(self) -> CheckpointRef | None:
        return self._ledger.unreachable(self.plan, self._holds, closing=self._closing)

    def _await_holders(self) -> bool:
        """Start the wait for a checkpoint that no site can hand over. False if there is none."""
        if missing := self._unreachable() is not None:
            self._holders_by = min(self._holders_by, self._now + self.plan.report_interval)
        return missing

    def _new_view(self) -> None:
        plan, ledger, roll, closing = self.plan, self._ledger, self._roll, self._closing
        if self._await_holders():
            return
        if closing and ledger.produced:
            ledger.forget_replaced_files()
            if plan.result_sites and not any(site in roll.ready for site in plan.result_sites):
                self._fail(Status.ABNORMAL, f"none of the result_clients is left: {listing(plan.result_sites)}")
                return
        roll.begin_view()
        self._view = ledger.begin_view(plan.index, roll.live, self._holds, closing=closing)
        self._unfinished, self._files = set(roll.live) if closing else {*roll.live, SERVER}, {}
        self._holders_by, self._round_began, self._watch.progressed = math.inf, self._now, self._now
        self._emit(Save())
        self._emit(Send([*self._sites, SERVER], self._view))
        if closing:
            return
        if starter := plan.starter_among(self._view.live):
            self._ask("start", starter, Start, plan.start_timeout, name=f"{plan.prefix}_start", view=ledger.view)
        else:
            self._on_started()

    def _record_files(self) -> None:
        for name, checkpoint in self._ledger.produced_results().items():
            digests = {site: self._files[site][name] for site in self._roll.live if name in self._files[site]}
            if len(set(digests.values())) > 1:
                self._fail(Status.ABNORMAL, f"the sites wrote different {name} models: {listing(list(digests))}")
            elif digests:
                (digest,) = set(digests.values())
                self._ledger.files[name] = ModelFile(None, tuple(digests), checkpoint.round, digest)

    def _fail(self, status: Status, message: str, site: str | None = None, round: int | None = None) -> None:
        """The first failure is the job's. Whatever goes wrong after it is a consequence."""
        if self._failure is not None:
            return
        if not self._ledger.begun:
            status = status if status in (Status.ABORTED, Status.CAN_NOT_SCHEDULE) else Status.FAILED_TO_RUN
            round = None
        elif round is None and not self._ledger.final:
            round = self._round()
        self._failure = Failure(status, message, site, self.plan.name, round)
        self._end()
        for participant in self.plan.participants:
            self._watch.forget(participant)
            if not self._requests.is_connected(participant):
                self._requests.forget(participant)

    def _end(self) -> None:
        if self.phase == Phase.ENDING:
            return
        self.phase = Phase.ENDING
        self._requests.clear()
        for site in (SERVER, *self.plan.participants):
            self._ask("end", site, End, self.plan.end_timeout, workflow=self.plan.index)
            if not self._roll.counts(site):
                self._requests.forget(site)  # told, but not waited for

    def _round(self) -> int:
        return self._ledger.round_under_way(self.plan)

    def _ask(self, kind: Kind, about: str, message: Any, timeout: float = math.inf, /, **fields: Any) -> None:
        self._tasks += 1
        to = SERVER if message is Hook else about
        self._requests.add(self._tasks, PendingRequest(kind, about, to, timeout), self._now)
        self._emit(Send([to], message(task=self._tasks, **fields)))

    def _emit(self, command: flow.Command) -> None:
        self._commands.append(command)
