"""Run the seeds from FIRST up to LAST: python -m tests.support.chaos FIRST LAST [--processes N]

A seed that fails is printed with its story, and the others go on. `--log` shows each story with the daemons' logs.
"""

import argparse
import functools
import gc
import hashlib
import multiprocessing
import sys
import time
import traceback
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple

from tests.support.invariants import checked_supervisors, raise_first

from .faults import LASTING, SHORT
from .job import DAY
from .simulation import STORY, simulate


class Verdict(NamedTuple):
    seed: int
    seconds: float
    error: str | None = None
    counts: Counter | None = None
    """By the line of the summary."""
    trace: bytes = b""


def judge(seed, only, shows_log):
    began = time.process_time()
    story = []

    def log(speaker, line):
        if shows_log:
            print(line)
        elif speaker == STORY:
            story.append(f"\n    {line}")

    try:
        with checked_supervisors() as errors:
            try:
                run = simulate(seed, only, log)
            finally:
                raise_first(errors)
    except Exception as error:
        if shows_log:
            traceback.print_exc()
        return Verdict(seed, time.process_time() - began, f"{type(error).__name__}: {error!s:.600}{''.join(story)}")
    job = run.job
    counts = Counter({"resumes": run.resumes})
    counts.update(f"faults of the kind {fault.kind}" for fault in run.faults)
    counts.update(f"faults in {fault.stage}" for fault in run.faults)
    traits = [job.kind, "tolerant" if job.min_clients else "strict"]
    traits += ["absent on error"] * (job.on_error == "absent") + ["waiting for sites"] * (job.wait_for_sites == DAY)
    counts.update(f"jobs that are {trait}" for trait in traits)
    return Verdict(seed, time.process_time() - began, None, counts, hashlib.sha256(repr(run.trace).encode()).digest())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=[*SHORT, *LASTING], metavar="FAULT", help="draw no other faults")
    parser.add_argument("--log", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first, options.last)
    work = functools.partial(judge, only=options.only, shows_log=options.log)
    gc.freeze()  # so that no collection goes through the imported modules

    failed = []
    counts = Counter()
    traces = hashlib.sha256()
    seconds = 0
    with (
        multiprocessing.get_context("fork").Pool(options.processes) if options.processes > 1 else nullcontext() as pool
    ):
        for verdict in pool.imap(work, seeds, chunksize=10) if pool else map(work, seeds):
            seconds += verdict.seconds
            traces.update(verdict.trace)
            counts.update(verdict.counts)
            if verdict.error:
                failed.append(verdict.seed)
                print(f"seed {verdict.seed}: {verdict.error}", flush=True)

    for line, count in sorted(counts.items()):
        print(f"{count:6} {line}")
    faults = sum(count for line, count in counts.items() if line.startswith("faults in"))
    print(f"trace {traces.hexdigest()[:16]}")
    print(f"{len(seeds) - len(failed)} seeds passed with {faults} faults, {len(failed)} failed", *failed)
    print(f"{seconds / max(len(seeds), 1):.3f} s of processor time for each seed", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
