"""How much of the privacy benchmark's accuracy is chance, and whether its model without noise is a fair one.

python -m tests.benchmarks.privacy.repeats JOB

It repeats the benchmark's runs in plain NumPy, and fits scikit-learn's logistic regression to the same splits.
"""

import sys

import numpy as np

from ccwf import PrivacyCost
from tests.benchmarks.privacy.accuracy import SEEDS, SETTINGS
from tests.benchmarks.privacy.plain import DELTA, Split

REPEATS = {"heart": 100, "digits": 3}


def main(job):
    splits = [Split(job, seed) for seed in SEEDS]
    print(f"{job}, scikit-learn: {np.mean([split.reference_accuracy() for split in splits]):.3f}")
    rng = np.random.default_rng(0)
    for epsilon in (1, 3, 8):
        arguments = PrivacyCost(epsilon, DELTA).rho, *SETTINGS[job][epsilon], rng
        found = np.array([[split.accuracy(split.train(*arguments)) for split in splits] for _ in range(REPEATS[job])])
        print(f"{job}, epsilon {epsilon}: {found.mean():.3f}; one run's deviation is {found.std(axis=0).mean():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
