"""Sending values between the job processes of one view."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import ProtocolError
from ..gate.peer_gate import Outgoing, PeerGate
from ..gate.withheld_histograms import WithheldHistograms
from ..protocol.plan import Plan
from ..tensors.frozen.known_parts import KnownParts
from ..tensors.model import Model, model_of, source_of
from ..tensors.packed import Packed, Source
from ..trust.credentials import SERVER
from ..wire.mailbox import Position, ReceivedMessage
from ..wire.peers import Peers
from ..workflow.records import Score
from ..workflow.value_codec import encode_value, from_bytes
from .activity import ActivityTracker


class Messenger:
    """The sender and receiver of one view's messages: it turns values into bytes and models, and back.

    It takes messages straight from `peers`, but sends only through the `gate`.

    Every message also carries its sender's `latest_commit`. So a site that commits a round has heard of the commit
    before it, with no help from the workflow.

    Every message carries the index of its workflow too. The view's number alone would not do: the server could tell
    one site that the view's workflow shows the server the model, and tell another site that it does not.
    """

    def __init__(self, peers: Peers, gate: PeerGate, tracker: ActivityTracker, plan: Plan, known: KnownParts) -> None:
        self.known_parts = known
        self._plan = plan
        self._mailbox = peers.mailbox
        self.shares_memory = not peers.copies
        """Whether all sites are in this process, so that models pass between them by reference."""
        self.is_recorded = gate.keeps_record
        self._gate = gate
        self._tracker = tracker
        self.site = peers.site
        self.reaches = peers.reaches
        self.close = peers.mailbox.close
        self.is_closed = peers.mailbox.is_closed
        self.is_direct = peers.is_direct
        self.withheld = WithheldHistograms()
        self.latest_commit: int | None = None
        """The latest round that this site knows to have been committed in this view, here or elsewhere."""
        self.round: Callable[[], int | None] = lambda: None
        """Gives the round under which a message is recorded. The role sets it once the view's session exists."""

    async def send(
        self,
        to: Sequence[str],
        topic: str,
        value: Any,
        name: str,
        *,
        checkpoint: bool = False,
        of_sum: bool = False,
        of_update: bool = False,
        masked: bool = False,
    ) -> None:
        """Send `value` without waiting for the receivers. `name` is what an error calls the value."""
        withholds = SERVER in to or not self.shares_memory
        encoded = encode_value(value, name, as_sent=self.without_histograms if withholds else None)
        if of_update:  # it is made from one, and so is recorded as one
            encoded = encoded._replace(has_updates=True)
        if to:
            encoded = encoded._replace(models=[await self._to_send(source, checkpoint) for source in encoded.models])
        message = Outgoing(
            topic=topic,
            value=encoded,
            position=Position(self._plan.index, self.latest_commit),
            workflow=self._plan.name,
            round=self.round(),
            checkpoint=checkpoint,
            of_sum=of_sum,
            masked=masked,
            secure=self._plan.secure and not self.shares_memory,
            private=self._plan.privacy is not None,
        )
        self._gate.send(to, message)

    async def _to_send(self, source: Source, checkpoint: bool) -> Source:
        if not self.shares_memory:  # a site can pass on only the models that it has in its own memory
            source = await self.load(model_of(source))
        if checkpoint or not isinstance(source, Packed):  # a checkpoint's digest depends on how its models are split
            return source
        return await self.known_parts.split_if_known(source)

    def without_histograms(self, score: Score) -> Score:
        """Keep the histograms of a score here, and return it with a ticket for them."""
        return self.withheld.keep(score, self.latest_commit)

    async def take(self, topic: str, sender: str | None) -> tuple[str, Any]:
        """Wait for the next value on `topic` from `sender`, or from anyone. Returns its sender and the value."""
        return await self.open(await self._mailbox.take(topic, sender))

    async def take_unopened(self, topic: str, sender: str) -> ReceivedMessage:
        """Wait as `take` does, but return the message itself, which says when it arrived. `open` gives its value."""
        return await self._mailbox.take(topic, sender)

    async def open(self, message: ReceivedMessage) -> tuple[str, Any]:
        if message.position.workflow != self._plan.index:
            raise ProtocolError(f"the server told {message.sender} and {self.site} different workflows for one view")
        if message.position.after is not None:
            self.note_commit(message.position.after)
        models = [self.known_parts.received(model) for model in message.models]
        return message.sender, await from_bytes(message.body, models)

    async def load(self, model: Model | Mapping[str, Any]) -> Packed:
        """Return a model's bytes, fetching them if they are still at another site."""
        source = source_of(model)
        if not isinstance(source, Packed):
            with self._tracker.doing("transfer", "fetching a model"):
                source = await source.load()
        self.known_parts.note_model(source)
        return source

    def note_commit(self, round: int) -> None:
        self.latest_commit = max(round, self.latest_commit or 0)
