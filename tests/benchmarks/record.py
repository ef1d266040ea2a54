"""What a site's record of what left costs: swarm rounds of 4 sites, with and without it, in turns.

python -m tests.benchmarks.record
"""

import shutil
import statistics
import tempfile
from pathlib import Path

from tests.benchmarks.measure import duration, measure, table
from tests.benchmarks.speed import SITES, TINY
from tests.benchmarks.workload import growth, write_numpy_job
from tests.end_to_end.harness import CCWF


def row(scratch, label, mib, rounds, runs):
    notes = scratch / "notes"
    workspace = scratch / "workspace"
    job = write_numpy_job(scratch / label, notes, "swarm", mib, rounds)
    policy = scratch / "settings.yaml"
    policy.write_text("policy: {min_examples: 1}")
    sizes = [0]

    def run(*flags):
        command = [CCWF, "simulate", job, "-w", workspace, "-n", SITES, *flags]
        found = measure(*command, notes=notes, rounds=rounds, growth=growth("swarm", SITES))
        sizes.extend(path.stat().st_size for path in workspace.glob("sites/*/sent/*"))
        shutil.rmtree(workspace)
        return found.round_seconds

    pairs = [(run(), run("--policy", policy)) for _ in range(runs)]
    print(label, pairs)
    without, kept = map(statistics.median, zip(*pairs, strict=True))
    return [label, duration(without), duration(kept), f"{kept / without:.2f}", f"{max(sizes) / rounds:,.0f}"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        rows = [row(Path(directory), "tiny", TINY, 200, 9), row(Path(directory), "256 MiB", 256, 6, 3)]
    print(table([["model", "round without", "with the record", "ratio", "bytes of record a round"], *rows]))
