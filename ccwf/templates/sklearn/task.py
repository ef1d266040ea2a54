"""Logistic regression with scikit-learn. What travels between the sites is the estimator's coefficients."""

from typing import Any

import numpy as np
from rows import initial_moments, scaled, scoring_rows, training_rows
from sklearn.linear_model import SGDClassifier

import ccwf


def initial_model(ctx: ccwf.Context) -> ccwf.Weights:
    classes = len(ctx.params["classes"])
    outputs = 1 if classes == 2 else classes  # as scikit-learn has it
    coef = np.zeros((outputs, len(ctx.params["features"])))
    return {"coef": coef, "intercept": np.zeros(outputs), "moments": initial_moments(ctx)}


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y, moments = training_rows(weights, ctx)
    if len(y) == 0:
        return ccwf.Result(examples=0)
    model = estimator(weights, ctx)
    for _ in range(ctx.params["epochs"]):
        model.partial_fit(x, y)  # unlike fit, it keeps the classes that this site has no example of
    trained = {"coef": model.coef_, "intercept": model.intercept_, "moments": moments}
    return ccwf.Result(weights=trained, examples=len(y))


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = scoring_rows(ctx)
    if len(y) == 0:
        return ccwf.Result(examples=0)
    return ccwf.Result(examples=len(y), metrics={"accuracy": estimator(weights, ctx).score(scaled(x, weights), y)})


def estimator(weights: ccwf.Weights, ctx: ccwf.Context) -> Any:
    model = SGDClassifier(loss="log_loss", learning_rate="constant", eta0=ctx.params["lr"], random_state=ctx.seed)
    model.classes_ = np.arange(len(ctx.params["classes"]))
    model.coef_ = weights["coef"]
    model.intercept_ = weights["intercept"]
    return model
