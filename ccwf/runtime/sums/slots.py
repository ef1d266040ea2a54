"""The name of each sum in a job, and the hashes of what its inputs must have in common."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from ...codec import encode


class Slot(NamedTuple):
    """The place of one sum in a job. Slots are ordered as their sums are.

    The label is no part of it, but of the context. So a repeated round cannot get a second input under a new label.
    """

    workflow: int
    round: int
    number: int
    """How many sums came before it in the round."""


class SumHistory:
    """What a site has seen of the sums in one call of `run`, as hashes. All honest sites have the same."""

    def __init__(self, job: str, cohort: Sequence[str], first: Slot, start: bytes) -> None:
        """`start` is the digest of the checkpoint that this call began with."""
        self.next_slot = first
        self.origin = start
        """The hash of that checkpoint and of every sum since, from which a workflow computes its next input."""
        self._job = job
        self._cohort = tuple(cohort)
        self._sums_of_round = b""

    def enter_round(self, round: int) -> None:
        if round > self.next_slot.round:
            self.next_slot = Slot(self.next_slot.workflow, round, 0)
            self._sums_of_round = b""

    def take_slot(self, description: object) -> tuple[Slot, bytes]:
        """Use up the next slot. Returns it with its context, which is the same whenever an honest job repeats it.

        `description` has all else that gives the input its meaning: the label, the layout, the ring and any scales.
        The job's id stands for the signed order, whose hash it is.
        """
        slot = self.next_slot
        self.next_slot = slot._replace(number=slot.number + 1)
        return slot, hash_of("context", self._job, slot, self._cohort, self._sums_of_round, description)

    def add_result(self, digest: bytes) -> None:
        self._sums_of_round = hash_of("round", self._sums_of_round, digest)
        self.origin = hash_of("origin", self.origin, digest)


def pad_context(context: bytes, origin: bytes) -> bytes:
    """What an input's pads depend on. Sites that were told different things then add up to noise."""
    return hash_of("pads", context, origin)


def hash_of(*values: object) -> bytes:
    return hashlib.sha256(encode(values)).digest()
