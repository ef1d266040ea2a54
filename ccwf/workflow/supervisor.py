"""The server's flow for one workflow, as a pure state machine: events in, commands out, time as an argument."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, TypeAlias

from ..errors import Error
from ..trust.credentials import SERVER
from .events import Evaluated, Failure, ModelFile, RoundFinished, Status
from .ledger import Ledger
from .plan import Plan
from .protocol import FINISHED, Answer, Commit, Configure, Died, Down, Drop, End, Hook, Observe, Report, Start, View
from .watch import Kind, Request, Requests, Watch

GRACE = 5.0  # seconds that a tolerant job waits for the other sites, once enough are configured


@dataclass(frozen=True, slots=True)
class Begin:
    pass


@dataclass(frozen=True, slots=True)
class Received:
    site: str
    message: Answer | Report | Commit | Died


@dataclass(frozen=True, slots=True)
class Link:
    site: str
    connected: bool


@dataclass(frozen=True, slots=True)
class Tick:
    pass


@dataclass(frozen=True, slots=True)
class Abort:
    reason: str


@dataclass(frozen=True, slots=True)
class Send:
    sites: Sequence[str]
    message: Down


@dataclass(frozen=True, slots=True)
class Note:
    kind: str
    site: str
    round: int | None
    detail: str


@dataclass(frozen=True, slots=True)
class Ignore:
    site: str
    what: str


@dataclass(frozen=True, slots=True)
class Finish:
    failure: Failure | None


Input: TypeAlias = Begin | Received | Link | Tick | Abort
Command: TypeAlias = Send | Note | Ignore | RoundFinished | Evaluated | Finish


class Phase(Enum):
    CONFIGURING = auto()
    RUNNING = auto()
    CLOSING = auto()  # the result sites write their files
    ENDING = auto()
    OVER = auto()


class Supervisor:
    def __init__(self, plan: Plan, sites: Sequence[str], ledger: Ledger, disconnected: Iterable[str] = ()) -> None:
        self.plan, self._sites, self._ledger = plan, sites, ledger
        self.phase = Phase.CONFIGURING
        self._participants = frozenset(plan.participants)
        self._requests, self._watch = Requests(disconnected), Watch()
        self._ready: set[str] = set()  # configured, and not lost since
        self._live: dict[str, None] = {}  # in the current view, in the job's order
        self._absent = dict.fromkeys(plan.participants, "it was not configured in time")
        self._lost: set[str] = set()  # silent, but may come back
        self._gone: set[str] = set()
        self._unfinished: set[str] = set()
        self._files: dict[str, dict[str, str]] = {}
        self._configure_by = self._round_began = math.inf
        self._begun = self._started = self._enough = False
        self._failure: Failure | None = None
        self._commands: list[Command] = []

    def handle(self, event: Input, now: float) -> list[Command]:
        self._now = now
        match event:
            case _ if self.phase == Phase.OVER:
                pass
            case Begin():
                self._ledger.begin_workflow()
                self._configure_by = now + self.plan.configure_timeout
                self._ask("prepare", SERVER, Configure, name=f"{self.plan.prefix}_config", plan=self.plan)
            case Received(site, Answer() as answer):
                self._on_answer(site, answer)
            case Received(site, Died() as died):
                self._on_death(site, died)
            case Received(site, message) if site != SERVER and site not in self._participants:
                self._emit(Ignore(site, f"a {type(message).__name__.lower()} from a site that takes no part"))
            case Received(site, Report() as report):
                self._on_report(site, report)
            case Received(site, Commit() as commit):
                self._on_commit(site, commit)
            case Link(site, True):
                self._requests.connect(site, now)
            case Link(site, False):
                self._requests.disconnect(site, now)
                if self._failure is not None:  # a failed job waits for nobody who is away
                    self._requests.forget(site)
            case Tick():
                self._on_tick()
            case Abort(reason):
                self._fail(Status.ABORTED, reason)
        self._advance()
        commands, self._commands = self._commands, []
        return commands

    def deadline(self) -> float:
        """When the next `Tick` is due."""
        if self.phase == Phase.CONFIGURING:
            return self._configure_by
        if self.phase == Phase.OVER:
            return math.inf
        silence = self._watch.longest_silent()[1] + self.plan.report_interval
        stall = math.inf if self.phase == Phase.ENDING else self._watch.progressed + self.plan.progress_timeout
        return min(silence, stall, self._requests.due)

    def _advance(self) -> None:
        """Move on, if the phase has all that it waits for."""
        if self.phase == Phase.CONFIGURING and len(self._ready) + len(self._gone) == len(self._participants):
            self._new_view(Phase.RUNNING)
        complete = self._ledger.final or self._enough or not self._unfinished
        if self.phase == Phase.RUNNING and self._started and complete:
            self._new_view(Phase.CLOSING)
        if self.phase == Phase.CLOSING and not self._unfinished:
            self._record_files()
            self._end()
        if self.phase == Phase.ENDING and not self._requests:
            self.phase = Phase.OVER
            self._emit(Finish(self._failure))

    def _on_answer(self, sender: str, answer: Answer) -> None:
        request = self._requests.pop(sender, answer.task)
        if request is None:
            self._emit(Ignore(sender, f"a reply to the unknown task {answer.task}"))
            return
        site, plan = request.site, self.plan
        match request.kind:
            case "end":
                if answer.error is not None and site in self._live:
                    self._fail(Status.ABNORMAL, f"it refused to end the workflow: {answer.error}", site)
            case _ if answer.error is not None:
                self._fail(Status.EXECUTION_EXCEPTION, answer.error, sender)
            case "prepare":
                for participant in plan.participants:
                    name = f"{plan.prefix}_config"
                    self._ask("config", participant, Configure, name=name, plan=plan, extra=answer.data)
            case "config" if "process_config_reply" in plan.hooks:
                self._ask("vet", site, Hook, name="process_config_reply", site=site, data=answer.data)
            case "vet" if not answer.accepted:
                self._lose(site, "process_config_reply rejected its reply", Status.FAILED_TO_RUN, for_good=True)
            case "config" | "vet":
                self._on_configured(site)
            case "start" if "client_started" in plan.hooks and not self._started:
                self._ask("started", site, Hook, name="client_started", site=site)
            case "started" if not answer.accepted:
                self._fail(Status.FAILED_TO_RUN, "client_started rejected its reply to the start task", site)
            case "start" | "started":
                self._on_started()

    def _on_configured(self, site: str) -> None:
        if site not in self._gone:
            self._ready.add(site)
        if self.phase == Phase.CONFIGURING and len(self._ready) >= self.plan.quorum:
            self._configure_by = min(self._configure_by, self._now + GRACE)

    def _on_started(self) -> None:
        self._started = True
        if self.phase == Phase.RUNNING:
            self._emit(Send([SERVER], self._view))  # which runs the sub-flow

    def _on_report(self, site: str, report: Report) -> None:
        status = report.status
        if report.workflow != self.plan.index:
            self._emit(Ignore(site, "a report for another workflow"))
            return
        if status.error is not None:
            if site not in self._gone:
                culprit = report.blame if report.blame in self._participants else site
                self._fail(Status.EXECUTION_EXCEPTION, status.error, culprit, status.last_round)
            return
        if site in self._lost:
            self._lost.remove(site)
            self._ready.add(site)
            self._emit(Note("site_returned", site, self._round(), "it enters at the next round"))
        if site != SERVER and site not in self._ready:
            return
        if self._watch.hear(site, report, self._now) and site != SERVER and "is_sub_flow_done" in self.plan.hooks:
            self._emit(Send([SERVER], Observe(site, status)))
        if report.view != self._ledger.view:
            return
        if self.phase == Phase.RUNNING:
            self._enough |= site == SERVER and status.all_done
            if status.action == FINISHED:
                self._unfinished.discard(site)
        elif self.phase == Phase.CLOSING and status.all_done and site in self._unfinished:
            self._unfinished.remove(site)
            self._files[site] = report.files

    def _on_commit(self, site: str, commit: Commit) -> None:
        if self.phase not in (Phase.RUNNING, Phase.CLOSING):
            return
        try:
            recorded = self._ledger.add(site, commit)
        except Error as error:
            self._fail(Status.EXECUTION_EXCEPTION, str(error), site, commit.round)
            return
        for entry in recorded:
            if entry.record is not None:
                record = replace(entry.record, absent=self._absent | entry.record.absent)
                self._emit(RoundFinished(self.plan.name, entry.round, self._now - self._round_began, record))
            if entry.evaluations is not None:
                self._emit(Evaluated(self.plan.name, entry.evaluations))
            self._round_began = self._watch.progressed = self._now
        self._collect_garbage()
        if recorded and len(self._ready) > len(self._live) and not self._ledger.final:
            self._new_view(Phase.RUNNING)  # with those who came late, or came back

    def _on_death(self, site: str, died: Died) -> None:
        if site in self._participants and died.killed and self.plan.min_clients:
            self._lose(site, died.reason, Status.EXECUTION_EXCEPTION, for_good=True)
        elif site == SERVER or site in self._participants:
            if self.phase != Phase.ENDING:
                self._fail(Status.EXECUTION_EXCEPTION, died.reason, site, died.round)
        else:
            self._emit(Note("site_lost", site, self._round(), died.reason))

    def _on_tick(self) -> None:
        plan, now = self.plan, self._now
        if self.phase == Phase.CONFIGURING:
            if now >= self._configure_by and len(self._ready) >= plan.quorum:
                self._new_view(Phase.RUNNING)
            elif now >= self._configure_by:
                late = [site for site in plan.participants if site not in self._ready and site not in self._gone]
                late = [SERVER] if self._requests.awaits(SERVER) else late
                why = f"not configured within configure_task_timeout ({plan.configure_timeout:g} s): {_list(late)}"
                self._fail(Status.FAILED_TO_RUN, why, late[0])
            return
        for request in self._requests.overdue(now):
            if request.kind == "start":
                why = f"it did not acknowledge the start task within start_task_timeout ({plan.start_timeout:g} s)"
                self._fail(Status.ABNORMAL, why, request.site)
                return
            self._requests.forget(request.site)
            if request.site in self._live:
                why = f"it did not acknowledge the end within end_workflow_timeout ({plan.end_timeout:g} s)"
                self._fail(Status.ABNORMAL, why, request.site)
        while (silent := self._watch.longest_silent())[1] + plan.report_interval <= now:
            why = f"it sent no report within max_status_report_interval ({plan.report_interval:g} s)"
            self._lose(silent[0], why, Status.ABNORMAL, for_good=False)
        if self.phase in (Phase.RUNNING, Phase.CLOSING) and self._watch.progressed + plan.progress_timeout <= now:
            holdouts = self._watch.holdouts([*self._live, SERVER] if "sub_flow" in plan.hooks else self._live)
            waited = _list([f"{site} ({action})" for site, action in holdouts.items()])
            why = f"no progress within progress_timeout ({plan.progress_timeout:g} s); waited for {waited}"
            self._fail(Status.ABNORMAL, why, next(iter(holdouts)) if len(holdouts) == 1 else None)

    def _lose(self, site: str, reason: str, status: Status, *, for_good: bool) -> None:
        self._watch.forget(site)
        self._requests.forget(site)
        self._ready.discard(site)
        self._lost.discard(site)
        if self.phase == Phase.ENDING:  # the models are written, so it is only no longer waited for
            return
        (self._gone if for_good else self._lost).add(site)
        self._absent[site] = reason
        if not self.plan.min_clients:
            self._fail(status, reason, site)
        elif (left := self._left()) < self.plan.quorum:
            self._fail(status, f"{reason}, which leaves {left} of the {self.plan.quorum} sites of min_clients", site)
        else:
            self._emit(Note("site_lost", site, self._round(), reason))
            if site in self._live:
                self._new_view(Phase.CLOSING if self._ledger.final else self.phase)

    def _left(self) -> int:
        return len(self._participants) - len(self._gone) if self.phase == Phase.CONFIGURING else len(self._ready)

    def _new_view(self, phase: Phase) -> None:
        plan, ledger = self.plan, self._ledger
        closing = phase == Phase.CLOSING
        self._live = {site: None for site in plan.participants if site in self._ready}
        self._absent = {site: reason for site, reason in self._absent.items() if site not in self._live}
        models = (ledger.last, ledger.best) if ledger.trained or not closing else (None, None)
        checkpoint = None if closing else ledger.checkpoint
        for kept in filter(None, (checkpoint, *models)):
            if kept.holder in self._gone or kept.holder in self._lost:
                why = f"{self._absent[kept.holder]}, and it alone holds the model of round {kept.round}"
                self._fail(Status.ABNORMAL, why, kept.holder)
                return
        if closing and ledger.trained:
            ledger.files = {}
            if plan.result_sites and not any(site in self._live for site in plan.result_sites):
                self._fail(Status.ABNORMAL, f"none of the result_clients is left: {_list(plan.result_sites)}")
                return
        self.phase, self._begun, self._round_began = phase, True, self._now
        self._view = View(ledger.begin_view(), plan.index, tuple(self._live), checkpoint, *models, closing)
        self._unfinished = set(self._live) if closing else {*self._live, SERVER}
        self._files = {}
        self._watch.begin(self._live, self._now)
        self._emit(Send([*self._sites, SERVER] if closing else self._sites, self._view))
        self._collect_garbage()
        if closing:
            return
        self._requests.forget_kinds("start", "started")
        if starter := plan.starter_among(self._view.live):
            self._ask("start", starter, Start, plan.start_timeout, name=f"{plan.prefix}_start", view=ledger.view)
        else:
            self._on_started()

    def _collect_garbage(self) -> None:
        for kept in self._ledger.garbage():
            self._emit(Send([kept.holder], Drop(kept)))

    def _record_files(self) -> None:
        for name in ("last", "best"):
            digests = {site: self._files[site][name] for site in self._live if name in self._files[site]}
            if len(set(digests.values())) > 1:
                self._fail(Status.ABNORMAL, f"the result sites wrote different {name} models: {_list(list(digests))}")
            elif digests:
                self._ledger.files[name] = ModelFile(next(iter(digests.values())), tuple(digests))

    def _fail(self, status: Status, message: str, site: str | None = None, round: int | None = None) -> None:
        """The first failure is the job's. Whatever goes wrong after it is a consequence."""
        if self._failure is not None:
            return
        if not self._begun and status != Status.ABORTED:
            status, round = Status.FAILED_TO_RUN, None
        elif round is None and self.phase == Phase.RUNNING:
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
        self._ask("end", SERVER, End, self.plan.end_timeout, workflow=self.plan.index)
        for site in self.plan.participants:
            self._ask("end", site, End, self.plan.end_timeout, workflow=self.plan.index)
            if (self._begun and site not in self._live) or site in self._lost or site in self._gone:
                self._requests.forget(site)  # told, but not waited for

    def _round(self) -> int:
        """The round that is under way."""
        committed = self._ledger.checkpoint
        last = self.plan.start_round + self.plan.num_rounds - 1
        return min(committed.round + 1, last) if committed else self.plan.start_round

    def _ask(self, kind: Kind, about: str, message: Any, timeout: float = math.inf, /, **fields: Any) -> None:
        self._ledger.tasks += 1
        to = SERVER if message is Hook else about
        self._requests.add(self._ledger.tasks, Request(kind, about, to), timeout, self._now)
        self._emit(Send([to], message(task=self._ledger.tasks, **fields)))

    def _emit(self, command: Command) -> None:
        self._commands.append(command)


def _list(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
