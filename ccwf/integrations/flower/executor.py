"""The executor of a Flower app."""

from ...workflow.executor import Executor


class FlowerExecutor(Executor):
    """The runner of an app's two halves. It imports `flwr` only when it is loaded."""

    server_app: str
    """Where the ServerApp is, as "module:attribute"."""
    client_app: str
