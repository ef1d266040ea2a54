"""Choose the settings of `dp_sgd` for the privacy benchmark, on splits that the benchmark does not use.

python -m tests.benchmarks.privacy.settings JOB

It prints the best of a grid for each epsilon, and for training with neither noise nor clipping.
"""

import itertools
import math
import statistics
import sys

import numpy as np

from ccwf import PrivacyCost
from tests.benchmarks.privacy.plain import DELTA, Split

SEEDS = {"heart": range(100, 120), "digits": range(100, 103)}
# `reach` is lr * clip * num_rounds: how far the weights can move in all. It matters more than any one of the three.
GRIDS = {
    "heart": {"clip": (0.5, 1, 2), "reach": (2, 4, 8, 16), "num_rounds": (10, 30)},
    "digits": {"clip": (0.1, 0.4), "reach": (60, 120, 240, 480), "num_rounds": (30, 60)},
}
NO_NOISE = {"heart": ((0.1, 0.3, 1), (30, 300)), "digits": ((10, 30), (100, 1000))}  # lr, num_rounds


def candidates(job, epsilon):
    if epsilon is None:
        return [(math.inf, lr, rounds) for lr, rounds in itertools.product(*NO_NOISE[job])]
    grid = itertools.product(*GRIDS[job].values())
    return [(clip, float(f"{reach / clip / rounds:.2g}"), rounds) for clip, reach, rounds in grid]


def main(job):
    splits = [Split(job, seed) for seed in SEEDS[job]]
    for epsilon in (1, 3, 8, None):
        rho = PrivacyCost(epsilon, DELTA).rho if epsilon else math.inf
        found = {
            each: statistics.mean(s.accuracy(s.train(rho, *each, np.random.default_rng(s.seed))) for s in splits)
            for each in candidates(job, epsilon)
        }
        clip, lr, rounds = best = max(found, key=found.get)
        print(f"{job}, epsilon {epsilon}: clip {clip}, lr {lr}, num_rounds {rounds}: {found[best]:.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
