"""The one workflow of a Flower app."""

from typing import Literal

from ...workflow.server_controller import ServerSideController


class FlowerRun(ServerSideController):
    """A run of a Flower app. The starting site, its *host*, runs the ServerApp, and every site is a node."""

    num_rounds: int = 10**9
    """Only the ServerApp knows when it is done."""
    expected_rounds: int | None = None
    """What the run config says of the number of rounds. It is only shown."""
    result_clients_policy: Literal["ALL", "ANY", "EMPTY", "DISALLOW"] = "ANY"
