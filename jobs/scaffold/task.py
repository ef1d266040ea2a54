"""Linear regression on synthetic rows. Each site has its own slopes and scales, so local steps pull the sites apart."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import ccwf

FEATURES = 5
ROWS = (100, 50, 200)  # of the sites, in turn
Array = NDArray[np.float64]


def initial_model(ctx: ccwf.Context) -> ccwf.Weights:
    return {"slopes": np.zeros(FEATURES)}


def local_steps(given: dict[str, ccwf.Weights], ctx: ccwf.Context) -> dict[str, Any]:
    """Take gradient steps that the variates correct, and renew this site's own variate by the paper's option II."""
    lr, steps = ctx.params["lr"], ctx.params["steps"]
    x, y = rows(ctx.sites.index(ctx.site), ctx.job_seed)
    start = given["model"]
    control = {name: given["control"].get(name, 0) for name in start}  # all variates start at zero
    own = ctx.state.get("control", dict.fromkeys(start, 0))
    weights = start
    for _ in range(steps):
        gradient = gradients(weights, x, y)
        weights = {name: weights[name] - lr * (gradient[name] - own[name] + control[name]) for name in start}
    change = {name: weights[name] - start[name] for name in start}
    ctx.state["control"] = {name: own[name] - control[name] - change[name] / (steps * lr) for name in start}
    return {"examples": len(y), "change": change, "control": ctx.state["control"]}


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    """The error on the training rows, which is what the algorithm minimises. A real job would score held-out ones."""
    x, y = rows(ctx.sites.index(ctx.site), ctx.job_seed)
    return ccwf.Result(examples=len(y), metrics={"mse": np.mean((x @ weights["slopes"] - y) ** 2)})


def gradients(weights: ccwf.Weights, x: Array, y: Array) -> ccwf.Weights:
    return {"slopes": x.T @ (x @ weights["slopes"] - y) / len(y)}


def rows(index: int, seed: int) -> tuple[Array, Array]:
    """The features and targets of the site with that index."""
    rng = np.random.default_rng([seed, index])
    count = ROWS[index % len(ROWS)]
    x = rng.normal(size=(count, FEATURES)) * rng.uniform(0.5, 3, FEATURES)
    return x, x @ rng.normal(1, 1, FEATURES) + rng.normal(0, 0.1, count)
