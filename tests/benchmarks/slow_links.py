"""Swarm rounds of a deployment in which each site has a slow link of its own, against what the links allow.

python -m tests.benchmarks.slow_links [--sites N] [--mib M] [--round-trip MS] [--relay] [--set KEY=VALUE]...

It needs root. Any of the first four options chooses one case in place of the usual ones. The floor is the time that
one link takes for 2(N-1)/N models, which is the least that a site must send for an exact average.
"""

import argparse
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

import ccwf
from ccwf.kit.provision import provision
from tests.benchmarks.measure import TIME_LIMIT, duration, table
from tests.deployment.cluster import Daemon
from tests.end_to_end.harness import CCWF, COMPLETED, run, started, write_job
from tests.support.shaped_network import SERVER, ShapedNetwork, what_is_missing

SERVER_PORT = 8002
LANE_PORT = 8100
# Site k adds k times one random direction, so that updates neither compress nor hide a part that is out of place.
TASK = """
    def initial_model(ctx):
        return {"w": np.zeros(ctx.params["size"], np.float32)}

    direction = None

    def train(weights, ctx):
        global direction
        if direction is None:
            direction = np.random.default_rng(0).random(ctx.params["size"], np.float32)
        rank = ctx.sites.index(ctx.site) + 1
        weights["w"] += rank * direction
        return ccwf.Result(weights=weights, examples=10 * rank)

    del evaluate
"""
ROUNDING_ERROR = 1e-5  # of the largest weight: float32's rounding, over a few rounds
HEAD = [
    "sites",
    "model",
    "round trip",
    "route",
    "setting",
    "round",
    "floor",
    "ratio",
    "first round",
    "all sites sent",
    "error",
]
CONNECT = """
import socket, sys, time
times = []
for _ in range(3):
    began = time.perf_counter()
    socket.create_connection((sys.argv[1], int(sys.argv[2])), 10).close()
    times.append(time.perf_counter() - began)
print(min(times))
"""


class Case(NamedTuple):
    sites: int = 4
    mib: float = 16
    round_trip: float = 0
    """In milliseconds."""
    relay: bool = False
    setting: str = ""
    """An override of the job."""

    @property
    def names(self):
        return [f"site-{rank}" for rank in range(1, self.sites + 1)]

    def floor(self, mbit):
        return 2 * (self.sites - 1) / self.sites * self.mib * 2**20 * 8 / (mbit * 1e6)


USUAL = [
    Case(),
    Case(sites=12),
    Case(sites=12, setting="job.secure=true"),
    Case(sites=12, setting="swarm.bits=8"),
    Case(relay=True),
    Case(sites=12, relay=True),
    Case(mib=64, round_trip=100),
]


def start_daemons(stack, network, case, directory):
    """Provision a project in `directory`, and wait until all its sites are connected. Returns the admin's kit."""
    participants = [
        {"name": SERVER, "type": "server", "host": network.address(SERVER), "port": SERVER_PORT},
        {"name": "lead", "type": "admin", "role": "lead"},
        *({"name": site, "type": "site"} for site in case.names),
    ]
    project = directory / "project.yml"
    project.write_text(yaml.safe_dump({"name": "links", "participants": participants}))
    kits = directory / "kits"
    provision(project, kits)

    def start(kind, name):
        command = [*network.inside(name), CCWF, kind, kits / name]
        return Daemon(stack.enter_context(started(*command, program="ip", stdout=subprocess.DEVNULL)))

    start("server", SERVER).says("listens on")
    for site in case.names:
        lane = {} if case.relay else {"listen": f"{network.address(site)}:{LANE_PORT}"}
        (kits / site / "settings.yaml").write_text(yaml.safe_dump({"policy": {"code": "any"}} | lane))
    for daemon in [start("site", site) for site in case.names]:
        daemon.says("is connected")
    return kits / "lead"


def measured_round_trip(network, site):
    """The seconds that TCP's handshake with the server takes."""
    command = [*network.inside(site), sys.executable, "-c", CONNECT, network.address(SERVER), SERVER_PORT]
    return float(run(*command, program="ip").out)


def relative_error(weights, sites, rounds):
    """The largest difference from the exact average, as a share of the largest weight."""
    ranks = np.arange(1, sites + 1)
    added = rounds * np.average(ranks, weights=ranks)
    direction = np.random.default_rng(0).random(weights["w"].size, np.float32)
    return np.abs(weights["w"] - added * direction.astype(np.float64)).max() / added


def allowed_error(overrides, sites):
    """An override of `bits` asks for rounding, by less than one of its steps for each site."""
    bits = [int(value) for key, _, value in (text.partition("=") for text in overrides) if key.endswith(".bits")]
    return max([ROUNDING_ERROR, *(sites / (2 ** (count - 1) - 2 - sites) for count in bits)])


def measure_case(case, mbit, rounds, overrides):
    """Run the case's job to its end, check its model, and return a row of the table."""
    overrides = [*filter(None, [case.setting]), *overrides]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = stack.enter_context(ShapedNetwork(case.names, mbit, case.round_trip / 1000))
        kit = start_daemons(stack, network, case, directory)
        round_trip = measured_round_trip(network, case.names[0])

        def as_admin(*arguments):
            return run(*network.inside(SERVER), CCWF, *arguments, program="ip", patience=TIME_LIMIT).out.strip()

        size = int(case.mib * 2**18)
        job = write_job(directory, TASK, [{"use": "swarm", "num_rounds": rounds}], {"size": size}, sites=case.names)
        job_id = as_admin("submit", job, "--kit", kit, "--follow", *(f"--set={text}" for text in overrides))
        sent = [network.bytes_sent(site) for site in case.names]
        as_admin("admin", kit, "-c", f"download_job {job_id} {directory / 'out'}")
        result = ccwf.JobResult.load(directory / "out")
        weights = result.model()
    assert result.status == COMPLETED, result.error
    assert weights["w"].size == size
    records = result.workflows[0]["rounds"]
    error = relative_error(weights, case.sites, len(records))
    assert error <= allowed_error(overrides, case.sites), f"the final weights are off by {error:.2g} of the largest"
    times = [record["seconds"] for record in records]
    print(f"{case}: rounds of {', '.join(map(duration, times))}", file=sys.stderr)
    # The first round also spreads the initial model and opens the lanes, and the last is shorter than the others.
    seconds = statistics.median(times[1:-1])
    return [
        case.sites,
        f"{case.mib:g} MiB",
        duration(round_trip),
        "relay" if case.relay else "direct",
        " ".join(overrides),
        duration(seconds),
        duration(case.floor(mbit)),
        f"{seconds / case.floor(mbit):.2f}",
        duration(times[0]),
        f"{sum(sent) / 2**20:,.0f} MiB",
        f"{error:.1e}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sites", type=int, choices=range(2, 251), metavar="N")
    parser.add_argument("--mib", type=float)
    parser.add_argument("--round-trip", type=float, metavar="MS")
    parser.add_argument("--relay", action="store_true", default=None, help="the sites have no direct lanes")
    parser.add_argument("--mbit", type=int, default=100, help="the rate of each site's link, each way")
    parser.add_argument("--rounds", type=int, choices=range(3, 101), default=5, metavar="N")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `ccwf submit`")
    options = parser.parse_args()
    if missing := what_is_missing():
        print(f"Not measured: {missing}.")
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed then too
    chosen = {field: value for field in Case._fields if (value := getattr(options, field, None)) is not None}
    cases = [Case(**chosen)] if chosen else USUAL
    print(table([HEAD, *(measure_case(case, options.mbit, options.rounds, options.set) for case in cases)]))


if __name__ == "__main__":
    main()
