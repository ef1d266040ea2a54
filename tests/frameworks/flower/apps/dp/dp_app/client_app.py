"""Each node trains, and clips its own update if the run config says so."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod

from dp_app import task

app = ClientApp()


def clip_if_asked(message, context, call_next):
    if context.run_config["clip-at"] == "nodes":
        return fixedclipping_mod(message, context, call_next)
    return call_next(message, context)


@app.train(mods=[clip_if_asked])
def train(message, context):
    config = context.run_config
    pixels, labels = task.partition(context.node_config)
    given = message.content["arrays"].to_numpy_ndarrays()
    model = task.descend(given, pixels, labels, config["local-steps"], config["learning-rate"])
    equal_weight = MetricRecord({"num-examples": 1})  # which the scale of the noise assumes
    return Message(RecordDict({"arrays": ArrayRecord(model), "metrics": equal_weight}), reply_to=message)
