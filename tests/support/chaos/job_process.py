"""A stand-in for the start of a job process and of its executor's. The role that runs in it is the real one."""

import asyncio
import functools
from pathlib import Path

from ccwf.codec import decode, encode
from ccwf.execution.disclosure import Disclosure
from ccwf.execution.user_code import UserCode
from ccwf.gate.record import SentRecord
from ccwf.gate.task_gate import TaskGate
from ccwf.process.attend import to_the_end
from ccwf.process.pipe import FROZEN_AFTER
from ccwf.protocol.messages import Died, FromJobProcess, Frozen
from ccwf.runtime.role import RoleSetup
from ccwf.runtime.server_role import ServerRole
from ccwf.runtime.site_role import SiteRole
from ccwf.runtime.task_runner import TaskRunner
from ccwf.trust.credentials import SERVER
from ccwf.wire.peers import SealedPeers
from tests.support.network import MemoryLanes

from .processes import Process, outside


class ProcessLanes(MemoryLanes):
    """Lanes that hand each frame to their process, which takes it when it runs."""

    def attach(self, on_frame, on_admitted):
        process = Process.current()
        process.when_killed(self.close)
        super().attach(functools.partial(process.post, on_frame), on_admitted)

    def send(self, lane, peer, header, body):
        outside(super().send, lane, peer, header, body)


class JobProcess(Process):
    """One job process of the daemon that makes it. `on_call` is given each `Call` as the executor begins it."""

    def __init__(self, launcher, job, network, on_call):
        super().__init__(launcher.credential.site)
        self._daemon = Process.current()
        self._launcher = launcher
        self.job = job
        self._network = network
        self._on_call = on_call
        self._tell = None
        self._calls = asyncio.Queue()
        self._executor_runs = asyncio.Event()
        self._executor_runs.set()
        self._noticing = None  # the timer after which the daemon says that the process is frozen

    async def attend(self, inbox, tell):
        """The daemon's part: it lasts until the process has died, and ends the process when it is cancelled."""
        self._tell = tell
        self._daemon.when_killed(self.kill)
        main = self.spawn(self._main(inbox))
        try:
            await asyncio.wait([main])
        finally:
            self.kill()
            await to_the_end(self.gone())
        if not main.cancelled():
            main.result()
        return Died("the job process was killed by SIGKILL", killed=True)

    def freeze(self):
        """Suspend this process alone, which its daemon notices."""
        self.suspend()
        self._noticing = self._loop.call_later(FROZEN_AFTER, self._emit, Frozen(True))

    def thaw(self):
        self._noticing.cancel()
        if self._loop.time() >= self._noticing.when():
            self._emit(Frozen(False))
        self.wake()

    def hang_executor(self):
        """No call returns from now on, as when a GPU's driver is stuck."""
        self._executor_runs.clear()

    def release_executor(self):
        self._executor_runs.set()

    def _emit(self, message):
        if not self.is_killed:
            self._daemon.post(self._tell, decode(encode(message), FromJobProcess))

    async def _main(self, inbox):
        site = self.machine
        directory = self._launcher.directory
        setup = self._launcher.site
        disclosure = Disclosure(share_logs=True)
        gate = TaskGate(site, setup.rules, self.job.plans, self._emit)
        code = UserCode(self.job, lambda site: (None, directory), gate.from_code, disclosure)
        lanes = ProcessLanes(self._network, site)
        role = (ServerRole if site == SERVER else SiteRole)(
            RoleSetup(
                connect=functools.partial(SealedPeers, self._launcher.credential, (*self.job.sites, SERVER), lanes),
                tasks=TaskRunner(self.job, site, directory, self._call, self._offload, self._emit, gate=gate),
                emit=self._emit,
                rules=setup.rules,
                disclosure=disclosure,
                record=setup.record and SentRecord(Path(setup.record), durable=False),
            )
        )
        async with asyncio.TaskGroup() as group:
            group.create_task(role.run(inbox.get))
            group.create_task(self._execute(code))

    async def _call(self, call):
        self._calls.put_nowait((call, outcome := self._loop.create_future()))
        return await outcome

    async def _execute(self, code):
        while True:
            await self._execute_one(code, *await self._calls.get())

    async def _execute_one(self, code, call, outcome):
        """As in the real one, a call that has begun runs to its end even when its caller is cancelled."""
        if outcome.cancelled():
            return
        self._on_call(call)
        await asyncio.sleep(self._network.random.uniform(0, 0.05))
        await self._executor_runs.wait()
        try:
            result = code.run(call)
            outcome.done() or outcome.set_result(result)
        except Exception as error:
            outcome.done() or outcome.set_exception(error)

    async def _offload(self, function, *args):
        await asyncio.sleep(self._network.random.uniform(0, 0.02))
        return function(*args)
