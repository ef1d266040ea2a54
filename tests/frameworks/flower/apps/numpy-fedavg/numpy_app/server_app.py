"""FedAvg over all nodes. It writes metrics.json and model.npz."""

import json
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from numpy_app import task

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    nodes = config["min-nodes"]
    result = FedAvg(min_train_nodes=nodes, min_evaluate_nodes=nodes, min_available_nodes=nodes).start(
        grid,
        ArrayRecord(task.first_model()),
        num_rounds=config["num-server-rounds"],
        train_config=ConfigRecord({"rate": config["learning-rate"]}),
    )
    stages = {
        "train": result.train_metrics_clientapp,
        "evaluate": result.evaluate_metrics_clientapp,
    }
    metrics = {stage: {number: dict(row) for number, row in rows.items()} for stage, rows in stages.items()}
    Path("metrics.json").write_text(json.dumps(metrics, indent=2))
    if config["save-model"]:
        np.savez("model.npz", **{name: array.numpy() for name, array in result.arrays.items()})
    print(f"Held-out accuracy: {task.score(result.arrays.to_numpy_ndarrays(), *task.held_out())['accuracy']:.3f}")
