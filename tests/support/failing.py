"""A job of `toy`'s code that fails in a given round, and the models that it has committed by then."""

import numpy as np

from tests.end_to_end import plain, toy
from tests.end_to_end.harness import write_job

_CODE = """
def train(weights, ctx):
    if ctx.round == ctx.params["fails_in"]:
        raise ValueError("on purpose")
    return toy.train(weights, ctx)
"""
FIRST_IS_BEST = {"key_metric": "rising", "key_metric_mode": "min"}


def failing_job(parent, *workflows, fails_in=2, size=toy.SMALL, **keys):
    return write_job(parent, _CODE, workflows, {"fails_in": fails_in, "size": size}, **keys)


def assert_is_model_of_round(weights, round, sites):
    start = {"w": np.random.default_rng(0).standard_normal(weights["w"].size, np.float32)}
    expected = plain.swarm(toy.train, start, tuple(sites), round + 1).models[round]
    np.testing.assert_allclose(weights["w"], expected["w"], atol=1e-5)
