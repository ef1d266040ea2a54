"""Its result depends on all that a job stores, and its arithmetic is exact, so that every machine agrees."""

import os
import threading

import numpy as np

import ccwf

WRITING = "CCWF_WRITING_SAMPLES" in os.environ


def initial_model(ctx):
    return {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "steps": np.zeros((), np.int64)}


def train(weights, ctx):
    if ctx.round < 2 and not WRITING:
        raise RuntimeError("this round was stored, and is trained again")
    if ctx.round == 1 and ctx.params["stop"] == "fail" and ctx.site == "south":
        raise ValueError("on purpose")
    if ctx.round == 2 and ctx.params["stop"] == "hang" and WRITING:
        threading.Event().wait()
    speed = ctx.state.get("speed", np.zeros(3, np.float32)) / 2 + ctx.seed % 8
    ctx.state.update(speed=speed, plain=[None, True, 2**70, 0.5, ctx.site, b"\0", (ctx.round,), {1: np.int8(2)}])
    ctx.log("speed", speed[0])
    trained = {"w": weights["w"] / 2 + speed, "steps": weights["steps"] + 1}
    return ccwf.Result(weights=trained, examples=1 if ctx.site == "north" else 3, metrics={"loss": 0.5})


def evaluate(weights, ctx):
    return ccwf.Result(examples=2, metrics={"earliness": -int(weights["steps"]), "sum": weights["w"].sum()})
