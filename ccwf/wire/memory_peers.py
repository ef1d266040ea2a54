"""Peers that share a process, for simulations with very many sites. Models pass by reference, and nothing is sealed."""

from collections.abc import Mapping, Sequence

from ..tensors.packed import Source
from ..trust.certificates import Signed
from .mailbox import Letter, Mailbox
from .peers import check_size


class MemoryPeers:
    copies = False

    def __init__(self, site: str, boxes: dict[str, Mailbox]) -> None:
        self.site, self._boxes = site, boxes
        self.mailbox = boxes[site] = Mailbox()

    def enter(self, view: int, cards: Mapping[str, Signed], private: bool) -> None:
        self.mailbox.enter(view)

    def send(self, to: str, topic: str, body: bytes, models: Sequence[Source]) -> None:
        if to != self.site:
            check_size(topic, len(body))
        self._boxes[to].put(self.mailbox.view, topic, Letter(self.site, body, list(models)))

    def reaches(self, site: str) -> bool:
        return site in self._boxes

    def is_direct(self, site: str) -> bool:
        return True

    def close(self) -> None:
        pass
