"""What a site's daemon shows of a job, in whole runs on a fake clock."""

import asyncio
from types import SimpleNamespace

import pytest

from ccwf.controllers import Swarm
from ccwf.protocol.events import Status
from ccwf.protocol.job_progress import FAILURE_SHOWN
from ccwf.protocol.messages import Close, Configure, End
from ccwf.protocol.order import Order
from ccwf.site import progress
from ccwf.site.progress import SiteProgress
from tests.support.federation import SITES, run_job
from tests.support.network import JOB


def now():
    return asyncio.get_running_loop().time()


def test_a_job_that_waits_for_sites_is_shown_so_and_its_clock_runs_until_the_next_commit(monkeypatch):
    monkeypatch.setattr(progress, "time", SimpleNamespace(time=now))

    async def story(federation):
        def shown():
            (job,) = federation.machines["a"].end.progress.jobs()
            return job.state, job.round, now() - job.committed

        await federation.committed(1)
        await asyncio.sleep(5)
        federation.crash("b")
        await asyncio.sleep(1000)
        assert shown() == ("waiting", 1, pytest.approx(1005, abs=1))
        federation.start("b")
        await federation.committed(2)
        await asyncio.sleep(5)
        assert shown() == ("running", 2, pytest.approx(5, abs=1))

    outcome = run_job(Swarm(num_rounds=4), story=story, task_seconds=dict.fromkeys(SITES, 10), wait_for_sites=5000)
    assert outcome.error is None


@pytest.fixture
def site():
    site = SiteProgress()
    site.begin(Order(JOB, "test", "0" * 64, {}, SITES, 2, 0, {}))
    site.follow(JOB, Configure(1, "config", SimpleNamespace(index=0)))
    return site


def test_a_site_counts_no_seconds_while_a_workflow_goes_without_it(site):
    assert site.jobs()[0].committed is not None
    site.follow(JOB, End(2, 0))
    assert site.jobs()[0].committed is None


@pytest.mark.parametrize("status", [Status.COMPLETED, Status.ABORTED, None])
def test_an_end_that_is_no_failure_is_not_shown(site, status):
    site.follow(JOB, Close(status))
    assert site.jobs() == []


def test_a_failure_is_shown_for_a_day(site, monkeypatch):
    site.follow(JOB, Close(Status.EXECUTION_EXCEPTION))
    assert [job.state for job in site.jobs()] == ["failed"]
    tomorrow = progress.time.time() + FAILURE_SHOWN
    monkeypatch.setattr(progress, "time", SimpleNamespace(time=lambda: tomorrow))
    assert site.jobs() == []
