"""Giving one message to the ClientApp."""

import time
from typing import Any

from flwr.app import Context as FlowerContext
from flwr.app import Message, Metadata, RecordDict
from flwr.clientapp import ClientApp

from ....errors import Error
from ....execution.call_values import Counted
from ....tensors.model import model_of
from ....workflow.context import Context
from ..envelopes import PAYLOAD, Address, ConfigValue, payload_of
from .identity import FIRST_NODE, SERVER_NODE, act_as, message_id, run_id
from .payloads import decode_records, encode_message, encode_records
from .reply_scores import examples_in, metrics_in
from .seeding import MessageSeeds, import_app


class ClientAppRunner:
    """An imported ClientApp. It keeps nothing of a node, so on the backends `pool` and `ray` it serves many."""

    def __init__(self, reference: str, ctx: Context) -> None:
        seed = None if ctx._tables.deployed else ctx.job_seed
        self._app: ClientApp = import_app(reference, ClientApp, seed)
        self._seeds = MessageSeeds(seed)

    def answer(self, request: dict[str, Any], ctx: Context) -> Counted:
        """Run the app on a message and the node's `context.state`. Return the reply and the new state."""
        address = Address(ctx.sites.index(ctx.site), request["number"])
        message = _message(request["message"][PAYLOAD].data, address, ctx)
        context = FlowerContext(
            run_id=run_id(ctx.job_id),
            node_id=FIRST_NODE + address.node,
            node_config=_node_config(address.node, ctx),
            state=RecordDict() if request["state"] is None else decode_records(request["state"][PAYLOAD].data)[1],
            run_config=ctx.params,
        )
        del request["message"]  # so that a large model is held once while the app trains
        act_as(context.node_id, ctx.job_id)
        self._seeds.seed(*address)
        reply = self._app(message, context)
        if not isinstance(reply, Message):
            raise Error(f"the ClientApp must return a Message, not {type(reply).__name__}")
        content = reply.content if reply.has_content() else RecordDict()
        examples = examples_in(content)
        answer = {
            "reply": model_of(payload_of(encode_message(reply))),
            "state": model_of(payload_of(encode_records(context.state))) if context.state else None,
            "is_error": reply.has_error(),
            "examples": examples,
            "metrics": metrics_in(content),
        }
        return Counted(answer, examples)


def _message(payload: memoryview, address: Address, ctx: Context) -> Message:
    """Its `ttl` counts from now, since this machine's clock need not agree with the host's."""
    heading, content = decode_records(payload)
    metadata = Metadata(
        run_id=run_id(ctx.job_id),
        message_id=message_id(address),
        src_node_id=SERVER_NODE,
        dst_node_id=FIRST_NODE + address.node,
        reply_to_message_id="",
        group_id=heading.group_id,
        created_at=time.time(),
        ttl=heading.ttl,
        message_type=heading.message_type,
    )
    return Message(content=content, metadata=metadata)  # type: ignore[call-overload,no-any-return]


def _node_config(node: int, ctx: Context) -> dict[str, ConfigValue]:
    config: dict[str, ConfigValue] = {"partition-id": node, "num-partitions": len(ctx.sites)}
    if ctx.data is not None:
        config["data-path"] = str(ctx.data)
    return config | ctx._node_config
