"""`ccwf.Training` as a job's own workflow uses it. tests/controllers has the rules of the ranking."""

import numpy as np
import pytest

import ccwf
from ccwf.testing import Restart, run_workflow


def train(weights, ctx):
    return ccwf.Result(weights={"w": weights["w"] + 1}, examples=10)


def evaluate(weights, ctx):
    return ccwf.Result(examples=10, metrics={"loss": (weights["w"][0] - 2) ** 2})


def run(client_run, *, secure=False, faults=(), **arguments):
    class Mine(ccwf.Training):
        client = type("MineClient", (ccwf.TrainingClient,), {"run": client_run})

    mine = Mine(**{"num_rounds": 9, "key_metric": "loss", "patience": 2} | arguments)
    return run_workflow(mine, model={"w": np.zeros(1)}, train=train, evaluate=evaluate, secure=secure, faults=faults)


async def close(self, round, leader, contributors=None):
    await (self.lead(round, contributors) if self.site == leader else self.follow(round, leader))


async def hub(self):
    """It uses the topics that the built-in workflows use inside the base, and leaves messages on them unread."""
    await self.send(self.sites, "start", "mine")
    await self.begin()
    for round in self.rounds:
        leader = self.sites[round % 3]
        assert self.state == ({f"round {round - 1}": True} if round else {})
        await self.send(self.sites, ("model", round), "mine")
        await self.send(leader, ("score", round), await self.train(self.model, round))
        contributors = None
        self.state = {"only here": self.site}
        if self.site == leader:
            self.model, contributors, _ = await self.aggregate(await self.gather(("score", round), self.sites))
            self.state = {f"round {round}": True}
        await close(self, round, leader, contributors)


async def shards(self):
    await self.begin()
    for round in self.rounds:
        self.model, *_ = await self.aggregate_in_shards(await self.train(self.model, round), self.sites, self.model)
        await close(self, round, self.sites[0])


async def sums(self):
    await self.begin()
    for round in self.rounds:
        step = await self.sum("step", {"w": np.ones(1)})
        self.model = {"w": (await self.model.weights())["w"] + step["w"] / 3}
        await close(self, round, self.sites[0])


@pytest.mark.parametrize(("client_run", "secure"), [(hub, False), (sums, False), (shards, True), (sums, True)])
def test_a_subclass_gets_best_and_patience_which_outlast_a_restart(client_run, secure):
    result = run(client_run, secure=secure, faults=[Restart("site-1", 3)])
    assert [result.model(which)["w"][0] for which in ("best", "last")] == pytest.approx([2, 4])
    assert [entry["metrics"]["loss"] for entry in result.workflows[0]["rounds"]] == pytest.approx([1, 0, 1, 4])
    assert result.warnings == []


async def without_begin(self):
    await self.train(self.model, 0)


async def following_itself(self):
    await self.begin()
    await self.follow(0, self.site)


async def with_updates(self):
    await self.begin()
    await self.lead(0, {self.site: await self.train(self.model, 0)})


async def without_a_model(self):
    await self.begin()
    del self.model
    await self.lead(0)


async def with_the_rankings_key(self):
    await self.begin()
    self.state["standing"] = 1
    self.model = self.model
    await self.lead(0)


async def changing_a_copy(self):
    await self.begin()
    self.model = self.model
    await close(self, 0, "site-1")
    (await self.model.weights())["w"] += 1
    await close(self, 1, "site-2")


async def with_all_of_aggregate(self):
    await self.begin()
    self.model = await self.aggregate({self.site: await self.train(self.model, 0)})


async def with_state_too_early(self):
    self.state = {"momentum": 0}


async def with_a_list_as_state(self):
    await self.begin()
    self.state = []


async def without_following(self):
    await self.begin()
    if self.site == "site-1":
        self.model = self.model
        await self.lead(0)


@pytest.mark.parametrize(
    ("client_run", "complaint"),
    [
        (without_begin, r"must start with `await self.begin\(\)`"),
        (following_itself, "cannot follow itself"),
        (with_updates, "a dict from each site"),
        (without_a_model, "self.model was deleted"),
        (with_the_rankings_key, "'standing' of self.state is taken"),
        (changing_a_copy, "site-2.*set self.model to the round's result before lead"),
        (with_all_of_aggregate, "takes one model"),
        (with_state_too_early, "must start with"),
        (with_a_list_as_state, "must stay a dict"),
        (without_following, "deadlocked.*all others `follow`"),
    ],
)
def test_a_mistake_is_named(client_run, complaint):
    with pytest.raises(ccwf.Error, match=complaint):
        run(client_run)


def test_in_a_secure_job_a_follower_must_make_the_model_too():
    async def only_the_leader(self):
        await self.begin()
        if self.site == "site-1":
            self.model = {"w": np.ones(1)}
        await close(self, 0, "site-1")

    with pytest.raises(ccwf.Error, match="before follow, in a secure job"):
        run(only_the_leader, secure=True)
