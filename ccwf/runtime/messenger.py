"""Sending values between the job processes of one view."""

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
    """The sender and receiver of one view's messages: it turns values into bytes and models for `Peers`, and back.

    Every message also carries its sender's `latest_commit`. So a site that commits a round has heard of the commit
    before it, with no help from the workflow.

    Every message carries the index of its workflow too. The view's number alone would not do: the server could tell
    one site that the view's workflow shows the server the model, and tell another site that it does not.
    """

    def __init__(self, peers: Peers, tracker: ActivityTracker, workflow: int, rules: SiteRules) -> None:
        self._workflow = workflow
        self._peers = peers
        self._tracker = tracker
        self._rules = rules
        self.site = peers.site
        self.reaches = peers.reaches
        self.close = peers.mailbox.close
        self.is_closed = peers.mailbox.is_closed
        self.is_direct = peers.is_direct
        self.latest_commit: int | None = None
        """The latest round that this site knows to have been committed in this view, here or elsewhere."""

    async def send(self, to: Sequence[str], topic: str, value: Any, name: str) -> None:
        """Send `value` without waiting for the receivers. `name` is what an error calls the value."""
        body, sources = to_bytes(value, name)
        if sources and SERVER in to:
            check_sent_to_server(self._rules)
        models = sources
        if to and self._peers.copies:  # a site can pass on only the models that it has in its own memory
            models = [await self.load(model_of(source)) for source in sources]
        position = Position(self._workflow, self.latest_commit)
        for site in to:
            self._peers.send(site, topic, body, models, position)

    async def take(self, topic: str, sender: str | None) -> tuple[str, Any]:
        """Wait for the next value on `topic` from `sender`, or from anyone. Returns its sender and the value."""
        return await self.open(await self._peers.mailbox.take(topic, sender))

    async def take_unopened(self, topic: str, sender: str) -> ReceivedMessage:
        """Wait as `take` does, but return the message itself, which says when it arrived. `open` gives its value."""
        return await self._peers.mailbox.take(topic, sender)

    async def open(self, message: ReceivedMessage) -> tuple[str, Any]:
        if message.position.workflow != self._workflow:
            raise ProtocolError(f"the server told {message.sender} and {self.site} different workflows for one view")
        if message.position.after is not None:
            self.note_commit(message.position.after)
        return message.sender, await from_bytes(message.body, message.models)

    async def load(self, model: Model | Mapping[str, Any]) -> Packed:
        """Return a model's bytes, fetching them if they are still at another site."""
        source = source_of(model)
        if isinstance(source, Packed):
            return source
        with self._tracker.doing("transfer", "fetching a model"):
            return await source.load()

    def note_commit(self, round: int) -> None:
        self.latest_commit = max(round, self.latest_commit or 0)
