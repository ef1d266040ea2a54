"""The real daemons of a server and its sites, in one process, with an admin who submits one job."""

import asyncio
import functools
import logging
import re
import types
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from unittest.mock import patch

from ccwf.codec import decode
from ccwf.errors import Error
from ccwf.job.orders import job_of, make_order
from ccwf.job.resuming import next_attempt
from ccwf.job.signed import sign_order
from ccwf.job_store.store import Store, StoreError
from ccwf.kit.roster import Member, Roster
from ccwf.kit.settings import SiteSettings
from ccwf.logs.routing import route_logs
from ccwf.process.launch import Launcher
from ccwf.protocol import requests
from ccwf.protocol.events import Event, Status
from ccwf.protocol.messages import Commit
from ccwf.protocol.policy import ALLOW_ALL
from ccwf.report.recorder import document_of
from ccwf.server import connections
from ccwf.server.daemon import ServerConfig, open_server
from ccwf.site.daemon import Site, SiteConfig
from ccwf.trust.credentials import SERVER
from ccwf.wire.rpc import Rpc
from ccwf.wire.sockets import Curve, Dialler
from tests.support.network import AUTHORITY, Network, identity, keys_cached

from .job import SITES, Code
from .job_process import JobProcess
from .machines import simulated_machines
from .processes import Process
from .sockets import ADDRESS, Wires

ADMIN = AUTHORITY.issue("admin", "admin", role="project_admin")
_MEMBERS = [Member.of(member.certificate, member.curve.public) for member in (*map(identity, SITES), ADMIN)]
_EXPECTED_TRACEBACK = re.compile("StoreError|a row is bad|No space left on device")
_SETTINGS = SiteSettings(policy=ALLOW_ALL)


class Deployment:
    """`on_save` is called with the job whenever the server has stored it, and `on_call` with each executor's call."""

    def __init__(self, job, directory, seed, *, keeps_records, on_log):
        self.sites = job.sites
        self.network = Network(seed)
        self.wires = Wires(self.network)
        self.code = Code(job, directory / "job", self.network.random)
        self.daemons = {}  # the `Process` of each that is up
        self.job_processes = {}  # the latest of each machine
        self.full_disks = set()
        self.server = None
        self.stored = None  # the `StoredJob`, once the server has one
        self.status = Status.SUBMITTED
        self.on_save = lambda stored: None
        self.on_call = lambda call: None
        self._directory = directory
        self._bundle = job.write(directory / "job")
        self._keeps_records = keeps_records
        self._on_log = on_log
        self._order = make_order(self.code.spec({}), self._bundle.digest, {}, job.sites, ADMIN.signer)
        self._admin = None
        self._changed = asyncio.Event()
        self._commit_sent = None
        self._broken = asyncio.get_running_loop().create_future()

    @asynccontextmanager
    async def running(self):
        asyncio.get_running_loop().set_exception_handler(self._on_error_in_callback)
        with ExitStack() as stack:
            self._put_stand_ins_in_place(stack)
            admin = Process("admin")
            admin.post(self._dial_as_admin)
            try:
                for name in (SERVER, *self.sites):
                    self.start(name)
                yield
            finally:
                admin.kill()
                await self.kill(*self.daemons)
                await admin.gone()

    # The machines

    def start(self, name):
        if name not in self.daemons:
            self.network.down.discard(name)
            self.daemons[name] = Process(name)
            task = self.daemons[name].spawn(self._run_server() if name == SERVER else self._run_site(name))
            task.add_done_callback(lambda task: task.cancelled() or not task.exception() or self.fail(task.exception()))

    async def kill(self, *names):
        killed = [self.daemons.pop(name) for name in names if name in self.daemons]
        self.network.down.update(names)
        for daemon in killed:
            daemon.kill()
        for daemon in killed:
            await daemon.gone()

    def disk_of(self, name):
        return self._directory / name

    def folder_of(self, name, job=None):
        return self.disk_of(name) / "jobs" / (job or self._order.job)

    # The admin

    async def submit(self):
        await self._ask(requests.Upload(self._bundle.digest, len(self._bundle.data), 0, self._bundle.data))
        await self._ask(requests.Submit(sign_order(ADMIN, self._order)))

    async def resume(self, changes):
        self._order = next_attempt(self._order, changes, completed=self.status == Status.COMPLETED)
        await self._ask(requests.Submit(sign_order(ADMIN, self._order)))

    async def stop_job(self):
        await self._ask(requests.StopTraining(self._order.job))

    async def abort_job(self):
        await self._ask(requests.Abort(self._order.job))

    def info(self):
        """What an admin would be told of the job now, or None if the server cannot answer."""
        if self.stored is None or self.server is None or not self.daemons[SERVER].runs:
            return None
        return self.server.jobs.describe([self.stored])[0]

    def events(self):
        page, _, whole = self.server.store.events(self._order.job, 0)
        assert whole
        return [decode(event, Event) for event in page]

    def result(self):
        return document_of(self.events())

    # Waiting

    def fail(self, error):
        """End the simulation with an error that was found within a daemon, which would only log it."""
        if not self._broken.done():
            self._broken.set_result(error)

    async def unless_broken(self, work):
        task = asyncio.create_task(work)
        await asyncio.wait([task, self._broken], return_when=asyncio.FIRST_COMPLETED)
        if self._broken.done():
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            raise self._broken.result()
        return task.result()

    async def until(self, condition):
        """The condition is looked at whenever the server has stored the job."""
        while not condition():
            await self._changed.wait()

    async def after_messages(self, count):
        """Until so many more have arrived, or a few seconds have passed."""
        trace = self.network.trace
        goal = len(trace) + count
        reached = asyncio.Event()
        self.network.on_step = lambda: len(trace) < goal or reached.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(3 if count else 0):
                await reached.wait()

    async def after_commit_is_sent(self):
        """Until the next commit is on its way to the server, which takes it a second, or a few seconds have passed."""
        self._commit_sent = asyncio.Event()
        with suppress(TimeoutError):
            async with asyncio.timeout(3):
                await self._commit_sent.wait()
        self._commit_sent = None

    # The daemons, and what stands in for their surroundings

    async def _run_server(self):
        config = ServerConfig(
            identity=identity(SERVER),
            roster=Roster(_MEMBERS),
            bind=ADDRESS,
            directory=self.disk_of(SERVER),
            directory_of=functools.partial(self.folder_of, SERVER),
        )
        with suppress(StoreError):  # with which the real one exits
            async with open_server(config) as server:
                Process.current().when_killed(self._forget_server)
                self.server = server
                try:
                    server.jobs.pick_up()
                    await server.tasks.stopped()
                finally:
                    self._forget_server()

    def _forget_server(self):
        self.server = None

    async def _run_site(self, site):
        self.disk_of(site).mkdir(exist_ok=True)
        config = SiteConfig(
            identity=identity(site),
            server=ADDRESS,
            server_key=identity(SERVER).curve.public,
            settings=lambda: _SETTINGS,
            directory=self.disk_of(site),
            directory_of=functools.partial(self.folder_of, site),
            keeps_record=self._keeps_records,
        )
        await Site(config).run(self.wires)

    def _dial_as_admin(self):
        self._admin = Rpc(lambda data: dialler.send([data]))
        dialler = Dialler(
            self.wires,
            ADDRESS,
            Curve(ADMIN.curve, identity(SERVER).curve.public),
            f"{requests.CALLS} admin",
            lambda frames: self._admin.receive(frames[0]),
            lambda failure: failure or self._admin.repeat(),
        )

    async def _ask(self, request):
        """The admin asks again if told that the server's disk is full."""
        await asyncio.sleep(0)  # so that the admin has dialled
        while True:
            try:
                return await self._admin.ask(request, requests.RETURNS.get(type(request)))
            except Error as error:
                if not str(error).startswith("cannot write"):
                    raise
            await asyncio.sleep(1)

    def _loaded(self, order):
        job = job_of(self.code.spec(order.overrides_in_force), order.job, order.sites, attempt=order.attempt)
        return replace(job, reopenings=order.reopenings, bundle=order.bundle)

    def _put_stand_ins_in_place(self, stack):
        save = Store.save

        def save_and_tell(store, job, *args, **options):
            save(store, job, *args, **options)
            self.stored = job
            self.status = job.record.status
            try:
                self.on_save(job)
            except Exception as error:
                self.fail(error)
            self._changed.set()
            self._changed = asyncio.Event()

        async def start_and_attend(launcher, inbox, tell):
            process = JobProcess(launcher, self._loaded(launcher.order), self.network, lambda call: self.on_call(call))
            self.job_processes[process.machine] = process

            def pass_on(message):
                if isinstance(message, Commit) and self._commit_sent and not self._commit_sent.is_set():
                    self.network.stall((process.machine, SERVER), 1)
                    self._commit_sent.set()
                tell(message)

            return await process.attend(inbox, pass_on)

        async def plans(launcher):
            await asyncio.sleep(self.network.random.uniform(0, 0.5))
            return self._loaded(launcher.order).plans

        def acceptor(bind, *listeners):
            return types.SimpleNamespace(address=bind, close=lambda: None)

        for stand_in in (
            keys_cached(),
            simulated_machines(lambda name: name not in self.full_disks),
            self.wires.in_place_of_zeromq(),
            patch.object(connections, "Acceptor", acceptor),
            patch.multiple(Launcher, _start_and_attend=start_and_attend, plans=plans),
            patch.object(Store, "save", save_and_tell),
            route_logs(self._log, logging.INFO),
        ):
            stack.enter_context(stand_in)

    def _on_error_in_callback(self, loop, context):
        error = context.get("exception") or AssertionError(context["message"])
        if not isinstance(error, StoreError):  # on which the server stops
            self.fail(error)

    def _log(self, level, event, fields):
        process = Process.current()
        self._on_log(process.machine if process else "", event)
        if "exception" in fields and not _EXPECTED_TRACEBACK.search(fields["exception"]):
            self.fail(AssertionError(f"a daemon has logged a traceback: {event}\n{fields['exception']}"))
