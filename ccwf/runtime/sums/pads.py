"""The masks of a sum. Each pair of sites shares a pad, which the earlier site adds and the later one subtracts."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ...errors import ProtocolError
from ..messenger import Messenger
from .rings import Ring, Vector

MIN_MASKED = 3  # sites; each of two could subtract its own input from the sum
SEED_BYTES = 32
_BLOCK = 16  # bytes of AES
_ZEROS = memoryview(bytes(2**18))  # as many as are masked at a time, so that they stay in the processor's cache


def pad_key(seeds: bytes, context: bytes) -> bytes:
    """The key of a pair's pad. `seeds` is the earlier site's seed for the later one, followed by the reverse."""
    return HKDF(hashes.SHA256(), length=32, salt=None, info=b"ccwf/1 pad\0" + context).derive(seeds)


def pad(key: bytes, offset: int) -> CipherContext:
    """A pad from any offset on. It is the key stream of AES-256-CTR, so encrypting zeros gives its next bytes."""
    block, skipped = divmod(offset, _BLOCK)
    stream = Cipher(algorithms.AES(key), modes.CTR(block.to_bytes(_BLOCK, "big"))).encryptor()
    stream.update(bytes(skipped))
    return stream


class Pads(NamedTuple):
    """The seeds that one site shares with each of the others, for one view. They are never written down."""

    with_earlier: Sequence[bytes]
    with_later: Sequence[bytes]
    journals: Mapping[str, str]
    """The id of each peer's journal, which came with its seed."""

    def mask(self, part: Vector, ring: Ring, context: bytes, offset: int = 0) -> None:
        """Mask, in place, the part of a vector that begins at the byte `offset`.

        The masks cancel only if all sites give the same `context`. No context may be used for two vectors.
        """
        if not part.size:
            return
        steps = [(ring.add, pad(pad_key(seeds, context), offset)) for seeds in self.with_later]
        steps += [(ring.subtract, pad(pad_key(seeds, context), offset)) for seeds in self.with_earlier]
        scratch = np.empty(len(_ZEROS) + _BLOCK, np.uint8)  # `update_into` wants room for a further block
        for start in range(0, part.size, len(_ZEROS)):
            span = part[start : start + len(_ZEROS)]
            for apply, stream in steps:
                stream.update_into(_ZEROS[: span.size], scratch.data)
                apply(span, scratch[: span.size])


class Seeds:
    """The exchange of seeds with each peer, which is made once in a view, when the first sum needs it.

    The view must be sealed, if the seeds are to mask anything.
    """

    def __init__(self, messenger: Messenger, topic: str, journal: str = "") -> None:
        """`journal` is the id of this site's journal, if the sums have one. It goes with each seed."""
        self._messenger = messenger
        self._topic = topic
        self._journal = journal
        self._given: dict[str, bytes] = {}
        self._received: dict[str, tuple[bytes, str]] = {}
        self._receiving: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def pads(self, cohort: Sequence[str]) -> Pads:
        """This site's pads for a sum over `cohort`, each of whose sites must call this too."""
        own = cohort.index(self._messenger.site)
        peers = [*cohort[:own], *cohort[own + 1 :]]
        for peer in peers:
            if peer not in self._given:
                self._given[peer] = os.urandom(SEED_BYTES)
                await self._messenger.send([peer], self._topic, (self._given[peer], self._journal), "a seed")
        received = {peer: await self._receive(peer) for peer in peers}
        return Pads(
            with_earlier=[received[peer][0] + self._given[peer] for peer in peers[:own]],
            with_later=[self._given[peer] + received[peer][0] for peer in peers[own:]],
            journals={peer: journal for peer, (_, journal) in received.items()},
        )

    async def _receive(self, peer: str) -> tuple[bytes, str]:
        async with self._receiving[peer]:
            if peer not in self._received:
                match await self._messenger.take(self._topic, peer):
                    case _, (bytes(seed), str(journal)) if len(seed) == SEED_BYTES:
                        self._received[peer] = (seed, journal)
                    case _:
                        raise ProtocolError(f"{peer} sent a malformed seed")
        return self._received[peer]
