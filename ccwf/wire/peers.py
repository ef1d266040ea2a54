"""Sealed messages between the job processes of one job, with models attached."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from msgspec import Raw, Struct, structs

from ..codec import decode_message, encode
from ..errors import Error, ProtocolError, shareable
from ..tensors.frozen.split_model import FrozenRef, Split, SplitModel, SplitSource, changing_part, ref_of
from ..tensors.layout import Layout, Tensor, TensorError, layout_of
from ..tensors.packed import Packed, Source
from ..trust.certificates import Signed
from ..trust.credentials import Credential, process_id
from ..trust.sealing import Buffer, Keyring, Lane, ProcessPair, StaleFrame
from .lanes import Invitation, Lanes
from .mailbox import MAX_UNREAD, NO_POSITION, Mailbox, Position, ReceivedMessage
from .reliable_stream import ReliableStream, Segment
from .transfer import Transfers
from .witness import Witness

INLINE = 64 * 1024  # models up to this size ride in their message, which saves a round trip
MAX_MESSAGE = 16 * 2**20  # of a body
_MAX_ENCODED = 30 * 2**20  # a message with the names of its tensors, which must fit into a frame


class Attachment(Struct, frozen=True, array_like=True):
    """A model within a message."""

    tensors: tuple[Tensor, ...]
    content: bytes | int
    """The bytes themselves, or the number of the transfer from which to pull them."""
    frozen: tuple[FrozenRef, int] | None = None
    """The model's frozen part, which `content` then lacks, and the transfer for a receiver that does not have it."""


class PeerMessage(Struct, frozen=True, tag=True):
    """A workflow's message, as it travels. The `body` is a value that workflow/value_codec.py has encoded."""

    view: int
    topic: str
    body: bytes
    attachments: list[Attachment]
    position: Position = NO_POSITION


class Release(Struct, frozen=True, tag=True):
    """The receiver's word that it no longer needs an attached model, so that the sender may free it."""

    transfer: int


Item: TypeAlias = PeerMessage | Release | Invitation
"""What the reliable stream between two job processes carries."""


class _EncodedMessage(NamedTuple):
    """A `PeerMessage` that waits in its stream. It is encoded once, to check its size and for every transmission."""

    view: int
    data: Raw


_OutgoingItem: TypeAlias = _EncodedMessage | Release | Invitation


class Peers(Protocol):
    """One job process's means to reach the others of its job: `SealedPeers`, or `MemoryPeers` in a pool."""

    site: str
    mailbox: Mailbox
    copies: bool
    """Whether it needs the models that it sends in this process's memory."""

    def enter(self, view: int, cards: Mapping[str, Signed], private: bool) -> None:
        """Go on to `view`, whose members have these public keys. Unless it is `private`, the relay can read along."""

    def renew(self, card: Signed) -> None:
        """Take this process's own card anew, under its site's renewed certificate."""

    def send(
        self,
        to: str,
        topic: str,
        body: bytes,
        models: Sequence[Any],
        position: Position = ...,
        witness: Witness | None = None,
    ) -> None:
        """Queue a message without waiting. It arrives once and in order, unless the view ends first."""

    def reaches(self, site: str) -> bool: ...

    def is_direct(self, site: str) -> bool:
        """Whether models from `site` bypass the server's relay."""

    def silent_peers(self) -> list[str]:
        """The sites that have left this process's last probes unanswered."""

    def close(self) -> None: ...


class Hooks(NamedTuple):
    """The callbacks by which `SealedPeers` reports to the job process."""

    on_moved: Callable[[], None]
    """A chunk of a model has arrived, which counts as progress."""
    on_forgery: Callable[[str], None]
    """A frame was dropped as forged or malformed, for this reason."""
    on_error: Callable[[Error], None]
    """A peer has sent what the job cannot outlive."""


class SealedPeers:
    """The `Peers` of a real job process: all that it sends is sealed for the one process that is to read it.

    Messages go through a reliable stream for each peer, over the relay. Large models stay here until they are pulled.
    """

    copies = True

    def __init__(self, credential: Credential, sites: Sequence[str], lanes: Lanes, hooks: Hooks) -> None:
        self.site = credential.site
        self._keyring = Keyring(credential, frozenset(sites))
        self._lanes = lanes
        self._hooks = hooks
        self.mailbox = Mailbox()
        self._transfers = Transfers(self.site, lanes, hooks.on_moved)
        self._streams: dict[ProcessPair, ReliableStream[_OutgoingItem, Item]] = {}
        self._cards: Mapping[str, Signed] = {}
        self._cards_arrived = 0.0  # a view keeps its cards, and may outlast their certificates
        self._pairs: dict[str, ProcessPair] = {}
        self._invited: set[ProcessPair] = set()
        self._private = True
        lanes.attach(self._on_frame, self._on_admitted)

    def enter(self, view: int, cards: Mapping[str, Signed], private: bool) -> None:
        """Drop the messages and offers of earlier views."""
        self._cards = cards
        self._cards_arrived = time.time()
        self._private = private
        self._pairs = {}
        self._invited = set()
        for pair, stream in self._streams.items():
            card = cards.get(pair.site)
            if card is not None and process_id(card) != pair.peer_id:
                stream.pause()  # stop probing: that process is gone, or is newer than this view and will speak first
        self.mailbox.enter(view)
        self._transfers.enter(view, private)

    def renew(self, card: Signed) -> None:
        self._keyring.renew(card)

    def send(
        self,
        to: str,
        topic: str,
        body: bytes,
        models: Sequence[Packed],
        position: Position = NO_POSITION,
        witness: Witness | None = None,
    ) -> None:
        view = self.mailbox.view
        if to == self.site:
            self.mailbox.put(view, topic, ReceivedMessage(to, body, list(models), position))
            return
        check_size(topic, len(body))
        pair = self._pair(to)
        if self._stream(pair).backlog >= MAX_UNREAD:
            raise Error(f"{MAX_UNREAD:,} messages to {to} are still on their way; wait for an answer now and then")
        inline = ride_in_message(models)
        attachments = [self._attach(model, pair, inline, witness) for model in models]
        data = encode(PeerMessage(view, topic, body, attachments, position))
        check_size(topic, len(data), _MAX_ENCODED)
        if witness is not None:
            witness.before_message(data)
        has_offers = not inline or any(attachment.frozen for attachment in attachments)
        if has_offers and pair not in self._invited:
            self._invite(pair)
        self._stream(pair).send(_EncodedMessage(view, Raw(data)))

    def reaches(self, site: str) -> bool:
        return site in self._cards

    def is_direct(self, site: str) -> bool:
        return self._lanes.is_direct(site)

    def silent_peers(self) -> list[str]:
        present = set(map(process_id, self._cards.values()))
        return sorted(
            pair.site
            for pair, stream in self._streams.items()
            if pair.peer_id in present and (self._transfers.is_silent(pair) or not stream.is_reachable)
        )

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()

    def _attach(self, model: Packed, pair: ProcessPair, inline: bool, witness: Witness | None) -> Attachment:
        own = changing_part(model)
        content = own.data.tobytes() if inline else self._transfers.offer(pair, own, witness)
        if not isinstance(model, SplitModel):
            return Attachment(model.layout.tensors, content)
        offer = self._transfers.offer(pair, model.frozen, witness)
        return Attachment(model.layout.tensors, content, (ref_of(model), offer))

    def _pair(self, site: str) -> ProcessPair:
        if site not in self._pairs:
            if site not in self._cards:
                raise Error(f"the server gave no keys for {site}")
            self._pairs[site] = self._keyring.pair(site, self._cards[site], self._cards_arrived)
        return self._pairs[site]

    def _stream(self, pair: ProcessPair) -> ReliableStream[_OutgoingItem, Item]:
        if pair not in self._streams:
            self._streams[pair] = ReliableStream(
                lambda segment: self._transmit(pair, segment), lambda item: self._take(pair, item)
            )
        return self._streams[pair]

    def _invite(self, pair: ProcessPair) -> None:
        """Let the peer pull models over a direct connection, if this process listens for those."""
        self._invited.add(pair)
        if self._private and (invitation := self._lanes.invite(pair.site)):
            self._stream(pair).send(invitation)

    def _on_admitted(self, site: str) -> None:
        self._transfers.on_dialled(site)
        if site in self._pairs:  # for the next connection, should this one be cut
            self._invite(self._pairs[site])

    def _transmit(self, pair: ProcessPair, segment: Segment[Any]) -> None:
        """Seal a segment of the stream, and hand it to the relay."""
        hidden = True
        if isinstance(message := segment.item, _EncodedMessage):
            # A message that is repeated from an earlier, private view stays hidden in a view that is not private.
            hidden = self._private or message.view != self.mailbox.view
            segment = structs.replace(segment, item=message.data)
        header, body = pair.seal(Lane.MESSAGES, label=b"", plain=encode(segment), hidden=hidden)
        self._lanes.send(Lane.MESSAGES, pair.site, header, body)

    def _on_frame(self, lane: Lane, site: str, header: bytes, body: Buffer) -> None:
        try:
            frame = self._keyring.read(lane, site, header)
            if lane == Lane.MESSAGES:
                self._stream(frame.pair).receive(decode_message(frame.open(body), Segment[Item]))
            else:
                self._transfers.receive(frame, body)
        except StaleFrame:
            pass
        except ProtocolError as error:
            self._hooks.on_forgery(str(error))
        except Error as error:
            self._hooks.on_error(error)

    def _take(self, pair: ProcessPair, item: Item) -> None:
        match item:
            case PeerMessage(view, topic, body, attachments, position):
                models = [self._source(pair, view, attachment) for attachment in attachments]
                self.mailbox.put(view, topic, ReceivedMessage(pair.site, body, models, position))
            case Release(transfer):
                self._transfers.release(pair, transfer)
            case Invitation():
                self._lanes.accept(pair.site, item)

    def _source(self, pair: ProcessPair, view: int, attachment: Attachment) -> Source:
        layout = layout_of(attachment.tensors)
        if attachment.frozen is None:
            return self._part(pair, view, layout, attachment.content)
        ref, offer = attachment.frozen
        changing, frozen = ref.layouts(layout)
        return SplitSource(
            layout,
            changing=self._part(pair, view, changing, attachment.content),
            frozen=self._part(pair, view, frozen, offer),
            digest=ref.digest,
        )

    def _part(self, pair: ProcessPair, view: int, layout: Layout, content: bytes | int) -> Source:
        if isinstance(content, int):
            stream = self._stream(pair)
            return self._transfers.remote(layout, pair, view, content, lambda: stream.send(Release(content)))
        if len(content) != layout.nbytes:
            raise TensorError(f"a model from {pair.site} does not have the size that its tensors need")
        return Packed(layout, np.frombuffer(content, np.uint8))


def ride_in_message(models: Sequence[Source]) -> bool:
    """Whether a message's models, less their frozen parts, are small enough to be sent within it."""
    return sum((model.changing if isinstance(model, Split) else model).layout.nbytes for model in models) <= INLINE


def check_size(topic: str, size: int, limit: int = MAX_MESSAGE) -> None:
    if size > limit:
        problem = f"has over {MAX_MESSAGE >> 20} MiB besides its arrays; send arrays"
        raise shareable(Error(f"the message on {topic} {problem}"), f"a message {problem}")
