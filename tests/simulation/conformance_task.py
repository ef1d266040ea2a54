"""The functions of the conformance job. Each site leaves its number in all the places that a process has."""

import os
from pathlib import Path

import numpy as np

import ccwf

LINES = 1500  # of 1,000 characters, which the first site prints in one task
POOLING_ROUND = 2
NUMBER = None
CALLS = []
np.random.seed(5)


def train(weights, ctx):
    global NUMBER
    import toy

    number = ctx.sites.index(ctx.site)
    NUMBER = number if NUMBER is None else NUMBER
    CALLS.append(ctx.round)
    if len(CALLS) == 1 and number == 0:
        print("\n".join(f"{line:<1000}" for line in range(LINES)))
    metrics = {
        "variable": NUMBER,
        "calls": len(CALLS),
        "helper": vars(toy).setdefault("NUMBER", number),
        "file": first_written(Path("here.txt"), number),
        "file_beside_module": first_written(Path(__file__).with_name("beside.txt"), number),
        "environment": int(os.environ.setdefault("CONFORMANCE_NUMBER", str(number))),
        "draw": np.random.random(),
        "workdir": ctx.workdir.is_dir() and ctx.workdir.parent.name == ctx.site,
    }
    if ctx.round == POOLING_ROUND:
        metrics = {"auc": ccwf.AUC([0, 1], [number, number + 0.5]), "sites": ccwf.Sum(1)}
    return ccwf.Result(weights={"w": weights["w"] + 1}, metrics=metrics)


def first_written(path, number):
    if not path.exists():
        path.write_text(str(number))
    return int(path.read_text())
