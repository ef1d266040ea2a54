"""Handwritten digits: a network with one hidden layer, at sites that each see mostly a few of the ten digits."""

import numpy as np
from numpy.typing import NDArray

import ccwf

Floats = NDArray[np.float32]
Labels = NDArray[np.int64]

PIXELS = 64
DIGITS = 10
TEST_FRACTION = 0.25
VALIDATION_FRACTION = 0.1


def initial_model(ctx: ccwf.Context) -> ccwf.Weights:
    rng = np.random.default_rng(ctx.seed)
    hidden = ctx.params["hidden"]
    return {
        "hidden.weight": rng.normal(0, np.sqrt(2 / PIXELS), (PIXELS, hidden)).astype(np.float32),
        "hidden.bias": np.zeros(hidden, np.float32),
        "output.weight": rng.normal(0, np.sqrt(1 / hidden), (hidden, DIGITS)).astype(np.float32),
        "output.bias": np.zeros(DIGITS, np.float32),
    }


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = site_data(ctx)["train"]
    rng = np.random.default_rng(ctx.seed)
    lr = ctx.params["lr"]
    batch_size = ctx.params["batch_size"]
    for _ in range(ctx.params["epochs"]):
        noisy = x + ctx.params["noise"] * rng.standard_normal(x.shape, np.float32)  # against overfitting
        # Batches of equal size: a last batch with a single image would take a full step on that image alone.
        for batch in np.array_split(rng.permutation(len(y)), max(len(y) // batch_size, 1)):
            gradient = gradients(weights, noisy[batch], y[batch])
            weights = {name: weights[name] - lr * gradient[name] for name in weights}
    _, log_probabilities = forward(weights, x)
    loss = -log_probabilities[np.arange(len(y)), y].mean()
    return ccwf.Result(weights=weights, examples=len(y), metrics={"loss": float(loss)})


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = site_data(ctx)[ctx.params["split"]]
    _, log_probabilities = forward(weights, x)
    accuracy = np.mean(log_probabilities.argmax(axis=1) == y)
    return ccwf.Result(examples=len(y), metrics={"accuracy": float(accuracy)})


def forward(weights: ccwf.Weights, x: Floats) -> tuple[Floats, Floats]:
    """The hidden layer's activations, and each digit's log-probability."""
    hidden = np.maximum(x @ weights["hidden.weight"] + weights["hidden.bias"], 0)
    logits = hidden @ weights["output.weight"] + weights["output.bias"]
    logits -= logits.max(axis=1, keepdims=True)
    return hidden, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def gradients(weights: ccwf.Weights, x: Floats, y: Labels) -> ccwf.Weights:
    """The gradient of the mean cross-entropy."""
    hidden, log_probabilities = forward(weights, x)
    d_logits = (np.exp(log_probabilities) - np.eye(DIGITS, dtype=np.float32)[y]) / len(y)
    d_hidden = (d_logits @ weights["output.weight"].T) * (hidden > 0)
    return {
        "hidden.weight": x.T @ d_hidden,
        "hidden.bias": d_hidden.sum(axis=0),
        "output.weight": hidden.T @ d_logits,
        "output.bias": d_logits.sum(axis=0),
    }


def site_data(ctx: ccwf.Context) -> dict[str, tuple[Floats, Labels]]:
    """This site's "train", "validation" and "test" parts. A real job would read them from ctx.data."""
    if "data" not in ctx.cache:  # the cache may be empty at any task
        ctx.cache["data"] = load(ctx)
    data: dict[str, tuple[Floats, Labels]] = ctx.cache["data"]
    return data


def load(ctx: ccwf.Context) -> dict[str, tuple[Floats, Labels]]:
    from sklearn.datasets import load_digits  # slow to import, and initial_model does not need it

    images, y = load_digits(return_X_y=True)
    x = (images / 8 - 1).astype(np.float32)  # pixels run from 0 to 16

    # job_seed, unlike seed, is the same everywhere, so all sites agree on who holds which image.
    rng = np.random.default_rng(ctx.job_seed)
    place = rng.permutation(len(y)) / len(y)
    parts = np.select(
        [place < TEST_FRACTION, place < TEST_FRACTION + VALIDATION_FRACTION], ["test", "validation"], "train"
    )
    # Line the images up by label, but for a fraction that goes anywhere, and cut the line into one piece per site.
    anywhere = rng.random(len(y)) < ctx.params["mix"]
    line = np.argsort(np.where(anywhere, rng.integers(DIGITS, size=len(y)), y) + rng.random(len(y)))

    data = {}
    for part in ("train", "validation", "test"):
        rows = line[parts[line] == part]
        rows = np.resize(rows, max(len(rows), len(ctx.sites)))  # with more sites than images, images repeat
        mine = np.array_split(rows, len(ctx.sites))[sorted(ctx.sites).index(ctx.site)]
        data[part] = x[mine], y[mine]
    return data
