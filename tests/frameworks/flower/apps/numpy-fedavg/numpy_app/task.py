"""Softmax regression on handwritten digits."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

HELD_OUT = 297


@cache
def digits():
    """Read from scikit-learn's file, because importing scikit-learn takes longer than the whole run."""
    table = np.loadtxt(Path(find_spec("sklearn").origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    return table[:, :-1] / 16, table[:, -1].astype(np.int64)


def held_out():
    pixels, labels = digits()
    return pixels[:HELD_OUT], labels[:HELD_OUT]


def partition(node_config):
    """A node's rows. Later nodes have more of them, so a mean with the wrong weights gives another model."""
    index, count = node_config["partition-id"], node_config["num-partitions"]
    pixels, labels = digits()
    shares = np.cumsum([0, *range(count, 2 * count)])
    edges = HELD_OUT + shares * (len(labels) - HELD_OUT) // shares[-1]
    rows = slice(edges[index], edges[index + 1])
    return pixels[rows], labels[rows]


def first_model():
    return [np.zeros((64, 10)), np.zeros(10)]


def probabilities(model, pixels):
    scores = pixels @ model[0] + model[1]
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def descend(model, pixels, labels, steps, rate):
    for _ in range(steps):
        errors = (probabilities(model, pixels) - np.eye(10)[labels]) / len(labels)
        model = [model[0] - rate * pixels.T @ errors, model[1] - rate * errors.sum(axis=0)]
    return model


def score(model, pixels, labels):
    found = probabilities(model, pixels)
    loss = -np.log(found[np.arange(len(labels)), labels]).mean()
    return {"loss": float(loss), "accuracy": float((found.argmax(axis=1) == labels).mean())}
