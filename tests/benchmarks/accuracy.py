"""What `bits: 8` and `secure` cost the example jobs in accuracy, as the mean over several seeds.

python -m tests.benchmarks.accuracy [--job NAME]... [--setting NAME]... [--seeds N]

The accuracy is that of the last model on all sites' test images.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import ccwf
from tests.benchmarks.measure import table, verdict
from tests.end_to_end.harness import COMPLETED, ROOT

JOBS = {"digits": "pool", "pytorch-cnn": "processes"}  # each with the cheapest backend that can run it
PLAIN = "plain"
SETTINGS = {PLAIN: {}, "bits": {"swarm.bits": 8}, "secure": {"job.secure": True}}
MAX_DIFFERENCE = 0.01
HEAD = ["job", "setting", "accuracy of each seed", "mean", "beside plain", "target"]


def accuracy(job, setting, seed):
    with tempfile.TemporaryDirectory() as directory:
        overrides = SETTINGS[setting] | {"job.seed": seed} | ({"alone.skip": True} if job == "digits" else {})
        workspace = Path(directory, "run")
        result = ccwf.simulate(ROOT / "jobs" / job, workspace=workspace, overrides=overrides, backend=JOBS[job])
    assert result.status == COMPLETED, result.error
    rows = [row for row in result.metrics() if (row["model"], row["metric"]) == ("last", "accuracy")]
    found = statistics.fmean([row["value"] for row in rows], [row["examples"] for row in rows])
    print(f"{job}, {setting}, seed {seed}: {found:.4f}", file=sys.stderr)
    return found


def rows_of(job, settings, seeds):
    found = {setting: [accuracy(job, setting, seed) for seed in range(seeds)] for setting in settings}
    for setting, values in found.items():
        row = [job, setting, ", ".join(f"{value:.3f}" for value in values), f"{statistics.mean(values):.4f}"]
        if setting == PLAIN or PLAIN not in found:
            yield [*row, "", ""]
        else:
            difference = statistics.mean(values) - statistics.mean(found[PLAIN])
            yield [*row, f"{difference:+.4f}", verdict(f"within {MAX_DIFFERENCE}", abs(difference) <= MAX_DIFFERENCE)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job", action="append", choices=list(JOBS))
    parser.add_argument("--setting", action="append", choices=list(SETTINGS))
    parser.add_argument("--seeds", type=int, choices=range(1, 101), default=5, metavar="N")
    options = parser.parse_args()
    settings = options.setting or list(SETTINGS)
    rows = [row for job in options.job or JOBS for row in rows_of(job, settings, options.seeds)]
    print(table([HEAD, *rows]))


if __name__ == "__main__":
    main()
