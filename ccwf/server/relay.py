"""The blind relay between the job processes of one job. It reads the addressee of a frame and nothing else."""

from collections.abc import Callable

from ..errors import ProtocolError
from ..job_store.store import Store
from ..trust.credentials import SERVER, Card
from ..wire.lanes import RELAY_CHANNELS
from ..wire.sockets import Frames, Listener


class Relay:
    """The keys of sites' job processes are stored, since those outlive the server and dial again when it is back."""

    CHANNELS = tuple(RELAY_CHANNELS.values())

    def __init__(self, listener: Listener, is_welcome: Callable[[str], bool], store: Store) -> None:
        self._listener, self._is_welcome, self._store = listener, is_welcome, store
        self._owners: dict[str, tuple[str, str]] = {}  # the job and site of each key
        self._users: dict[str, dict[str, str]] = {}  # by job and site
        for job, site, key in store.process_keys():
            self._register(job, site, key.hex())

    def knows(self, user: str) -> bool:
        return user in self._owners

    def admit(self, card: Card) -> None:
        user = card.curve.hex()
        if self._owners.get(user) == (card.job, card.site):
            return
        if user in self._owners:
            raise ProtocolError(f"{card.site} claimed a key that is in use")
        if card.site != SERVER:
            self._store.set_process_key(card.job, card.site, card.curve)
        self._register(card.job, card.site, user)

    def revoke(self, job: str) -> None:
        for user in self._users.pop(job, {}).values():
            self._forget(user)

    def forward(self, user: str, channel: str, frames: Frames) -> None:
        """The addressee's name is replaced by the sender's, as CURVE has proven it."""
        if user not in self._owners or len(frames) != 3:
            return
        (job, sender), addressee = self._owners[user], bytes(frames[0][:256]).decode(errors="replace")
        if (to := self._users[job].get(addressee)) and self._is_welcome(sender) and self._is_welcome(addressee):
            self._listener.send(to, channel, [sender.encode(), frames[1], frames[2]])

    def _register(self, job: str, site: str, user: str) -> None:
        users = self._users.setdefault(job, {})
        if old := users.get(site):
            self._forget(old)
        self._owners[user], users[site] = (job, site), user

    def _forget(self, user: str) -> None:
        del self._owners[user]
        self._listener.forget(user, self.CHANNELS)  # and no others: a card may claim any key
