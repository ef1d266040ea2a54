"""A workflow's output through faults, later workflows, reopenings and expiry, on the fake clock."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest

import ccwf
from ccwf.controllers import Swarm
from ccwf.errors import Error
from ccwf.protocol.order import Order
from ccwf.protocol.requests import Forget, Recall
from ccwf.site.restored_server.marks import JobMark
from ccwf.site.restored_server.newest_models import forget, recall
from ccwf.storage.expired_files import remove_expired
from ccwf.storage.model_copies import checkpoint_path
from ccwf.storage.model_writing import write_from_checkpoint
from ccwf.storage.receipts import result_path
from ccwf.storage.stored_outputs import read_output
from ccwf.tensors.origin import Origin
from ccwf.wire.peers import SealedPeers
from tests.support.federation import run_job
from tests.support.network import JOB

FOUR = ("a", "b", "c", "d")
ORDER = Order(JOB, "test", "0" * 64, {}, FOUR, 2, 0, {}, 0)


def workflow(name, run=None, sub_flow=None, **arguments):
    client = type("Client", (ccwf.ClientSideController,), {"run": run} if run else {})
    members = {"client": client} | ({"sub_flow": sub_flow, "aggregates_on_server": True} if sub_flow else {})
    return type("Flow", (ccwf.ServerSideController,), members)(task_name_prefix=name, **arguments)


async def count(self):
    """The first live site commits its rounds, with a state that has arrays of its own."""
    if self.site == self.sites[0]:
        total = self.checkpoint.state["total"] if self.checkpoint else np.zeros(1)
        for round in self.rounds:
            total = total + 1
            await self.commit(
                round, None, state={"total": total}, output={"total": total, "nan": np.full(2**14, np.nan)}
            )


def add_total(weights, ctx):
    return ccwf.Result(weights={"w": weights["w"] + np.float32(ctx.results["count"]["total"][0])}, examples=1)


def outputs_at_the_end(found, story=None):
    """A story that fills `found` with each site's stored outputs."""

    async def read_all(federation):
        if story:
            await story(federation)
        await federation.until(lambda: federation.over)
        for path in federation.directory.glob("*/outputs/.stored/output-?.ccwf"):
            output = read_output(path, writable=True)
            found[path.parents[2].name, output.workflow] = output.value

    return read_all


@pytest.mark.parametrize("victim", ["a", "b", "d", "server"])
@pytest.mark.parametrize("workflow_index", [0, 1])
def test_an_output_is_written_and_read_by_a_later_workflow_whoever_restarts(victim, workflow_index):
    async def story(federation):
        await federation.committed(0, workflow_index)
        federation.crash(victim)
        federation.start(victim)

    found = {}
    first = workflow("count", count, num_rounds=3, participating_clients=["a", "b", "c"], result_clients=["c"])
    outcome = run_job(first, Swarm(num_rounds=3), sites=FOUR, train=add_total, story=outputs_at_the_end(found, story))
    assert outcome.model()["w"].tolist() == [9, 9, 9]
    assert {key: value["total"].tolist() for key, value in found.items()} == {("c", "count"): [3]}
    output = outcome.workflows[0]["output"]
    assert (len(output["sha256"]), output["sites"], output["round"]) == (64, ["c"], 2)
    assert list(outcome.models) == ["last", "best"]


def test_a_later_workflow_does_not_run_without_an_output_whose_holders_are_lost():
    async def story(federation):
        await federation.until(lambda: federation.ledger.workflow == 1)
        federation.crash("a", "b")

    later = Swarm(num_rounds=1, min_clients=2)
    outcome = run_job(workflow("count", count), later, sites=FOUR, train=add_total, story=story)
    assert "the checkpoint of round 0 is only at a and b" in outcome.error["message"]


def test_an_output_leaves_the_models_as_they_are():
    outcome = run_job(Swarm(num_rounds=2), workflow("count", count))
    assert (outcome.models["last"]["round"], outcome.workflows[1]["output"]["round"]) == (1, 0)
    assert outcome.model()["w"].any()


def test_a_workflow_that_is_not_private_is_sealed_if_it_reads_the_output_of_one_that_is(monkeypatch):
    sealed = []
    enter = SealedPeers.enter
    monkeypatch.setattr(SealedPeers, "enter", lambda self, *given: (sealed.append(given[2]), enter(self, *given))[1])
    outcome = run_job(workflow("count", count), Swarm(num_rounds=1, private_p2p=False), train=add_total)
    assert outcome.error is None
    assert sealed == [True] * 12 + [False] * 4  # three sites and the server; the closing view fetches no output


def test_the_server_commits_an_output_if_it_aggregates():
    async def sub_flow(self, grid):
        await grid.commit(0, None, output={"total": np.full(1, 5)})

    found = {}
    first = workflow("count", sub_flow=sub_flow)
    outcome = run_job(first, Swarm(num_rounds=1), train=add_total, story=outputs_at_the_end(found))
    assert outcome.model()["w"].tolist() == [5, 5, 5]
    assert sorted(found) == [(site, "count") for site in "abc"]


def test_a_failure_waits_for_the_output_that_was_committed_before_it():
    async def run(self):
        if self.site == "a":
            await self.commit(0, None, output="what went wrong")
            raise ValueError("boom")

    outcome = run_job(workflow("count", run), disk_seconds={"b": 20})
    assert "boom" in outcome.error["message"]
    assert outcome.workflows[0]["output"]["round"] == 0


def test_an_error_that_waits_for_its_output_is_not_lost_to_the_view_that_takes_in_a_late_site():
    async def run(self):
        if self.site == "a":
            await self.commit(0, None, output="what went wrong")
            raise ValueError("boom")

    outcome = run_job(workflow("count", run, min_clients=2), load_seconds={"c": 10}, disk_seconds={"b": 20})
    assert "boom" in outcome.error["message"]
    assert outcome.workflows[0]["output"]["round"] == 0


def test_a_secure_job_refuses_a_sites_own_results_in_an_output():
    async def run(self):
        update = await self.train(await self.starting_model(), 0)
        if self.site == "a":
            await self.commit(0, None, output={"mine": await update.model.weights()})

    outcome = run_job(workflow("count", run), secure=True)
    assert "the commit holds weights that this site has trained" in outcome.error["message"]


def test_a_reopening_replaces_the_output_and_sets_aside_a_later_one_that_is_not_committed_again():
    runs = []

    async def only_once(self):
        if self.site == "a":
            runs.append(self.site)
            await self.commit(0, None, output="first run" if len(runs) == 1 else None)

    async def story(federation):
        await federation.until(lambda: federation.over)
        federation.resume({"count.num_rounds": 3})
        await federation.until(lambda: federation.over)
        folders.extend(sorted(path.name for path in (federation.directory / "b/outputs").iterdir()))

    found, folders = {}, []
    flows = workflow("count", count), Swarm(num_rounds=1), workflow("once", only_once)
    outcome = run_job(*flows, train=add_total, story=outputs_at_the_end(found, story))
    assert outcome.model()["w"].tolist() == [3, 3, 3]
    assert {key: value["total"].tolist() for key, value in found.items()} == {(site, "count"): [3] for site in "abc"}
    assert folders == [".stored", "count", "once.earlier"]
    assert "output" not in outcome.workflows[2]


def test_a_site_writes_the_output_that_a_restored_server_has_forgotten_and_then_tells_of_it(monkeypatch):
    async def run(self):
        await count(self)
        if self.site == "a":
            raise ValueError

    async def story(federation):
        await federation.until(lambda: federation.over)
        folder = federation.directory / "a"

        async def make(job, name, commit, only_copy):
            write_from_checkpoint(checkpoint_path(folder, commit), commit, ORDER, folder, name)

        records = SimpleNamespace(directory_of=lambda job: folder, require=lambda job: SimpleNamespace(outcome=None))
        known, mark = Recall(JOB, {1: 0}, 0), JobMark(view=1, commit=(1, 2))
        await forget(
            Forget(JOB, {}, known), "a", records, mark, SimpleNamespace(make=make, rescue_local_tensors=AsyncMock())
        )
        assert read_output(result_path(folder, "output-1")).value["total"] == 3
        assert (await recall(known, "a", folder, mark, None)).written["output-1"].round == 2

    async def in_this_thread(function, *arguments):  # the fake clock does not wait for another
        return function(*arguments)

    monkeypatch.setattr("asyncio.to_thread", in_this_thread)
    run_job(workflow("count", run, num_rounds=3), story=story)


def test_keep_days_spares_a_failed_jobs_checkpoint_until_both_its_model_and_its_output_are_written():
    async def run(self):
        if self.site == "a":
            await self.commit(0, {"w": np.ones(1)}, output=7)
            raise ValueError

    async def story(federation):
        await federation.until(lambda: federation.over)
        folder, commit = federation.directory / "a", federation.ledger.checkpoint
        path = checkpoint_path(folder, commit)
        with pytest.raises(Error, match="does not have that output"):
            write_from_checkpoint(path, commit, ORDER, folder, "output-2")
        for name, stays in (("last", True), ("output-1", False)):
            write_from_checkpoint(path, commit, ORDER, folder, name)
            remove_expired(folder, Origin(), completed=False)
            assert path.exists() == stays
        assert read_output(result_path(folder, "output-1")).value == 7

    run_job(workflow("count", run), story=story)
