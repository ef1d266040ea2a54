"""Swarm with `bits`: close to the plain average, the same bytes however the work is shared, and less traffic."""

import random
from collections import Counter

import numpy as np
import pytest

import ccwf
from ccwf.controllers import Swarm
from ccwf.job.load import load_job
from ccwf.job.overrides import from_values
from ccwf.runtime.shards import integer_round, shared_round
from ccwf.tensors.fixed_point import blocks, vector
from ccwf.tensors.frozen import split_model
from ccwf.tensors.shards import dealing
from ccwf.wire import peers
from tests.controllers.test_shards import SITES, Erratic, large, random_job
from tests.end_to_end.harness import write_job
from tests.support import personal
from tests.support.federation import add_rank, run_job
from tests.support.same_model import tensor_digest

STRATEGIES = ["fedavg", "fedavgm", "fedadam", "fedyogi", {"use": "fedopt", "optimizer": {"use": "Adam"}}]


@pytest.fixture
def small_parts(monkeypatch):
    """Makes a tiny model have many blocks and pieces, and a frozen part."""
    monkeypatch.setattr(blocks, "BLOCK_NUMBERS", 64)
    monkeypatch.setattr(vector, "MIN_NARROW", 30)
    monkeypatch.setattr(integer_round, "MAX_UNSHARED", 0)
    monkeypatch.setattr(split_model, "MIN_FROZEN", 500)
    blocks.blocks_of.cache_clear()
    yield
    blocks.blocks_of.cache_clear()


def job_of(seed):
    arguments, code, shards = random_job(seed)
    return arguments | {"strategy": STRATEGIES[seed % len(STRATEGIES)]}, code, shards


@pytest.mark.parametrize("seed", range(6))
def test_the_bytes_do_not_depend_on_owners_pieces_or_backend(monkeypatch, small_parts, seed):
    arguments, code, shards = job_of(seed)
    arguments["bits"] = (8, 16, 32)[seed % 3]
    one_owner = run_job(Swarm(**arguments, shards=1), **code)

    monkeypatch.setattr(dealing, "MIN_PIECE", random.Random(seed).choice([24, 104, 400]))
    monkeypatch.setattr(peers, "INLINE", 0 if seed % 2 else peers.INLINE)  # so that ranges are encoded when pulled
    shared = run_job(Swarm(**arguments, shards=shards), **code)
    monkeypatch.setattr(shared_round, "needs_no_sharing", lambda *arguments: True)
    as_in_a_pool = run_job(Swarm(**arguments, shards=shards), **code)

    assert tensor_digest(one_owner.model()) == tensor_digest(shared.model()) == tensor_digest(as_in_a_pool.model())
    contributors = [[list(entry["contributors"]) for entry in run.rounds] for run in (one_owner, shared, as_in_a_pool)]
    assert contributors[0] == contributors[1] == contributors[2]


@pytest.mark.parametrize("seed", range(6, 16))
def test_32_bits_give_the_plain_result_but_for_rounding(small_parts, seed):
    arguments, code, shards = job_of(seed)
    plain = run_job(Swarm(**arguments, shards=1), **code).model()
    in_integers = run_job(Swarm(**arguments, shards=shards, bits=32), **code).model()
    assert {name: value.dtype for name, value in in_integers.items()} == {n: v.dtype for n, v in plain.items()}
    assert in_integers["same"].tobytes() == plain["same"].tobytes()
    assert in_integers["steps"].tolist() == plain["steps"].tolist()
    for name, value in plain.items():
        tolerance = {"float16": 4e-3, "bfloat16": 3e-2}.get(value.dtype.name, 1e-5)
        np.testing.assert_allclose(in_integers[name].astype(float), value.astype(float), tolerance, tolerance)


def bytes_sent(outcome, site):
    sent = Counter()
    for entry in outcome.sent[site]:
        if entry.to != "server":
            sent[entry.kind] += entry.bytes
    return sent


@pytest.mark.parametrize(("bits", "strategy"), [(8, "fedavg"), (8, "fedadam"), (16, "fedavg")])
def test_traffic_shrinks_with_the_bits_in_both_directions(bits, strategy):
    outcome = run_job(Swarm(bits=bits, strategy=strategy), sites=SITES, model=large, records=True)
    size = outcome.model()["w"].nbytes
    sent = bytes_sent(outcome, "b")
    first_model = 2 * size / 3
    assert sent["update"] == pytest.approx(3 / 4 * size * bits / 32, rel=0.01)
    assert sent["model"] - first_model == pytest.approx(3 / 4 * size * bits / 32, rel=0.02)
    assert sent["checkpoint"] < 5000


def test_tensors_that_updates_leave_out_stay_frozen_and_do_not_travel():
    def model(ctx):
        return large(ctx) | {"adapter": np.zeros(4096, np.float32)}

    def train(weights, ctx):
        return add_rank({"adapter": weights["adapter"]}, ctx)

    outcome = run_job(Swarm(bits=8, num_rounds=3, train_clients=["a", "b"]), model=model, train=train, records=True)
    assert np.allclose(outcome.model()["adapter"], 5, atol=0.2)
    assert not outcome.model()["w"].any()
    for site in "abc":
        assert sum(entry.bytes for entry in outcome.sent[site] if entry.round) < 40_000


def test_a_small_model_has_one_owner_who_rotates():
    outcome = run_job(Swarm(bits=8, num_rounds=3, shards="all"), records=True)
    shards = {(e.round, e.to) for entries in outcome.sent.values() for e in entries if "shard of" in e.about}
    assert shards == {(0, "a"), (1, "b"), (2, "c")}


def test_only_the_leader_is_told_a_site_s_score():
    outcome = run_job(Swarm(bits=8), sites=SITES, model=large, records=True)
    assert {entry.to for site in "bcd" for entry in outcome.sent[site] if entry.scores} == {"a"}


@pytest.mark.parametrize("min_clients", [0, 2])
@pytest.mark.parametrize(("value", "reason"), [(np.nan, "tensor 'w' holds NaN"), (3e38, "is 2^127 / 3 or more")])
def test_an_update_that_cannot_be_summed_is_refused(min_clients, value, reason):
    def train(weights, ctx):
        return add_rank({"w": weights["w"] + (value if ctx.site == "b" else 0)}, ctx)

    outcome = run_job(Swarm(bits=8, min_clients=min_clients), train=train)
    if min_clients:
        assert outcome.model()["w"].tolist() == [2.5] * 3
        assert reason in outcome.rounds[0]["absent"]["b"]
    else:
        assert "the update of b was refused" in str(outcome.error)
        assert reason in str(outcome.error)


@pytest.mark.parametrize("factor", [1e-60, 1e300])
def test_only_the_ratios_of_site_weights_count(factor):
    outcome = run_job(Swarm(bits=8, site_weights={"a": 3 * factor, "b": 0, "c": factor}))
    assert outcome.model()["w"].tolist() == [2] * 3


def test_a_round_in_which_nothing_changes_has_no_integers():
    outcome = run_job(Swarm(bits=8), train=lambda weights, ctx: ccwf.Result(weights=weights, examples=1))
    assert outcome.model()["w"].tolist() == [0] * 3


def test_sites_whose_results_differ_fail_before_anything_is_committed():
    outcome = run_job(Swarm(bits=8, strategy=f"{Erratic.__module__}:Erratic"))
    assert "the strategy's state at b, c is not the one at a" in str(outcome.error)
    assert not outcome.rounds


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ({"strategy": "median"}, "needs each site's update"),
        ({"strategy": {"use": "trimmed_mean"}}, "needs each site's update"),
        ({"learn_task_timeout": 5}, "with learn_task_timeout"),
        ({"min_responses_required": 2}, "with min_responses_required"),
    ],
)
def test_what_integers_cannot_do_is_refused(arguments, fault):
    [(argument, text)] = Swarm(bits=8, **arguments).check()
    assert argument == "bits"
    assert fault in text


def test_the_job_s_check_counts_the_sites_that_train(tmp_path):
    job = write_job(tmp_path, "", [{"use": "swarm", "bits": 8}])
    assert load_job(job, sites=64)
    assert load_job(job, sites=65, overrides=from_values({"swarm.train_clients": ["site-1", "site-2"]}))
    with pytest.raises(ccwf.ConfigError, match="bits: 8 allows at most 64 sites that train, not 65"):
        load_job(job, sites=65)
    with pytest.raises(ccwf.ConfigError, match="not 70"):
        load_job(job, overrides=from_values({"job.sites": 70}))


def test_local_tensors_stay_at_their_sites_and_best_is_the_model_that_was_scored():
    code = {"model": personal.initial_model, "train": personal.train, "evaluate": personal.evaluate}
    outcome = run_job(Swarm(num_rounds=personal.ROUNDS, key_metric="goal", bits=8), local=personal.LOCAL, **code)
    for which, round in (("best", personal.BEST_ROUND), ("last", -1)):
        scored = {site: score["metrics"]["fingerprint"] for site, score in outcome.rounds[round]["scores"].items()}
        assert {site: personal.fingerprint(outcome.files[site][which]) for site in scored} == scored
        assert len(set(scored.values())) == 3


NOISY = """
    def initial_model(ctx):
        return {"w": np.zeros(400_000, np.float32), "frozen": np.arange(20_000.0), "steps": np.zeros(1, np.int64)}

    def train(weights, ctx):
        rank = ctx.sites.index(ctx.site) + 1
        noise = np.random.default_rng(ctx.seed).standard_normal(400_000, np.float32)
        return ccwf.Result(weights={"w": weights["w"] + noise, "steps": weights["steps"] + rank}, examples=rank)

    del evaluate
"""


def test_a_pool_gives_the_bytes_of_processes_behind_the_relay(tmp_path):
    workflow = {"use": "swarm", "num_rounds": 2, "bits": 8, "strategy": "fedavgm", "clip_norm": 500}
    job = write_job(tmp_path, NOISY, [workflow])
    relayed = ccwf.simulate(job, sites=3, workspace=tmp_path / "relayed", relay=True)
    pooled = ccwf.simulate(job, sites=3, workspace=tmp_path / "pooled", backend="pool")
    assert tensor_digest(relayed.model()) == tensor_digest(pooled.model())
    assert pooled.model()["steps"] == 4
