"""The code of the simulated job. Its model shows whose update went into which round."""

import numpy as np

import ccwf

MAX_ROUNDS = 4
MAX_SITES = 4
FROZEN = np.arange(9000.0)


def model(ctx):
    left_out = {"frozen": FROZEN.copy()} if ctx.params["frozen"] else {}
    return {"w": np.zeros(ctx.params["size"]), "marks": np.zeros((MAX_ROUNDS, MAX_SITES))} | left_out


def train(weights, ctx):
    """`marks` gets the site's mark for the round, and `w` depends on every earlier task through `state`."""
    rank = ctx.sites.index(ctx.site)
    ctx.state["momentum"] = 0.5 * ctx.state.get("momentum", 0) + weights["w"][:4] + ctx.state.get("scored", 0)
    weights["marks"][ctx.round, rank] += 1
    weights["w"] += np.random.default_rng(ctx.seed).random() + ctx.state["momentum"].sum() / 100
    weights.pop("frozen", None)
    return ccwf.Result(weights=weights, examples=rank + 1)


def evaluate(weights, ctx):
    ctx.state["scored"] = ctx.state.get("scored", 0) + 1
    return ccwf.Result(metrics={"m": (2, 3, 1, 0)[ctx.round], "w": weights["w"][0]})
