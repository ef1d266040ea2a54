"""The training code of the test jobs. Its weights are random, so a slice of them occurs nowhere by chance."""

import zlib

import numpy as np

import ccwf

BIG = 400_000  # float32 values: three full chunks and a part of a fourth
SMALL = 1_000  # few enough to ride inside a message


def initial_model(ctx):
    return {"w": np.random.default_rng(0).standard_normal(ctx.params["size"], np.float32)}


def train(weights, ctx):
    """Steps do not commute, and sites weigh differently, so neither a wrong order nor a plain mean goes unnoticed."""
    number = ctx.sites.index(ctx.site) + 1
    noise = np.random.default_rng([number, ctx.round]).standard_normal(weights["w"].shape, np.float32)
    return ccwf.Result(weights=weights | {"w": weights["w"] / 2 + noise}, examples=7 * number + ctx.round)


def evaluate(weights, ctx):
    return ccwf.Result(examples=1, metrics={"fingerprint": fingerprint(weights), "rising": ctx.round})


def fingerprint(weights):
    parts = (f"{name} {value.dtype} {value.shape}".encode() + value.tobytes() for name, value in weights.items())
    return zlib.crc32(b"".join(sorted(parts)))
