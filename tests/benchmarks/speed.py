"""ccwf beside NVFlare, on the same job folders, with 4 sites.

python -m tests.benchmarks.speed [--ours] [WORKFLOW:MIB ...]    # --ours leaves NVFlare out
"""

import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ccwf.process.environment import with_environment
from tests.benchmarks import floor, nvflare_env
from tests.benchmarks.compare import last_model
from tests.benchmarks.measure import Measured, duration, measure, table
from tests.benchmarks.workload import check_model, growth, write_numpy_job, write_nvflare_job
from tests.end_to_end.harness import CCWF

SITES, ROUNDS, TINY = 4, 6, 0.001
CASES = [("swarm", TINY), ("cyclic", TINY), ("swarm", 64), ("swarm", 256), ("cyclic", 256)]
TARGETS = {("swarm", TINY): 50, ("cyclic", TINY): 100, ("swarm", 64): 10, ("swarm", 256): 5, ("cyclic", 256): 6}
# What ccwf sets for each of 4 sites on this machine, and so NVFlare's tuned runs get too.
AS_OURS = [
    f"OMP_NUM_THREADS={max(os.cpu_count() // SITES, 1)}",
    f"GLIBC_TUNABLES={with_environment({}).get('GLIBC_TUNABLES', '')}",
]


def run(scratch, engine, workflow, mib, *flags, tuned=False, memory=False, ccwf=CCWF, rounds=ROUNDS):
    notes, workspace = scratch / "notes", scratch / "workspace"
    job = write_nvflare_job(scratch / "job", notes, workflow, mib, rounds, SITES, tuned)
    command = [ccwf, "simulate"] if engine == "ccwf" else [nvflare_env.ensure() / "bin" / "nvflare", "simulator"]
    flags = flags if engine == "ccwf" else ("-t", SITES)
    expected = {"notes": notes, "rounds": rounds, "growth": growth(workflow, SITES)}
    command = [*(["env", *AS_OURS] if tuned else []), *command, job, "-w", workspace, "-n", SITES, *flags]
    found = measure(*command, memory=memory, cwd=scratch, **expected)
    check_model(last_model(workspace), rounds * expected["growth"])
    shutil.rmtree(workspace)
    print(f"{engine} {workflow} {mib:g} MiB{' tuned' * tuned} {' '.join(map(str, flags))}: {found}", file=sys.stderr)
    return found


def compare(scratch, workflow, mib, with_nvflare):
    """Yields rows. NVFlare's figure is the better of its default and its tuned settings."""
    once, largest = functools.partial(run, scratch), (workflow, mib) == ("swarm", 256)
    name = f"{workflow} round, {'tiny model' if mib == TINY else f'{mib:g} MiB'}"

    def nvflare(**options):
        return [once("nvflare", workflow, mib, tuned=tuned, **options) for tuned in (False, True) if with_nvflare]

    def ccwf(*flags):
        """Its runs are short, and so at the mercy of a moment's noise."""
        return Measured(
            *map(statistics.median, zip(*(once("ccwf", workflow, mib, *flags) for _ in range(3)), strict=True))
        )

    theirs, ours = nvflare(), ccwf()
    size, transfers = max(int(mib * 2**20), 1), 2 * (SITES - 1) if workflow == "swarm" else SITES
    floors = [duration(floor.sealed_transfer(size, transfers)), duration(floor.two_checkpoints(size, scratch))]

    def row(label, field, own, target, extra=("", ""), theirs=theirs):
        best = min((getattr(found, field) for found in theirs), default=None)
        if field == "peak_mib":
            ratio = f"{own / best:.2f} of it" if best else ""
            return [label, f"{best / 1024:.1f} GiB" if best else "", f"{own / 1024:.1f} GiB", ratio, target, *extra]
        return [
            label,
            duration(best) if best else "",
            duration(own),
            f"{best / own:.1f}x" if best else "",
            target,
            *extra,
        ]

    yield row(name, "round_seconds", ours.round_seconds, f"{TARGETS.get((workflow, mib), '')}x", floors)
    if (workflow, mib) == ("swarm", TINY):
        yield row(f"whole run, tiny PyTorch model, {ROUNDS} rounds", "seconds", ours.seconds, "4x")
    if largest:
        yield row(f"{name}, `--relay`", "round_seconds", ccwf("--relay").round_seconds, "2x")
        peak = once("ccwf", workflow, mib, memory=True).peak_mib
        yield row(
            "peak memory of all processes, swarm, 256 MiB", "peak_mib", peak, "0.4 of it", theirs=nvflare(memory=True)
        )


def start_up(scratch):
    job = write_numpy_job(scratch / "numpy", scratch / "notes", "swarm", TINY, 3)
    commands = {
        "`ccwf --help`": (["--help"], 0.4),
        "`ccwf check`": (["check", job], 0.4),
        "whole run, tiny NumPy model, 3 rounds": (["simulate", job, "-n", str(SITES), "-w", scratch / "start"], 2),
    }
    for name, (arguments, target) in commands.items():
        times = []
        for _ in range(6):
            began = time.perf_counter()
            subprocess.run([CCWF, *arguments], check=True, capture_output=True)
            times.append(time.perf_counter() - began)
        yield [name, "", duration(statistics.median(times[1:])), "", duration(target), "", ""]


def main(arguments):
    named = [argument.split(":") for argument in arguments if ":" in argument]
    rows = [["work", "NVFlare", "ccwf", "ratio", "target", "floor: sealed bytes", "floor: checkpoints"]]
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        run(scratch, "ccwf", "swarm", TINY)  # so that no figure pays for reading libraries from the disk
        for workflow, mib in [(workflow, float(mib)) for workflow, mib in named] or CASES:
            rows += compare(scratch, workflow, mib, "--ours" not in arguments)
        rows += start_up(scratch) if not named else []
    print(table(rows))


if __name__ == "__main__":
    main(sys.argv[1:])
