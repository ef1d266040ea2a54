"""FedAvg with clipped updates and noise, which it does not seed. It writes metrics.json and model.npz."""

import json
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import (
    DifferentialPrivacyClientSideFixedClipping,
    DifferentialPrivacyServerSideFixedClipping,
    FedAvg,
)

from dp_app import task

WRAPPERS = {"nodes": DifferentialPrivacyClientSideFixedClipping, "server": DifferentialPrivacyServerSideFixedClipping}

app = ServerApp()


def evaluate_centrally(server_round, arrays):
    return MetricRecord(task.score(arrays.to_numpy_ndarrays(), *task.held_out()))


@app.main()
def main(grid, context):
    config = context.run_config
    nodes = max(config["min-nodes"], len(list(grid.get_node_ids())))
    plain = FedAvg(min_train_nodes=nodes, min_available_nodes=nodes, fraction_evaluate=0.0)
    strategy = WRAPPERS[config["clip-at"]](plain, config["noise-multiplier"], config["clipping-norm"], nodes)
    first = ArrayRecord(task.first_model())
    result = strategy.start(grid, first, num_rounds=config["num-server-rounds"], evaluate_fn=evaluate_centrally)
    central = {number: dict(row) for number, row in result.evaluate_metrics_serverapp.items()}
    Path("metrics.json").write_text(json.dumps({"central": central}, indent=2))
    np.savez("model.npz", **{name: array.numpy() for name, array in result.arrays.items()})
