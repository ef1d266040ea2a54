"""The messages of sums, between each site and the one that adds up."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ...errors import ProtocolError
from ..activity import ActivityTracker
from ..messenger import Messenger
from .rings import Vector


class SumMessages:
    """The sender and receiver of one sum's messages, which checks their form. The cohort's first site is the adder."""

    def __init__(self, messenger: Messenger, tracker: ActivityTracker, cohort: Sequence[str], number: int) -> None:
        """`number` counts the view's sums, and keeps their messages apart."""
        self._messenger = messenger
        self._tracker = tracker
        self._cohort = cohort
        self._number = number

    async def send(self, step: str, value: object, *, to_all: bool = False) -> None:
        to = self._cohort if to_all else self._cohort[:1]
        await self._messenger.send(to, self._topic(step), msgspec.to_builtins(value), "a sum")

    async def send_vector(
        self, step: str, context: bytes, vector: Vector, *, to_all: bool = False, masked: bool = False
    ) -> None:
        to = self._cohort if to_all else self._cohort[:1]
        await self._messenger.send(to, self._topic(step), (context, vector), "a sum", of_sum=True, masked=masked)

    async def take(self, step: str, sender: str, kind: Any) -> Any:
        with self._tracker.doing("wait", f"waiting for {sender} in a sum"):
            _, value = await self._messenger.take(self._topic(step), sender)
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise ProtocolError(f"{sender} sent a malformed message in a sum") from None

    async def take_vector(self, step: str, sender: str, size: int) -> tuple[bytes, Vector]:
        """Wait for a vector of `size` bytes, and return it after its pad context."""
        context, vector = await self.take(step, sender, tuple[bytes, Any])
        if not isinstance(vector, np.ndarray) or (vector.dtype, vector.shape) != (np.uint8, (size,)):
            raise ProtocolError(f"{sender} sent numbers that do not fit the arrays of a sum")
        return context, vector

    def _topic(self, step: str) -> str:
        return f"sum {self._number}: {step}"  # no topic of a workflow can clash with it, since those are tuples
