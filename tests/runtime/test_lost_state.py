"""A site's `ctx.state` has no second copy, so a job must notice when it is not that of the last commit."""

import shutil

import numpy as np
import pytest

import ccwf
from ccwf.controllers import FedAvg, Swarm
from tests.support.federation import SITES, run_job

ROUNDS = 12
UNDISTURBED = sum(range(1, ROUNDS + 1))


def add_count(weights, ctx):
    ctx.state["count"] = ctx.state.get("count", 0) + 1
    return ccwf.Result(weights={"w": weights["w"] + ctx.state["count"]}, examples=1)


async def reinstall_site(federation):
    await federation.committed(6)
    federation.crash("b")
    shutil.rmtree(federation.directory / "b")
    federation.start("b")


async def restore(federation, name, restarted):
    """Put that participant's folder, and the server's store, back to what they were three rounds earlier."""
    folder, backup = federation.directory / name, federation.directory / "backup"
    await federation.committed(3)
    shutil.copytree(folder, backup)
    store = federation.stored, list(federation.events)
    await federation.committed(6)
    federation.crash(*restarted)
    shutil.rmtree(folder)
    backup.rename(folder)
    if name == "server":
        federation.stored, federation.events = store
    federation.start(*restarted)


async def restore_site(federation):
    await restore(federation, "b", ["b"])


async def restore_server(federation):
    await restore(federation, "server", [*SITES, "server"])


LOSSES = pytest.mark.parametrize(
    ("workflow", "loss", "sites", "instead"),
    [
        (Swarm, reinstall_site, ["b"], "an empty one"),
        (Swarm, restore_site, ["b"], "an older one"),
        (FedAvg, restore_site, ["b"], "an older one"),
        (FedAvg, restore_server, SITES, "an empty one"),
    ],
)


def assert_warned(outcome, sites, instead):
    assert outcome.error is None
    assert sorted(warning["site"] for warning in outcome.warnings) == list(sites)
    assert all(f"its ctx.state was missing and it went on with {instead}" in w["message"] for w in outcome.warnings)


@LOSSES
def test_a_strict_job_fails_and_names_the_site_whose_state_is_missing(workflow, loss, sites, instead):
    error = run_job(workflow(num_rounds=ROUNDS), train=add_count, story=loss).error
    assert error["site"] in sites
    assert "this site's ctx.state of round" in error["message"]
    assert f"Resume the job to go on with {instead}" in error["message"]


@LOSSES
def test_a_resume_goes_on_without_the_state_and_warns(workflow, loss, sites, instead):
    async def story(federation):
        await loss(federation)
        await federation.until(lambda: federation.over)
        federation.resume()

    assert_warned(run_job(workflow(num_rounds=ROUNDS), train=add_count, story=story), sites, instead)


@LOSSES
def test_a_tolerant_job_goes_on_without_the_state_and_warns(workflow, loss, sites, instead):
    assert_warned(run_job(workflow(num_rounds=ROUNDS, min_clients=2), train=add_count, story=loss), sites, instead)


def test_a_state_that_was_written_once_is_missed_many_rounds_later():
    def train(weights, ctx):
        return ccwf.Result(weights={"w": weights["w"] + ctx.state.setdefault("first", ctx.round)}, examples=1)

    error = run_job(Swarm(num_rounds=ROUNDS), train=train, story=reinstall_site).error
    assert "ctx.state of round 0 is missing" in error["message"]


def test_a_state_that_is_put_back_gives_the_undisturbed_model():
    async def story(federation):
        folder, aside = federation.directory / "b", federation.directory / "aside"
        await federation.committed(6)
        federation.crash("b")
        folder.rename(aside)
        federation.start("b")
        await federation.until(lambda: federation.over)
        federation.crash("b")
        shutil.copytree(aside, folder, dirs_exist_ok=True)
        federation.start("b")
        federation.resume()

    outcome = run_job(Swarm(num_rounds=ROUNDS), train=add_count, story=story)
    np.testing.assert_array_equal(outcome.model()["w"], UNDISTURBED)
    assert not outcome.warnings


def test_a_site_that_keeps_no_state_may_be_reinstalled():
    outcome = run_job(Swarm(num_rounds=ROUNDS), story=reinstall_site)
    assert outcome.error is None
    assert not outcome.warnings


@pytest.mark.parametrize("workflow", [Swarm, FedAvg])
def test_a_server_that_is_started_from_an_old_store_makes_no_site_delete_its_latest_work(workflow):
    async def story(federation):
        await federation.committed(3)
        old = federation.stored, list(federation.events)
        await federation.committed(6)
        federation.crash("server")
        latest = federation.stored, federation.events
        federation.stored, federation.events = old
        federation.start("server")
        await federation.until(lambda: federation.over)
        latest[1].append(federation.events[-1])
        federation.stored, federation.events = latest
        federation.resume()

    outcome = run_job(workflow(num_rounds=ROUNDS), train=add_count, story=story)
    np.testing.assert_array_equal(outcome.model()["w"], UNDISTURBED)
    assert not outcome.warnings


def test_the_loss_is_noticed_although_the_sites_link_to_the_server_is_slower_than_the_first_commit():
    async def story(federation):
        await federation.until(lambda: federation.ledger.view)
        federation.network.stall(("b", "server"), 5)
        await federation.committed(0)
        federation.crash("b", "server")
        shutil.rmtree(federation.directory / "b")
        federation.start("b", "server")

    error = run_job(Swarm(num_rounds=ROUNDS, starting_client="a"), train=add_count, story=story).error
    assert (error["site"], "ctx.state of round 0 is missing" in error["message"]) == ("b", True)
