"""What the two sides of a run say to each other: the engine's, in `workflow/`, and the app's, in `running/`.

To the engine a Flower message is a *payload*: bytes that only the app's side can read. They are held as a model of
one tensor, so they travel as models do, whatever their size. The messages to each node are numbered from 1.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from ...tensors.buffers import allocate
from ...tensors.layout import Tensor, layout_of
from ...tensors.packed import Packed

PAYLOAD = "payload"  # the name of its one tensor
ANSWER = "ClientApp"  # the function of the executor that answers a message. Progress shows "running ClientApp".
TRAIN = "train"
EVALUATE = "evaluate"
ConfigValue: TypeAlias = bool | int | float | str


def payload_of(parts: Sequence[bytes | memoryview]) -> Packed:
    """Copy the parts into one payload."""
    size = sum(map(len, parts))
    data = allocate(size)
    offset = 0
    for part in parts:
        data[offset : offset + len(part)] = np.frombuffer(part, np.uint8)
        offset += len(part)
    return Packed(layout_of((Tensor(PAYLOAD, "uint8", (size,)),)), data)


class Address(NamedTuple):
    """Which message is meant."""

    node: int
    """The place of its site among the job's sites."""
    number: int


class Instruction(Struct, frozen=True, array_like=True):
    """A message from the ServerApp to a node. Those with equal contents share one payload."""

    address: Address
    category: str
    """Its type without the action, such as `train` or `query`."""
    round: int | None
    """The round that the message names, if it does."""
    patience: float
    """For how many seconds the app is known to wait for the reply."""
    payload: Packed


class NodeReply(Struct, frozen=True, array_like=True):
    """A node's reply. Without a payload, `error` says why the ClientApp gave none."""

    address: Address
    payload: Packed | None
    error: str = ""


class ServerAppSetup(Struct, frozen=True, kw_only=True):
    """The first thing that the ServerApp's process is told. Lists of `NodeReply` follow."""

    reference: str
    folder: str
    """The copy of the app in which it runs."""
    job: str
    nodes: int
    run_config: dict[str, ConfigValue]
    seed: int | None
    """For the random generators in a simulation. At a deployed site they keep their secret seeds."""
    quotes_errors: bool
    """Whether the whole text of an error may leave the site."""


class Pushed(Struct, frozen=True, tag=True):
    """The ServerApp has sent messages."""

    instructions: list[Instruction]


class Abandoned(Struct, frozen=True, tag=True):
    """The ServerApp no longer waits for the replies to these messages."""

    addresses: list[Address]


class Ended(Struct, frozen=True, tag=True):
    """The ServerApp has returned or failed."""

    error: str | None
    """In words that may leave the site."""


FromServerApp: TypeAlias = Pushed | Abandoned | Ended
