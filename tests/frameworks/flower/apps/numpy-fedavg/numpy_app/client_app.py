"""Each node trains with a momentum of its own, which it keeps in its state."""

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from numpy_app import task


def count_messages(message, context, call_next):
    """A mod that tells in each reply how many messages the node has handled."""
    counter = context.state.config_records.get("counter", {"messages": 0})
    context.state["counter"] = ConfigRecord({"messages": counter["messages"] + 1})
    reply = call_next(message, context)
    reply.content["metrics"]["messages"] = context.state["counter"]["messages"]
    return reply


app = ClientApp(mods=[count_messages])


@app.train()
def train(message, context):
    pixels, labels = task.partition(context.node_config)
    given = message.content["arrays"].to_numpy_ndarrays()
    trained = task.descend(given, pixels, labels, context.run_config["local-steps"], message.content["config"]["rate"])
    change = [after - before for before, after in zip(given, trained, strict=True)]
    if "change" in context.state:
        earlier = context.state["change"].to_numpy_ndarrays()
        change = [new + context.run_config["momentum"] * old for new, old in zip(change, earlier, strict=True)]
    context.state["change"] = ArrayRecord(change)
    model = [before + step for before, step in zip(given, change, strict=True)]
    metrics = MetricRecord({"loss": task.score(model, pixels, labels)["loss"], "num-examples": len(labels)})
    return Message(RecordDict({"arrays": ArrayRecord(model), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    pixels, labels = task.partition(context.node_config)
    scores = task.score(message.content["arrays"].to_numpy_ndarrays(), pixels, labels)
    return Message(RecordDict({"metrics": MetricRecord(scores | {"num-examples": len(labels)})}), reply_to=message)
