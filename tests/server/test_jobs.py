"""`Jobs`, with runs that do as the test tells them."""

import asyncio
import uuid
from contextlib import asynccontextmanager

from ccwf.job import links
from ccwf.kit.roster import Member, Roster
from ccwf.protocol.events import JobFinished
from ccwf.protocol.order import Order
from ccwf.protocol.requests import Upload
from ccwf.server.daemon import ServerConfig, open_server
from ccwf.trust.certificates import Authority

AUTHORITY = Authority("tests", days=1)
ADMIN = AUTHORITY.issue("admin", "boss", role="project_admin")


class SlowToStop:
    """A run that says at once that its job is over, and returns only when it is let go."""

    waiter = None
    delayed_by = dict

    def __init__(self, order, ledger, journal):
        self.order = order
        self.activity = {}
        self.heard = {}
        self.aborted = None
        self.told = asyncio.Event()
        self.let_go = asyncio.Event()
        self._ledger = ledger
        self._journal = journal

    def abort(self, reason):
        self.aborted = reason

    async def run(self, launcher):
        self._ledger.outcome = JobFinished(None, {})
        self._journal([self._ledger.outcome], self._ledger)
        self.told.set()
        await self.let_go.wait()


@asynccontextmanager
async def open_jobs(directory, simulate=SlowToStop):
    config = ServerConfig(
        identity=AUTHORITY.issue("server", "hub"),
        roster=Roster([Member.of(ADMIN.certificate, ADMIN.curve.public)]),
        bind="127.0.0.1:0",
        directory=directory,
        directory_of=lambda job: directory / job,
        simulate=simulate,
    )
    async with open_server(config) as server, asyncio.timeout(10):
        server.bundles.receive("boss", Upload(links.BUNDLE.digest, len(links.BUNDLE.data), 0, links.BUNDLE.data))
        server.jobs.pick_up()
        yield server


def submit(jobs, simulated=True):
    order = Order(str(uuid.uuid4()), "job", links.BUNDLE.digest, {}, ("a", "b"), 2, 0, {}, simulated=simulated)
    jobs.submit(ADMIN.sign(order), order, ADMIN.signer)
    return jobs.get(order.job)


def test_a_job_that_is_reported_finished_can_be_deleted(tmp_path):
    async def story():
        async with open_jobs(tmp_path) as server:
            run = server.jobs.runs[(job := submit(server.jobs)).order.job]
            await run.told.wait()
            assert not (page := await server.jobs.page(job, 0, None)).finished
            run.let_go.set()
            assert (await server.jobs.page(job, page.next, page.tick)).finished
            server.jobs.delete(job)

    asyncio.run(story())


def test_followers_of_a_queued_job_hear_when_it_waits_for_something_else(tmp_path):
    async def story():
        async with open_jobs(tmp_path, None) as server:
            page = await server.jobs.page(job := submit(server.jobs, False), 0, None)
            following = asyncio.create_task(server.jobs.page(job, page.next, page.tick))
            server.jobs.schedule()
            await asyncio.sleep(0)
            assert not following.done()
            server.connections.capacity = lambda site: "disabled"
            server.jobs.schedule()
            await following

    asyncio.run(story())


def test_an_abort_outlasts_the_server(tmp_path):
    async def story():
        async with open_jobs(tmp_path) as server:
            server.jobs.abort(job := submit(server.jobs), "by boss")
        async with open_jobs(tmp_path) as server:
            assert server.jobs.runs[job.order.job].aborted == "by boss"

    asyncio.run(story())


def test_a_server_of_real_sites_does_not_go_on_with_a_simulated_job(tmp_path):
    async def story():
        async with open_jobs(tmp_path) as server:
            job = submit(server.jobs)
        async with open_jobs(tmp_path, None) as server:
            assert "without --simulate" in server.jobs.get(job.order.job).ledger.outcome.failure.message

    asyncio.run(story())
