"""Random faults against real daemons: python -m tests.benchmarks.chaos [--faults 52] [--seconds 420] [--seed 0]

Jobs take turns: swarm and cyclic, strict and tolerant, direct and relayed. Each must complete, and a strict one must
end with the hash of a run without faults. The exit code is 1 if one does not, or if time ran out first.
"""

import argparse
import contextlib
import io
import itertools
import queue
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import ccwf
from tests.end_to_end.harness import COMPLETED, PATIENCE
from tests.support.faults import FaultyCluster, GatedJob
from tests.support.same_model import model_digests

ROUNDS, FAULTS_PER_JOB, SIZE, STEP = 30, 13, 250_000, 0.05
OUTAGE = 0.2, 1.0  # seconds
FAULTS = ("site killed", "site killed", "server killed", "link cut", "link cut", "all killed")
VARIANTS = ("direct", 0, "swarm"), ("relay", 0, "cyclic"), ("relay", 2, "swarm"), ("direct", 2, "cyclic")


def inject(cluster, fault, rng):
    site = rng.choice(cluster.sites)
    victims = {"site killed": [site], "server killed": ["hub"], "all killed": ["hub", *cluster.sites]}.get(fault)
    if victims:
        cluster.kill(*victims)
    else:
        cluster.cut(site)
    time.sleep(rng.uniform(*OUTAGE))
    if victims:
        cluster.start(*victims, wait=False)
    else:
        cluster.mend(site)


def commits_of(admin, id):
    """A queue of the time and round of each commit, and None at the job's end."""
    commits = queue.SimpleQueue()

    def follow():
        try:
            for event in admin.follow(id):
                if isinstance(event, ccwf.RoundFinished):
                    commits.put((time.monotonic(), event.round))
        finally:
            commits.put(None)

    threading.Thread(target=follow, daemon=True).start()
    return iter(lambda: commits.get(timeout=PATIENCE), None)


def run_one(cluster, admin, job, faults, rng, recoveries):
    """A fault strikes at a random moment once the job has committed a round since the fault before."""
    id = admin.submit_job(job.folder)
    fault, mended, before = None, 0, Counter()
    for at, round in commits_of(admin, id):
        if at < mended:
            continue
        if fault:
            again = {done for (site, done), times in job.trained().items() if times > max(before[site, done], 1)}
            recoveries[fault].append((at - mended, len(again)))
        fault = None
        if faults and round < ROUNDS - 3:
            time.sleep(rng.uniform(0, 3 * STEP))
            fault, faults, before = rng.choice(FAULTS), faults - 1, job.trained()
            inject(cluster, fault, rng)
            mended = time.monotonic()
    result = admin.wait_for_job(id, PATIENCE)
    with tempfile.TemporaryDirectory() as download:
        return result, model_digests(admin.download_job_result(id, download))


def measure(directory, wanted, due, rng):
    recoveries, tally, expected = defaultdict(list), Counter(), {}
    variants = itertools.cycle(VARIANTS)
    with FaultyCluster(directory, "direct") as cluster:
        admin = cluster.start().connect()

        def run(name, kind, min_clients, faults):
            workflow = {"use": kind, "num_rounds": ROUNDS, "min_clients": min_clients}
            job = GatedJob(directory / name, workflow, size=SIZE, seconds=STEP, sites=list(cluster.sites))
            return run_one(cluster, admin, job, faults, rng, recoveries)

        while sum(map(len, recoveries.values())) < wanted and time.monotonic() < due:
            route, min_clients, kind = next(variants)
            cluster.use(route)
            if kind not in expected:
                expected[kind] = run(f"calm-{kind}", kind, 0, 0)[1]
            result, models = run(f"job-{tally['jobs']}", kind, min_clients, FAULTS_PER_JOB)
            same = models == expected[kind]
            tally.update(jobs=1, lost=int(result.status != COMPLETED))
            tally.update({} if min_clients else {"strict": 1, "same": int(same)})
            print(
                f"{kind}, {'tolerant' if min_clients else 'strict'}, {route}: {result.error or result.status}, "
                f"{'the fault-free' if same else 'another'} hash",
                file=sys.stderr,
            )
    return recoveries, tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"--faults": 52, "--seconds": 420, "--seed": 0}.items():
        parser.add_argument(option, type=int, default=default)
    options, began, logs = parser.parse_args(), time.monotonic(), io.StringIO()
    try:
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(logs):
            rng = random.Random(options.seed)
            recoveries, tally = measure(Path(directory), options.faults, began + options.seconds, rng)
    except Exception:
        print(logs.getvalue())
        raise
    print("| fault | count | rounds trained again: mean | most | seconds to the next commit: median | most |")
    print("|---|---|---|---|---|---|")
    for fault, measured in sorted(recoveries.items()):
        seconds, rounds = zip(*measured, strict=True)
        print(
            f"| {fault} | {len(measured)} | {statistics.mean(rounds):.1f} | {max(rounds)} "
            f"| {statistics.median(seconds):.1f} | {max(seconds):.1f} |"
        )
    count = sum(map(len, recoveries.values()))
    print(
        f"{count} faults in {tally['jobs']} jobs and {time.monotonic() - began:.0f} s; {tally['lost']} runs lost; "
        f"{tally['same']} of {tally['strict']} strict jobs have the fault-free hash"
    )
    return int(count < options.faults or tally["lost"] > 0 or tally["same"] < tally["strict"])


if __name__ == "__main__":
    sys.exit(main())
