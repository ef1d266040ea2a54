"""FedAdam, with each round's model scored on held-out rows. It writes metrics.json, model.npz and model.pt."""

import json
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAdam

from torch_app import task

app = ServerApp()


def evaluate_centrally(server_round, arrays):
    return MetricRecord(task.score(task.network(arrays), *task.held_out()))


@app.main()
def main(grid, context):
    config = context.run_config
    nodes = config["min-nodes"]
    torch.manual_seed(config["seed"])
    strategy = FedAdam(
        min_train_nodes=nodes,
        min_evaluate_nodes=nodes,
        min_available_nodes=nodes,
        eta=config["server-learning-rate"],
        tau=0.01,
    )
    first = ArrayRecord(task.network().state_dict())
    result = strategy.start(grid, first, num_rounds=config["num-server-rounds"], evaluate_fn=evaluate_centrally)
    stages = {
        "train": result.train_metrics_clientapp,
        "evaluate": result.evaluate_metrics_clientapp,
        "central": result.evaluate_metrics_serverapp,
    }
    metrics = {stage: {number: dict(row) for number, row in rows.items()} for stage, rows in stages.items()}
    Path("metrics.json").write_text(json.dumps(metrics, indent=2))
    np.savez("model.npz", **{name: array.numpy() for name, array in result.arrays.items()})
    torch.save(result.arrays.to_torch_state_dict(), "model.pt")
