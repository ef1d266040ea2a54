"""A logistic regression over 4 sites, beside statsmodels on the pooled rows. Each is one command on the same files.

python -m tests.benchmarks.studies.glm [ROWS_PER_SITE] [csv|parquet] [PAIRS]

It needs the extra `references`. The job also runs on a tenth of the rows, to show how its cost grows.
"""

import json
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow
import pyarrow.csv
import pyarrow.parquet

import ccwf
from tests.benchmarks.measure import TIME_LIMIT, duration, table, verdict
from tests.end_to_end.harness import started

SITES = [f"site-{number}" for number in range(1, 5)]
PREDICTORS = [f"x{number}" for number in range(1, 20)]  # and the outcome makes 20 columns
BINARY = 5  # of the predictors
MAX_GIB = 12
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


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gib: float
    """Of its processes' summed resident sizes, which counts shared pages several times."""


def timed(*arguments):
    """A command's cost and output. It is stopped at the limit on time or memory, with all of its processes."""
    began, peak, cpu_seconds = time.perf_counter(), 0.0, {}
    with tempfile.TemporaryFile("w+") as log:
        with started(*arguments, program=sys.executable, stdout=log, stderr=log) as command:
            root = psutil.Process(command.pid)
            while command.poll() is None:
                with suppress(psutil.Error):
                    processes = [root, *root.children(recursive=True)]
                    cpu_seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in processes}
                    peak = max(peak, sum(each.memory_info().rss for each in processes) / 2**30)
                assert time.perf_counter() - began < TIME_LIMIT, "over the time limit"
                assert peak < MAX_GIB and psutil.virtual_memory().percent < 90, "over the memory limit"
                time.sleep(0.1)
        cost = Cost(time.perf_counter() - began, sum(cpu_seconds.values()), peak)
        log.seek(0)
        printed = log.read()
    assert command.returncode == 0, printed[-3000:]
    return cost, printed


def federated(folder):
    """The command's cost, the estimates and the standard errors."""
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Path(scratch, "run")
        cost, _ = timed("-m", "ccwf", "simulate", folder / "job", "-n", len(SITES), "--data", folder, "-w", workspace)
        coefficients = ccwf.JobResult.load(workspace).output("glm")["coefficients"].values()
    return cost, [each["estimate"] for each in coefficients], [each["std_error"] for each in coefficients]


def main(rows="1000000", suffix="csv", pairs="1"):
    rows, runs = int(rows), []
    with tempfile.TemporaryDirectory() as scratch:
        large = write_study(Path(scratch, "large"), rows, suffix)
        small = write_study(Path(scratch, "small"), rows // 10, suffix)
        for _ in range(int(pairs)):
            tenth = federated(small)[0]
            ours, *found = federated(large)
            theirs, printed = timed("-c", POOLED, *sorted(large.glob(f"*.{suffix}")))
            fit_only, *expected = json.loads(printed.splitlines()[-1])
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)
            runs.append((tenth, ours, theirs, fit_only))
    *costs, fits_only = zip(*runs, strict=True)
    tenth, ours, theirs = (Cost(*map(statistics.median, zip(*each, strict=True))) for each in costs)

    def line(name, count, cost):
        return [name, f"{count:,}", duration(cost.seconds), duration(cost.cpu_seconds), f"{cost.peak_gib:.1f} GiB"]

    lines = [
        [f"{len(SITES)} sites, {len(PREDICTORS) + 1} columns, {suffix}", "rows at each", "time", "CPU", "memory"],
        line("ccwf simulate", rows // 10, tenth),
        line("ccwf simulate", rows, ours),
        line("pandas and statsmodels", rows, theirs),
        ["of that, statsmodels' fit", f"{rows:,}", duration(statistics.median(fits_only)), "", ""],
    ]
    print(table(lines), end="\n\n")
    against, growth = ours.seconds / theirs.seconds, ours.seconds / tenth.seconds
    print(verdict(f"no longer than statsmodels ({against:.2f} times its time)", against <= 1))
    print(verdict(f"ten times the rows in at most 12 times the time ({growth:.1f})", growth <= 12))


if __name__ == "__main__":
    main(*sys.argv[1:])
