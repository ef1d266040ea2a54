"""The server's side of one job: it runs a `Supervisor` for each workflow against the real clock."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import cast

from msgspec import structs

from ..trust.certificates import Signed
from ..trust.credentials import SERVER
from . import supervisor as machine
from .events import Event, Failure, JobFinished, Logged, Notice, SiteActive, Status, WorkflowStarted
from .ledger import Ledger
from .plan import Plan
from .protocol import Answer, Close, Closed, Commit, Died, Down, Joined, Planned, Report, Up, View
from .server import ServerSideController

CLOSE_PATIENCE = 5.0  # seconds to wait for the sites' word that their job processes are gone
STALL = 0.5  # a timer that is this late shows that the server was not running
log = logging.getLogger("ccwf.engine")


class Coordinator:
    """`send` must deliver exactly once and in order, and never call back before it has returned."""

    def __init__(self, sites: Sequence[str], send: Callable[[str, Down], None], emit: Callable[[Event], None]) -> None:
        self._sites, self._send, self._emit = sites, send, emit
        self._loop = asyncio.get_running_loop()
        self._ledger = Ledger()
        self._cards: dict[str, Signed] = {}
        self._disconnected: set[str] = set()
        self._deaths: dict[str, Died] = {}
        self._shown: dict[str, SiteActive] = {}
        self._supervisor: machine.Supervisor | None = None
        self._planned: asyncio.Future[tuple[Plan, ...] | Failure] = self._loop.create_future()
        self._ended: asyncio.Future[Failure | None] = self._loop.create_future()
        self._abort: str | None = None
        self._open = {*sites, SERVER}
        self._closed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._stalled = self._last_event = 0.0

    async def run(self) -> None:
        try:
            failure = await self._run_workflows()
        finally:
            self._supervisor = None
            if self._timer is not None:
                self._timer.cancel()
        for site in (*self._sites, SERVER):
            self._send(site, Close())
        try:
            async with asyncio.timeout(CLOSE_PATIENCE):
                while self._open - self._disconnected:
                    self._closed.clear()
                    await self._closed.wait()
        except TimeoutError:
            log.warning("no word that the job has stopped at %s", ", ".join(sorted(self._open)))
        self._emit(JobFinished(failure, self._ledger.files))

    def receive(self, site: str, message: Up) -> None:
        match message:
            case Joined(card):
                self._cards[site] = card
            case Planned(plans) if site == SERVER:
                self._settle_plans(plans)
            case Logged() | Notice():
                self._emit(structs.replace(message, site=site))  # the sender is who the transport says
            case Closed():
                self._open.discard(site)
                self._closed.set()
            case Died(reason) if site not in self._deaths:
                self._deaths[site] = message
                if site == SERVER:
                    self._settle_plans(Failure(Status.FAILED_TO_RUN, reason, SERVER))
                self._handle(machine.Received(site, message))
            case Report(status=status):
                active = SiteActive(site, status.last_round, status.action, message.working)
                if site != SERVER and self._shown.get(site) != active:
                    self._shown[site] = active
                    self._emit(active)
                self._handle(machine.Received(site, message))
            case Answer() | Commit():
                self._handle(machine.Received(site, message))

    def link(self, site: str, connected: bool) -> None:
        (self._disconnected.discard if connected else self._disconnected.add)(site)
        self._closed.set()
        self._handle(machine.Link(site, connected))

    def abort(self, reason: str) -> None:
        self._abort = reason
        self._settle_plans(Failure(Status.ABORTED, reason))
        self._handle(machine.Abort(reason))

    async def _run_workflows(self) -> Failure | None:
        patience = ServerSideController.configure_task_timeout
        late = Failure(Status.FAILED_TO_RUN, f"the job's workflows did not load within {patience:g} s", SERVER)
        self._timer = self._loop.call_later(patience, self._settle_plans, late)
        plans = await self._planned
        self._timer.cancel()
        self._timer = None
        if isinstance(plans, Failure):
            return plans
        for plan in plans:
            if self._abort is not None:
                return Failure(Status.ABORTED, self._abort)
            self._emit(WorkflowStarted(plan.name, plan.use, plan.start_round, plan.num_rounds))
            self._supervisor = machine.Supervisor(plan, self._sites, self._ledger, self._disconnected)
            self._ended = self._loop.create_future()
            self._handle(machine.Begin())
            for site, died in self._deaths.items():
                self._handle(machine.Received(site, died))
            if failure := await self._ended:
                return failure
        return None

    def _settle_plans(self, outcome: tuple[Plan, ...] | Failure) -> None:
        if not self._planned.done():
            self._planned.set_result(outcome)

    def _handle(self, event: machine.Input) -> None:
        if self._supervisor is None:
            return
        now = self._loop.time()
        stalled = self._timer is not None and now - self._timer.when() > STALL
        if stalled:  # the server itself stood still, as when it is suspended, which counts against no site
            self._stalled += now - self._last_event
        if self._timer is not None and (stalled or isinstance(event, machine.Tick)):
            self._timer.cancel()
            self._timer = None
        self._last_event = now
        for command in self._supervisor.handle(event, now - self._stalled):
            match command:
                case machine.Send(sites, message):
                    if isinstance(message, View):
                        message = structs.replace(message, cards=dict(self._cards))
                    for site in sites:
                        self._send(site, message)
                case machine.Note(kind, site, round, detail):
                    self._emit(Notice(time.time(), kind, site, round, detail))
                case machine.Ignore(site, what):
                    log.info("ignored %s (from %s)", what, site)
                case machine.Finish(failure):
                    self._ended.set_result(failure)
                case _:
                    self._emit(cast(Event, command))
        self._wake_at(self._supervisor.deadline() + self._stalled + 1e-6)  # never early by a rounding error

    def _wake_at(self, due: float) -> None:
        due = max(due, self._loop.time())
        if due < (self._timer.when() if self._timer else math.inf):
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_at(due, self._handle, machine.Tick())
