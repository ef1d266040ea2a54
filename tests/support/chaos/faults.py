"""The faults, each with the failures that the manual allows it to cause. Any other failure breaks a promise.

Short faults strike any machine, and may fail no job. Lasting faults of a machine strike one site, the weak one, so they
may fail no tolerant job. An outage may fail a job that it leaves with too few sites, unless that waits for a day.
"""

import asyncio
import re
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NamedTuple

from ccwf.disk import remove_tree
from ccwf.errors import JobStateError
from ccwf.execution.calls import Task
from ccwf.protocol.events import Status
from ccwf.supervision.attendance.setbacks import MAX_SETBACKS
from ccwf.trust.credentials import SERVER

from .job import DAY, INTERVAL

SHORT = {  # with how often each is drawn. The story goes on when it is over
    "crash": 6,
    "blackout": 3,
    "partition": 3,
    "reset": 1,
    "pause": 2,
    "short_freeze": 1,
    "short_restart_loop": 1,
    "server_disk_full": 1,
    "killed_process": 2,
    "lost_state": 1,
    "stop_job": 2,
    "abort_job": 1,
}
LASTING = {  # beside which the story goes on
    "noise": 3,
    "restart_loop": 1,
    "frozen_process": 1,
    "hung_step": 1,
    "full_disk": 2,
    "bad_data": 2,
    "long_outage": 3,
    "outage_of_several": 1,
    "server_uplink": 1,
    "server_away": 1,
}
SHORT_SECONDS = INTERVAL / 2  # for all short faults of a story together, so that they make no site seem lost


class Excuse(NamedTuple):
    """A job may fail with an error that matches `pattern`, and that names one of the `sites` if there are any."""

    sites: tuple[str, ...]
    pattern: str

    def covers(self, failure):
        names_one = any(site == failure.site or site in failure.message for site in self.sites)
        return (names_one or not self.sites) and re.search(self.pattern, failure.message)


_AWAY = "no report within|fell silent together|are lost|result_clients|within (configure_task|progress)_timeout"


class Faults:
    """Each name in SHORT and LASTING is a method. `job` has the settings that are in force."""

    def __init__(self, deployment, job, rng):
        self.job = job
        self.weak = rng.choice(job.sites)
        self.excuses = []
        self.lost_files = set()
        self.has_lost_state = False
        self.stop_due_by = None  # the most rounds that the training may have, after a stop
        self._deployment = deployment
        self._rng = rng
        self._everyone = (*job.sites, SERVER)
        self._seconds_left = SHORT_SECONDS
        self._causes = Counter()  # how many faults keep a machine down, cut off or suspended
        self._outages = Counter()  # by site
        self._calls_awaited = set()
        deployment.on_call = self._on_call

    # Short faults

    async def crash(self):
        async with self._down(self._rng.choice(self._everyone)):
            await asyncio.sleep(self._short())

    async def blackout(self):
        seconds = self._short() / len(self._everyone)
        await self._deployment.kill(*self._everyone)
        async with AsyncExitStack() as stack:
            for name in self._rng.sample(self._everyone, len(self._everyone)):
                await stack.enter_async_context(self._down(name))
                stack.push_async_callback(asyncio.sleep, seconds)

    async def partition(self):
        async with self._cut(self._rng.choice(self._everyone)):
            await asyncio.sleep(self._short())

    async def reset(self):
        self._deployment.wires.reset(self._rng.choice(self._everyone))

    async def pause(self):
        async with self._suspended(self._rng.choice(self._everyone)):
            await asyncio.sleep(self._short())

    async def short_freeze(self):
        async with self._frozen(self._rng.choice(self._everyone)):
            await asyncio.sleep(self._short())

    async def short_restart_loop(self):
        site = self._rng.choice(self.job.sites)
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                for _ in range(self._rng.randint(2, MAX_SETBACKS)):
                    await self._restart_in_next_call(site, Task.CALL if self.job.private else Task.TRAIN, seconds=0)

    async def server_disk_full(self):
        """The server exits when it cannot write its store, and is started again once it can."""
        if (server := self._deployment.server) is None:
            return
        server.store._db.execute("PRAGMA query_only = ON")
        await asyncio.sleep(self._short())
        if self._deployment.server is server and not server.tasks._stopped.done():
            server.store._db.execute("PRAGMA query_only = OFF")
        else:
            async with self._down(SERVER):
                pass

    async def killed_process(self):
        site = self._rng.choice(self.job.sites)
        self._may_fail_if_strict(site, "SIGKILL")
        if process := self._deployment.job_processes.get(site):
            process.kill()

    async def lost_state(self):
        """The weak site is reinstalled. A job with sums must then stop for good, whatever else its error says."""
        self._may_fail_if_strict(self.weak, "" if self.job.has_journal else "ctx.state .* is missing")
        disk = self._deployment.disk_of(self.weak)
        async with self._down(self.weak):
            self.has_lost_state = True
            self.lost_files.update(disk.rglob("*"))
            remove_tree(disk)

    async def stop_job(self):
        with suppress(JobStateError):  # it has ended meanwhile
            await self._deployment.stop_job()
            ledger = self._deployment.stored.ledger
            if ledger.workflow == 0 and self.stop_due_by is None:
                self.stop_due_by = (ledger.checkpoint.round + 1 if ledger.checkpoint else 0) + 2

    async def abort_job(self):
        self.excuses.append(Excuse((), "^by admin$"))
        with suppress(JobStateError):
            await self._deployment.abort_job()

    # Lasting faults

    async def noise(self):
        self._causes["noise"] += 1
        self._deployment.network.noise = 0.1
        try:
            await asyncio.sleep(self._rng.choice([0.3, 5, 20]))
        finally:
            self._causes["noise"] -= 1
            self._deployment.network.noise = 0.1 if self._causes["noise"] else 0

    async def restart_loop(self):
        self._may_fail_if_strict(self.weak, "without a commit")
        task = self._rng.choice([Task.LOAD, Task.CALL] if self.job.private else [Task.LOAD, Task.TRAIN, Task.EVALUATE])
        seconds = self._rng.choice([0, 1, 5])

        async def loop():
            while True:
                await self._restart_in_next_call(self.weak, task, seconds)

        async with _beside(loop()):
            await self._as_long_as_the_job()

    async def frozen_process(self):
        self._may_fail_if_strict(self.weak, "frozen|within configure_task_timeout")
        async with self._frozen(self.weak):
            await self._long()

    async def hung_step(self):
        self._may_fail_if_strict(self.weak, "within (configure_task|progress)_timeout")
        if process := self._deployment.job_processes.get(self.weak):
            process.hang_executor()
            try:
                await self._long()
            finally:
                process.release_executor()

    async def full_disk(self):
        self._may_fail_if_strict(self.weak, "No space left on device|waiting for room on its disk")
        self._deployment.full_disks.add(self.weak)
        try:
            await self._rng.choice([self._long, self._long, self._brief])()
        finally:
            self._deployment.full_disks.discard(self.weak)

    async def bad_data(self):
        if self.job.on_error == "fail":
            self.excuses.append(Excuse((self.weak,), "a row is bad|the function of private_sum failed"))
        self._deployment.code.sites_with_bad_data.add(self.weak)
        try:
            await self._rng.choice([self._as_long_as_the_job, self._brief])()
        finally:
            self._deployment.code.sites_with_bad_data.discard(self.weak)

    async def long_outage(self):
        await self._outage([self.weak], too_few_are_left=not self.job.min_clients)

    async def outage_of_several(self):
        await self._outage(self._rng.sample(self.job.sites, len(self.job.sites) - 1), too_few_are_left=True)

    async def server_uplink(self):
        if self.job.wait_for_sites < DAY:
            self.excuses.append(Excuse((), _AWAY))
        async with self._cut(SERVER):
            await self._long(may_be_endless=self.job.wait_for_sites < DAY)

    async def server_away(self):
        """That time counts against no site."""
        async with self._rng.choice([self._down, self._suspended])(SERVER):
            await self._long(may_be_endless=False)

    # What the faults are made of

    def _may_fail_if_strict(self, site, pattern):
        if not self.job.min_clients:
            self.excuses.append(Excuse((site,), pattern))

    async def _outage(self, sites, *, too_few_are_left):
        waits = too_few_are_left and self.job.wait_for_sites == DAY
        if too_few_are_left and not waits:
            self.excuses.append(Excuse(tuple(sites), _AWAY))
        async with AsyncExitStack() as stack:
            self._outages.update(sites)
            stack.callback(self._outages.subtract, sites)
            if all(self._outages[site] for site in self.job.sites) and self.job.wait_for_sites < DAY:
                self.excuses.append(Excuse((), "fell silent together"))  # which names no site
            for site in sites:
                await stack.enter_async_context(self._rng.choice([self._down, self._cut, self._suspended])(site))
            await self._long(may_be_endless=not waits)

    def _short(self):
        seconds = min(self._rng.choice([0, 0.01, 0.3, 4, 13]), self._seconds_left)
        self._seconds_left -= seconds
        return seconds

    async def _brief(self):
        await asyncio.sleep(self._rng.choice([0.1, 0.5, 5]))

    async def _long(self, may_be_endless=True):
        if may_be_endless and self._rng.random() < 0.5:
            await self._as_long_as_the_job()
        else:
            await asyncio.sleep(INTERVAL * (10 if self._rng.random() < 0.05 else self._rng.uniform(0.8, 2.5)))

    async def _as_long_as_the_job(self):
        """Until the story ends the fault. It ends sooner if the job is queued for good, or for room at a site."""
        while True:
            await asyncio.sleep(INTERVAL)
            info = self._deployment.info()
            if info and info.status == Status.SUBMITTED:
                waits_for_room = self.weak in self._deployment.full_disks and self.weak in info.waiting_for
                if waits_for_room or not self._deployment.stored.ledger.is_waiting:
                    return

    def _on_call(self, call):
        for site, task, begun in self._calls_awaited:
            if (site, task) == (call.site, call.task):
                begun.set()

    async def _restart_in_next_call(self, site, task, seconds):
        self._calls_awaited.add(awaited := (site, task, asyncio.Event()))
        try:
            await awaited[2].wait()
        finally:
            self._calls_awaited.remove(awaited)
        async with self._down(site):
            await asyncio.sleep(seconds)

    @asynccontextmanager
    async def _for_a_cause(self, state, name, end):
        """Call `end` after the block, unless another fault keeps the machine in that state."""
        self._causes[state, name] += 1
        try:
            yield
        finally:
            self._causes[state, name] -= 1
            if not self._causes[state, name]:
                end()

    @asynccontextmanager
    async def _down(self, name):
        async with self._for_a_cause("down", name, lambda: self._deployment.start(name)):
            await self._deployment.kill(name)
            yield

    def _cut(self, name):
        self._deployment.network.cut.add(name)
        return self._for_a_cause("cut", name, lambda: self._deployment.wires.mend(name))

    @asynccontextmanager
    async def _suspended(self, name):
        """The daemon alone, or its whole machine."""
        groups = (self._deployment.daemons, self._deployment.job_processes)[: self._rng.choice([1, 2])]
        processes = [group[name] for group in groups if name in group]
        for process in processes:
            process.suspend()
        try:
            yield
        finally:
            for process in processes:
                process.wake()

    @asynccontextmanager
    async def _frozen(self, name):
        if (process := self._deployment.job_processes.get(name)) is None:
            yield
            return
        process.freeze()
        try:
            yield
        finally:
            process.thaw()


@asynccontextmanager
async def _beside(work):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(work)
        yield
        task.cancel()
