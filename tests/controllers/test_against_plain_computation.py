"""Whatever the sites, the weights and the order of arrival, the engine computes what a plain loop does."""

import ml_dtypes
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import ccwf
from ccwf.controllers import Cyclic, Swarm
from tests.support.federation import run_job

DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.int8, np.bool_]
SHAPES = [(), (0,), (1,), (3, 2), (20_000,), (150_001,)]  # inline, pulled, and over one chunk

cases = given(
    counts=st.lists(st.integers(0, 10_000), min_size=2, max_size=7).filter(any),
    tensors=st.lists(st.tuples(st.sampled_from(DTYPES), st.sampled_from(SHAPES)), min_size=1, max_size=4),
    rounds=st.integers(1, 3),
    arrival=st.integers(0, 2**32),
)
quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)


def initial(tensors):
    rng = np.random.default_rng(0)
    return {f"t{i}": np.asarray(rng.normal(0, 5, shape)).astype(dtype) for i, (dtype, shape) in enumerate(tensors)}


def step(weights, rank, round):
    """It does not commute, so a site out of turn shows."""
    rng = np.random.default_rng([rank, round])
    return {
        name: np.asarray(value.astype(np.float64) * 0.5 + rng.normal(0, 5, value.shape)).astype(value.dtype)
        for name, value in weights.items()
    }


def run(controller, counts, tensors, arrival):
    def train(weights, ctx):
        rank = ctx.sites.index(ctx.site)
        return ccwf.Result(weights=step(weights, rank, ctx.round), examples=counts[rank])

    sites = [f"s{9 - rank}" for rank in range(len(counts))]  # the job's order is not the alphabet's
    return run_job(controller, sites=sites, model=lambda ctx: initial(tensors), train=train, seed=arrival)


def assert_everywhere(outcome, expected):
    assert outcome.error is None
    for files in outcome.files.values():
        assert files["last"].keys() == expected.keys()
        for name, value in expected.items():
            found = files["last"][name]
            assert (found.dtype, found.shape, found.tobytes()) == (value.dtype, value.shape, value.tobytes())


@quick
@cases
def test_a_swarm_equals_a_plain_weighted_average(counts, tensors, rounds, arrival):
    weights = initial(tensors)
    for round in range(rounds):
        updates = [(count, step(weights, rank, round)) for rank, count in enumerate(counts)]
        for name, value in weights.items():
            mean = sum(count * update[name].astype(np.float64) for count, update in updates) / sum(counts)
            weights[name] = np.asarray(np.rint(mean) if value.dtype.kind in "ib" else mean).astype(value.dtype)
    assert_everywhere(run(Swarm(num_rounds=rounds), counts, tensors, arrival), weights)


@quick
@cases
def test_a_cycle_equals_training_at_each_site_in_turn(counts, tensors, rounds, arrival):
    weights = initial(tensors)
    for round in range(rounds):
        for rank, count in enumerate(counts):
            weights = step(weights, rank, round) if count else weights
    assert_everywhere(run(Cyclic(num_rounds=rounds), counts, tensors, arrival), weights)
