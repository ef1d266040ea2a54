"""How the transport tells of what it sends. The gate listens, so that it can record each thing before it leaves."""

from typing import Protocol

from ..tensors.packed import Source


class Witness(Protocol):
    """An observer of one message to one peer, and of its models. If it raises an Error, those bytes do not leave."""

    def before_message(self, data: bytes) -> None:
        """The message is about to be queued. `data` is all of it, with the models that are small enough to be in it."""

    def before_chunk(self, model: Source, length: int) -> None:
        """So many bytes of one of its larger models are about to go. A peer may fetch a chunk twice, or none at all."""
