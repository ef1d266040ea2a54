"""A secure swarm round beside a round of Flower's SecAgg+, on loopback. The two take turns.

python -m tests.benchmarks.flower.secure_round [--sites N] [--mib M] [--runs R]

Both engines run training.py. The error is that of the first round's model against the weighted mean in float64.
Flower has its default ranges, and each of its clients shares its keys with all others.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.benchmarks.flower import training
from tests.benchmarks.flower.environment import flower_python
from tests.benchmarks.measure import duration, measure, table, verdict
from tests.end_to_end.harness import CCWF, write_job
from tests.support.offline import offline

ROUNDS = 9
FLOWER_NAME = "Flower's SecAgg+"
SECURE_NAME = "ccwf, `secure`"
PLAIN_NAME = "ccwf, not secure"

TASK = """
    import training

    def initial_model(ctx):
        return {"w": training.first_model(ctx.params["size"])}

    def train(weights, ctx):
        trained, examples = training.train(ctx.sites.index(ctx.site) + 1, weights["w"], ctx.params["notes"])
        return ccwf.Result(weights={"w": trained}, examples=examples)

    del evaluate
"""
FLOWER_APP = """
import sys

import training
from flwr import client, clientapp, common, server, serverapp, simulation
from flwr.client.mod import secaggplus_mod
from flwr.server import workflow

SITES, SIZE, ROUNDS = map(int, sys.argv[1:4])
NOTES = sys.argv[4]
hub = serverapp.ServerApp()


class Trainer(client.NumPyClient):
    def __init__(self, context):
        self.rank = int(context.node_config["partition-id"]) + 1

    def fit(self, arrays, config):
        trained, examples = training.train(self.rank, arrays[0], NOTES)
        return [trained], examples, {}


@hub.main()
def average_securely(grid, context):
    first = common.ndarrays_to_parameters([training.first_model(SIZE)])
    everyone = server.strategy.FedAvg(
        initial_parameters=first, min_available_clients=SITES, min_fit_clients=SITES, fraction_evaluate=0.0
    )
    masked = workflow.SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=SITES - 1)
    settings = server.LegacyContext(context, server.ServerConfig(num_rounds=ROUNDS), everyone)
    workflow.DefaultWorkflow(fit_workflow=masked)(grid, settings)


def make_trainer(context):
    return Trainer(context).to_client()


site = clientapp.ClientApp(make_trainer, mods=[secaggplus_mod])
simulation.run_simulation(hub, site, SITES, backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}})
"""


class SecureRun(NamedTuple):
    round_seconds: float
    rms_error: float


def true_mean(sites, size):
    first = training.first_model(size)
    updates, examples = zip(*(training.update_of(rank, first) for rank in range(1, sites + 1)), strict=True)
    return np.average(np.array(updates, np.float64), axis=0, weights=examples)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def run(engine, sites, mean):
    with tempfile.TemporaryDirectory() as name, offline() as words:
        directory = Path(name)
        notes = directory / "notes"
        if engine == FLOWER_NAME:
            folder = directory
            (folder / "app.py").write_text(FLOWER_APP)
            command = [f"PYTHONPATH={folder}", flower_python(), folder / "app.py", sites, mean.size, ROUNDS, notes]
        else:
            params = {"notes": str(notes), "size": mean.size}
            swarm = {"use": "swarm", "num_rounds": ROUNDS}
            folder = write_job(directory, TASK, [swarm], params, sites=sites, secure=engine == SECURE_NAME)
            command = [CCWF, "simulate", folder, "-n", sites]
        shutil.copy(training.__file__, folder)
        timed = measure(*words, "env", *command, notes=notes, rounds=ROUNDS, growth=0, cwd=directory)
        found = SecureRun(timed.round_seconds, rms(np.load(notes.with_suffix(".npy")) - mean))
    print(f"{engine}: {found}", file=sys.stderr)
    return found


def rows(sites, mib, runs):
    mean = true_mean(sites, mib * 2**20 // 4)
    rounding = rms(mean.astype(np.float32) - mean)
    engines = (FLOWER_NAME, SECURE_NAME, PLAIN_NAME)
    turns = [{engine: run(engine, sites, mean) for engine in engines} for _ in range(runs)]
    seconds = {engine: statistics.median(turn[engine].round_seconds for turn in turns) for engine in engines}
    yield f"{sites} sites, {mib} MiB", "round", "Flower's / this", "rms error", "over float32's rounding"
    for engine in engines:
        error = max(turn[engine].rms_error for turn in turns)
        speed = seconds[FLOWER_NAME] / seconds[engine]
        shown_speed = f"{speed:.1f}"
        shown_error = f"{error / rounding:,.4f}"
        if engine == SECURE_NAME:
            shown_speed += f" ({verdict('at least 3', speed >= 3)})"
            shown_error += f" ({verdict('at most 1.01', error <= 1.01 * rounding)})"
        yield engine, duration(seconds[engine]), shown_speed, f"{error:.3g}", shown_error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--mib", type=int, default=16)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print(table(list(rows(arguments.sites, arguments.mib, arguments.runs))))


if __name__ == "__main__":
    main()
