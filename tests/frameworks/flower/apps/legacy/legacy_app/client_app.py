"""A NumPyClient. One of them also gives the first model."""

from flwr.client import ClientApp, NumPyClient

from legacy_app import task


class DigitsClient(NumPyClient):
    def __init__(self, context):
        self.pixels, self.labels = task.partition(context.node_config)
        self.steps = context.run_config["local-steps"]

    def get_parameters(self, config):
        return task.first_model()

    def fit(self, parameters, config):
        model = task.descend(parameters, self.pixels, self.labels, self.steps, config["rate"])
        return model, len(self.labels), {"loss": task.score(model, self.pixels, self.labels)["loss"]}

    def evaluate(self, parameters, config):
        scores = task.score(parameters, self.pixels, self.labels)
        return scores["loss"], len(self.labels), scores


def client_fn(context):
    return DigitsClient(context).to_client()


app = ClientApp(client_fn=client_fn)
