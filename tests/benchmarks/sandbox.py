"""The cost of `sandbox: true`. The same real daemons run a job with it and without it, in turns.

python -m tests.benchmarks.sandbox [PAIRS]
"""

import json
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from tests.benchmarks.measure import TIME_LIMIT, duration, round_seconds, table
from tests.benchmarks.workload import growth, write_numpy_job
from tests.deployment.cluster import SITES, Cluster

MIB = 64
ROUNDS = 14  # so that each of the three sites aggregates in four of the rounds that count
LIMIT = 1.1


def run(cluster, admin, folder, sandbox):
    """The seconds of a round, and those from the submission to the first training step."""
    for site in SITES:
        cluster.configure(site, sandbox=sandbox, policy={"code": "any"})
    submitted = time.time()
    job = admin.submit_job(folder, overrides={"job.sites": len(SITES)})
    admin.wait_for_job(job, TIME_LIMIT)
    notes = cluster.kits / SITES[0] / "jobs" / job / "work" / "notes"
    first_step = json.loads(notes.read_text().splitlines()[0])[0]
    found = (round_seconds(notes, ROUNDS, growth("swarm", len(SITES))), first_step - submitted)
    admin.delete_job(job)
    print(f"sandbox: {sandbox}, round {duration(found[0])}, start {duration(found[1])}", file=sys.stderr)
    return found


def main(pairs="5"):
    runs = {False: [], True: []}
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(None), Cluster(Path(scratch)) as cluster:
        admin = cluster.start().connect()
        folder = write_numpy_job(Path(scratch, "job"), "../work/notes", "swarm", MIB, ROUNDS)
        for pair in range(int(pairs)):
            for sandbox in (False, True) if pair % 2 else (True, False):
                runs[sandbox].append(run(cluster, admin, folder, sandbox))
    outside, inside = ([statistics.median(column) for column in zip(*runs[key], strict=True)] for key in runs)
    ratio = inside[0] / outside[0]
    verdict = f"{ratio:.2f}" + f", **over {LIMIT}**" * (ratio > LIMIT)
    rows = [
        [f"swarm round, {MIB} MiB, {len(SITES)} sites", duration(outside[0]), duration(inside[0]), verdict],
        ["from submission to training", duration(outside[1]), duration(inside[1]), f"{inside[1] / outside[1]:.2f}"],
    ]
    print(table([["work", "without", "in the sandbox", "ratio"], *rows]))


if __name__ == "__main__":
    main(*sys.argv[1:])
