"""The masks of a sum. Each pair of sites shares a pad, which the earlier site adds and the later one subtracts."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ...errors import ProtocolError
from ..messenger import Messenger
from .rings import Ring, Vector

MIN_MASKED = 3  # sites; each of two could subtract its own input from the sum
SEED_BYTES = 32
_BLOCK = 16  # bytes of AES
_SEEDS = "sum seeds"


def pad_key(seeds: bytes, context: bytes) -> bytes:
    """The key of a pair's pad. `seeds` is the earlier site's seed for the later one, followed by the reverse."""
    return HKDF(hashes.SHA256(), length=32, salt=None, info=b"ccwf/1 pad\0" + context).derive(seeds)


def pad(key: bytes, offset: int, size: int) -> Vector:
    """So many bytes of a pad, from any offset. They are the key stream of AES-256-CTR."""
    block, skipped = divmod(offset, _BLOCK)
    stream = Cipher(algorithms.AES(key), modes.CTR(block.to_bytes(_BLOCK, "big"))).encryptor()
    stream.update(bytes(skipped))
    return np.frombuffer(stream.update(bytes(size)), np.uint8)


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
        for seeds in self.with_later:
            ring.add(part, pad(pad_key(seeds, context), offset, part.size))
        for seeds in self.with_earlier:
            ring.subtract(part, pad(pad_key(seeds, context), offset, part.size))


async def exchange_seeds(messenger: Messenger, cohort: Sequence[str], journal: str) -> Pads:
    """Send each peer a fresh seed and the id of this site's journal, and wait for theirs. The view must be sealed."""
    given = {peer: os.urandom(SEED_BYTES) for peer in cohort if peer != messenger.site}
    for peer, seed in given.items():
        await messenger.send([peer], _SEEDS, (seed, journal), "a seed")
    received = {}
    journals = {}
    for peer in given:
        match await messenger.take(_SEEDS, peer):
            case _, (bytes(seed), str(peers_journal)) if len(seed) == SEED_BYTES:
                received[peer] = seed
                journals[peer] = peers_journal
            case _:
                raise ProtocolError(f"{peer} sent a malformed seed")
    own = cohort.index(messenger.site)
    return Pads(
        with_earlier=[received[peer] + given[peer] for peer in cohort[:own]],
        with_later=[given[peer] + received[peer] for peer in cohort[own + 1 :]],
        journals=journals,
    )
