"""The queue's work for one request, and the ends of the waits around it."""

import asyncio
import types
import uuid
from contextlib import closing

import pytest

from ccwf.errors import Error
from ccwf.job_store.store import Store
from ccwf.process.task_owner import TaskOwner
from ccwf.protocol import requests as r
from ccwf.protocol.order import Order
from ccwf.server.sites import offers
from ccwf.server.sites.deletions import Deletions
from tests.server.test_jobs import open_jobs, submit
from tests.support.clock import on_fake_clock


@pytest.mark.parametrize("answering", [False, True])
def test_a_request_about_one_job_looks_at_no_other_queued_job(tmp_path, answering):
    async def story():
        async with open_jobs(tmp_path, None) as server:
            looked_at = set()
            waits = server.real_sites.waits

            def counting(queue, running):
                looked_at.update(order.job for order in queue)
                return waits(queue, running)

            async def needs_approval(site, request):
                return r.Readiness("waiting", "approval")

            async def submitted():
                job = submit(server.jobs, False)
                await server.jobs.first_answers(job.order.job)
                return job

            server.real_sites.waits = counting
            if answering:
                server.connections.state = lambda site: "connected"
                server.connections.capacity = lambda site: 1 if site == "a" else "disabled"
                server.connections.ask = needs_approval
            first, second, *_ = [await submitted() for _ in range(10)]
            looked_at.clear()

            new = await submitted()
            (info,) = server.jobs.describe([first])
            server.jobs.abort(second, "by boss")
            overview = await server.admin_handlers.serve(server.connections.roster.members()["boss"], r.GetOverview())
            assert looked_at == {new.order.job, first.order.job}
            assert (info.waiting_for["a"], overview.jobs) == ("approval" if answering else "not in the project", [])

    asyncio.run(story())


@on_fake_clock
async def test_an_offer_whose_answer_is_lost_is_made_again():
    asked = []

    async def ask(site, request):
        asked.append(request)
        await asyncio.sleep(10**6 if len(asked) == 1 else 0)
        return r.Readiness("ready")

    order = Order(str(uuid.uuid4()), "job", "0" * 64, {}, ("a", "b"), 2, 0, {})
    job = types.SimpleNamespace(order=order, record=types.SimpleNamespace(signed=None, status="SUBMITTED"))
    to_sites = offers.Offers(types.SimpleNamespace(state=lambda site: "connected", ask=ask), TaskOwner(), len)
    to_sites.add(job, ["a"])
    to_sites.send()
    await asyncio.sleep(offers.GIVEN_UP - 1)
    assert to_sites.obstacle(order.job, "a") == offers.NO_ANSWER
    await asyncio.sleep(2 + offers.RETRY)
    assert (len(asked), to_sites.ready_sites(order.job)) == (2, ("a",))


@on_fake_clock
async def test_a_site_that_cannot_delete_a_job_yet_is_told_again_and_deletes_the_others_meanwhile(tmp_path):
    stopping = {"first"}

    async def ask(site, request):
        if request.job in stopping:
            raise Error("the job has not stopped here yet.")

    with closing(Store(tmp_path / "jobs.db")) as store:
        for job in ("first", "second"):
            store.delete(job, ["a"])
        await Deletions(store, TaskOwner(), ask, lambda site: True).tell("a")
        await asyncio.sleep(30)
        assert store.untold("a") == ["first"]
        stopping.clear()
        await asyncio.sleep(30)
        assert store.untold("a") == []


def test_a_job_that_was_queued_while_a_site_was_paused_starts_when_that_is_heard_again(tmp_path):
    async def story():
        async with open_jobs(tmp_path, None) as server:
            started = asyncio.Event()
            paused = {"b"}

            async def ready(site, request):
                return r.Readiness("ready")

            server.connections.state = lambda site: "not connected" if site in paused else "connected"
            server.connections.capacity = lambda site: "not connected" if site in paused else 1
            server.connections.ask = ready
            server.jobs._open_run = lambda job: started.set()
            job = submit(server.jobs, False)
            await server.jobs.first_answers(job.order.job)
            assert server.jobs.describe([job])[0].waiting_for == {"b": "not connected"}
            paused.clear()
            server.connections.presence.note_here("b")  # by a ping on its old connection
            await started.wait()

    asyncio.run(story())


@pytest.mark.parametrize(("is_waiting", "status"), [(False, "FINISHED:CAN_NOT_SCHEDULE"), (True, "FINISHED:ABORTED")])
def test_an_owner_who_ends_a_job_that_waits_for_sites_aborts_it_as_a_running_one(is_waiting, status):
    order = Order(str(uuid.uuid4()), "job", "0" * 64, {}, ("a", "b"), 2, 0, {})
    job = types.SimpleNamespace(order=order, quorum=2, ledger=types.SimpleNamespace(is_waiting=is_waiting, view=1))
    to_sites = offers.Offers(None, None, len)
    to_sites.add(job, order.sites)
    to_sites._sites["a"].answers[order.job] = r.Readiness("rejected", "its owner aborted the job")
    assert to_sites.refusal(job).status == status
