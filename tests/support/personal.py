"""A job's code whose model has a tensor for each site to keep. It is also copied into job folders, as their task."""

import numpy as np

import ccwf

LOCAL = ["own.*"]
ROUNDS = 4
BEST_ROUND = 1


def initial_model(ctx):
    numbers = np.random.default_rng(0).random
    return {"first": numbers(4), "own.scale": numbers(ctx.params.get("size", 4)), "last": numbers(4)}


def train(weights, ctx):
    """Each tensor depends on the others, and on every earlier round at this site."""
    if ctx.round == ctx.params.get("fails_in"):
        raise ValueError("on purpose")
    own = weights["own.scale"]
    own += np.random.default_rng(ctx.seed).random(own.size) + weights["first"][0] / 7
    weights["first"] += own[:4] / 3
    weights["last"] += 1
    return ccwf.Result(weights=weights, examples=ctx.sites.index(ctx.site) + 1)


def fingerprint(weights):
    return float(sum(place * value.sum() for place, value in enumerate(weights.values(), 1)))


def evaluate(weights, ctx):
    return ccwf.Result(metrics={"goal": int(ctx.round == BEST_ROUND), "fingerprint": fingerprint(weights)})


def assert_scores_as_recorded(result, model_of, sites):
    """`model_of(site, which)` must be the very model that the site scored in that model's round."""
    rounds = result.workflows[0]["rounds"]
    assert result.models["best"]["round"] == BEST_ROUND < result.models["last"]["round"]
    for which in ("last", "best"):
        scores = rounds[result.models[which]["round"]]["scores"]
        found = {site: fingerprint(model_of(site, which)) for site in sites}
        assert found == {site: scores[site]["metrics"]["fingerprint"] for site in sites}
        assert len(set(found.values())) == len(sites)
