"""Slow links, large models, many sites and long runs.

python -m tests.benchmarks.limits [NAME ...]
"""

import json
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import psutil
from safetensors.numpy import load_file

import ccwf
from tests.benchmarks.measure import duration, measure, round_seconds, table
from tests.benchmarks.slow_link import RATE, SlowLink
from tests.benchmarks.workload import check_model, growth, write_numpy_job
from tests.deployment.cluster import Cluster, free_port
from tests.end_to_end.harness import CCWF, COMPLETED, started

TINY = 0.001


def simulate(scratch, mib, sites=4, rounds=5, count=None, workflow="swarm", **options):
    notes = scratch / "notes"
    job = write_numpy_job(scratch / "job", notes, workflow, mib, rounds, count)
    expected = {"notes": notes, "rounds": rounds, "growth": growth(workflow, sites)}
    found = measure(CCWF, "simulate", job, "-n", sites, "-w", scratch / "run", **expected, **options)
    check_model(ccwf.JobResult.load(scratch / "run").model(), rounds * expected["growth"])
    return found


@contextmanager
def sampling(read, every=0.05):
    """Yields a list that fills with what `read` returns."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(every):
            with suppress(psutil.Error, OSError, ValueError, StopIteration):
                samples.append(read())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def peak_mib(pid):
    """The kernel's own high-water mark, which no sampling can miss."""
    return next(int(line.split()[1]) for line in Path(f"/proc/{pid}/status").open() if line.startswith("VmHWM")) / 1024


def job_process(workspace, site):
    with (workspace / "sites" / site / "log.jsonl").open() as log:
        return json.loads(log.readline())["pid"]


def slow_links(scratch):
    """Two sites in a cycle: the second waits for one whole model before it trains, and says for how long."""
    mib = 96
    for route in ("direct", "relayed"):
        with Cluster(scratch / route, ("north", "south")) as cluster:
            links = {site: SlowLink() for site in cluster.sites}
            for site, link in links.items():
                cluster.configure(site, server=link.forward(cluster.port, outwards=True))
                if route == "direct":
                    port = free_port()
                    cluster.configure(site, listen=f"127.0.0.1:{port}", advertise=link.forward(port, outwards=False))
            admin = cluster.start().connect()
            assert {link["route"] for link in admin.check_links()} == {"direct" if route == "direct" else "relay"}
            job = admin.submit_job(write_numpy_job(scratch / "job", scratch / "notes", "cyclic", mib, 9))
            first = next(event for event in admin.follow(job, 120) if isinstance(event, ccwf.RoundFinished))
            share = mib * 2**20 / first.record.contributors["south"].seconds["transfer"] / RATE
            carried = links["north"].carried
            while links["north"].carried < carried + 2**24:  # until the next transfer is well under way
                time.sleep(0.05)
            began = time.perf_counter()
            admin.abort_job(job)
            assert admin.wait_for_job(job, 60).status == "FINISHED:ABORTED"
            yield f"share of a 100 Mbit/s, 100 ms link that a transfer uses, {route}", f"{share:.0%}", "85%"
            yield f"abort during it, {route}", duration(time.perf_counter() - began), "2 s"


def huge_tensor(scratch):
    """One tensor of over 2 GiB, through the relay of a real server."""
    with Cluster(scratch, ("north", "south")) as cluster:
        admin, notes = cluster.start().connect(), scratch / "notes"
        job = admin.submit_job(
            write_numpy_job(scratch / "job", notes, "cyclic", 2050, 1, count=1, result_clients=["north"])
        )
        assert admin.wait_for_job(job, 600).error is None
        check_model(load_file(cluster.kits / "north" / "jobs" / job / "models" / "last.safetensors"), 3)
        yield (
            "server's peak memory while it relays one tensor of 2,050 MiB",
            f"{peak_mib(cluster.daemons['hub'].command.pid):.0f} MiB",
            "200 MiB",
        )


def tiny_tensors(scratch):
    yield (
        "swarm round, 20,000 tensors of 16 numbers",
        duration(simulate(scratch, 20_000 * 64 / 2**20, count=20_000).round_seconds),
        "works",
    )


def growth_with_size(scratch):
    small, large = (simulate(scratch, mib, rounds=4).round_seconds for mib in (64, 640))
    yield "swarm round, 64 to 640 MiB", f"{duration(small)} to {duration(large)}, {large / small:.1f}-fold", "12-fold"


def growth_with_sites(scratch):
    few, many = (simulate(scratch, TINY, sites, rounds=120).round_seconds for sites in (4, 40))
    yield (
        "swarm round, tiny model, 4 to 40 sites",
        f"{duration(few)} to {duration(many)}, {many / few:.1f}-fold",
        "12-fold",
    )


def aggregator_memory(scratch):
    peaks = []
    for trainers in (4, 16):
        arguments = {"aggr_clients": ["site-1"], "train_clients": [f"site-{n + 2}" for n in range(trainers)]}
        job, run = (
            write_numpy_job(scratch / "job", scratch / "notes", "swarm", 64, 3, **arguments),
            scratch / f"run{trainers}",
        )
        with (
            sampling(lambda run=run: peak_mib(job_process(run, "site-1"))) as samples,
            started("simulate", job, "-n", trainers + 1, "-w", run) as command,
        ):
            assert command.finish().returncode == 0, command.err
        ranks = range(2, trainers + 2)
        check_model(ccwf.JobResult.load(run).model(), 3 * sum(rank * rank for rank in ranks) / sum(ranks))
        peaks.append(max(samples))
    yield "aggregator's peak memory, 64 MiB, 4 and 16 trainers", f"{peaks[0]:.0f} and {peaks[1]:.0f} MiB", "the same"


def usage(processes):
    return sum(p.memory_info().rss for p in processes) / 2**20, sum(p.num_fds() for p in processes)


def many_rounds(scratch):
    notes, run, marks = scratch / "notes", scratch / "run", []
    job = write_numpy_job(scratch / "job", notes, "swarm", 1, 520)
    with started("simulate", job, "-n", 4, "-w", run) as command:
        for line in command.stdout:
            if "round 100 " in line or "round 500 " in line:
                sites = [psutil.Process(job_process(run, f"site-{n + 1}")) for n in range(4)]
                marks.append(
                    (*usage([psutil.Process(command.pid), *sites]), len(list(run.glob("sites/*/recovery/c*"))))
                )
        assert (command.wait(), len(marks)) == (0, 2)
    round_seconds(notes, 520, growth("swarm", 4))
    yield (
        "MiB, descriptors and checkpoint files at rounds 100 and 500",
        " and ".join(f"{m:.0f}, {d}, {f}" for m, d, f in marks),
        "flat",
    )


def many_jobs(scratch):
    marks = []
    with Cluster(scratch, ("north", "south")) as cluster:
        admin, job = cluster.start().connect(), write_numpy_job(scratch / "job", scratch / "notes", "swarm", TINY, 2)
        for number in range(1, 201):
            name = admin.submit_job(job)
            assert admin.wait_for_job(name, 60).status == COMPLETED
            admin.delete_job(name)
            if number in (20, 200):
                daemons = [psutil.Process(daemon.command.pid) for daemon in cluster.daemons.values()]
                marks.append((*usage(daemons), len(list(cluster.kits.glob("*/jobs/*/recovery/*")))))
    yield (
        "the same of the daemons, after 20 and 200 jobs that were deleted",
        " and ".join(f"{m:.0f}, {d}, {f}" for m, d, f in marks),
        "flat",
    )


def slow_receiver(scratch):
    """A second job between two other sites runs before and while the relay feeds a site at 10 Mbit/s."""
    with Cluster(scratch, ("north", "south", "west", "east")) as cluster:
        cluster.configure("south", server=(link := SlowLink(RATE / 10)).forward(cluster.port, outwards=True))
        admin, notes = cluster.start().connect(), scratch / "quick-notes"
        quick = write_numpy_job(scratch / "quick", notes, "swarm", 16, 12)

        def time_quick_job():
            notes.unlink(missing_ok=True)
            assert admin.wait_for_job(admin.submit_job(quick, {"job.sites": ["west", "east"]}), 120).status == COMPLETED
            return round_seconds(notes, 12, growth("swarm", 2))

        alone = time_quick_job()
        slow = write_numpy_job(scratch / "slow", scratch / "notes", "cyclic", 256, 1)
        admin.submit_job(slow, {"job.sites": ["north", "south"]})
        while link.carried < 2**21:
            time.sleep(0.05)
        beside, server = time_quick_job(), peak_mib(cluster.daemons["hub"].command.pid)
    yield (
        "another job's round, alone and beside a slow receiver",
        f"{duration(alone)} and {duration(beside)}",
        "the same",
    )
    yield "server's peak memory meanwhile", f"{server:.0f} MiB", "bounded"


def submission(scratch):
    with Cluster(scratch) as cluster:
        admin, times = cluster.start().connect(), []
        job = write_numpy_job(scratch / "job", scratch / "notes", "swarm", TINY, 3)
        for _ in range(4):
            began = time.perf_counter()
            assert admin.wait_for_job(admin.submit_job(job), 60).status == COMPLETED
            times.append(time.perf_counter() - began)
    yield "from submission to finished, 3 deployed sites, 3 rounds", duration(sorted(times[1:])[1]), "3 s"


ALL = [
    submission,
    slow_links,
    huge_tensor,
    tiny_tensors,
    growth_with_size,
    growth_with_sites,
    aggregator_memory,
    many_rounds,
    many_jobs,
    slow_receiver,
]

if __name__ == "__main__":
    rows = [("what", "measured", "target")]
    for benchmark in ALL:
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as directory, redirect_stdout(None):
                for row in benchmark(Path(directory)):
                    print(*row, sep=": ", file=sys.stderr)
                    rows.append(row)
    print(table(rows))
