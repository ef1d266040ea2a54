"""The Grid that the ServerApp is given."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from flwr.app import ConfigRecord, Error, Message, Metadata, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from ....tensors.packed import Packed
from ..envelopes import Abandoned, Address, FromServerApp, Instruction, NodeReply, Pushed, payload_of
from .identity import FIRST_NODE, SERVER_NODE, message_id
from .payloads import decode_records, encode_message, error_in
from .too_few_nodes import NodeWatch

_ROUND_KEYS = ("server-round", "server_round", "current-round", "current_round")
_EXPIRED = "Error: Message Unavailable - The requested message has expired."


@dataclass(slots=True)
class _Sent:
    """A message whose reply the ServerApp has not taken yet."""

    address: Address
    metadata: Metadata
    expires: float
    reply: Message | None = None


class HostGrid(Grid):
    """The ServerApp's way to the nodes, through the host's job process. Any of the app's threads may use it.

    Replies are listed in the order of the nodes, so that an average does not depend on which came first.
    """

    def __init__(self, run_id: int, nodes: int, tell: Callable[[FromServerApp], None], watch: NodeWatch) -> None:
        self._run = Run.create_empty(run_id)
        self._node_ids = range(FIRST_NODE, FIRST_NODE + nodes)
        self._tell = tell
        self._watch = watch
        self._pushing = threading.Lock()  # so that each node's messages leave in the order of their numbers
        self._numbers: Counter[int] = Counter()
        self._changed = threading.Condition()
        self._sent: dict[str, _Sent] = {}

    def deliver(self, replies: list[NodeReply]) -> None:
        """Take replies from the thread that reads the pipe. They are decoded at once, while other nodes still work."""
        for reply in replies:
            if sent := self._sent.get(message_id(reply.address)):
                sent.reply = _as_message(sent, reply)
        with self._changed:
            self._changed.notify_all()

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        self._watch.note_question(has_open_messages=bool(self._sent))
        return list(self._node_ids)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return self._push(messages, patience=0)

    def _push(self, messages: Iterable[Message], patience: float) -> list[str]:
        messages = list(messages)
        for message in messages:
            if message.metadata.dst_node_id not in self._node_ids or not message.has_content():
                raise ValueError("a message needs content, and a dst_node_id that get_node_ids has given")
        payloads = _payloads_of(messages)
        with self._pushing:
            instructions = [self._register(*pair, patience) for pair in zip(messages, payloads, strict=True)]
            self._tell(Pushed(instructions))
        self._watch.note_message()
        return [message_id(instruction.address) for instruction in instructions]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        now = time.monotonic()
        with self._changed:
            done = [id for id in set(message_ids) if (sent := self._sent.get(id)) and _is_done(sent, now)]
            taken = sorted((self._sent.pop(id) for id in done), key=lambda sent: sent.address)
        self._abandon([sent for sent in taken if sent.reply is None])
        return [sent.reply or _as_message(sent, None) for sent in taken]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        patience = math.inf if timeout is None else timeout
        ids = self._push(messages, patience)
        del messages
        end = time.monotonic() + patience
        with self._changed:
            for sent in filter(None, map(self._sent.get, ids)):
                while sent.reply is None and (left := min(end, sent.expires) - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
        replies = self.pull_messages(ids)
        with self._changed:
            late = [self._sent.pop(id) for id in ids if id in self._sent]
        self._abandon(late)
        return replies

    def _register(self, message: Message, payload: Packed, patience: float) -> Instruction:
        metadata = message.metadata
        node = metadata.dst_node_id - FIRST_NODE
        self._numbers[node] += 1
        address = Address(node, self._numbers[node])
        vars(metadata)["_message_id"] = message_id(address)  # as Flower's own grids do, since it has no setter
        expires = time.monotonic() + metadata.created_at + metadata.ttl - time.time()
        with self._changed:
            self._sent[message_id(address)] = _Sent(address, metadata, expires)
        category = metadata.message_type.partition(".")[0]
        return Instruction(address, category, _round_of(message), float(min(patience, metadata.ttl)), payload)

    def _abandon(self, messages: Collection[_Sent]) -> None:
        if messages:
            self._tell(Abandoned([sent.address for sent in messages]))


def _is_done(sent: _Sent, now: float) -> bool:
    return sent.reply is not None or sent.expires <= now


def _payloads_of(messages: list[Message]) -> list[Packed]:
    """A payload for each message. A strategy sends all nodes the same arrays, and those are then copied only once."""
    made: dict[tuple[object, ...], Packed] = {}
    payloads = []
    for message in messages:
        index, *data = encode_message(message)
        key = (index, *map(id, data))  # the messages keep these objects alive, so no id is used twice
        if key not in made:
            made[key] = payload_of([index, *data])
        payloads.append(made[key])
    return payloads


def _round_of(message: Message) -> int | None:
    """Flower's strategies name the round in the config, and its legacy ones in the group."""
    configs = (record for record in message.content.values() if isinstance(record, ConfigRecord))
    named = [config[key] for config in configs for key in _ROUND_KEYS if key in config]
    for round in map(str, [*named, message.metadata.group_id]):
        if round.isdecimal() and len(round) < 10:
            return int(round)
    return None


def _as_message(sent: _Sent, reply: NodeReply | None) -> Message:
    """Make a node's reply into Flower's message. Without one, the message says that `sent` has expired."""
    content = None
    if reply is None:
        error: Error | None = Error(ErrorCode.MESSAGE_UNAVAILABLE, _EXPIRED)
    elif reply.payload is None:
        error = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reply.error)
    else:
        try:
            heading, content = decode_records(reply.payload.data.data)
            error = error_in(heading)
        except MemoryError:
            raise
        except Exception:  # one node's fault must not end the app
            error = Error(ErrorCode.UNKNOWN, "The node's reply is malformed.")
    asked = sent.metadata
    now = time.time()
    metadata = Metadata(
        run_id=asked.run_id,
        message_id=f"{message_id(sent.address)}-reply",
        src_node_id=FIRST_NODE + sent.address.node,
        dst_node_id=SERVER_NODE,
        reply_to_message_id=message_id(sent.address),
        group_id=asked.group_id,
        created_at=now,
        ttl=asked.created_at + asked.ttl - now,
        message_type=asked.message_type,
    )
    return Message(content=None if error else content, error=error, metadata=metadata)  # type: ignore[call-overload,no-any-return]
