"""The hashes of what the inputs to one sum must have in common."""

import hashlib
from collections.abc import Sequence

from ...codec import encode
from ...storage.sum_journal import Slot


class SumHistory:
    """What a site has seen in one call of `run`, as hashes: the sums, and in a secure job the models.

    All honest sites have the same.
    """

    def __init__(self, job: str, cohort: Sequence[str], first: Slot) -> None:
        self.next_slot = first
        self._job = job
        self._cohort = tuple(cohort)
        self._seen = b""  # the hash of every total, and of every model up to the latest slot
        self._sums_of_round = b""
        self._models: set[tuple[int, bytes]] = set()  # each with its round
        self._since_slot: set[bytes] = set()  # the models that were noted since the latest slot

    def enter_round(self, round: int) -> None:
        if round > self.next_slot.round:
            self.next_slot = Slot(self.next_slot.workflow, round, 0)
            self._sums_of_round = b""

    def add_model(self, round: int, digest: bytes) -> None:
        """Note a model, or a strategy's state, that this site works with in that round."""
        self._models.add((round, digest))
        self._since_slot.add(digest)

    def models_of_round(self) -> list[bytes]:
        return sorted(digest for round, digest in self._models if round == self.next_slot.round)

    def origin_of_engine_sum(self, round: int) -> bytes:
        """The hash of the models that were noted since the latest slot under another round, or nothing.

        A repeat of `round` need not use those again, so they cannot be in its context. Built-in workflows have none.
        """
        others = self._since_slot - {digest for noted, digest in self._models if noted == round}
        return hash_of("origin", sorted(others)) if others else b""

    def next_context(self, description: object) -> bytes:
        """The context of the next slot, which is the same whenever an honest job repeats it.

        `description` has all else that gives the input its meaning: the label, the layout, the ring and any scales.
        The job's id stands for the signed order, whose hash it is.
        """
        return hash_of("context", self._job, self.next_slot, self._cohort, self._sums_of_round, description)

    def take_slot(self, description: object) -> tuple[Slot, bytes]:
        """Use up the next slot, and return it with its context."""
        slot = self.next_slot
        context = self.next_context(description)
        self.next_slot = slot._replace(number=slot.number + 1)
        self._seen = hash_of("models", self._seen, sorted({digest for _, digest in self._models}))
        self._models = {(round, digest) for round, digest in self._models if round >= slot.round}
        self._since_slot.clear()
        return slot, context

    def origin(self, checkpoint: bytes) -> bytes:
        """The hash of all from which a workflow computes an input, given the digest of the checkpoint it began with."""
        return hash_of("origin", checkpoint, self._seen)

    def add_result(self, context: bytes, digest: bytes) -> None:
        """Note the total of the slot with that context."""
        self._sums_of_round = hash_of("round", context, digest)
        self.add_earlier_result(digest)

    def add_earlier_result(self, digest: bytes) -> None:
        """Note a total that belongs to no slot of the present round."""
        self._seen = hash_of("total", self._seen, digest)


def pad_context(context: bytes, origin: bytes) -> bytes:
    """What an input's pads depend on. Sites that were told different things then add up to noise."""
    return hash_of("pads", context, origin)


def hash_of(*values: object) -> bytes:
    return hashlib.sha256(encode(values)).digest()
