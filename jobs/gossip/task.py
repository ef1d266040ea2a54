"""Softmax regression on synthetic points. Each site has only some of the classes, so none can learn them alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import ccwf

CLASSES = 8
FEATURES = 16
POINTS = 200
Array = NDArray[Any]


def initial_model(ctx: ccwf.Context) -> ccwf.Weights:
    return {"weight": np.zeros((FEATURES, CLASSES), np.float32)}


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = _points(ctx, test=False)
    weight = weights["weight"]
    for _ in range(ctx.params["steps"]):
        weight = weight - ctx.params["lr"] * x.T @ (_softmax(x @ weight) - np.eye(CLASSES)[y]) / len(y)
    return ccwf.Result(weights={"weight": weight}, examples=len(y))


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = _points(ctx, test=True)
    return ccwf.Result(examples=len(y), metrics={"accuracy": np.mean((x @ weights["weight"]).argmax(axis=1) == y)})


def _points(ctx: ccwf.Context, test: bool) -> tuple[Array, Array]:
    """This site's points and their classes. The classes are dealt out to the sites in turn, and shared if too few."""
    centres = np.random.default_rng(ctx.job_seed).normal(size=(CLASSES, FEATURES))
    index = ctx.sites.index(ctx.site)
    rng = np.random.default_rng([ctx.job_seed, index + 1, test])
    y = rng.choice(np.arange(index % CLASSES, CLASSES, len(ctx.sites)), POINTS)
    return centres[y] + rng.normal(size=(POINTS, FEATURES)), y


def _softmax(logits: Array) -> Array:
    exp = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities: Array = exp / exp.sum(axis=1, keepdims=True)
    return probabilities
