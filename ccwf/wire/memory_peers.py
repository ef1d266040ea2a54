"""Peers that share a process, for simulations with very many sites. Models pass by reference, and nothing is sealed."""

import weakref
from collections.abc import Mapping, Sequence

from ..codec import encode
from ..tensors.frozen.split_model import Split, ref_of
from ..tensors.packed import Packed, Source
from ..trust.certificates import Signed
from .mailbox import NO_POSITION, Mailbox, Position, ReceivedMessage
from .peers import INLINE, Attachment, PeerMessage, check_size, ride_in_message
from .witness import Witness


class MemoryPeers:
    """The `Peers` of one simulated site, which puts messages straight into the other sites' mailboxes.

    It adds itself to `everyone`, which all sites share.
    """

    copies = False

    def __init__(self, site: str, everyone: dict[str, "MemoryPeers"]) -> None:
        self.site = site
        self.mailbox = Mailbox()
        self._everyone = everyone
        self._given: weakref.WeakKeyDictionary[Source, set[str]] = weakref.WeakKeyDictionary()  # for witnesses only
        self._has_large_model = False  # such a site would cut a frozen part from its model, and not fetch it
        everyone[site] = self

    def enter(self, view: int, cards: Mapping[str, Signed], private: bool) -> None:
        self.mailbox.enter(view)

    def renew(self, card: Signed) -> None:
        """Sites that share a process have no keys."""

    def send(
        self,
        to: str,
        topic: str,
        body: bytes,
        models: Sequence[Source],
        position: Position = NO_POSITION,
        witness: Witness | None = None,
    ) -> None:
        receiver = self._everyone[to]
        if to != self.site:
            check_size(topic, len(body))
            if witness is not None:
                self._show(witness, to, PeerMessage(self.mailbox.view, topic, body, [], position), models)
        if any(model.layout.nbytes > INLINE for model in models):
            self._has_large_model = True
            receiver._has_large_model = True
        receiver.mailbox.put(self.mailbox.view, topic, ReceivedMessage(self.site, body, list(models), position))

    def reaches(self, site: str) -> bool:
        return site in self._everyone

    def is_direct(self, site: str) -> bool:
        return True

    def silent_peers(self) -> list[str]:
        return []

    def close(self) -> None:
        pass

    def _show(self, witness: Witness, to: str, message: PeerMessage, models: Sequence[Source]) -> None:
        """Tell the witness what would cross a network, if the peer fetched each large model once."""
        inline = ride_in_message(models)
        large = []
        for model in models:
            own = model.changing if isinstance(model, Split) else model
            frozen = (ref_of(model), 0) if isinstance(model, Split) else None
            if inline and isinstance(own, Packed):
                message.attachments.append(Attachment(model.layout.tensors, own.data.tobytes(), frozen))
            else:
                message.attachments.append(Attachment(model.layout.tensors, 0, frozen))
                large.append(own)
            if isinstance(model, Split) and not self._everyone[to]._has_large_model:
                large.append(model.frozen)
        witness.before_message(encode(message))
        for model in large:
            receivers = self._given.setdefault(model, set())
            if to not in receivers:
                receivers.add(to)
                witness.before_chunk(model, model.layout.nbytes)
