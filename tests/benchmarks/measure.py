"""Running one command of a benchmark, under a limit on time and memory."""

import itertools
import json
import math
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.end_to_end.harness import started

TIME_LIMIT = 900


class Measured(NamedTuple):
    seconds: float
    round_seconds: float
    """The median from one round's start to the next at site 1, without the first, which warms up."""
    peak_mib: float
    """Of its processes' summed proportional set sizes and the shared memory that it added, sampled every 50 ms."""


def pss_without_shared_mib(processes):
    """Shared memory is counted apart, because its pages belong to no process while none has them mapped."""
    total = 0
    for process in processes:
        with suppress(OSError, KeyError):
            rows = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
            kib = {name: int(size) for name, size, _ in map(str.split, rows)}
            total += kib["Pss:"] - kib["Pss_Shmem:"]
    return total / 2**10


def shared_mib():
    return psutil.virtual_memory().shared / 2**20


def measure(program, *arguments, notes, rounds, growth, memory=False, **options):
    """Fails unless it ends well and every round's weights are right. Sampling `memory` spoils the times."""
    notes.unlink(missing_ok=True)
    output, samples = notes.with_suffix(".log"), []
    shared_before = shared_mib()
    began = time.perf_counter()
    with output.open("w") as log, started(*arguments, program=program, stdout=log, stderr=log, **options) as command:
        while True:
            with suppress(subprocess.TimeoutExpired):
                command.wait(0.05 if memory else 0.5)
                break
            assert time.perf_counter() - began < TIME_LIMIT, f"over the time limit:\n{output.read_text()[-3000:]}"
            assert psutil.virtual_memory().percent < 75, "the machine is running out of memory"
            if memory:
                with suppress(psutil.Error):
                    root = psutil.Process(command.pid)
                    own = pss_without_shared_mib([root, *root.children(recursive=True)])
                    samples.append(own + shared_mib() - shared_before)
        seconds = time.perf_counter() - began
    assert command.returncode == 0, output.read_text()[-3000:]
    assert not memory or len(samples) >= 2 * rounds, "too few samples of memory"
    return Measured(seconds, round_seconds(notes, rounds, growth), max(samples, default=0))


def round_seconds(notes, rounds, growth):
    rows = [json.loads(line) for line in notes.read_text().splitlines()]
    assert len(rows) == rounds, f"{len(rows)} of {rounds} rounds were trained"
    for round, (_, *weights) in enumerate(rows):
        assert all(math.isclose(weight, round * growth, rel_tol=1e-4) for weight in weights), (round, weights)
    gaps = [after[0] - before[0] for before, after in itertools.pairwise(rows)]
    return statistics.median(gaps[1:] or gaps)


def table(rows):
    """As Markdown, with the first row as its head."""
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def duration(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def verdict(target, met):
    return f"{target}: {'met' if met else 'MISSED'}"
