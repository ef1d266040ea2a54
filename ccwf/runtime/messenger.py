"""Values between the job processes of one view."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import ProtocolError
from ..protocol.policy import SiteRules, check_sent_to_server
from ..tensors.model import Model, model_of, source_of
from ..tensors.packed import Packed
from ..trust.credentials import SERVER
from ..wire.mailbox import Position, ReceivedMessage
from ..wire.peers import Peers
from ..workflow.value_codec import from_bytes, to_bytes
from .activity import ActivityTracker


class Messenger:
    """Every message also carries `after`, the latest round that its sender knew to be committed in this view.

    So whoever commits a round has heard of the one before, with no help from the workflow.

    It carries the index of its workflow too. A view's number alone would not do: the server could tell one site that
    the view belongs to a workflow which shows the server the model, and another that it belongs to one which does not.
    """

    def __init__(self, peers: Peers, tracker: ActivityTracker, workflow: int, rules: SiteRules) -> None:
        self._workflow = workflow
        self._peers = peers
        self._tracker = tracker
        self._rules = rules
        self.site, self.reaches, self.close = peers.site, peers.reaches, peers.mailbox.close
        self.is_closed = peers.mailbox.is_closed
        self.is_direct = peers.is_direct
        self.after: int | None = None

    async def send(self, to: Sequence[str], topic: str, value: Any, name: str) -> None:
        body, sources = to_bytes(value, name)
        if sources and SERVER in to:
            check_sent_to_server(self._rules)
        models = [await self.load(model_of(source)) for source in sources] if to and self._peers.copies else sources
        position = Position(self._workflow, self.after)
        for site in to:
            self._peers.send(site, topic, body, models, position)

    async def take(self, topic: str, sender: str | None) -> tuple[str, Any]:
        return await self.open(await self._peers.mailbox.take(topic, sender))

    async def next_letter(self, topic: str, sender: str) -> ReceivedMessage:
        return await self._peers.mailbox.take(topic, sender)

    async def open(self, message: ReceivedMessage) -> tuple[str, Any]:
        if message.position.workflow != self._workflow:
            raise ProtocolError(f"the server told {message.sender} and {self.site} different workflows for one view")
        if message.position.after is not None:
            self.note_commit(message.position.after)
        return message.sender, await from_bytes(message.body, message.models)

    async def load(self, model: Model | Mapping[str, Any]) -> Packed:
        source = source_of(model)
        if isinstance(source, Packed):
            return source
        with self._tracker.doing("transfer", "fetching a model"):
            return await source.load()

    def note_commit(self, round: int) -> None:
        self.after = max(round, self.after or 0)
