"""Node k adds k to 1,000 weights, and FedAvg averages. The ServerApp notes the time and the weights of each round."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def add_rank(message, context):
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    rank = context.node_config["partition-id"] + 1
    reply = {"arrays": ArrayRecord([weights + rank]), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(reply), reply_to=message)


def note(server_round, arrays):
    (weights,) = arrays.to_numpy_ndarrays()
    with Path("rounds.jsonl").open("a") as notes:
        print(json.dumps([time.time(), float(weights.min()), float(weights.max())]), file=notes)


@server.main()
def average(grid, context):
    nodes = context.run_config["nodes"]
    everyone = FedAvg(min_available_nodes=nodes, min_train_nodes=nodes, fraction_evaluate=0.0)
    first = ArrayRecord([np.zeros(1000, np.float32)])
    everyone.start(grid, first, num_rounds=context.run_config["num-server-rounds"], evaluate_fn=note)
