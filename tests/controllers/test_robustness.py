import runpy
from collections import defaultdict
from dataclasses import replace

import numpy as np
import yaml

from ccwf.controllers import FedAvg
from tests.end_to_end.harness import ROOT
from tests.support.federation import run_job

DIGITS = ROOT / "jobs" / "digits"


def test_median_and_trimmed_mean_hold_the_accuracy_that_one_bad_site_in_five_takes_from_fedavg():
    task = runpy.run_path(DIGITS / "task.py")
    params = yaml.safe_load((DIGITS / "job.yaml").read_text())["params"] | {"mix": 1, "epochs": 1}
    caches = defaultdict(dict)

    def train(weights, ctx):
        result = task["train"](weights, replace(ctx, cache=caches[ctx.site]))
        if ctx.site == "c":
            rng = np.random.default_rng(ctx.seed)
            result.weights = {name: rng.normal(0, 10, w.shape).astype(w.dtype) for name, w in weights.items()}
        return result

    def accuracy(strategy):
        outcome = run_job(
            FedAvg(num_rounds=15, strategy=strategy),
            sites="abcde",
            model=task["initial_model"],
            train=train,
            evaluate=lambda weights, ctx: task["evaluate"](weights, replace(ctx, cache=caches[ctx.site])),
            params=params,
        )
        assert outcome.error is None
        return outcome.rounds[-1]["metrics"]["accuracy"]

    found = {strategy: accuracy(strategy) for strategy in ("fedavg", "median", "trimmed_mean")}
    print(found)
    assert found["fedavg"] < 0.7
    assert min(found["median"], found["trimmed_mean"]) > 0.92
