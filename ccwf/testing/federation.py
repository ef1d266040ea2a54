"""A server and its sites in one process: the real supervisor, streams, reporters, roles and sealing, and real files."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextvars import Context, copy_context
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ..codec import decode, encode
from ..errors import Error
from ..execution.calls import Call, Outcome
from ..execution.disclosure import Disclosure
from ..execution.loaded_job import LoadedJob
from ..execution.user_code import UserCode
from ..gate.control_gate import ControlGate
from ..gate.record import SentRecord
from ..gate.task_gate import TaskGate
from ..process.job_slots import JobSlots
from ..protocol.events import Event, JobFinished, JobStarted, Status
from ..protocol.messages import Died, Down, Envelope, FromJobProcess, Up, View
from ..protocol.order import Order
from ..protocol.policy import ALLOW_ALL, SiteRules
from ..runtime.role import JobRole, RoleSetup
from ..runtime.server_role import ServerRole
from ..runtime.site_role import SiteRole
from ..runtime.task_runner import TaskRunner
from ..server.federated_run import FederatedRun
from ..site.conclusion import Conclusion, after_view
from ..site.running_jobs import RunningJobs
from ..supervision.commit_ledger import CommitLedger
from ..trust.certificates import Signed
from ..trust.credentials import SERVER, make_credential
from ..wire.peers import SealedPeers
from ..workflow.privacy import total_cost
from .network import JOB, MemoryLanes, MemoryNetwork, identity

T = TypeVar("T")
TASK_SECONDS = 0.05  # the most that a call of the job's code takes on the fake clock
DISK_SECONDS = 0.02


class MemoryDaemon:
    """One run of a daemon. Once it has crashed, nothing that it still tries to do has any effect."""

    def __init__(self) -> None:
        self.up = True
        self.tasks: list[asyncio.Task[None]] = []
        self.killer: asyncio.Event | None = None
        """Setting it kills the latest job process."""
        self.end: Any = None
        """Its end of the control connections: a site's `RunningJobs`, or the server's `FederatedRun`."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.tasks.append(task := asyncio.create_task(work))
        return task

    def crash(self) -> None:
        self.up = False
        if isinstance(self.end, RunningJobs):
            self.end.close()
        for task in self.tasks:
            task.cancel()


class MemoryFederation:
    """The machines of one job, which can be started and crashed. Each keeps its files in `directory`/its name.

    Subclasses bring about faults through the methods under "What a job process asks".
    """

    def __init__(
        self,
        job: LoadedJob,
        directory: Path,
        network: MemoryNetwork,
        disclosure: Disclosure,
        *,
        name: str = "test",
        rules: SiteRules = ALLOW_ALL,
        data: Mapping[str, Path] | None = None,
    ) -> None:
        self.job = job
        self.directory = directory
        self.network = network
        self.disclosure = disclosure
        self.rules = rules
        self.data = data or {}
        self.attempt = 0
        self.machines: dict[str, MemoryDaemon] = {}
        """Those that are up."""
        self.roles: dict[str, JobRole] = {}
        self.slots: dict[str, JobSlots] = {}
        cost = total_cost(job.privacy) if job.privacy else None
        started = JobStarted(JOB, name, job.sites, "", {}, job.seed, secure=job.secure, _privacy=cost)
        self.events: list[Event] = [started]
        self.stored = encode(CommitLedger())
        self.changed = asyncio.Event()
        self._name = name
        self._all: list[MemoryDaemon] = []
        self._broken: BaseException | None = None
        self._finished: dict[str, set[Signed]] = {site: set() for site in job.sites}
        self._concluded: dict[tuple[str, int], Conclusion | None] = {}

    @property
    def ledger(self) -> CommitLedger:
        ledger: CommitLedger = decode(self.stored, CommitLedger)
        return ledger

    @property
    def over(self) -> bool:
        return isinstance(self.events[-1], JobFinished)

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, which is looked at whenever the server stores something."""
        while not self._broken and not condition():
            self.changed.clear()
            await self.changed.wait()
        if self._broken:
            raise self._broken

    def give_up(self, error: BaseException) -> None:
        """Have `until` raise the error."""
        self._broken = self._broken or error
        self.changed.set()

    def start(self, *names: str) -> None:
        for name in names:
            if name not in self.machines:
                machine = self.machines[name] = MemoryDaemon()
                self._all.append(machine)
                self.network.down.discard(name)
                if name == SERVER:
                    self._start_server(machine)
                else:
                    self._start_site(name, machine)

    def crash(self, *names: str) -> None:
        for name in names:
            if name in self.machines:
                self.network.down.add(name)
                self.machines.pop(name).crash()

    async def stop(self) -> None:
        self.crash(*list(self.machines))
        tasks = [task for machine in self._all for task in machine.tasks]
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    # What a job process asks.

    def process_context(self) -> Context:
        return copy_context()

    def job_at(self, site: str) -> LoadedJob:
        return replace(self.job, attempt=self.attempt)

    def rules_at(self, site: str) -> SiteRules:
        return self.rules

    def record_at(self, site: str) -> SentRecord | None:
        return None

    def seconds_of_call(self, call: Call, is_loading: bool) -> float:
        return self.network.random.uniform(0, TASK_SECONDS)

    def seconds_of_disk(self, site: str) -> float:
        return self.network.random.uniform(0, DISK_SECONDS)

    def pass_on(self, site: str, message: FromJobProcess, tell: Callable[[FromJobProcess], None]) -> None:
        """Give a job process's message to its daemon."""
        tell(message)

    # The daemons.

    def order(self) -> Order:
        return Order(JOB, self._name, "0" * 64, {}, self.job.sites, 2, 0, {}, self.attempt)

    def store(self, events: Sequence[Event], ledger: CommitLedger | None) -> None:
        self.events += events
        if ledger is not None:
            self.stored = encode(ledger)
        self.changed.set()

    def _start_server(self, machine: MemoryDaemon) -> None:
        def journal(events: Sequence[Event], ledger: CommitLedger | None) -> None:
            if machine.up:
                self.store(events, ledger)

        def transmit(site: str, envelope: Envelope[Down]) -> None:
            if machine.up:
                self.network.control(SERVER, site, self._to_site, site, encode(envelope))

        def go_on_if_ready() -> None:  # there is no queue to ask
            if run.waiter.is_ready:
                run.waiter.go_on()

        if self.over:
            return
        order = self.order()
        signed = Signed(encode(order), b"", b"")
        now = asyncio.get_running_loop().time
        run = FederatedRun(identity(SERVER), signed, order, self.ledger, journal, transmit, lambda card: None, now)
        run.waiter.on_change = go_on_if_ready
        machine.end = run
        machine.spawn(run.run(_JobProcess(self, SERVER, machine)))

    def _start_site(self, site: str, machine: MemoryDaemon) -> None:
        def transmit(envelope: Envelope[Up]) -> None:
            if machine.up:
                self.network.control(site, SERVER, self._to_server, site, encode(envelope))

        admission = _Admission(self, site, machine)
        self.slots[site] = admission.slots
        gate = ControlGate(site, self.record_at(site), knows=lambda job: True)
        machine.end = RunningJobs(site, admission, gate, transmit, machine.spawn)
        if (server := self.machines.get(SERVER)) and server.end:
            server.end.reconnected(site)

    def _to_site(self, site: str, data: bytes) -> None:
        if site in self.machines:
            self.machines[site].end.receive(decode(data, Envelope[Down]))

    def _to_server(self, site: str, data: bytes) -> None:
        envelope = decode(data, Envelope[Up])
        server = self.machines.get(SERVER)
        if server and (self.over or not server.end.receive(site, envelope)) and envelope.segment:
            gone: Envelope[Down] = Envelope(JOB, envelope.session, envelope.boot, None)
            self.network.control(SERVER, site, self._to_site, site, encode(gone))


class _Admission:
    """The `JobAdmission` of a site that has no kit, and admits any job that it has not finished."""

    def __init__(self, federation: MemoryFederation, site: str, machine: MemoryDaemon) -> None:
        self.slots = JobSlots(site, 1)
        self._federation = federation
        self._site = site
        self._machine = machine

    def accept(self, job: str, order: Signed) -> _JobProcess:
        if order in self._federation._finished[self._site]:
            raise Error("it has finished here")
        return _JobProcess(self._federation, self._site, self._machine, self.slots)

    def enter(self, job: str, view: View) -> None:
        concluded = self._federation._concluded
        key = (self._site, self._federation.attempt)
        concluded[key] = after_view(concluded.get(key), view)

    def finish(self, job: str, order: Signed, status: Status | None) -> None:
        self._federation._finished[self._site].add(order)

    def require_not_stopped(self, job: str, order: Signed) -> None:
        pass


class _JobProcess:
    """The `ProcessRunner` whose job process and executor's process are two tasks."""

    def __init__(
        self, federation: MemoryFederation, site: str, machine: MemoryDaemon, slots: JobSlots | None = None
    ) -> None:
        self._federation = federation
        self._site = site
        self._machine = machine
        self._slots = slots
        self._credential = make_credential(identity(site), JOB, site)
        self.card: Signed | None = self._credential.card

    async def run_process(self, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> Died:
        if self._slots is None:
            return await self._run(inbox, tell)
        async with self._slots.hold(self._federation.order()):
            return await self._run(inbox, tell)

    async def _run(self, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> Died:
        federation = self._federation
        site = self._site
        directory = federation.directory / site
        killer = self._machine.killer = asyncio.Event()
        calls: asyncio.Queue[tuple[Call, asyncio.Future[Outcome]]] = asyncio.Queue()

        def tell_if_alive(message: FromJobProcess) -> None:
            if self._machine.up and not killer.is_set():
                tell(message)

        def emit(message: FromJobProcess) -> None:
            if self._machine.up and not killer.is_set():
                federation.pass_on(site, decode(encode(message), FromJobProcess), tell_if_alive)

        async def run_call(call: Call) -> Outcome:
            future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
            calls.put_nowait((call, future))
            return await future

        async def serve_calls() -> None:
            while True:
                await serve(*await calls.get())

        async def serve(call: Call, future: asyncio.Future[Outcome]) -> None:
            """As in a real executor's process, a call that has begun runs to its end even if its caller is gone."""
            if future.cancelled():
                return
            await asyncio.sleep(federation.seconds_of_call(call, is_loading=tasks.offered is None))
            try:
                outcome = code.run(call)
            except Error as error:
                if not future.done():
                    future.set_exception(error)
            else:
                if not future.done():
                    future.set_result(outcome)

        async def offload(function: Callable[..., T], /, *args: Any) -> T:
            await asyncio.sleep(federation.seconds_of_disk(site))
            return function(*args)

        job = federation.job_at(site)
        rules = federation.rules_at(site)
        lanes = MemoryLanes(federation.network, site)
        gate = TaskGate(site, rules, job.plans, emit)
        code = UserCode(job, lambda _: (federation.data.get(site), directory), gate.from_code, federation.disclosure)
        tasks = TaskRunner(job, site, directory, run_call, offload, emit, gate=gate)
        setup = RoleSetup(
            connect=functools.partial(SealedPeers, self._credential, (*job.sites, SERVER), lanes),
            tasks=tasks,
            emit=emit,
            rules=rules,
            disclosure=federation.disclosure,
            record=federation.record_at(site),
        )
        role = federation.roles[site] = ServerRole(setup) if site == SERVER else SiteRole(setup)
        try:
            async with asyncio.TaskGroup() as group:
                parts = [
                    group.create_task(part, context=federation.process_context())
                    for part in (role.run(inbox.get), serve_calls())
                ]
                await killer.wait()
                for part in parts:
                    part.cancel()
        finally:
            lanes.close()
            if tasks.offered is not None:
                code.close()
        return Died("the job process was killed by SIGKILL", killed=True)
