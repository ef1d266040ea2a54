"""The older FedAvg. It writes metrics.json and model.npz after each round."""

import json
from pathlib import Path

import numpy as np
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

from legacy_app import task


def server_fn(context):
    config = context.run_config
    nodes = config["min-nodes"]
    metrics = {"train": {}, "evaluate": {}, "central": {}}

    def note(stage, number, row):
        metrics[stage][number] = row
        Path("metrics.json").write_text(json.dumps(metrics, indent=2))
        return row

    def weighted_mean(stage):
        def aggregate(replies):
            total = sum(examples for examples, _ in replies)
            means = {name: sum(examples * row[name] for examples, row in replies) / total for name in replies[0][1]}
            return note(stage, len(metrics[stage]) + 1, means)

        return aggregate

    def evaluate_centrally(server_round, model, _):
        np.savez("model.npz", *model)
        scores = note("central", server_round, task.score(model, *task.held_out()))
        return scores["loss"], scores

    strategy = FedAvg(
        min_fit_clients=nodes,
        min_evaluate_clients=nodes,
        min_available_clients=nodes,
        on_fit_config_fn=lambda server_round: {"rate": config["learning-rate"] / server_round},
        evaluate_fn=evaluate_centrally,
        fit_metrics_aggregation_fn=weighted_mean("train"),
        evaluate_metrics_aggregation_fn=weighted_mean("evaluate"),
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=config["num-server-rounds"]))


app = ServerApp(server_fn=server_fn)
