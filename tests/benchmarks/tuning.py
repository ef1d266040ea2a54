"""What two low-level settings gain: glibc's allocator thresholds, and writing checkpoints past the page cache.

python -m tests.benchmarks.tuning
"""

import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

from ccwf.tensors.packed import pack
from ccwf.tensors.snapshot_file import SnapshotFile
from tests.benchmarks import speed
from tests.benchmarks.measure import duration, table

RUNS = 3
MIB = 256


def round_seconds(scratch, tuned):
    """ccwf leaves the allocator alone once the user has set any of its tunables, even one to its default."""
    with patch.dict(os.environ, {} if tuned else {"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}):
        return speed.run(scratch, "ccwf", "swarm", MIB).round_seconds


def checkpoint_cpu_seconds(scratch, tuned):
    """Processor time, since checkpoints are written beside the next round and compete with it for cores."""
    snapshot = SnapshotFile(b"", [pack({"w": np.ones(MIB * 2**18, np.float32)})])
    with patch.object(os, "O_DIRECT", os.O_DIRECT if tuned else 0):
        began = time.process_time()
        snapshot.write(scratch / "checkpoint")
        return time.process_time() - began


def main():
    rows = [["setting", "measure", "with", "without"]]
    cases = [
        ("glibc's allocator", f"swarm round, {MIB} MiB", round_seconds),
        ("`O_DIRECT`", f"processor time for a checkpoint of {MIB} MiB", checkpoint_cpu_seconds),
    ]
    with tempfile.TemporaryDirectory() as directory:
        for setting, label, measure in cases:
            pairs = [[measure(Path(directory), tuned) for tuned in (True, False)] for _ in range(RUNS)]
            rows.append([setting, label, *(duration(statistics.median(times)) for times in zip(*pairs, strict=True))])
    print(table(rows))


if __name__ == "__main__":
    main()
