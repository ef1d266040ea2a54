"""Logistic regression with scikit-learn. What travels between the sites is the estimator's coefficients."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import SGDClassifier

import ccwf

Array = NDArray[Any]


def initial_model(ctx: ccwf.Context) -> ccwf.Weights:
    rows = 1 if ctx.params["classes"] == 2 else ctx.params["classes"]  # as scikit-learn has it
    return {"coef": np.zeros((rows, ctx.params["features"])), "intercept": np.zeros(rows)}


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = site_data(ctx, "train")
    model = estimator(weights, ctx)
    for _ in range(ctx.params["epochs"]):
        model.partial_fit(x, y)  # unlike fit, it keeps the classes that this site has no example of
    return ccwf.Result(weights={"coef": model.coef_, "intercept": model.intercept_}, examples=len(y))


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = site_data(ctx, "test")
    return ccwf.Result(examples=len(y), metrics={"accuracy": estimator(weights, ctx).score(x, y)})


def estimator(weights: ccwf.Weights, ctx: ccwf.Context) -> Any:
    model = SGDClassifier(loss="log_loss", learning_rate="constant", eta0=ctx.params["lr"], random_state=ctx.seed)
    model.classes_ = np.arange(ctx.params["classes"])
    model.coef_, model.intercept_ = weights["coef"], weights["intercept"]
    return model


def site_data(ctx: ccwf.Context, part: str) -> tuple[Array, Array]:
    """The features and labels of this site's "train" or "test" rows."""
    if part not in ctx.cache:  # the cache may be empty at any task
        rows = read_csv(ctx.data / f"{part}.csv", ctx) if ctx.data else made_up(ctx, part)
        ctx.cache[part] = (rows[:, :-1] - ctx.params["center"]) / ctx.params["scale"], rows[:, -1].astype(int)
    x, y = ctx.cache[part]
    return x, y


def read_csv(path: Path, ctx: ccwf.Context) -> Array:
    """The text of an error goes to the server, so these quote nothing from the file."""
    features, classes = ctx.params["features"], ctx.params["classes"]
    rows = np.genfromtxt(path, delimiter=",", ndmin=2, encoding="utf-8-sig")  # what is no number becomes NaN
    rows = rows[1:] if np.isnan(rows[:1]).all() else rows  # a header
    if rows.shape[1] != features + 1:
        raise ValueError(f"{path.name} has {rows.shape[1]} columns, but job.yaml says {features} features and a class")
    if bad := np.sum(~np.isfinite(rows).all(axis=1) | ~np.isin(rows[:, -1], range(classes))):
        raise ValueError(f"{path.name}: in {bad} rows, a value is no number or the class is not 0 to {classes - 1}")
    return rows


def made_up(ctx: ccwf.Context, part: str) -> Array:
    """Points around one centre for each class. Each site has the classes in proportions of its own."""
    if not ctx.params["make_up_data"]:
        raise ValueError("this site has no data: give --data to a simulation, or set data in its kit's settings.yaml")
    features, classes = ctx.params["features"], ctx.params["classes"]
    centres = np.random.default_rng(ctx.job_seed).normal(size=(classes, features))
    rng = np.random.default_rng([ctx.job_seed, *ctx.site.encode()])
    y = rng.choice(classes, 250, p=rng.dirichlet(np.ones(classes)))
    rows = np.column_stack([centres[y] + rng.normal(scale=1.5, size=(len(y), features)), y])
    return rows[:200] if part == "train" else rows[200:]
