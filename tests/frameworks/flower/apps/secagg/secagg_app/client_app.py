"""A NumPyClient whose update leaves it masked."""

from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod

from secagg_app import task


class DigitsClient(NumPyClient):
    def __init__(self, context):
        self.pixels, self.labels = task.partition(context.node_config)
        self.steps = context.run_config["local-steps"]

    def fit(self, parameters, config):
        model = task.descend(parameters, self.pixels, self.labels, self.steps, config["rate"])
        return model, len(self.labels), {}

    def evaluate(self, parameters, config):
        return task.score(parameters, self.pixels, self.labels)["loss"], len(self.labels), {}


def client_fn(context):
    return DigitsClient(context).to_client()


app = ClientApp(client_fn=client_fn, mods=[secaggplus_mod])
