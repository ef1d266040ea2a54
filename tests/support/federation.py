"""The real supervisor, streams, reporters, roles and controllers in one process, on a fake clock and real disks."""

import asyncio
import copy
import functools
import os
import sys
import tempfile
import types
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from msgspec import structs

import ccwf
from ccwf.codec import decode, encode
from ccwf.execution.disclosure import Disclosure
from ccwf.execution.loaded_job import LoadedJob
from ccwf.execution.user_code import UserCode
from ccwf.executors import FunctionExecutor
from ccwf.gate.control_gate import ControlGate
from ccwf.gate.record import SENT, SentRecord, read_entries
from ccwf.gate.task_gate import TaskGate
from ccwf.job.resuming import next_attempt
from ccwf.process.job_slots import JobSlots
from ccwf.protocol import messages as protocol
from ccwf.protocol.events import JobFinished, JobStarted
from ccwf.protocol.order import Order
from ccwf.protocol.plan import Workflow
from ccwf.protocol.policy import ALLOW_ALL
from ccwf.report.recorder import Recorder
from ccwf.runtime.role import RoleSetup
from ccwf.runtime.server_role import ServerRole
from ccwf.runtime.site_role import SiteRole
from ccwf.runtime.task_runner import TaskRunner
from ccwf.server.federated_run import FederatedRun
from ccwf.server.reopening import needs_plans, resume_ledger
from ccwf.site.conclusion import after_view
from ccwf.site.running_jobs import RunningJobs
from ccwf.storage.receipts import read_receipt
from ccwf.supervision.commit_ledger import CommitLedger
from ccwf.supervision.stopping import note_stop
from ccwf.tensors.model_files import read_model
from ccwf.trust.certificates import Signed
from ccwf.trust.credentials import make_credential
from ccwf.wire.peers import SealedPeers
from tests.support import clock
from tests.support.network import JOB, MemoryLanes, Network, identity, keys_cached

SITES = ("a", "b", "c")
MODULE = "code_under_test"
SCRATCH = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # renaming and deleting on a disk take much of a run


def zeros(ctx):
    return {"w": np.zeros(3, np.float32)}


def add_rank(weights, ctx):
    """The k-th site adds k to every weight, and has k examples."""
    rank = ctx.sites.index(ctx.site) + 1
    return ccwf.Result(weights={name: value + rank for name, value in weights.items()}, examples=rank)


def changed(workflow, changes):
    controller = copy.copy(workflow.controller)
    for key, value in changes.items():
        name, _, argument = key.rpartition(".")
        if name == workflow.name:
            setattr(controller, argument, value)
    return workflow._replace(controller=controller)


class Outcome(types.SimpleNamespace):
    """The keys of result.json, the network's `trace`, each site's `sent`, and `files`: weights by site and name."""

    @property
    def rounds(self):
        return self.workflows[0]["rounds"]

    def model(self, which="last"):
        assert self.error is None, self.error
        return self.files[self.models[which]["sites"][0]][which]


class Machine:
    """One run of a daemon. Once it has crashed, nothing that it still tries to do has any effect."""

    def __init__(self):
        self.up, self.tasks, self.killer, self.end = True, [], None, None

    def spawn(self, work):
        self.tasks.append(task := asyncio.create_task(work))
        return task

    def crash(self):
        self.up = False
        if isinstance(self.end, RunningJobs):
            self.end.close()
        for task in self.tasks:
            task.cancel()


class Federation:
    def __init__(
        self,
        job,
        directory,
        seed=0,
        load_seconds=None,
        task_seconds=None,
        disk_seconds=None,
        disclosure=None,
        records=False,
        rules_at=None,
        wait_for_sites=0,
        **rules,
    ):
        self.job, self.directory, self.network = job, directory, Network(seed)
        self.load_seconds, self.task_seconds = load_seconds or {}, task_seconds or {}
        self.disk_seconds = disk_seconds or {}
        self.roles = {}
        self.slots = {}
        self._wait_for_sites = wait_for_sites
        self.changes = {}
        self._broken = None
        self._concluded = {}
        self.rules = structs.replace(ALLOW_ALL, **rules)
        self._rules_at = rules_at or {}  # by site, the rules in which it differs
        self._keeps_records = records
        self.disclosure = disclosure or Disclosure(share_logs=True)
        self.machines, self._all, self._finished = {}, [], {site: set() for site in job.sites}
        self.events, self.stored = [JobStarted(JOB, "test", job.sites, "", {}, job.seed)], encode(CommitLedger())
        self.attempt, self.changed, self.on_save = 0, asyncio.Event(), lambda ledger: None

    @property
    def ledger(self):
        return decode(self.stored, CommitLedger)

    @property
    def over(self):
        return isinstance(self.events[-1], JobFinished)

    async def until(self, condition):
        while not self._broken and not condition():
            self.changed.clear()
            await self.changed.wait()
        if self._broken:
            raise self._broken

    async def after_messages(self, count):
        """Until so many have arrived since the beginning, or the job is over."""
        self.network.on_step = lambda: len(self.network.trace) < count or self.changed.set()
        await self.until(lambda: self.over or len(self.network.trace) >= count)
        self.network.on_step = lambda: None

    async def committed(self, round, workflow=0):
        def reached(ledger):
            return (ledger.workflow, ledger.checkpoint.round if ledger.checkpoint else -1) >= (workflow, round)

        await self.until(lambda: reached(self.ledger))

    def start(self, *names):
        for name in names:
            if name not in self.machines:
                self._all.append(machine := self.machines.setdefault(name, Machine()))
                self.network.down.discard(name)
                (self._start_server if name == "server" else self._start_site)(name, machine)

    def crash(self, *names):
        for name in names:
            if name in self.machines:
                self.network.down.add(name)
                self.machines.pop(name).crash()

    def kill_process(self, site):
        if (machine := self.machines.get(site)) and machine.killer:
            machine.killer.set()

    def stop_job(self):
        """If the server is down, the request is taken to have come just before that."""
        if (server := self.machines.get("server")) and server.end:
            server.end.stop("admin")
        else:
            self.events += note_stop(ledger := self.ledger, "admin")
            self.stored = encode(ledger)

    def resume(self, changes=None):
        """`changes` are such as {"swarm.num_rounds": 5}. If the server refuses, this raises and changes nothing."""
        ledger, before = self.ledger, self._order()
        order = next_attempt(before, changes or {}, completed=ledger.completed)
        job = replace(
            self.job, workflows=tuple(changed(each, order.changes) for each in self.job.workflows), _checked=[]
        )
        plans = job.plans if needs_plans(ledger, before, order) else ()
        self.events[-1:] = resume_ledger(ledger, before, order, plans, by="admin", now=0)
        self.job, self.changes = replace(job, reopenings=order.reopenings), order.changes
        self.stored, self.attempt = encode(ledger), order.attempt
        self.crash("server")
        self.start("server")

    async def stop(self):
        self.crash(*list(self.machines))
        for outcome in await asyncio.gather(*(t for m in self._all for t in m.tasks), return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    def outcome(self):
        recorder = Recorder()
        for event in self.events:
            recorder.add(event)
        files = {s: {p.stem: read_model(p) for p in (self.directory / s).glob("models/[!.]*")} for s in self.job.sites}
        document = recorder.document()
        for which, model in document["models"].items():
            if model and (receipt := read_receipt(self.directory / model["sites"][0], which)):
                model["sha256"] = receipt.sha256  # as a download or a simulation learns it
        sent = {s: list(read_entries(r.folder, JOB)) for s in self.job.sites if (r := self._record_of(s))}
        return Outcome(**document, files=files, trace=self.network.trace, sent=sent)

    def _rules_of(self, site):
        return structs.replace(self.rules, **self._rules_at.get(site, {}))

    def _record_of(self, site):
        keeps = self._keeps_records and site != "server"
        return SentRecord(self.directory / site / SENT, durable=False) if keeps else None

    def _order(self):
        order = Order(JOB, "test", "0" * 64, {}, self.job.sites, 2, 0, {}, self.attempt)
        return structs.replace(
            order, wait_for_sites=self._wait_for_sites, changes=self.changes, reopenings=self.job.reopenings
        )

    def _start_server(self, name, machine):
        def journal(events, ledger):
            if machine.up:
                self.events += events
                if ledger is not None:
                    self.stored = encode(ledger)
                    try:
                        self.on_save(ledger)
                    except (AssertionError, ccwf.Error) as error:  # for the test to see now, and not the server
                        self._broken = self._broken or error
                self.changed.set()

        def transmit(site, envelope):
            if machine.up:
                self.network.control("server", site, self._to_site, site, encode(envelope))

        order = self._order()
        signed = Signed(encode(order), b"", b"")
        if not self.over:
            now = asyncio.get_running_loop().time
            run = FederatedRun(identity(name), signed, order, self.ledger, journal, transmit, lambda card: None, now)
            run.waiter.on_change = lambda: run.waiter.is_ready and run.waiter.go_on()  # there is no queue to ask
            machine.end = run
            machine.spawn(machine.end.run(self._launcher(name, machine)))

    def _start_site(self, site, machine):
        def accept(job, order):
            if order in self._finished[site]:
                raise ccwf.Error("it has finished here")
            launcher = self._launcher(site, machine)

            async def run_process(inbox, tell):
                async with slots.hold(self._order()):
                    return await launcher.run_process(inbox, tell)

            return types.SimpleNamespace(card=launcher.card, run_process=run_process)

        def enter(job, view):
            key = (site, self.attempt)
            self._concluded[key] = after_view(self._concluded.get(key), view)

        def transmit(envelope):
            if machine.up:
                self.network.control(site, "server", self._to_server, site, encode(envelope))

        slots = self.slots[site] = JobSlots(site, 1)
        host = types.SimpleNamespace(
            slots=slots, accept=accept, enter=enter, finish=lambda job, order, status: self._finished[site].add(order)
        )
        gate = ControlGate(site, self._record_of(site), knows=lambda job: True)
        machine.end = RunningJobs(site, host, gate, transmit, machine.spawn)
        if (server := self.machines.get("server")) and server.end:
            server.end.reconnected(site)

    def _to_site(self, site, data):
        if site in self.machines:
            self.machines[site].end.receive(decode(data, protocol.Envelope[protocol.Down]))

    def _to_server(self, site, data):
        envelope, server = decode(data, protocol.Envelope[protocol.Up]), self.machines.get("server")
        if server and (self.over or not server.end.receive(site, envelope)) and envelope.segment:
            gone = protocol.Envelope(JOB, envelope.session, envelope.boot, None)
            self.network.control("server", site, self._to_site, site, encode(gone))

    def _launcher(self, site, machine):
        random, calls = self.network.random, None
        credential = make_credential(identity(site), JOB, site)

        async def executor_process(tasks):
            """As in the real one, a call that has begun runs to its end even when its caller is cancelled."""
            while True:
                await run_call(tasks, *await calls.get())

        async def run_call(tasks, function, future):
            if not future.cancelled():
                seconds = (self.load_seconds if tasks.offered is None else self.task_seconds).get(site)
                await asyncio.sleep(seconds or random.uniform(0, 0.05))
                try:
                    result = function()
                    future.done() or future.set_result(result)
                except ccwf.Error as error:
                    future.done() or future.set_exception(error)

        async def call(function):
            calls.put_nowait((function, future := asyncio.get_running_loop().create_future()))
            return await future

        async def offload(function, *args):
            await asyncio.sleep(self.disk_seconds.get(site) or random.uniform(0, 0.02))
            return function(*args)

        async def run_process(inbox, tell):
            nonlocal calls
            calls, killer, lanes = asyncio.Queue(), asyncio.Event(), MemoryLanes(self.network, site)
            machine.killer = killer

            def emit(message):
                if machine.up and not killer.is_set():
                    tell(decode(encode(message), protocol.FromJobProcess))

            job = replace(self.job, attempt=self.attempt, id=JOB if self._keeps_records else self.job.id)
            rules = self._rules_of(site)
            gate = TaskGate(site, rules, job.plans, emit)
            code = UserCode(job, lambda site: (None, self.directory / site), gate.from_code, self.disclosure)
            tasks = TaskRunner(
                job, site, self.directory / site, lambda c: call(lambda: code.run(c)), offload, emit, gate=gate
            )
            connect = functools.partial(SealedPeers, credential, (*self.job.sites, "server"), lanes)
            kind = ServerRole if site == "server" else SiteRole
            record = self._record_of(site)
            role = self.roles[site] = kind(
                RoleSetup(
                    connect=connect, tasks=tasks, emit=emit, rules=rules, disclosure=self.disclosure, record=record
                )
            )
            try:
                async with asyncio.TaskGroup() as group:
                    parts = [group.create_task(role.run(inbox.get)), group.create_task(executor_process(tasks))]
                    await killer.wait()
                    for part in parts:
                        part.cancel()
            finally:
                lanes.close()
            return protocol.Died("the job process was killed by SIGKILL", killed=True)

        return types.SimpleNamespace(card=credential.card, run_process=run_process)


def run_job(
    *controllers,
    sites=SITES,
    model=zeros,
    train=add_rank,
    evaluate=None,
    job_seed=0,
    params=(),
    local=(),
    story=None,
    secure=False,
    **options,
):
    """`story` is an async function that is given the `Federation` while the job runs."""
    module = sys.modules[MODULE] = types.ModuleType(MODULE)
    module.model, module.train, module.evaluate = model, train, evaluate
    for controller in controllers:
        controller._secure = secure
    uses = [controller.task_name_prefix for controller in controllers]
    job = LoadedJob(
        folder=Path(__file__).parents[1],
        sites=tuple(sites),
        seed=job_seed,
        model=f"{MODULE}:model",
        executor=FunctionExecutor(module=MODULE),
        params=dict(params),
        local=tuple(local),
        workflows=tuple(
            Workflow(f"{use}{i}" if use in uses[:i] else use, use, controllers[i]) for i, use in enumerate(uses)
        ),
    )

    async def run(directory):
        federation = Federation(job, directory, **options)
        federation.start(*sites, "server")
        try:
            async with asyncio.timeout(100_000):
                if story:
                    await story(federation)
                await federation.until(lambda: federation.over)
        finally:
            await federation.stop()
        outcomes.append(federation.outcome())  # asyncio would take the repr of a result, arrays and all

    outcomes = []
    with tempfile.TemporaryDirectory(dir=SCRATCH) as directory, patch("os.fsync", lambda file: None), keys_cached():
        clock.run(run(Path(directory)))
    return outcomes[0]
