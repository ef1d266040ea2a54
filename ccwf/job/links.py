"""The job behind `check_links`. It is a real job, so it measures the very lanes that models take."""

from __future__ import annotations

import os
import time

from ..protocol.order import Order
from ..workflow.client_controller import ClientSideController
from ..workflow.records import Evaluations, Score
from ..workflow.server_controller import ServerSideController
from .files.bundle import pack
from .files.folder import JOB_FILE

# Every site knows this bundle by its hash, and runs it whatever code its policy approves. So that a check that an
# earlier release stored is still known as one, neither this text nor the name of this module may change.
_JOB = b"workflows:\n  - {use: 'ccwf.job.links:CheckLinks', name: links, progress_timeout: 60, min_clients: 2}\n"
BUNDLE = pack([(JOB_FILE, False, _JOB)])
SIZES = (2**17, 2**20, 2**23)  # bytes of the probes
QUICK = 0.15  # seconds; a larger probe is sent only if the one before took less


def is_probe(order: Order) -> bool:
    """Whether the order is for this job, unchanged."""
    return order.bundle == BUNDLE.digest and not order.overrides


class CheckLinksClient(ClientSideController):
    """A site's part of the check: it measures the link from each other site, and answers their measurements."""

    async def run(self) -> None:
        found: dict[str, Score] = {}
        pairs = [(sender, receiver) for receiver in self.sites for sender in self.sites if sender != receiver]
        for turn, (sender, receiver) in enumerate(pairs):  # one pair at a time, so that no two share a link
            if self.site == receiver:
                if turn > 0:
                    await self.receive(("turn", turn), pairs[turn - 1][1])
                found[sender] = await self._measure(sender)
                if turn + 1 < len(pairs):
                    await self.send(pairs[turn + 1][1], ("turn", turn + 1), None)
            elif self.site == sender:
                await self._serve(receiver)
        await self.send(self.sites[0], "found", found)
        if self.site == self.sites[0]:
            await self.commit(0, None, Evaluations(await self.gather("found", self.sites)), final=True)

    async def _serve(self, receiver: str) -> None:
        """Send probes of the sizes that the receiver asks for, until it asks for None."""
        import numpy as np

        while (size := await self.receive("ask", receiver)) is not None:
            await self.send(receiver, "probe", np.frombuffer(os.urandom(size), np.uint8) if size else None)

    async def _measure(self, sender: str) -> Score:
        latency = min([await self._time(sender, 0) for _ in range(3)])
        await self._time(sender, SIZES[0])  # the first large message opens the direct lane
        for size in SIZES:
            if (seconds := await self._time(sender, size)) > QUICK:
                break
        await self.send(sender, "ask", None)
        direct = self._engine.is_direct(sender)
        return Score(1, {"direct": float(direct), "latency": latency, "throughput": size / seconds})

    async def _time(self, sender: str, size: int) -> float:
        began = time.perf_counter()
        await self.send(sender, "ask", size)
        await self.receive("probe", sender)
        return time.perf_counter() - began


class CheckLinks(ServerSideController):
    """The workflow that measures the latency and throughput between each pair of sites, as a table of scores."""

    client = CheckLinksClient
