"""Faults that do harm only together, each of which the seeded simulation has found."""

import asyncio

import pytest

from ccwf.protocol.events import Status
from tests.support.chaos.job import DAY, INTERVAL, Job
from tests.support.chaos.simulation import simulate, with_deployment


def small_job(**settings):
    plain = {"kind": "plain", "workflow": "swarm", "size": 4, "frozen": False, "shards": 1, "bits": None}
    strict = {"min_clients": 0, "on_error": "fail", "wait_for_sites": 0}
    return Job(sites=("east", "north", "south"), rounds=3, num_rounds=3, **plain | strict | settings)


async def until_first_commit(deployment):
    await deployment.submit()
    await deployment.until(lambda: deployment.stored.ledger.checkpoint)


def test_a_job_that_waits_goes_on_once_a_site_that_came_back_with_a_full_disk_has_room():
    async def story(deployment):
        await until_first_commit(deployment)
        await deployment.kill("east")
        await deployment.until(lambda: deployment.stored.ledger.is_waiting)
        deployment.full_disks.add("east")
        deployment.start("east")
        await asyncio.sleep(INTERVAL)
        assert "No space left on device" in deployment.info().waiting_for["east"]
        deployment.full_disks.clear()
        await asyncio.sleep(INTERVAL)
        return deployment.status

    assert with_deployment(story, small_job(wait_for_sites=DAY)) == Status.COMPLETED


def test_the_status_names_a_site_that_keeps_restarting():
    async def story(deployment):
        await until_first_commit(deployment)
        deployment.job_processes["north"].hang_executor()  # so that no round is committed meanwhile
        for _ in range(3):
            await deployment.kill("east")
            deployment.start("east")
            await asyncio.sleep(2)
        return deployment.info().delayed_by

    assert with_deployment(story, small_job())["east"] == "it has interrupted the job 3 times without a commit"


def test_a_strict_job_waits_out_the_servers_uplink_although_a_site_was_frozen_when_it_dropped():
    async def story(deployment):
        await until_first_commit(deployment)
        deployment.job_processes["north"].freeze()
        await asyncio.sleep(10)
        deployment.network.cut.add("server")
        await asyncio.sleep(2 * INTERVAL)
        deployment.job_processes["north"].thaw()
        deployment.wires.mend("server")
        await asyncio.sleep(INTERVAL)
        return deployment.info()

    info = with_deployment(story, small_job(wait_for_sites=DAY))
    assert (info.status, info.error) == (Status.COMPLETED, None)


@pytest.mark.parametrize("min_clients", [0, 3])
@pytest.mark.parametrize("wakes", [True, False])
def test_a_job_waits_for_a_site_that_is_away_although_another_is_frozen_just_then(min_clients, wakes):
    async def story(deployment):
        await until_first_commit(deployment)
        await deployment.kill("north")
        await asyncio.sleep(INTERVAL / 2)
        frozen = deployment.job_processes["east"]
        frozen.freeze()
        await asyncio.sleep(INTERVAL)
        assert "north" in deployment.info().waiting_for
        if wakes:
            frozen.thaw()
        deployment.start("north")
        await deployment.until(lambda: deployment.status.finished)
        return deployment.info().error

    error = with_deployment(story, small_job(wait_for_sites=DAY, min_clients=min_clients))
    if wakes:
        assert error is None
    else:
        assert (error.site, "frozen" in error.message) == ("east", True)


def test_the_servers_uplink_is_not_blamed_while_a_frozen_site_still_reports():
    async def story(deployment):
        await until_first_commit(deployment)
        deployment.job_processes["east"].freeze()
        await deployment.kill("north", "south")
        await deployment.until(lambda: deployment.stored.ledger.is_waiting)
        return deployment.stored.ledger.wait.failure

    assert with_deployment(story, small_job(wait_for_sites=DAY)).site in ("north", "south")


def test_a_secure_job_names_the_site_that_has_lost_its_files_and_built_another_first_model():
    lines = []
    run = simulate(673, only=["lost_state"], log=lambda speaker, line: lines.append(line))
    assert (run.job.kind, run.job.secure) == ("unrepeatable", True)
    failure = next(line for line in lines if "the job has ended" in line)
    assert "it has lost the job's sums.jsonl" in failure
    assert "site='east'" in failure
