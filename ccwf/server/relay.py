"""The blind relay between the job processes of one job. It reads the addressee of a frame and nothing else."""

from ..errors import ProtocolError
from ..trust.credentials import Card
from ..wire.lanes import RELAY_CHANNELS
from ..wire.sockets import Frames, Listener


class Relay:
    CHANNELS = tuple(RELAY_CHANNELS.values())

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._cards: dict[str, Card] = {}
        self._users: dict[str, dict[bytes, str]] = {}  # by job and site

    def knows(self, user: str) -> bool:
        return user in self._cards

    def admit(self, card: Card) -> None:
        user, users = card.curve.hex(), self._users.setdefault(card.job, {})
        if user in self._cards:
            raise ProtocolError(f"{card.site} claimed a key that is in use")
        if old := users.get(card.site.encode()):
            self._forget(old)
        self._cards[user], users[card.site.encode()] = card, user

    def revoke(self, job: str) -> None:
        for user in self._users.pop(job, {}).values():
            self._forget(user)

    def forward(self, user: str, channel: str, frames: Frames) -> None:
        """The addressee's name is replaced by the sender's, as CURVE has proven it."""
        card = self._cards.get(user)
        if card is not None and len(frames) == 3 and (to := self._users[card.job].get(bytes(frames[0][:256]))):
            self._listener.send(to, channel, [card.site.encode(), frames[1], frames[2]])

    def _forget(self, user: str) -> None:
        del self._cards[user]
        self._listener.forget(user)
