"""The blind relay between the job processes of one job. It reads the addressee of a frame and nothing else."""

from collections.abc import Callable

from ..errors import ProtocolError
from ..trust.credentials import SERVER, Card
from ..wire.lanes import RELAY_CHANNELS
from ..wire.sockets import Frames, Listener


class Relay:
    CHANNELS = tuple(RELAY_CHANNELS.values())

    def __init__(self, listener: Listener, is_welcome: Callable[[str], bool]) -> None:
        self._listener, self._is_welcome = listener, is_welcome
        self._cards: dict[str, Card] = {}
        self._users: dict[str, dict[bytes, str]] = {}  # by job and site

    def knows(self, user: str) -> bool:
        return user in self._cards

    def admit(self, card: Card) -> None:
        user, users = card.curve.hex(), self._users.setdefault(card.job, {})
        if self._cards.get(user) == card:
            return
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
        if card is None or len(frames) != 3 or not (card.site == SERVER or self._is_welcome(card.site)):
            return
        if to := self._users[card.job].get(bytes(frames[0][:256])):
            self._listener.send(to, channel, [card.site.encode(), frames[1], frames[2]])

    def _forget(self, user: str) -> None:
        del self._cards[user]
        self._listener.forget(user, self.CHANNELS)  # and no others: a card may claim any key
