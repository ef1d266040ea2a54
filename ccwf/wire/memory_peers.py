"""Peers that share a process, for simulations with very many sites. Models pass by reference, and nothing is sealed."""

from collections.abc import Mapping, Sequence

from ..tensors.packed import Source
from ..trust.certificates import Signed
from .mailbox import NO_POSITION, Mailbox, Position, ReceivedMessage
from .peers import check_size


class MemoryPeers:
    """The `Peers` of one simulated site, which puts messages straight into the other sites' mailboxes."""

    copies = False

    def __init__(self, site: str, mailboxes: dict[str, Mailbox]) -> None:
        self.site = site
        self.mailbox = Mailbox()
        self._mailboxes = mailboxes
        mailboxes[site] = self.mailbox

    def enter(self, view: int, cards: Mapping[str, Signed], private: bool) -> None:
        self.mailbox.enter(view)

    def send(
        self, to: str, topic: str, body: bytes, models: Sequence[Source], position: Position = NO_POSITION
    ) -> None:
        if to != self.site:
            check_size(topic, len(body))
        self._mailboxes[to].put(self.mailbox.view, topic, ReceivedMessage(self.site, body, list(models), position))

    def reaches(self, site: str) -> bool:
        return site in self._mailboxes

    def is_direct(self, site: str) -> bool:
        return True

    def close(self) -> None:
        pass
