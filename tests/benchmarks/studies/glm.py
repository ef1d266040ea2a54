"""A logistic regression over 4 sites, beside statsmodels on the pooled rows. Each is one command on the same files.

python -m tests.benchmarks.studies.glm [ROWS_PER_SITE] [csv|parquet] [PAIRS]

It needs the extra `references`. The job also runs on a tenth of the rows, to show how its cost grows.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet

import ccwf
from tests.benchmarks.measure import TIME_LIMIT, duration, table, verdict

SITES = [f"site-{number}" for number in range(1, 5)]
PREDICTORS = [f"x{number}" for number in range(1, 20)]  # and the outcome makes 20 columns
BINARY = 5  # of the predictors
POOLED = """
import json, sys, time
import pandas as pd, statsmodels.api as sm
rows = pd.concat([getattr(pd, "read_" + path.split(".")[-1])(path) for path in sys.argv[1:]], ignore_index=True)
began = time.perf_counter()
fit = sm.GLM(rows.pop("y"), sm.add_constant(rows), sm.families.Binomial()).fit()
print(json.dumps([time.perf_counter() - began, fit.params.tolist(), fit.bse.tolist()]))
"""


def write_study(folder, rows, suffix):
    """Write a job and each site's table. Numbers have two decimals, as measurements do."""
    (folder / "job").mkdir(parents=True)
    workflow = {"use": "glm", "family": "binomial", "outcome": "y", "predictors": PREDICTORS}
    (folder / "job/job.yaml").write_text(json.dumps({"table": "{data}/{site}." + suffix, "workflows": [workflow]}))
    for seed, site in enumerate(SITES):
        random = np.random.default_rng(seed)
        columns = random.normal(size=(len(PREDICTORS), rows)).round(2)
        columns[:BINARY] = columns[:BINARY] > 0.5
        linear = np.linspace(-0.5, 0.5, len(PREDICTORS)) @ columns
        outcome = (random.logistic(size=rows) < linear).astype(int)
        frame = pyarrow.table({"y": outcome, **dict(zip(PREDICTORS, columns, strict=True))})
        (pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table)(frame, folder / f"{site}.{suffix}")
    return folder


def timed(*arguments):
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=TIME_LIMIT)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return time.perf_counter() - began, done.stdout


def federated(folder):
    """The command's seconds, the estimates and the standard errors."""
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Path(scratch, "run")
        seconds, _ = timed(
            "-m", "ccwf", "simulate", folder / "job", "-n", len(SITES), "--data", folder, "-w", workspace
        )
        coefficients = ccwf.JobResult.load(workspace).output("glm")["coefficients"].values()
    return seconds, [each["estimate"] for each in coefficients], [each["std_error"] for each in coefficients]


def main(rows="1000000", suffix="csv", pairs="1"):
    rows, runs = int(rows), []
    with tempfile.TemporaryDirectory() as scratch:
        large = write_study(Path(scratch, "large"), rows, suffix)
        small = write_study(Path(scratch, "small"), rows // 10, suffix)
        for _ in range(int(pairs)):
            tenth = federated(small)[0]
            ours, *found = federated(large)
            theirs, printed = timed("-c", POOLED, *sorted(large.glob(f"*.{suffix}")))
            fit_only, *expected = json.loads(printed)
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)
            runs.append((tenth, ours, theirs, fit_only))
    tenth, ours, theirs, fit_only = map(statistics.median, zip(*runs, strict=True))
    lines = [
        [f"{len(SITES)} sites, {len(PREDICTORS) + 1} columns, {suffix}", "rows at each", "time"],
        ["ccwf simulate", f"{rows // 10:,}", duration(tenth)],
        ["ccwf simulate", f"{rows:,}", duration(ours)],
        ["pandas and statsmodels", f"{rows:,}", duration(theirs)],
        ["of that, statsmodels' fit", f"{rows:,}", duration(fit_only)],
    ]
    print(table(lines), end="\n\n")
    print(verdict(f"no longer than statsmodels ({ours / theirs:.2f} times its time)", ours <= theirs))
    print(verdict(f"ten times the rows in at most 12 times the time ({ours / tenth:.1f})", ours <= 12 * tenth))


if __name__ == "__main__":
    main(*sys.argv[1:])
