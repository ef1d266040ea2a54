"""Two queries, of which the second depends on the first. It writes metrics.json and tables/histogram.csv."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()


def summaries(grid, nodes):
    replies = grid.send_and_receive([Message(RecordDict(), node, "query") for node in nodes])
    return [reply.content for reply in replies]


def histogram(grid, nodes, edges):
    """It pushes and pulls, which is the other way to use a grid."""
    messages = [
        Message(RecordDict({"question": ConfigRecord({"edges": edges})}), node, "query.histogram") for node in nodes
    ]
    waiting = set(grid.push_messages(messages))
    counts = np.zeros(len(edges) - 1, int)
    while waiting:
        time.sleep(0.02)
        for reply in grid.pull_messages(waiting):
            waiting.remove(reply.metadata.reply_to_message_id)
            counts += reply.content["histogram"]["counts"]
    return counts.tolist()


@app.main()
def main(grid, context):
    config = context.run_config
    while len(nodes := list(grid.get_node_ids())) < config["min-nodes"]:
        time.sleep(0.1)
    answers = summaries(grid, nodes)
    rows = sum(answer["summary"]["rows"] for answer in answers)
    low = min(answer["extent"]["low"] for answer in answers)
    high = max(answer["extent"]["high"] for answer in answers)
    edges = np.linspace(low, high, config["bins"] + 1).tolist()
    metrics = {
        "nodes": len(answers),
        "rows": rows,
        "mean-ink": sum(answer["summary"]["ink"] for answer in answers) / rows,
        "labels": np.sum([answer["summary"]["labels"] for answer in answers], axis=0).tolist(),
        "edges": edges,
        "counts": histogram(grid, nodes, edges),
    }
    Path("metrics.json").write_text(json.dumps(metrics, indent=2))
    Path("tables").mkdir(exist_ok=True)
    lines = [f"{edge},{count}\n" for edge, count in zip(edges[:-1], metrics["counts"], strict=True)]
    Path("tables/histogram.csv").write_text("from,images\n" + "".join(lines))
    print(f"{config['title']}: {rows} images, mean {metrics['mean-ink']:.4f}")
