"""The relay's end of the PLAIN connections that `wire.bulk_dialler` opens."""

from collections.abc import Callable
from dataclasses import dataclass

from ...errors import NotAuthorized, ProtocolError
from ...trust.hop_sealing import HopSeal, HopTicket, has_hidden_body
from ...wire.bulk_dialler import BULK
from ...wire.sockets import Frames, Listener
from ...wire.tcp import LOOPBACK
from .passage import Passage


@dataclass(slots=True)
class _TicketHolder:
    """A job process that has been given a ticket, and how far it has got with it."""

    user: str
    seal: HopSeal
    passage: Passage | None = None
    """The one connection that has shown the token."""
    is_admitted: bool = False
    """Whether the listener has taken the token. It does so once, since this machine's users can dial it directly."""
    is_proven: bool = False
    """Whether that connection has shown the key too. Whoever is on the path can read the token."""


class PlainBulk:
    """The PLAIN listener, and the tickets that admit to it. Each job process has one ticket and connection at most.

    `on_frames` gets [addressee, header, body] from a user. `on_tampering` hears why a user's connection was cut.
    """

    def __init__(self, on_frames: Callable[[str, Frames], None], on_tampering: Callable[[str, str], None]) -> None:
        self._on_frames = on_frames
        self._on_tampering = on_tampering
        self._holders: dict[str, _TicketHolder] = {}  # by the token in hex, which is their name at the listener
        self._tokens: dict[str, str] = {}  # by user
        self._listener = Listener(LOOPBACK, None, self._admit, self._on_message, self._on_hello, is_behind_port=True)
        self.address = self._listener.address

    def issue(self, user: str) -> HopTicket:
        """Make a ticket for a job process, in place of its earlier one and that one's connection."""
        self.forget(user)
        ticket = HopTicket.generate()
        self._tokens[user] = ticket.token.hex()
        seal = HopSeal(outgoing=ticket.from_relay, incoming=ticket.to_relay)
        self._holders[ticket.token.hex()] = _TicketHolder(user, seal)
        return ticket

    def claim(self, token: bytes, passage: Passage) -> bool:
        """Use up a token for that connection, and return whether it was a good one."""
        holder = self._holders.get(token.hex())
        if holder is None or holder.passage is not None:
            return False
        holder.passage = passage
        return True

    def send(self, user: str, frames: Frames) -> bool:
        """Send [sender, header, body] and return True, if the user is connected and the body is encrypted."""
        if (token := self._tokens.get(user)) is None:
            return False
        holder = self._holders[token]
        is_connected = holder.is_proven and holder.passage is not None and holder.passage.is_open
        if not (is_connected and has_hidden_body(frames[1])):
            return False
        self._listener.send(token, BULK, holder.seal.seal(*frames))
        return True

    def forget(self, user: str) -> None:
        if (token := self._tokens.pop(user, None)) is not None:
            self._listener.forget(token)
            if (passage := self._holders.pop(token).passage) is not None:
                passage.close()

    def close(self) -> None:
        self._listener.close()

    def _admit(self, token: bytes) -> str | None:
        holder = self._holders.get(token.hex())
        if holder is None or holder.passage is None or holder.is_admitted:
            return None
        holder.is_admitted = True
        return token.hex()

    def _on_hello(self, token: str, channel: str) -> None:
        if token not in self._holders:  # the greeting was still on its way when the ticket was forgotten
            raise NotAuthorized("this ticket has ended")

    def _on_message(self, token: str, channel: str, frames: Frames) -> None:
        holder = self._holders[token]
        try:
            opened = holder.seal.open(frames)
        except ProtocolError as error:
            self.forget(holder.user)
            self._on_tampering(holder.user, str(error))
            return
        if holder.is_proven:  # the first message only shows the key
            self._on_frames(holder.user, opened)
        holder.is_proven = True
