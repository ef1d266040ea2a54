"""Secure rounds in the in-memory engine: their bytes, what stops them, and how they are repeated."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

import ccwf
from ccwf.controllers import Swarm
from ccwf.protocol.policy import SecureRule
from ccwf.runtime.sums.outbox import Outbox
from ccwf.runtime.sums.summer import Summer
from ccwf.storage import model_copies
from ccwf.storage.checkpoint_file import contents_of, read_checkpoint
from ccwf.storage.model_writing import write_from_checkpoint
from ccwf.tensors.packed import pack
from tests.support.federation import SITES, run_job


def mixed_model(ctx):
    rng = np.random.default_rng(0)
    return {
        "w": rng.normal(size=70_000).astype(np.float32),
        "wide": rng.normal(size=5),
        "half": rng.normal(size=7).astype(np.float16),
        "steps": np.array(3),
        "frozen": np.ones(20_000, np.float32),
    }


def train_mixed(weights, ctx):
    rng = np.random.default_rng(ctx.seed)
    del weights["frozen"]
    changed = {name: (value + rng.normal(size=value.shape)).astype(value.dtype) for name, value in weights.items()}
    return ccwf.Result(weights=changed, examples=ctx.sites.index(ctx.site) + 1)


@pytest.mark.parametrize(
    "arguments",
    [{"bits": 32}, {"bits": 8, "strategy": "fedadam"}, {"bits": 16, "clip_norm": 5.0, "train_clients": list("abd")}],
    ids=str,
)
def test_the_bytes_are_those_of_a_round_without_masks_for_any_owners(arguments, released):
    def last(secure, shards):
        swarm = Swarm(num_rounds=2, shards=shards, **arguments)
        outcome = run_job(swarm, sites="abcd", model=mixed_model, train=train_mixed, secure=secure)
        return {name: array.tobytes() for name, array in outcome.model().items()}

    assert last(True, "all") == last(False, 2) == last(True, 1)
    assert len(released.updates) == 16
    assert all((update.masked == update.plain).mean() < 0.01 for update in released.updates)


def test_a_small_model_is_masked_too_and_keeps_float32s_precision(released):
    outcome = run_job(Swarm(num_rounds=2), secure=True)
    assert outcome.model()["w"] == pytest.approx(np.full(3, 2 * 14 / 6), rel=2e-7)
    assert len(released.updates) == 6


@pytest.mark.parametrize(
    ("with_data", "strict_site", "needed"), [("ab", None, 3), ("abc", "d", 4), ("abc", None, None)]
)
def test_the_strictest_sites_floor_stops_a_round_after_its_first_sum(with_data, strict_site, needed, released):
    def train(weights, ctx):
        return ccwf.Result(weights={"w": weights["w"] + 1}, examples=5 * (ctx.site in with_data))

    rules_at = {strict_site: {"secure": SecureRule(colluders=2)}}
    outcome = run_job(Swarm(num_rounds=1), sites="abcd", train=train, secure=True, rules_at=rules_at)
    if needed is None:
        assert outcome.model()["w"].tolist() == [1, 1, 1]
    else:
        assert f"needs {needed} sites with examples" in outcome.error["message"]
        assert {slot.number for site, slot in released.inputs if strict_site in (None, site)} == {0}
        assert not released.updates


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"w": np.full(3, math.nan)}, "NaN"),
        ({"w": np.full(3, math.inf)}, "infinity"),
        ({"w": np.zeros(4)}, "shape"),
        ({"w": np.full(3, 1e38, np.float32)}, "2^127 / 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_update_fails_by_name_before_the_outbox_and_a_resume_trains_it_anew(fault, words, released):
    faults = {"b": fault}

    def train(weights, ctx):
        return ccwf.Result(weights=faults.get(ctx.site) or {"w": weights["w"] + 1}, examples=2)

    async def story(federation):
        await federation.until(lambda: federation.over)
        error = federation.outcome().error
        assert (error["site"], words in error["message"], "'w'" in error["message"]) == ("b", True, True)
        assert not list(federation.directory.glob("b/recovery/outbox/update*"))
        assert {(site, slot.number) for site, slot in released.inputs} <= {("a", 0), ("c", 0)}
        faults.clear()
        federation.resume()

    assert run_job(Swarm(num_rounds=1), train=train, secure=True, story=story).model()["w"].tolist() == [1, 1, 1]


def test_the_update_is_stored_before_anything_leaves_and_deleted_after_its_commit(monkeypatch):
    stored = []
    exchange = Summer._exchange

    def watched(self, *arguments):
        round = self._history.next_slot.round
        stored.append((round, sorted(path.name for path in self._outbox._folder.glob("update-*"))))
        return exchange(self, *arguments)

    async def story(federation):
        await federation.until(lambda: federation.over)
        assert not list(federation.directory.glob("*/recovery/outbox/*"))

    monkeypatch.setattr(Summer, "_exchange", watched)
    assert run_job(Swarm(num_rounds=3), secure=True, story=story).error is None
    assert all(f"update-0-{round}-0" in names and len(names) <= 2 for round, names in stored)
    assert {round for round, _ in stored} == {0, 1, 2}


@pytest.mark.parametrize("round", [0, 1])
@pytest.mark.parametrize("slot", [0, 2], ids=["first sum", "update"])
@pytest.mark.parametrize("victim", ["a", "b"])
def test_a_site_killed_between_its_journal_and_sending_goes_on_with_its_stored_update_and_state(
    round, slot, victim, released, monkeypatch
):
    """Neither the first model nor any training is the same twice. `a` builds the first model."""
    chance = random.Random(0)
    federations = []
    release = Outbox.release_from_update

    def model(ctx):
        return {"w": np.full(3, chance.random()), "own": np.zeros(1), "frozen": np.ones(20_000)}

    def train(weights, ctx):
        assert weights["own"][0] == ctx.state.get("drawn", 0)
        drawn = chance.random()
        ctx.state["drawn"] = ctx.state.get("drawn", 0) + drawn
        ctx.state.setdefault("first", float(weights["w"][0]))
        firsts.add(ctx.state["first"])
        return ccwf.Result(weights={"w": weights["w"] + drawn, "own": weights["own"] + drawn}, examples=1)

    def killed(self, released_slot, *arguments):
        release(self, released_slot, *arguments)
        if (self._directory.name, released_slot) == (victim, (0, round, slot)) and federations:
            federations.pop().kill_process(victim)

    async def story(federation):
        federations.append(federation)
        await federation.until(lambda: federation.over)
        federation.resume()

    firsts = set()
    monkeypatch.setattr(Outbox, "release_from_update", killed)
    outcome = run_job(Swarm(num_rounds=3), model=model, train=train, local=["own"], secure=True, story=story)
    released.check_nothing_was_given_twice()
    [first] = firsts
    drawn = [outcome.files[site]["last"]["own"][0] for site in SITES]
    assert outcome.model()["w"] == pytest.approx(np.full(3, first + np.mean(drawn)), rel=1e-12)


def averaging(change):
    """A workflow of one round, in which `change` may tamper with what is averaged or committed."""

    async def run(self):
        model = await self.starting_model(shared=True)
        update = await self.train(model, 0)
        mean, _, _ = await self.aggregate_in_shards(await change(self, "update", update), ["a"], model)
        if self.site == "a":
            await self.commit(0, await change(self, "mean", mean))

    client = type("Client", (ccwf.ClientSideController,), {"run": run})
    return type("Server", (ccwf.ServerSideController,), {"client": client})()


def test_a_workflow_may_train_its_own_update_further_before_the_average():
    async def twice(client, what, value):
        return await client.train(value.model, 0) if what == "update" else value

    assert run_job(averaging(twice), secure=True).model()["w"] == pytest.approx(np.full(3, 2 * 14 / 6))


@pytest.mark.parametrize(
    ("changed", "fault"), [("update", "that `train` has last returned"), ("mean", "must commit each round's average")]
)
def test_a_workflow_cannot_average_an_update_of_its_own_making_or_commit_another_model(changed, fault):
    async def change(client, what, value):
        other = ccwf.Model({"w": np.ones(3, np.float32)})
        return value if what != changed else other if what == "mean" else replace(value, model=other)

    outcome = run_job(averaging(change), secure=True)
    assert fault in outcome.error["message"]
    assert not any(outcome.files.values())


def test_a_label_is_used_once_in_a_secure_round(released):
    async def with_two_sums(client, what, value):
        for _ in range(2):
            await client.sum("count", {"n": 1})

    assert "has been used since" in run_job(averaging(with_two_sums), secure=True).error["message"]
    assert {slot.number for _, slot in released.inputs} == {0}


def test_a_site_hands_out_an_unfinished_jobs_model_only_if_all_have_agreed_on_it(tmp_path):
    async def story(federation):
        await federation.committed(0)
        commit = federation.ledger.checkpoint
        order = SimpleNamespace(job="job", bundle="0" * 64, secure=True)
        path = model_copies.checkpoint_path(federation.directory / commit.holders[0], commit)
        for site in SITES:  # each has noted the agreement before the commit
            owner = model_copies.ModelOwner(site, federation.directory / site)
            write_from_checkpoint(path, commit, order, tmp_path / site, "last", owner)

        true = read_checkpoint(path, commit.digest)
        checksum = true._replace(models=[pack({"w": np.ones(3, np.float32)})]).write(tmp_path / "forged")
        forged = structs.replace(commit, digest=contents_of(true.body).digest(checksum))
        with pytest.raises(ccwf.Error, match="not the one that all sites have agreed on"):
            write_from_checkpoint(tmp_path / "forged", forged, order, tmp_path / "out", "last", owner)
        assert not (tmp_path / "out").exists()

    slow_disk = {"c": 3}
    assert run_job(Swarm(num_rounds=2), secure=True, story=story, disk_seconds=slow_disk).error is None
