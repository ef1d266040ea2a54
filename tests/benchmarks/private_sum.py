"""The processor time of a private sum's noise and clipping, and its memory: python -m tests.benchmarks.private_sum"""

import resource
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ccwf.runtime.sums.discrete_gaussian import discrete_gaussian
from ccwf.tensors.patients.clipped_sum import sum_of_patients
from ccwf.tensors.patients.terms import STEPS, PatientSumTerms


def cpu_seconds(function, *arguments):
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


def clipping(size, ids, batch):
    rows = np.random.default_rng(0).normal(size=(batch, size)).astype(np.float32)

    def batches():
        return (({"w": rows}, ids[at : at + batch]) for at in range(0, len(ids), batch))

    with TemporaryDirectory() as folder:
        return cpu_seconds(sum_of_patients, batches, PatientSumTerms({"w": (size,)}, 1, 0.01), Path(folder))


def main():
    noise = [cpu_seconds(discrete_gaussian, 10**6, STEPS) for _ in range(5)]
    print(f"noise for a million numbers: {statistics.median(noise):.2f} s (median of 5, at most {max(noise):.2f})")
    for name, arguments in {
        "200 patients of a million numbers, two rows each, together": (10**6, np.arange(400) // 2, 4),
        "the same, with each patient's rows far apart": (10**6, np.arange(400) % 200, 4),
        "a million patients of 10 numbers": (10, np.arange(10**6), 1000),
    }.items():
        seconds = clipping(*arguments)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"{name}: {seconds:.1f} s, and a peak of {peak} MiB so far")
    return int(max(noise) >= 1)


if __name__ == "__main__":
    raise SystemExit(main())
