"""What differential privacy costs in accuracy: `dp_sgd` on the heart data and on digits, as the mean of five splits.

CCWF_HEART_DATA=DIR python -m tests.benchmarks.privacy.accuracy [--job NAME]... [--epsilon E]...

Each run is the real workflow, in `ccwf.testing`, with fresh noise. The model without noise is trained in plain NumPy.
"""

import argparse
import math
import os
import statistics
import sys

from ccwf.testing import run_job
from tests.benchmarks.measure import table, verdict
from tests.benchmarks.privacy.plain import DELTA, Split

SEEDS = range(5)
# clip, lr and num_rounds, as tests.benchmarks.privacy.settings has chosen them on other splits.
SETTINGS = {
    "heart": {1: (1, 0.8, 10), 3: (2, 0.27, 30), 8: (2, 0.8, 10), None: (math.inf, 0.1, 30)},
    "digits": {1: (0.1, 80, 30), 3: (0.4, 20, 30), 8: (0.4, 20, 60), None: (math.inf, 30, 1000)},
}
TARGET_EPSILON = 3
MAX_HEART_LOSS = 0.03
MIN_DIGITS = 0.85
HEAD = ["job", "epsilon", "accuracy of each split", "mean", "beside no noise", "target"]


def accuracy(split, epsilon):
    clip, lr, num_rounds = SETTINGS[split.job][epsilon]
    if epsilon is None:
        return split.accuracy(split.train(math.inf, clip, lr, num_rounds, rng=None))
    arguments = {"epsilon": epsilon, "delta": DELTA, "clip": clip, "lr": lr, "num_rounds": num_rounds}
    overrides = {f"dp_sgd.{name}": value for name, value in arguments.items()} | {"job.seed": split.seed}
    found = split.accuracy(run_job(split.folder, data=split.data, overrides=overrides).model())
    print(f"{split.job}, epsilon {epsilon}, seed {split.seed}: {found:.4f}", file=sys.stderr)
    return found


def rows_of(job, epsilons):
    splits = [Split(job, seed) for seed in SEEDS]
    found = {epsilon: [accuracy(split, epsilon) for split in splits] for epsilon in (None, *epsilons)}
    for epsilon, values in found.items():
        mean = statistics.mean(values)
        difference = mean - statistics.mean(found[None])
        target = ""
        if epsilon == TARGET_EPSILON and job == "heart":
            target = verdict(f"within {MAX_HEART_LOSS}", difference >= -MAX_HEART_LOSS)
        elif epsilon == TARGET_EPSILON:
            target = verdict(f"at least {MIN_DIGITS}", mean >= MIN_DIGITS)
        each = ", ".join(f"{value:.3f}" for value in values)
        yield [job, str(epsilon or "no noise"), each, f"{mean:.3f}", f"{difference:+.3f}" if epsilon else "", target]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job", action="append", choices=list(SETTINGS))
    parser.add_argument("--epsilon", action="append", type=int, choices=(1, 3, 8))
    options = parser.parse_args()
    jobs = options.job or list(SETTINGS)
    if "heart" in jobs and "CCWF_HEART_DATA" not in os.environ:
        print("heart is left out: set CCWF_HEART_DATA to the folder of its four files", file=sys.stderr)
        jobs.remove("heart")
    print(table([HEAD, *(row for job in jobs for row in rows_of(job, options.epsilon or (1, 3, 8)))]))


if __name__ == "__main__":
    main()
