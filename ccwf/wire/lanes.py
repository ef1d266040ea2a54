"""How sealed frames leave a job process: through the server's relay, or straight to a peer.

A lane is one such route in one direction, which keeps its frames in order. `Lane` lists the four that there are.
"""

import asyncio
import secrets
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from ..errors import Error
from ..logs import log
from ..trust.sealing import Buffer, Lane
from .bulk_dialler import BULK, BulkDialler
from .sockets import LOCAL, SILENCE, ConnectionFailure, Curve, Dialler, Frames, Listener, new_context

RELAY_CHANNELS = {Lane.MESSAGES: "messages", Lane.RELAY: BULK}
DIAL_PATIENCE = 1.0  # seconds that a transfer waits for a direct lane before it starts over the relay


class Invitation(Struct, frozen=True, tag=True):
    """The address and the token with which a peer may connect directly, once. It travels sealed."""

    address: str
    token: bytes


class Lanes(Protocol):
    """The transport under `SealedPeers`, which carries frames that are already sealed. It may lose some."""

    def attach(self, on_frame: Callable[[Lane, str, bytes, Buffer], None], on_admitted: Callable[[str], None]) -> None:
        """Set the callbacks for a frame that has arrived, and for a peer that has used up its invitation."""

    def send(self, lane: Lane, peer: str, header: bytes, body: Buffer) -> None: ...

    def invite(self, peer: str) -> Invitation | None:
        """Make an invitation for `peer`, which replaces its earlier one. Returns None if this end does not listen."""

    def accept(self, peer: str, invitation: Invitation) -> None:
        """Keep an invitation from `peer` for `dial`."""

    async def dial(self, peer: str) -> None:
        """Open the direct lane to `peer`, if there can be one."""

    def is_direct(self, peer: str) -> bool: ...


class SocketLanes:
    """The `Lanes` of a real job process: connections to the relay, and direct ones to and from peers.

    Messages and bulk have connections of their own, so that a model never delays a message. Without `dials_peers` it
    ignores invitations, and fetches all models through the relay.
    """

    def __init__(
        self, server: str, curve: Curve, listen: str | None, advertise: str | None, *, dials_peers: bool = True
    ) -> None:
        self._context = new_context()
        self._dials_peers = dials_peers
        self._tokens: dict[bytes, str] = {}
        self._invitations: dict[str, Invitation] = {}
        self._direct: dict[str, Dialler] = {}
        self._dialling: dict[str, asyncio.Event] = {}
        self._on_frame: Callable[[Lane, str, bytes, Buffer], None] = lambda lane, peer, header, body: None
        self._on_admitted: Callable[[str], None] = lambda peer: None
        self.connected = asyncio.Event()
        """Set once both connections to the relay have been up."""
        self._relay = {lane: self._dial_relay(lane, server, curve) for lane in RELAY_CHANNELS}
        self._listener = None
        if listen is not None:
            try:
                self._listener = Listener(listen, None, self._admit, self._from_dialler)
                self._address = advertise or self._listener.address
            except Error as error:
                log.warning("%s; peers will fetch this site's models through the relay", error)

    def attach(self, on_frame: Callable[[Lane, str, bytes, Buffer], None], on_admitted: Callable[[str], None]) -> None:
        self._on_frame = on_frame
        self._on_admitted = on_admitted

    def send(self, lane: Lane, peer: str, header: bytes, body: Buffer) -> None:
        if lane in self._relay:
            self._relay[lane].send([peer.encode(), header, body])
        elif lane == Lane.DIAL and peer in self._direct:
            self._direct[peer].send([header, body])
        elif lane == Lane.LISTEN and self._listener is not None:
            self._listener.send(peer, "direct", [header, body])

    def invite(self, peer: str) -> Invitation | None:
        if self._listener is None:
            return None
        token = secrets.token_bytes(32)
        self._tokens = {old: owner for old, owner in self._tokens.items() if owner != peer} | {token: peer}
        return Invitation(self._address, token)

    def accept(self, peer: str, invitation: Invitation) -> None:
        # The address is the peer's choice, so it must not lead to one of this machine's Unix sockets.
        if self._dials_peers and not invitation.address.startswith(LOCAL):
            self._invitations[peer] = invitation

    async def dial(self, peer: str) -> None:
        if peer not in self._direct and peer in self._invitations:
            invitation = self._invitations.pop(peer)
            settled = asyncio.Event()
            self._dialling[peer] = settled
            asyncio.get_running_loop().call_later(DIAL_PATIENCE, settled.set)

            def on_state(failure: ConnectionFailure | None) -> None:
                settled.set()
                if failure is not None:
                    del self._direct[peer]
                    log.debug("no direct lane to %s at %s: %s", peer, invitation.address, failure)

            def on_message(frames: Frames) -> None:
                self._deliver(Lane.LISTEN, peer, frames)

            self._direct[peer] = Dialler(
                self._context, invitation.address, invitation.token, "direct", on_message, on_state
            )
        if peer in self._dialling:
            await self._dialling[peer].wait()

    def is_direct(self, peer: str) -> bool:
        return peer in self._direct and self._direct[peer].up

    def redial(self) -> None:
        """Connect to the relay anew. Only the daemon has pings, so only it notices a link that died silently."""
        for dialler in self._relay.values():
            dialler.redial(SILENCE)

    def close(self) -> None:
        for dialler in (*self._relay.values(), *self._direct.values()):
            dialler.close()
        if self._listener is not None:
            self._listener.close()
        self._context.term()

    def _dial_relay(self, lane: Lane, server: str, curve: Curve) -> Dialler | BulkDialler:
        def on_message(frames: Frames) -> None:
            self._deliver(lane, bytes(frames[0][:256]).decode(errors="replace"), frames[1:])

        def on_state(failure: ConnectionFailure | None) -> None:
            if all(dialler.up for dialler in self._relay.values()):
                self.connected.set()
            elif failure is not None:
                log.debug("no connection to the relay at %s: %s", server, failure)

        if lane == Lane.RELAY:
            return BulkDialler(self._context, server, curve, on_message, on_state)
        return Dialler(self._context, server, curve, RELAY_CHANNELS[lane], on_message, on_state)

    def _admit(self, token: bytes) -> str | None:
        peer = self._tokens.pop(token, None)
        if peer is not None:
            self._on_admitted(peer)
        return peer

    def _from_dialler(self, peer: str, channel: str, frames: Frames) -> None:
        self._deliver(Lane.DIAL, peer, frames)

    def _deliver(self, lane: Lane, peer: str, frames: Frames) -> None:
        if len(frames) == 2:
            self._on_frame(lane, peer, bytes(frames[0]), frames[1])
