"""Rounds whose averaging is shared: the same bytes as from one aggregator, and what each site sends and sees."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import ccwf
from ccwf.controllers import Swarm, swarm
from ccwf.runtime.shards import one_process, spreading
from ccwf.tensors import average
from ccwf.tensors.frozen import split_model
from ccwf.tensors.layout import ITEM_SIZES, Layout, Tensor, numpy_dtype
from ccwf.tensors.shards import dealing, reducer
from tests.support.federation import run_job
from tests.support.same_model import tensor_digest

SITES = ("a", "b", "c", "d")
STRATEGIES = [
    *("fedavg", "fedavgm", "fedadam", "fedyogi", "median"),
    {"use": "trimmed_mean", "beta": 0.3},
    {"use": "fedopt", "optimizer": {"use": "Adam"}},
]
SIZE = 2**20 + 4096  # bytes, which is just large


def large(ctx):
    return {"w": np.zeros(SIZE // 4, np.float32)}


def random_job(seed):
    """A small job with tensors of every kind. A tolerant one has an update with a NaN, which no site's gate sees."""
    rng = random.Random(seed)
    dtypes = [rng.choice(["float32", "float64", "float16", "bfloat16"]) for _ in range(3)]
    sizes = [rng.choice([1, 37, 300]) for _ in dtypes]
    left_out = [rng.choice([("base",), ("base",), ("base", "t0"), ()]) for _ in range(3)]
    widens = rng.random() < 0.3

    def model(ctx):
        values = np.random.default_rng(seed)
        floats = {f"t{i}": values.normal(size=sizes[i]).astype(numpy_dtype(dtype)) for i, dtype in enumerate(dtypes)}
        return floats | {
            "base": values.normal(size=200).astype(np.float32),
            "same": values.normal(size=9).astype(np.float32),
            "mask": np.array([0, -np.inf, 1], np.float32),
            "steps": np.array([2**60 + 1, 3]),
            "bn.running_mean": np.zeros(5, np.float32),
        }

    def train(weights, ctx):
        values = np.random.default_rng(ctx.seed)
        rank = ctx.sites.index(ctx.site)
        for name in ("t0", "t1", "t2", "base", "mask", "bn.running_mean"):
            dtype = np.float32 if widens and rank == 1 and weights[name].itemsize == 2 else weights[name].dtype
            weights[name] = (weights[name] + values.normal(size=weights[name].shape) * rank).astype(dtype)
        weights["steps"][1] += rank
        trained = {name: value for name, value in weights.items() if name not in left_out[ctx.round]}
        return ccwf.Result(weights=trained, examples=(3, 1, 7, seed % 2)[rank])

    arguments = {
        "num_rounds": 3,
        "strategy": STRATEGIES[seed % len(STRATEGIES)],
        "clip_norm": rng.choice([None, 20, 1e6]),
        "train_clients": rng.choice([None, ["b", "c", "d"]]),
        "aggr_clients": rng.choice([None, None, ["a", "c", "d"]]),
        "site_weights": rng.choice([None, {"b": 0.3}]),
    }
    return arguments, {"model": model, "train": train, "sites": SITES}, rng.choice([2, 3, "all"])


@pytest.mark.parametrize("seed", range(14))
def test_the_bytes_do_not_depend_on_the_number_of_shards(monkeypatch, seed):
    for module in (average, reducer):
        monkeypatch.setattr(module, "BLOCK", 64)
    monkeypatch.setattr(dealing, "MIN_PIECE", 400)
    monkeypatch.setattr(split_model, "MIN_FROZEN", 500)
    monkeypatch.setattr(spreading, "MIN_SPREAD", 0)
    arguments, code, shards = random_job(seed)
    alone = run_job(Swarm(**arguments, shards=1), **code)
    shared = run_job(Swarm(**arguments, shards=shards), **code)
    assert tensor_digest(shared.model()) == tensor_digest(alone.model())
    assert [list(entry["contributors"]) for entry in shared.rounds] == [list(e["contributors"]) for e in alone.rounds]
    assert {entry["aggregator"] for entry in shared.rounds} == {None}


def test_shards_cover_the_model_once_and_are_even():
    layout = Layout(
        [Tensor("a", "float64", (70_001,)), Tensor("b", "float16", (3_000_001,)), Tensor("c", "bool", (5,))]
    )
    for owners in (1, 2, 7, 50):
        shards = dealing.deal(layout, owners)
        pieces = [piece for shard in shards for piece in shard]
        assert [p.offset for p in pieces] == [0, *itertools.accumulate(p.length for p in pieces)][:-1]
        assert all(piece.length % ITEM_SIZES[piece.dtype] == 0 for piece in pieces)
        assert dealing.length_of(pieces) == layout.nbytes
        assert all(abs(dealing.length_of(shard) - layout.nbytes / owners) <= 8 for shard in shards)


def test_by_default_each_site_sends_two_models_less_its_shard_and_no_checkpoint():
    outcome = run_job(Swarm(num_rounds=2), sites=SITES, model=large, records=True)
    assert np.allclose(outcome.model()["w"], 6)
    assert [entry["aggregator"] for entry in outcome.rounds] == [None, None]
    for site, entries in outcome.sent.items():
        sent = Counter()
        for entry in entries:
            sent[entry.kind, entry.to] += entry.bytes
        for other in set(SITES) - {site}:
            assert sent["update", other] == pytest.approx(2 * SIZE / 4, rel=0.01)
            first_model = 0 if other == "a" else SIZE / 3
            assert sent["model", other] == pytest.approx(2 * SIZE / 4 + first_model, rel=0.01)
            assert sent["checkpoint", other] < 5000


def test_a_site_outside_aggr_clients_gets_no_part_of_an_update():
    outcome = run_job(Swarm(shards="all", aggr_clients=["a", "b"]), sites=SITES, records=True)
    receivers = {
        entry.to for entries in outcome.sent.values() for entry in entries if entry.kind in ("update", "score")
    }
    assert receivers == {"a", "b"}


@pytest.mark.parametrize("clip_norm", [None, 1000])
@pytest.mark.parametrize("min_clients", [0, 2])
def test_a_nan_that_one_owner_finds_is_refused_by_all(monkeypatch, clip_norm, min_clients):
    """Site b is dishonest: it gets a NaN past its own checks, into the last shard."""
    cut = dealing.cut

    async def with_nan(model, pieces):
        shard = await cut(model, pieces)
        values = shard.data.view(np.float32)
        if pieces[-1].offset + pieces[-1].length == model.layout.nbytes and values[-1] == 2:
            return dealing.as_model(np.append(values[:-1], np.float32("nan")).view(np.uint8))
        return shard

    monkeypatch.setattr("ccwf.runtime.shards.float_round.cut", with_nan)
    outcome = run_job(Swarm(shards="all", clip_norm=clip_norm, min_clients=min_clients))
    if min_clients:
        assert outcome.model()["w"].tolist() == [2.5] * 3
        assert outcome.rounds[0]["absent"] == {"b": "its update was refused: tensor 'w' holds NaN"}
    else:
        assert "the update of b was refused: tensor 'w' holds NaN" in str(outcome.error)


@pytest.mark.parametrize(("shards", "times"), [("all", 1), (2, 2)])
def test_under_clip_norm_an_owner_keeps_its_shards_only_if_they_are_small(shards, times):
    def model(ctx):
        return {"w": np.zeros(6 * average.BLOCK, np.float32)}

    outcome = run_job(Swarm(shards=shards, clip_norm=1), sites=tuple("abcdef"), model=model, records=True)
    sent = sum(entry.bytes for entry in outcome.sent["f"] if entry.kind == "update" and entry.to == "a")
    assert sent == pytest.approx(times * 24 * average.BLOCK / (6 if shards == "all" else shards), rel=0.01)
    assert np.linalg.norm(outcome.model()["w"]) == pytest.approx(1, rel=0.01)


def test_a_step_that_overflows_fails_before_any_site_is_given_its_model():
    scored = []

    def evaluate(weights, ctx):
        scored.append(weights)
        return ccwf.Result(metrics={"accuracy": 1}, examples=1)

    outcome = run_job(Swarm(shards="all", strategy={"use": "fedavgm", "lr": 1e300}), model=large, evaluate=evaluate)
    assert "tensor 'w' holds infinity" in str(outcome.error)
    assert not scored


def test_pieces_do_not_pile_up_before_a_slow_step(monkeypatch):
    monkeypatch.setattr(reducer, "MAX_WAITING", 2)
    monkeypatch.setattr(reducer, "LARGE", 0)
    monkeypatch.setattr(dealing, "MIN_PIECE", 2**17)
    place = reducer.ShardReducer.place
    waiting = Counter()
    most = []

    async def counted(self, piece, reduced, offload, *, is_own):
        async def load():
            waiting[self] += 1
            most.append(waiting[self])
            return await reduced.load()

        await place(self, piece, SimpleNamespace(load=load), offload, is_own=is_own)
        waiting[self] -= 1

    monkeypatch.setattr(reducer.ShardReducer, "place", counted)
    assert run_job(Swarm(strategy="fedavgm"), sites=SITES, model=large).error is None
    assert max(most) == 2


@pytest.mark.parametrize(("sites", "mib", "shares"), [(4, 64, True), (4, 65, False), (65, 1, False)])
def test_sites_in_one_process_share_for_their_record_only_if_memory_allows(sites, mib, shares):
    messenger = SimpleNamespace(shares_memory=True, is_recorded=True)
    assert one_process.needs_no_sharing(messenger, range(sites), mib * 2**20) != shares


class Erratic(ccwf.Strategy):
    """Its state differs from site to site, and its model does not yet."""

    slots = ("noise",)

    def apply(self, current, reduced, state, step):
        state["noise"] += random.random()
        return reduced


def test_sites_whose_results_differ_fail_before_anything_is_committed():
    outcome = run_job(Swarm(shards="all", strategy=f"{__name__}:Erratic"))
    assert "the strategy's state at b, c is not the one at a" in str(outcome.error)
    assert not outcome.rounds
    assert not any(outcome.files.values())


def test_a_first_model_that_a_site_changes_on_its_way_is_refused(monkeypatch):
    monkeypatch.setattr(spreading, "MIN_SPREAD", 0)
    monkeypatch.setattr(spreading, "as_model", lambda data: dealing.as_model(data + 1))
    assert "is not the one that a sent" in str(run_job(Swarm(shards="all")).error)


@pytest.mark.parametrize(
    ("arguments", "aggregator"),
    [
        ({"strategy": "fedadam", "clip_norm": 1, "min_clients": 2}, None),
        ({"aggr_clients": ["a", "b"]}, None),
        ({"aggr_clients": ["a", "b"], "min_clients": 2}, "a"),
        ({"shards": 1}, "a"),
        ({"aggr_clients": ["b"]}, "b"),
        ({"learn_task_timeout": 100}, "a"),
        ({"min_responses_required": 2}, "a"),
        ({"strategy": f"{__name__}:Erratic"}, "a"),
        ({"strategy": {"use": "fedopt", "optimizer": {"use": "Adam"}}}, "a"),
    ],
)
def test_when_auto_shares_a_large_model(monkeypatch, arguments, aggregator):
    monkeypatch.setattr(swarm, "LARGE_MODEL", 11)
    assert run_job(Swarm(**arguments)).rounds[0]["aggregator"] == aggregator


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ({"shards": 0}, "at least 1"),
        ({"shards": 2, "learn_task_timeout": 5}, "cannot be 2 with learn_task_timeout"),
        ({"shards": "all", "min_responses_required": 2}, "cannot be all with min_responses_required"),
    ],
)
def test_shards_that_cannot_be_had_are_refused(arguments, fault):
    [(argument, text)] = Swarm(**arguments).check()
    assert argument == "shards"
    assert fault in text
