"""The blind relay between the job processes of one job. It can read a frame's addressee and header, and no more."""

from collections.abc import Callable

from ..codec import encode
from ..errors import ProtocolError
from ..job_store.store import Store
from ..trust.credentials import SERVER, Card
from ..wire.bulk_dialler import BULK
from ..wire.lanes import RELAY_CHANNELS
from ..wire.sockets import Frames, Listener
from .port.plain_bulk import PlainBulk


class Relay:
    """The forwarder of sealed frames between the job processes of each job, which it knows by their keys.

    The keys of sites' job processes are stored, since those processes outlive the server and dial again when it is
    back. `user` is such a key in hex.
    """

    CHANNELS = tuple(RELAY_CHANNELS.values())

    def __init__(self, listener: Listener, plain: PlainBulk, is_welcome: Callable[[str], bool], store: Store) -> None:
        self._listener = listener
        self._plain = plain
        self._is_welcome = is_welcome
        self._store = store
        self._owners: dict[str, tuple[str, str]] = {}  # the job and site of each user
        self._users: dict[str, dict[str, str]] = {}  # the reverse: the user by job and site
        for job, site, key in store.process_keys():
            self._register(job, site, key.hex())

    def knows(self, user: str) -> bool:
        return user in self._owners

    def site_of(self, user: str) -> str:
        return self._owners[user][1]

    def give_ticket(self, user: str, port: int | None) -> None:
        """Answer a job process that asks for a PLAIN connection. Without a `port`, it dials the same one again."""
        self._listener.send(user, BULK, [encode((self._plain.issue(user), port))])

    def admit(self, card: Card) -> None:
        """Let the job process with that card use the relay, in place of its site's earlier process of the job."""
        user = card.curve.hex()
        if self._owners.get(user) == (card.job, card.site):
            return
        if user in self._owners:
            raise ProtocolError(f"{card.site} claimed a key that is in use")
        if card.site != SERVER:
            self._store.set_process_key(card.job, card.site, card.curve)
        self._register(card.job, card.site, user)

    def revoke(self, job: str) -> None:
        """Shut out all the processes of a job that has ended."""
        for user in self._users.pop(job, {}).values():
            self._forget(user)

    def forward(self, user: str, channel: str, frames: Frames) -> None:
        """Pass on [addressee, header, body] as [sender, header, body]. The sender is whom a key has proven."""
        if user not in self._owners or len(frames) != 3:
            return
        job, sender = self._owners[user]
        addressee = bytes(frames[0][:256]).decode(errors="replace")
        if (to := self._users[job].get(addressee)) and self._is_welcome(sender) and self._is_welcome(addressee):
            passed_on = [sender.encode(), frames[1], frames[2]]
            if channel != BULK or not self._plain.send(to, passed_on):
                self._listener.send(to, channel, passed_on)

    def _register(self, job: str, site: str, user: str) -> None:
        users = self._users.setdefault(job, {})
        if old := users.get(site):
            self._forget(old)
        self._owners[user] = (job, site)
        users[site] = user

    def _forget(self, user: str) -> None:
        del self._owners[user]
        self._plain.forget(user)
        # Only the relay's channels are dropped: a card may name any key, even that of another site's daemon.
        self._listener.forget(user, self.CHANNELS)
