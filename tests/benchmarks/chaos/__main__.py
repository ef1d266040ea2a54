"""A soak of real daemons under random faults: python -m tests.benchmarks.chaos [--minutes 30] [--seed 0]

Strict, tolerant and secure jobs take turns. The exit code is 1 unless each completes with no operator's help, and each
strict or secure one ends with the bytes of a run without faults. It needs Linux, and root or user namespaces.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from .faults import FOR_ANY_JOB, FOR_TOLERANT_JOBS, Faults
from .jobs import ROUNDS, STEP, VARIANTS, LostRun, SoakJob
from .machines import Machines, cpu_seconds, enter_namespaces

CORES = 0.5  # the soak rests between jobs, so that it uses no more on average


class Soak:
    def __init__(self, minutes, seed, only):
        self._began = time.monotonic()
        self._seconds = 60 * minutes
        self._first = seed % len(VARIANTS)
        self._rng = random.Random(seed)
        self._only = only or FOR_ANY_JOB + FOR_TOLERANT_JOBS
        self._struck = Counter()  # by the kind of job, and the fault
        self._recoveries = defaultdict(list)  # by fault, the seconds to the next commit and the rounds trained again
        self._fault_free = {}
        self._jobs = Counter()
        self._lost = 0
        self._different = 0

    @property
    def passed(self):
        return not self._lost and not self._different

    @property
    def _elapsed(self):
        return time.monotonic() - self._began

    def run(self, machines):
        admin = machines.start().connect()
        for variant in itertools.islice(itertools.cycle(VARIANTS), self._first, None):
            machines.use(variant.route)
            self._run_job(machines, admin, variant)
            time.sleep(max(0, min(cpu_seconds() / CORES, self._seconds) - self._elapsed))
            if self._elapsed >= self._seconds or self._lost:  # a lost run may have left its fault in place
                return

    def _run_job(self, machines, admin, variant):
        is_strict = variant.kind != "tolerant"
        if is_strict and variant not in self._fault_free:
            calm = SoakJob(machines, admin, variant, calm=True)
            calm.complete()
            self._fault_free[variant] = calm.collect()
        job = SoakJob(machines, admin, variant)
        self._jobs[variant.kind] += 1
        self._say(f"job {job.id[:8]}: {', '.join(variant)}")
        try:
            self._disturb(job, Faults(machines, job, self._rng))
            outcome = job.collect()
        except LostRun as error:
            self._lost += 1
            self._say(f"LOST: {error}")
        else:
            if is_strict and outcome != self._fault_free[variant]:
                self._different += 1
                self._say("DIFFERENT: its models or its evaluation are not those of the run without faults")

    def _disturb(self, job, faults):
        """Strike the job after each commit that follows a fault, and give it more rounds when it has completed."""
        job.next_commit()
        while self._elapsed < self._seconds and job.committed() < job.rounds - 6:
            time.sleep(self._rng.uniform(0, 2 * STEP))
            if possible := [name for name in faults.possible() if name in self._only]:
                self._strike(job, faults, possible)
        job.complete()
        if job.rounds < ROUNDS:
            job.resume()
            self._disturb(job, faults)

    def _strike(self, job, faults, possible):
        """Of the faults that this kind of job has met least often, a random one strikes."""
        kind = job.variant.kind
        name = min(possible, key=lambda name: (self._struck[kind, name], self._rng.random()))
        self._struck[kind, name] += 1
        self._say(f"  after {job.committed()} rounds: {_in_words(name)}")
        before = job.trained()
        getattr(faults, name)()
        mended = time.monotonic()
        job.next_commit()
        again = {round for (site, round), times in job.trained().items() if times > max(before[site, round], 1)}
        self._recoveries[name].append((time.monotonic() - mended, len(again)))

    def _say(self, text):
        print(f"{self._elapsed:5.0f} s {text}", file=sys.stderr, flush=True)

    def report(self):
        print("| fault | count | rounds trained again: mean | most | seconds to the next commit: median | most |")
        print("|---|---|---|---|---|---|")
        for name in filter(self._recoveries.__contains__, self._only):
            seconds, rounds = zip(*self._recoveries[name], strict=True)
            print(
                f"| {_in_words(name)} | {len(seconds)} | {statistics.mean(rounds):.1f} | {max(rounds)} "
                f"| {statistics.median(seconds):.1f} | {max(seconds):.1f} |"
            )
        if missing := [_in_words(name) for name in self._only if name not in self._recoveries]:
            print(f"never struck: {', '.join(missing)}")
        print(f"for tolerant jobs only: {', '.join(map(_in_words, FOR_TOLERANT_JOBS))}")
        jobs = ", ".join(f"{count} {kind}" for kind, count in self._jobs.items())
        print(
            f"{self._struck.total()} faults in {self._jobs.total()} jobs ({jobs}) and {self._elapsed:.0f} s, on "
            f"{cpu_seconds() / self._elapsed:.2f} cores; {self._lost} runs were lost or needed an operator; "
            f"{self._different} strict or secure jobs differ from the fault-free bytes"
        )


def _in_words(name):
    return name.replace("_", " ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30, help="after which no fault begins, and the last job ends")
    parser.add_argument("--seed", type=int, default=0, help="also chooses the first job")
    parser.add_argument("--only", nargs="+", choices=FOR_ANY_JOB + FOR_TOLERANT_JOBS, metavar="FAULT")
    options = parser.parse_args()
    enter_namespaces()
    soak = Soak(options.minutes, options.seed, options.only)
    logs = Path(tempfile.mkdtemp(prefix="ccwf-soak-"), "daemons.log")
    try:
        with (
            logs.open("w") as file,
            contextlib.redirect_stdout(file),
            tempfile.TemporaryDirectory() as directory,
            Machines(Path(directory)) as machines,
            machines.as_under_systemd(),
        ):
            soak.run(machines)
    finally:
        soak.report()
        print(f"the daemons' output is in {logs}")
    return int(not soak.passed)


if __name__ == "__main__":
    sys.exit(main())
