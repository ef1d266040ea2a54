"""How long a tolerant job waits for the sites that are fetching its starting model."""

import asyncio
from types import SimpleNamespace

import pytest

from ccwf.job_store.store import JobRecord, StoredJob
from ccwf.process.task_owner import TaskOwner
from ccwf.protocol.order import Order, StartingModel
from ccwf.protocol.requests import Readiness
from ccwf.server.sites.job_queue import JobQueue
from ccwf.server.sites.offers import FETCH_PATIENCE, Offers
from ccwf.server.sites.scheduler import schedule
from ccwf.site.starting_models.fetcher import FETCHING
from ccwf.supervision.commit_ledger import CommitLedger
from tests.support.clock import on_fake_clock

READY = Readiness("ready")
ORDER = Order("job", "toy", "", {}, tuple("abc"), 2, 0, {}, start_from=StartingModel(job="earlier", name="last"))


@pytest.mark.parametrize(("next_answer", "start"), [(READY, 60), (FETCHING, FETCH_PATIENCE)])
@on_fake_clock
async def test_a_tolerant_job_waits_for_a_site_that_is_fetching_but_not_for_ever(next_answer, start):
    answers = {"a": READY, "b": READY, "c": FETCHING}

    async def ask(site, offer):
        return answers[site]

    loop = asyncio.get_running_loop()
    began = loop.time()
    started = loop.create_future()
    offers = Offers(SimpleNamespace(ask=ask, state=lambda site: "connected"), TaskOwner(), len)
    queue = JobQueue(
        lambda queued, running: schedule(queued, running, lambda site: 1, offers.obstacle),
        offers,
        start=lambda job: started.set_result(loop.time() - began),
        on_news=lambda job: None,
    )
    offers.on_answers = queue.review
    queue.add(StoredJob(ORDER, JobRecord(signed=None, submitter=None, submitted=0, queued=0), CommitLedger()), "abc")
    queue.review(None)
    await asyncio.sleep(60)
    assert queue.waiting_for(["job"]) == {"job": {"c": "fetching the starting model"}}
    answers["c"] = next_answer
    offers.reconsider("c", ["job"])
    offers.send()
    assert await started == pytest.approx(start)
