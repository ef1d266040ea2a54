"""Softmax regression in NumPy."""

import numpy as np
from rows import Array, initial_moments, scaled, scoring_rows, training_rows

import ccwf


def initial_model(ctx: ccwf.Context) -> ccwf.Weights:
    features = len(ctx.params["features"])
    classes = len(ctx.params["classes"])
    return {"weight": np.zeros((features, classes)), "bias": np.zeros(classes), "moments": initial_moments(ctx)}


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y, moments = training_rows(weights, ctx)
    if len(y) == 0:
        return ccwf.Result(examples=0)
    weight = weights["weight"]
    bias = weights["bias"]
    for _ in range(ctx.params["steps"]):
        error = softmax(x @ weight + bias) - np.eye(len(bias))[y]
        weight = weight - ctx.params["lr"] * x.T @ error / len(y)
        bias = bias - ctx.params["lr"] * error.mean(axis=0)
    return ccwf.Result(weights={"weight": weight, "bias": bias, "moments": moments}, examples=len(y))


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = scoring_rows(ctx)
    if len(y) == 0:
        return ccwf.Result(examples=0)
    predicted = (scaled(x, weights) @ weights["weight"] + weights["bias"]).argmax(axis=1)
    return ccwf.Result(examples=len(y), metrics={"accuracy": np.mean(predicted == y)})


def softmax(logits: Array) -> Array:
    exp = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(exp / exp.sum(axis=1, keepdims=True))
