"""Simulation with many sites: python -m tests.benchmarks.scale [flower] [growth] [--sites A B]

Site k adds k to 1,000 float32 weights in every round, and the server averages. Each engine notes the time and the
weights once a round, at a fixed point of it, and a run whose weights are wrong fails.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.flower.environment import flower_python
from tests.benchmarks.measure import duration, measure, table, verdict
from tests.end_to_end.harness import CCWF, write_job
from tests.support.offline import offline

TASK = """
    import json

    def initial_model(ctx):
        return {"w": np.zeros(1000, np.float32)}

    def train(weights, ctx):
        if ctx.site == "site-1":  # which is always asked first
            with open(ctx.params["notes"], "a") as notes:
                print(json.dumps([time.time(), float(weights["w"].min()), float(weights["w"].max())]), file=notes)
        return ccwf.Result(weights={"w": weights["w"] + int(ctx.site.removeprefix("site-"))})
"""
FLOWER_APP = """
import json, sys, time

import numpy
from flwr import app, clientapp, serverapp, simulation
from flwr.serverapp.strategy import FedAvg

SITES, ROUNDS, NOTES = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
site, hub = clientapp.ClientApp(), serverapp.ServerApp()


@site.train()
def add_rank(request, context):
    (values,) = request.content["arrays"].to_numpy_ndarrays()
    rank = int(context.node_config["partition-id"]) + 1
    reply = {"arrays": app.ArrayRecord([values + rank]), "metrics": app.MetricRecord({"num-examples": 1})}
    return app.Message(app.RecordDict(reply), reply_to=request)


def note(round, model):
    (values,) = model.to_numpy_ndarrays()
    with open(NOTES, "a") as notes:
        print(json.dumps([time.time(), float(values.min()), float(values.max())]), file=notes)


@hub.main()
def average(grid, context):
    everyone = FedAvg(min_available_nodes=SITES, min_train_nodes=SITES, fraction_evaluate=0.0)
    everyone.start(grid, app.ArrayRecord([numpy.zeros(1000, "float32")]), num_rounds=ROUNDS, evaluate_fn=note)


simulation.run_simulation(hub, site, SITES, backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}})
"""


def run(engine, sites, memory=False):
    rounds = 9 if sites < 1000 else 5
    print(f"{engine}, {sites:,} sites", file=sys.stderr)
    with tempfile.TemporaryDirectory() as name, offline() as words:
        directory, notes = Path(name), Path(name, "notes")
        if engine == "flower":
            (script := directory / "bench.py").write_text(FLOWER_APP)
            command = [flower_python(), script, sites, rounds - 1, notes]  # it notes the initial model too
        else:
            workflow = {"use": "fedavg", "num_rounds": rounds, "fraction_evaluate": 0}
            job = write_job(directory, TASK, [workflow], {"notes": str(notes)})
            command = [CCWF, "simulate", job, "-n", sites, "--backend", engine]
        return measure(
            *words, *command, notes=notes, rounds=rounds, growth=(sites + 1) / 2, memory=memory, cwd=directory
        )


def beside_flower(few=100, many=1000):
    yield "sites", "backend", "round", "Flower's round", "Flower's / ours", "target"
    for sites, targets in ((few, {"pool": 5, "ray": 2}), (many, {"pool": 10, "ray": 2})):
        theirs = run("flower", sites).round_seconds
        for backend, least in targets.items():
            ratio = theirs / (ours := run(backend, sites).round_seconds)
            target = verdict(f"at least {least}", ratio >= least)
            yield f"{sites:,}", backend, duration(ours), duration(theirs), f"{ratio:.1f}", target


def growth(few=1000, many=10_000):
    small, large = (
        run("pool", sites)._replace(peak_mib=run("pool", sites, memory=True).peak_mib) for sites in (few, many)
    )
    time, memory = large.round_seconds / small.round_seconds, large.peak_mib / small.peak_mib
    yield "pool", f"{few:,} sites", f"{many:,} sites", "growth", "target"
    times = duration(small.round_seconds), duration(large.round_seconds)
    yield "round", *times, f"{time:.1f}", verdict("at most 12", time <= 12)
    peaks = f"{small.peak_mib:,.0f} MiB", f"{large.peak_mib:,.0f} MiB"
    yield (
        "peak memory",
        *peaks,
        f"{memory:.1f}",
        verdict("at most 12, and 2 GiB", memory <= 12 and large.peak_mib <= 2048),
    )


def main():
    parts = {"flower": beside_flower, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{' or '.join(parts)}; by default both")
    parser.add_argument("--sites", nargs=2, type=int, default=(), help="other numbers of sites than the targets'")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    for name in arguments.parts or parts:
        print(table(list(parts[name](*arguments.sites))), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
