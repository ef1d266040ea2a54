"""Training code that does all that it is allowed to: odd tensors, changes in place, and a site with no examples."""

import ml_dtypes
import numpy as np

import ccwf

try:
    import toy  # in a job folder
except ImportError:
    from tests.end_to_end import toy

IDLE = "idle"
PEAK = 1  # the round whose model has the best `peak`


def initial_model():
    return toy.initial_model(ccwf.Context(params={"size": toy.BIG})) | {
        "counter": np.array(0, np.int64),
        "mask": np.array([True, False, True]),
        "half": np.full(5, 60_000, np.float16),  # twice this is more than float16 holds
        "brain": np.arange(6).astype(ml_dtypes.bfloat16),
        "scalar": np.array(0.5, np.float32),
        "empty": np.zeros((0, 3), np.float32),
        "strided": np.arange(12, dtype=np.float64).reshape(3, 4),
        "embedding": np.ones((2, 3), np.float32),
        "head": np.ones((2, 3), np.float32),
    }


def train(weights, ctx):
    _spoil(ctx)
    number = ctx.sites.index(ctx.site) + 1
    step = toy.train(weights, ctx)
    weights["w"][...] = step.weights["w"]
    weights["counter"] += number
    weights["half"] -= np.float16(64 * number)
    weights["brain"] += ml_dtypes.bfloat16(number)
    weights["scalar"] *= number
    weights["strided"] = np.asfortranarray(weights["strided"] + number)[::-1]
    weights["embedding"] += number
    weights["head"] = weights["embedding"]
    ctx.cache["returned"] = weights
    return ccwf.Result(weights=weights, examples=0 if ctx.site == IDLE else step.examples)


def evaluate(weights, ctx):
    _spoil(ctx)
    result = toy.evaluate(weights, ctx)
    weights["w"][...] = np.nan
    return ccwf.Result(examples=1, metrics=result.metrics | {"peak": -abs(ctx.round - PEAK)})


def _spoil(ctx):
    for value in ctx.cache.pop("returned", {}).values():
        value[...] = 0
