"""What a site does in each view of a run."""

import asyncio

from ....workflow.client_controller import ClientSideController
from .host import Host
from .node import FlowerNode


async def take_part(client: ClientSideController) -> None:
    """Serve as a node, and at the starting site as the host too. Both last for as long as the job process."""
    process = client._process
    async with asyncio.TaskGroup() as group:
        group.create_task(process.keep(FlowerNode, lambda: FlowerNode(process)).serve(client))
        if client.site == client.starting_site:
            group.create_task(process.keep(Host, lambda: Host(client)).run(client))
