"""Each node trains in an order that the seed, the round and its partition decide."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from torch_app import task

app = ClientApp()


@app.train()
def train(message, context):
    config = context.run_config
    pixels, labels = task.partition(context.node_config)
    model = task.network(message.content["arrays"])
    task.fit(
        model,
        pixels,
        labels,
        epochs=config["local-epochs"],
        batch_size=config["batch-size"],
        rate=config["learning-rate"],
        seed=hash((config["seed"], message.content["config"]["server-round"], context.node_config["partition-id"])),
    )
    metrics = MetricRecord({"loss": task.score(model, pixels, labels)["loss"], "num-examples": len(labels)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    pixels, labels = task.partition(context.node_config)
    scores = task.score(task.network(message.content["arrays"]), pixels, labels)
    return Message(RecordDict({"metrics": MetricRecord(scores | {"num-examples": len(labels)})}), reply_to=message)
