"""What the dashboard's pages cost with 1,000 jobs, and with a job of 5,000 rounds on three sites.

python -m tests.benchmarks.dashboard.pages

The jobs are made up. The server is a real one, whose sites are away, so that half of its jobs stay in the queue.
"""

import fcntl
import json
import statistics
import sys
import tempfile
import time
from contextlib import closing, redirect_stdout
from pathlib import Path

import psutil

from ccwf.job.files.folder import WORKSPACE_MARKER
from ccwf.job_store.store import STORE, Store
from ccwf.kit.kit import open_kit
from ccwf.protocol.events import Status
from tests.benchmarks.measure import duration, table
from tests.dashboard.served import a_round, made_up_job, served
from tests.deployment.cluster import Cluster

JOBS = 1000
ROUNDS = (100, 5000)
UPDATES = 100


def cpu_seconds():
    """Of the dashboard, and of the server if there is one."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def measure(name, dashboard, page, between=lambda number: None):
    """A row of the table: the first answer, and then UPDATES more, each after a call of `between`."""
    dashboard.ask(dashboard.path)
    seconds, sizes, cpu, version = [], [], [], ""
    for number in range(1 + UPDATES):
        between(number)
        cpu.append(cpu_seconds())
        began = time.perf_counter()
        update = dashboard.live(f"{page}&version={version}")
        seconds.append(time.perf_counter() - began)
        assert "problem" not in update, update
        version = update.get("version", "")
        sizes.append(len(json.dumps(update)))
    mean_cpu = (cpu_seconds() - cpu[1]) / UPDATES
    times = (seconds[0], cpu[1] - cpu[0], statistics.median(seconds[1:]), max(seconds[1:]), mean_cpu)
    return [name, *map(duration, times), f"{statistics.mean(sizes[1:]) / 1000:.1f} kB"]


def many_simulations(folder):
    for number in range(JOBS):
        made_up_job(folder / str(number), number, rounds=1)
    with served(folder) as dashboard:
        return measure(f"a folder of {JOBS:,} simulations", dashboard, "overview?")


def many_jobs(folder):
    with Cluster(folder) as cluster:
        certificate = open_kit(cluster.kits / "boss", "admin").identity.certificate
        for number in range(JOBS):
            made_up_job(folder, number, 0, Status.COMPLETED if number % 2 else Status.SUBMITTED, certificate)
        (folder / "server" / STORE).rename(cluster.kits / "hub" / STORE)
        cluster.start("hub")
        with served(cluster.kits / "boss") as dashboard:
            assert dashboard.live("overview")["now"].count("job?id=") == 100
            return measure(f"a server with {JOBS:,} jobs", dashboard, "overview?")


def long_job(folder, rounds):
    job = made_up_job(folder, rounds=rounds, status=Status.RUNNING)
    with (folder / WORKSPACE_MARKER).open() as lock, closing(Store(folder / "server" / STORE)) as store:
        fcntl.flock(lock, fcntl.LOCK_EX)

        def add_round(number):
            store.append(job, [a_round(rounds + number)])
            time.sleep(0.2)

        with served(folder) as dashboard:
            return measure(f"a job of {rounds:,} rounds", dashboard, f"job?id={job}", add_round)


def main():
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        folder = Path(directory)
        rows = [many_jobs(folder / "deployment"), many_simulations(folder / "runs")]
        rows += [long_job(folder / f"long-{rounds}", rounds) for rounds in ROUNDS]
    head = ["page", "first answer", "its CPU", "update, median", "longest", "CPU per update", "size of an update"]
    print(table([head, *rows]))


if __name__ == "__main__":
    main()
