"""Hooks, the grid, and the client controller's API, as the author of a workflow meets them."""

import asyncio
import sys

import numpy as np
import pytest

import ccwf
from ccwf.controllers import Swarm
from tests.support.federation import add_rank, run_job


def workflow(run=None, client=None, **hooks):
    half = type("Client", (ccwf.ClientSideController,), ({"run": run} if run else {}) | (client or {}))
    return type("Flow", (ccwf.ServerSideController,), {"client": half} | hooks)


def test_the_hooks_run_in_order_with_what_the_sites_said():
    calls = []

    async def sub_flow(self, grid):
        calls.append(("sub_flow", grid.sites))

    flow = workflow(
        client={"configure": lambda self: {"echo": (self.site, self.config["salt"])}},
        prepare_config=lambda self: {"salt": 7},
        process_config_reply=lambda self, site, reply: calls.append(reply["echo"]),
        client_started=lambda self, site: calls.append(("started", site)),
        sub_flow=sub_flow,
    )
    assert run_job(flow(starting_client="b")).status == "FINISHED:COMPLETED"
    assert sorted(calls[:3]) == [("a", 7), ("b", 7), ("c", 7)]
    assert calls[3:] == [("started", "b"), ("sub_flow", ("a", "b", "c"))]


@pytest.mark.parametrize(
    "hook", ["prepare_config", "process_config_reply", "client_started", "sub_flow", "is_sub_flow_done"]
)
def test_an_exception_in_a_hook_fails_the_job_with_its_text(hook):
    def broken(*arguments):
        raise KeyError("quota")

    error = run_job(workflow(**{hook: broken})()).error
    assert error["site"] == "server"
    assert error["message"].startswith("KeyError: 'quota' (workflow/test_own_workflows.py:")


def test_is_sub_flow_done_ends_a_workflow_that_would_go_on_and_the_last_commit_is_its_result():
    async def run(self):
        if self.site == "a":
            await self.commit(0, {"w": np.ones(2)})
            await self.train(await self.starting_model(), 1)
        await self.receive("never", "a")

    def is_sub_flow_done(self, reports):
        return "a" in reports and reports["a"].last_round == 1

    assert run_job(workflow(run, is_sub_flow_done=is_sub_flow_done)(num_rounds=9)).model()["w"].tolist() == [1, 1]


def test_a_sub_flow_that_hangs_is_named():
    error = run_job(workflow(sub_flow=lambda self, grid: asyncio.sleep(1e6))()).error
    assert error["site"] == "server"
    assert "progress_timeout" in error["message"]


def test_the_grid_brings_replies_and_errors_and_leaves_out_the_late():
    found = []

    async def answer(self, task, content):
        if self.site == "b":
            raise ValueError("no such table")
        await asyncio.sleep(100 if self.site == "c" else 0)
        return (task, content + 1)

    async def sub_flow(self, grid):
        found.append(await grid.send_and_receive([ccwf.Message(site, "count", 1) for site in grid.sites], timeout=10))
        ids = await grid.push_messages([ccwf.Message("c", "again", 5)])
        found.extend(
            [await grid.pull_messages(ids), await grid.pull_messages(ids, None), await grid.pull_messages(ids)]
        )

    assert run_job(workflow(client={"answer": answer}, sub_flow=sub_flow)()).error is None
    (a, b), early, [late], again = found
    assert (a.site, a.content, a.error) == ("a", ("count", 2), None)
    assert b.error.startswith("ValueError: no such table")
    assert (early, late.content, again) == ([], ("again", 6), [])


def test_weights_reach_the_server_only_where_the_site_allows_it():
    replies = []

    async def answer(self, task, content):
        return {"nested": [np.ones(2)]}

    async def sub_flow(self, grid):
        replies.extend(await grid.send_and_receive([ccwf.Message("a", "weights")]))

    flow = workflow(client={"answer": answer}, sub_flow=sub_flow)
    run_job(flow())
    run_job(flow(), server_aggregation=False)
    assert replies[0].content["nested"][0].tolist() == [1, 1]
    assert "policy" in replies[1].error


def test_a_site_refuses_an_unsealed_workflow_unless_it_allows_it():
    outcome = run_job(Swarm(private_p2p=False), unsealed=False)
    assert (outcome.status, "private_p2p" in outcome.error["message"]) == ("FINISHED:CAN_NOT_SCHEDULE", True)


def test_messages_keep_their_order_and_are_copies():
    received = {}

    async def run(self):
        if self.site == "a":
            value = {"array": np.zeros(1)}
            for number in range(300):
                value["array"][0] = number
                await self.send(self.sites, "count", value)
        received[self.site] = [(await self.receive("count", "a"))["array"][0] for _ in range(300)]

    assert run_job(workflow(run)()).error is None
    assert received == {site: list(range(300)) for site in "abc"}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self: self.send("nobody", "t", 1), "'nobody' is not one of the workflow's live sites"),
        (lambda self: self.send("b", "t", {"k": [object()]}), "the message on 't'['k'][0] is a object"),
        (lambda self: self.commit(7, None), "cannot commit round 7"),
        (lambda self: self.commit(0, None, ccwf.Round(scores={"a": 1})), "malformed"),
        (lambda self: sys.exit(3), "sys.exit(3)"),
    ],
)
def test_mistakes_in_a_workflow_name_the_cause_and_the_line(step, message):
    async def run(self):
        if self.site == "a":
            await step(self)

    error = run_job(workflow(run)()).error
    assert error["site"] == "a"
    assert message in error["message"]
    assert "test_own_workflows.py:" in error["message"]


def test_a_deadlock_says_who_waits_for_whom():
    async def run(self):
        if self.site != "c":
            await self.receive("ping", "b" if self.site == "a" else "a")

    message = run_job(workflow(run)()).error["message"]
    assert message.endswith("a (waiting for b on 'ping'), b (waiting for a on 'ping')")


def test_run_is_called_again_from_the_checkpoint_when_a_late_site_joins():
    entries = []

    async def run(self):
        checkpoint = self.checkpoint
        if self.site == "c":
            entries.append((checkpoint.round, checkpoint.state, (await checkpoint.model.weights())["w"][0]))
        for round in self.rounds if self.site == "a" else ():
            await asyncio.sleep(12)
            await self.commit(round, {"w": np.full(50_000, round)}, state={"sites": self.sites})

    outcome = run_job(workflow(run)(num_rounds=4, min_clients=2), load_seconds={"c": 20})
    assert entries == [(1, {"sites": ("a", "b")}, 1)]
    assert [list(entry["absent"]) for entry in outcome.rounds] == [["c"], ["c"], [], []]


def test_the_context_has_a_seed_per_task_a_lasting_state_and_a_log():
    seeds = []

    def train(weights, ctx):
        seeds.append(ctx.seed)
        ctx.state["count"] = ctx.state.get("count", 0) + 1
        ctx.log("count", np.int64(ctx.state["count"]))
        return add_rank(weights, ctx)

    outcome = run_job(Swarm(num_rounds=2), Swarm(), train=train)
    assert len(set(seeds)) == 9
    logged = [(entry["workflow"], entry["round"], entry["value"]) for entry in outcome.logged if entry["site"] == "b"]
    assert logged == [("swarm", 0, 1), ("swarm", 1, 2), ("swarm1", 0, 3)]


def test_state_that_cannot_be_kept_is_refused_by_its_key():
    def train(weights, ctx):
        ctx.state["optimiser"] = {"step": print}
        return add_rank(weights, ctx)

    assert "ctx.state['optimiser']['step']" in run_job(Swarm(), train=train).error["message"]
