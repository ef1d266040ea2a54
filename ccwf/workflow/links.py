"""The job behind `check_links`. It is a real job, so it measures the very lanes that models take."""

from __future__ import annotations

import hashlib
import os
import time

from .client import ClientSideController
from .protocol import Order
from .records import Evaluations, Score
from .server import ServerSideController

_JOB = f"workflows:\n  - {{use: '{__name__}:CheckLinks', name: links, progress_timeout: 60, min_clients: 2}}\n".encode()
# A bundle of that one file. Every site knows its hash, and runs it whatever code its policy approves.
BUNDLE = b"ccwf-bundle\x01" + (1).to_bytes(4) + b"\0" + (8).to_bytes(2) + len(_JOB).to_bytes(8) + b"job.yaml" + _JOB
DIGEST = hashlib.sha256(BUNDLE).hexdigest()
SIZES = (2**17, 2**20, 2**23)  # a probe grows only while it is quick
QUICK = 0.15


def is_probe(order: Order) -> bool:
    return order.bundle == DIGEST and not order.overrides


class CheckLinksClient(ClientSideController):
    async def run(self) -> None:
        found: dict[str, Score] = {}
        pairs = [(sender, receiver) for receiver in self.sites for sender in self.sites if sender != receiver]
        for turn, (sender, receiver) in enumerate(pairs):  # one at a time, so that they do not share a link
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
        import numpy as np

        while (size := await self.receive("ask", receiver)) is not None:
            await self.send(receiver, "probe", np.frombuffer(os.urandom(size), np.uint8) if size else None)

    async def _measure(self, sender: str) -> Score:
        latency = min([await self._time(sender, 0) for _ in range(3)])
        await self._time(sender, SIZES[0])  # which opens the direct lane
        for size in SIZES:
            if (seconds := await self._time(sender, size)) > QUICK:
                break
        await self.send(sender, "ask", None)
        direct = self._session.post.is_direct(sender)
        return Score(1, {"direct": float(direct), "latency": latency, "throughput": size / seconds})

    async def _time(self, sender: str, size: int) -> float:
        began = time.perf_counter()
        await self.send(sender, "ask", size)
        await self.receive("probe", sender)
        return time.perf_counter() - began


class CheckLinks(ServerSideController):
    client = CheckLinksClient
