"""ccwf beside NVFlare, on the same job folders, with 4 sites.

python -m tests.benchmarks.speed [--ours] [WORKFLOW:MIB ...]    # --ours leaves NVFlare out
"""

import functools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks import floor, nvflare_env
from tests.benchmarks.measure import duration, measure, table
from tests.benchmarks.workload import growth, write_numpy_job, write_nvflare_job
from tests.end_to_end.harness import CCWF

SITES, ROUNDS, TINY = 4, 6, 0.001
CASES = [("swarm", TINY), ("cyclic", TINY), ("swarm", 64), ("swarm", 256), ("cyclic", 256)]
TARGETS = {("swarm", TINY): 50, ("cyclic", TINY): 100, ("swarm", 64): 10, ("swarm", 256): 5, ("cyclic", 256): 6}


def run(scratch, engine, workflow, mib, *flags, tuned=False, memory=False):
    notes, workspace = scratch / "notes", scratch / "workspace"
    job = write_nvflare_job(scratch / "job", notes, workflow, mib, ROUNDS, SITES, tuned)
    command = [CCWF, "simulate"] if engine == "ccwf" else [nvflare_env.ensure() / "bin" / "nvflare", "simulator"]
    flags = flags if engine == "ccwf" else ("-t", SITES)
    expected = {"notes": notes, "rounds": ROUNDS, "growth": growth(workflow, SITES)}
    found = measure(*command, job, "-w", workspace, "-n", SITES, *flags, memory=memory, cwd=scratch, **expected)
    shutil.rmtree(workspace)
    print(f"{engine} {workflow} {mib:g} MiB{' tuned' * tuned} {' '.join(map(str, flags))}: {found}", file=sys.stderr)
    return found


def compare(scratch, workflow, mib, with_nvflare):
    """Yields rows. NVFlare's figure is the better of its default and its tuned settings."""
    once, largest = functools.partial(run, scratch), (workflow, mib) == ("swarm", 256)
    name = f"{workflow} round, {'tiny model' if mib == TINY else f'{mib:g} MiB'}"
    theirs = [once("nvflare", workflow, mib, tuned=t, memory=largest) for t in (False, True) if with_nvflare]
    ours = once("ccwf", workflow, mib, memory=largest)
    size, transfers = max(int(mib * 2**20), 1), 2 * (SITES - 1) if workflow == "swarm" else SITES
    floors = [duration(floor.sealed_transfer(size, transfers)), duration(floor.two_checkpoints(size, scratch))]

    def row(label, field, own, target, extra=("", "")):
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
        yield row(f"{name}, `--relay`", "round_seconds", once("ccwf", workflow, mib, "--relay").round_seconds, "2x")
        yield row("peak memory of all processes, swarm, 256 MiB", "peak_mib", ours.peak_mib, "0.4 of it")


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
