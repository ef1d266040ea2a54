"""Softmax regression in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import ccwf

Array = NDArray[Any]


def initial_model(ctx: ccwf.Context) -> ccwf.Weights:
    features, classes = ctx.params["features"], ctx.params["classes"]
    return {"weight": np.zeros((features, classes), np.float32), "bias": np.zeros(classes, np.float32)}


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = site_data(ctx, "train")
    weight, bias = weights["weight"], weights["bias"]
    for _ in range(ctx.params["steps"]):
        error = softmax(x @ weight + bias) - np.eye(len(bias))[y]
        weight = weight - ctx.params["lr"] * x.T @ error / len(y)
        bias = bias - ctx.params["lr"] * error.mean(axis=0)
    return ccwf.Result(weights={"weight": weight, "bias": bias}, examples=len(y))


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = site_data(ctx, "test")
    predicted = (x @ weights["weight"] + weights["bias"]).argmax(axis=1)
    return ccwf.Result(examples=len(y), metrics={"accuracy": np.mean(predicted == y)})


def softmax(logits: Array) -> Array:
    exp = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(exp / exp.sum(axis=1, keepdims=True))


def site_data(ctx: ccwf.Context, part: str) -> tuple[Array, Array]:
    """The features and labels of this site's "train" or "test" rows."""
    if part not in ctx.cache:  # the cache may be empty at any task
        rows = np.loadtxt(ctx.data / f"{part}.csv", delimiter=",", ndmin=2) if ctx.data else made_up(ctx, part)
        ctx.cache[part] = rows[:, :-1], rows[:, -1].astype(int)
    x, y = ctx.cache[part]
    return x, y


def made_up(ctx: ccwf.Context, part: str) -> Array:
    """Points around one centre for each class. Each site has the classes in proportions of its own."""
    features, classes = ctx.params["features"], ctx.params["classes"]
    centres = np.random.default_rng(ctx.job_seed).normal(size=(classes, features))
    rng = np.random.default_rng([ctx.job_seed, *ctx.site.encode()])
    y = rng.choice(classes, 250, p=rng.dirichlet(np.ones(classes)))
    rows = np.column_stack([centres[y] + rng.normal(scale=1.5, size=(len(y), features)), y])
    return rows[:200] if part == "train" else rows[200:]
