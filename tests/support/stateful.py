"""A job's code whose model depends on `ctx.state`, and which a test can stop at any task. It is copied into jobs."""

import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import ccwf
from ccwf.controllers import Cyclic, Swarm


def initial_model(ctx):
    return {"w": np.random.default_rng(0).standard_normal(ctx.params["size"], np.float32)}


def train(weights, ctx):
    gates = Path(ctx.params["gates"])
    with (gates / "trained").open("a") as trained:
        trained.write(f"{ctx.site} {ctx.round}\n")
    step = np.random.default_rng(ctx.seed).standard_normal(weights["w"].shape, np.float32)
    ctx.state["momentum"] = ctx.state.get("momentum", 0) / 2 + step + ctx.state.get("scored", 0)
    if _hold(gates / f"{ctx.site}-{ctx.round}") == b"fail":
        raise ValueError("the scanner is unplugged")
    time.sleep(ctx.params["seconds"])
    return ccwf.Result(weights={"w": weights["w"] / 2 + ctx.state["momentum"]}, examples=len(ctx.site))


def evaluate(weights, ctx):
    ctx.state["scored"] = ctx.state.get("scored", 0) + 1
    return ccwf.Result(examples=1, metrics={"first": weights["w"][0]})


def _hold(gate):
    """If the test has made a pipe of that name, wait until it closes its end."""
    with suppress(FileNotFoundError), gate.open("rb") as pipe:
        return pipe.read()


class _Gated(ccwf.ServerSideController):
    """The gate `configured-N` holds the server just before it counts the Nth config reply."""

    gates: str = os.devnull
    _replies = 0

    def process_config_reply(self, site, reply):
        self._replies += 1
        _hold(Path(self.gates, f"configured-{self._replies}"))
        return True


class GatedSwarm(Swarm, _Gated):
    pass


class GatedCyclic(Cyclic, _Gated):
    pass
