"""The jobs of the privacy benchmark, and `dp_sgd` in plain NumPy, which is quick enough to search for settings."""

import importlib.util
import math
import os
from functools import cache
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

import ccwf

ROOT = Path(__file__).parents[3]
DELTA = 1e-5
COUNT_SHARE = 0.05


class Split:
    """One job's data, as `job.seed` splits them."""

    def __init__(self, job, seed):
        self.job, self.seed = job, seed
        self.folder, self.sites = JOBS[job]
        self.data = Path(os.environ["CCWF_HEART_DATA"]) if job == "heart" else None
        self._task = _task_of(self.folder)
        contexts = [ccwf.Context(site=site, sites=self.sites, data=self.data, job_seed=seed) for site in self.sites]
        parts = [self._task.site_data(ctx) for ctx in contexts]
        self._train, self._test = (
            tuple(map(np.concatenate, zip(*(each[part] for each in parts), strict=True))) for part in ("train", "test")
        )

    def accuracy(self, weights):
        """On the test rows of all sites together."""
        x, y = self._test
        guess = self._task.logits(weights, x) > 0 if self.job == "heart" else (x @ weights["weight"]).argmax(axis=1)
        return float(np.mean(guess == y))

    def reference_accuracy(self):
        """That of scikit-learn's logistic regression, nearly unpenalised, on the pooled rows."""
        return LogisticRegression(C=100, max_iter=2000).fit(*self._train).score(*self._test)

    def train(self, rho, clip, lr, num_rounds, rng):
        """With a `rho` of infinity there is no noise, and with such a `clip` no clipping."""

        def noise(norm, share, shape):  # of all sites together
            return rng.normal(0, norm * math.sqrt(len(self.sites) / (2 * rho * share)), shape) if rho < math.inf else 0

        ctx = ccwf.Context(cache={"data": {"train": self._train}})
        weights = self._task.initial_model(ctx)
        count_noise = math.sqrt(len(self.sites) / (2 * rho * COUNT_SHARE))
        patients = max(len(self._train[1]) + noise(1, COUNT_SHARE, ()), count_noise, 1)
        for _ in range(num_rounds):
            [(rows, ids)] = self._task.gradients(weights, ctx)
            flat = {name: each.reshape(len(ids), -1) for name, each in rows.items()}
            norms = np.sqrt(sum(np.einsum("ij,ij->i", each, each) for each in flat.values()))
            factors = np.minimum(1, clip / np.maximum(norms, 1e-30))
            for name, each in flat.items():
                total = factors @ each + noise(clip, (1 - COUNT_SHARE) / num_rounds, each.shape[1])
                weights[name] -= lr * total.reshape(weights[name].shape) / patients
        return weights


JOBS = {
    "heart": (ROOT / "jobs/heart-private", ("cleveland", "hungarian", "switzerland", "va")),
    "digits": (Path(__file__).parent / "digits", tuple(f"site-{number}" for number in range(1, 11))),
}


@cache
def _task_of(folder):
    spec = importlib.util.spec_from_file_location("task", folder / "task.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
