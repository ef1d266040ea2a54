"""Handwritten digits with differential privacy: a linear classifier, for which each image is one patient."""

import functools

import numpy as np
from sklearn.datasets import load_digits

SIDE = 8
DIGITS = 10
TEST_FRACTION = 0.25


def initial_model(ctx):
    return {"weight": np.zeros((SIDE * SIDE, DIGITS))}


def gradients(weights, ctx):
    x, y = site_data(ctx)["train"]
    scores = x @ weights["weight"]
    shares = np.exp(scores - scores.max(axis=1, keepdims=True))
    error = shares / shares.sum(axis=1, keepdims=True) - np.eye(DIGITS)[y]
    yield {"weight": x[:, :, None] * error[:, None, :]}, np.arange(len(y))


@functools.cache
def features():
    """Each image less its own mean, at length 1. No image affects another's features."""
    images, labels = load_digits(return_X_y=True)
    x = images - images.mean(axis=1, keepdims=True)
    return x / np.linalg.norm(x, axis=1, keepdims=True), labels


def site_data(ctx):
    if "data" not in ctx.cache:
        ctx.cache["data"] = load(ctx)
    return ctx.cache["data"]


def load(ctx):
    """This site's "train" and "test" parts. The shuffle stands for how patients came to be at their sites."""
    x, y = features()
    rows = np.random.default_rng(ctx.job_seed).permutation(len(y))
    test, train = np.split(rows, [int(TEST_FRACTION * len(y))])
    own = slice(sorted(ctx.sites).index(ctx.site), None, len(ctx.sites))
    return {"train": (x[train[own]], y[train[own]]), "test": (x[test[own]], y[test[own]])}
