"""The one workflow of a Flower app."""

from typing import Literal

from ...workflow.client_controller import ClientSideController
from ...workflow.server_controller import ServerSideController


class FlowerRunClient(ClientSideController):
    """A site's part in the run. The work is in `workflow/`, which `ccwf check` need not import."""

    async def run(self) -> None:
        from .workflow.site_part import take_part

        await take_part(self)


class FlowerRun(ServerSideController):
    """A run of a Flower app. The starting site, its *host*, runs the ServerApp, and every site is a node."""

    client = FlowerRunClient
    _copies_checkpoints = False  # the output may show any site's replies, and the run ends with its host anyway

    num_rounds: int = 10**9
    """Only the ServerApp knows when it is done."""
    start_round: int = 1
    expected_rounds: int | None = None
    """What the run config says of the number of rounds. It is only shown."""
    result_clients_policy: Literal["ALL", "ANY", "EMPTY", "DISALLOW"] = "ANY"

    def _expected_rounds(self) -> int:
        return self.expected_rounds or 0
