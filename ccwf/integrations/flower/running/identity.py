"""The numbers by which Flower knows a run, its nodes and its messages."""

import functools

from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.supercore.task_identity import TaskIdentity

from ....workflow.context import derive_seed
from ..envelopes import Address

SERVER_NODE: int = SUPERLINK_NODE_ID
FIRST_NODE = 1_000_001  # so that the last digits of a node's id are the place of its site, counted from 1


@functools.cache
def run_id(job: str) -> int:
    return derive_seed(0, job)


def message_id(address: Address) -> str:
    return f"{FIRST_NODE + address.node}-{address.number}"


def act_as(node_id: int, job: str) -> None:
    """Tell Flower who makes the messages in this process. It has no public way to be told."""
    TaskIdentity.run_id = run_id(job)
    TaskIdentity.node_id = node_id
    TaskIdentity.task_id = node_id
