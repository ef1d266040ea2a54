"""FedAvg in which the ServerApp learns only the sum of the updates. It writes metrics.json and model.npz."""

import json
from pathlib import Path

import numpy as np
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from secagg_app import task

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    nodes = config["min-nodes"]
    central = {}

    def evaluate_centrally(server_round, model, _):
        np.savez("model.npz", *model)
        central[server_round] = task.score(model, *task.held_out())
        return central[server_round]["loss"], {}

    strategy = FedAvg(
        min_fit_clients=nodes,
        min_evaluate_clients=nodes,
        min_available_clients=nodes,
        accept_failures=False,
        initial_parameters=ndarrays_to_parameters(task.first_model()),
        on_fit_config_fn=lambda _: {"rate": config["learning-rate"]},
        evaluate_fn=evaluate_centrally,
    )
    masked = SecAggPlusWorkflow(
        num_shares=1.0,  # each node shares its keys with all others
        reconstruction_threshold=2,
        max_weight=config["max-weight"],
        clipping_range=config["clipping-range"],
        quantization_range=config["quantization-range"],
    )
    run = LegacyContext(context, ServerConfig(num_rounds=config["num-server-rounds"]), strategy)
    DefaultWorkflow(fit_workflow=masked)(grid, run)
    evaluated = {number: {"loss": loss} for number, loss in run.history.losses_distributed}
    Path("metrics.json").write_text(json.dumps({"evaluate": evaluated, "central": central}, indent=2))
