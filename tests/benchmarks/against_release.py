"""This checkout beside an earlier release. The two take turns, so that a busy moment of the machine slows both.

python -m tests.benchmarks.against_release RELEASE [start] [tiny] [large] [relay] [memory]

RELEASE is the `ccwf` command of an environment in which that release and PyTorch are installed.
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks import speed
from tests.benchmarks.measure import duration, table
from tests.benchmarks.workload import write_numpy_job
from tests.end_to_end.harness import CCWF

TINY_ROUNDS = 100  # a few rounds of 10 ms are too short a sample to compare within 15%
FASTER = 1 / 1.5  # the limit for large rounds, as a share of the release's time
PARTS = ("start", "tiny", "large", "relay", "memory")


def command_seconds(arguments, ccwf):
    began = time.perf_counter()
    subprocess.run([ccwf, *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def round_seconds(scratch, mib, ccwf, flags=()):
    rounds = TINY_ROUNDS if mib == speed.TINY else speed.ROUNDS
    return speed.run(scratch, "ccwf", "swarm", mib, *flags, ccwf=ccwf, rounds=rounds).round_seconds


def peak_mib(scratch, ccwf):
    return speed.run(scratch, "ccwf", "swarm", 256, memory=True, ccwf=ccwf).peak_mib


def row(label, release, measure, runs, limit, shown=duration):
    pairs = [(measure(release), measure(CCWF)) for _ in range(runs)]
    old, new = map(statistics.median, zip(*pairs, strict=True))
    return [label, shown(old), shown(new), f"{new / old:.2f}", f"{limit:.2f}" + ", **missed**" * (new / old > limit)]


def rows(release, scratch, parts):
    if "start" in parts:
        job = write_numpy_job(scratch / "numpy", scratch / "notes", "swarm", speed.TINY, 3)
        yield row("`ccwf --help`", release, functools.partial(command_seconds, ["--help"]), 40, 1.1)
        yield row("`ccwf check`", release, functools.partial(command_seconds, ["check", job]), 40, 1.1)
    if "tiny" in parts:
        yield row("swarm round, tiny model", release, functools.partial(round_seconds, scratch, speed.TINY), 9, 1.15)
    if "large" in parts:
        yield row("swarm round, 64 MiB", release, functools.partial(round_seconds, scratch, 64), 5, FASTER)
        yield row("swarm round, 256 MiB", release, functools.partial(round_seconds, scratch, 256), 3, FASTER)
    if "relay" in parts:
        relayed = functools.partial(round_seconds, scratch, 256, flags=["--relay"])
        yield row("swarm round, 256 MiB, `--relay`", release, relayed, 3, FASTER)
    if "memory" in parts:
        peak = functools.partial(peak_mib, scratch)
        yield row("peak memory, swarm, 256 MiB", release, peak, 3, 0.75, lambda mib: f"{mib / 1024:.2f} GiB")


def main(release, *parts):
    with tempfile.TemporaryDirectory() as directory:
        found = rows(Path(release).absolute(), Path(directory), parts or PARTS)
        print(table([["work", "release", "this checkout", "ratio", "limit"], *found]))


if __name__ == "__main__":
    main(*sys.argv[1:])
