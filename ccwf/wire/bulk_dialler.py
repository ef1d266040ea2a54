"""A job process's way to the relay for bulk frames."""

import asyncio
from collections.abc import Callable
from typing import Any

import zmq

from ..codec import decode_message
from ..errors import ProtocolError
from ..logs import log
from ..trust.hop_sealing import HopSeal, HopTicket, has_hidden_body
from .sockets import LOCAL, ConnectionFailure, Curve, Dialler, Frames

BULK = "bulk"  # the channel
FIRST_RETRY = 0.5  # seconds before a PLAIN connection that has failed is tried again. They double
LAST_RETRY = 60.0


class BulkDialler:
    """Two connections to the relay that act as one `Dialler` for frames of the form [peer, header, body].

    CURVE would encrypt each chunk of a model a second time, and ten times more slowly. So it asks under CURVE for a
    ticket, and opens a PLAIN connection to the same port, on which `HopSeal` protects all but the body. CURVE carries
    bodies that are not encrypted, and everything while there is no PLAIN connection.

    A change between the two may lose frames, as any cut does. A wss:// route has only CURVE, since its gateway
    recognises members by CURVE's handshake.
    """

    def __init__(
        self,
        context: zmq.Context[Any],
        address: str,
        curve: Curve,
        on_message: Callable[[Frames], None],
        on_state: Callable[[ConnectionFailure | None], None],
    ) -> None:
        self._context = context
        self._address = address
        self._on_message = on_message
        self._on_state = on_state
        self._plain: tuple[Dialler, HopSeal] | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._retry_after = FIRST_RETRY
        self._curve = Dialler(context, address, curve, BULK, self._on_curve_message, self._on_curve_state)

    @property
    def up(self) -> bool:
        return self._curve.up

    def send(self, frames: Frames) -> None:
        if self._plain is not None and self._plain[0].up and has_hidden_body(frames[1]):
            dialler, seal = self._plain
            dialler.send(seal.seal(*frames))
        else:
            self._curve.send(frames)

    def redial(self, failure: ConnectionFailure) -> None:
        self._curve.redial(failure)

    def close(self) -> None:
        self._close_plain()
        self._curve.close()

    def _on_curve_state(self, failure: ConnectionFailure | None) -> None:
        self._close_plain()
        if failure is None and not self._address.startswith(LOCAL):
            self._ask_for_ticket()
        self._on_state(failure)

    def _ask_for_ticket(self) -> None:
        self._curve.send([b""])

    def _on_curve_message(self, frames: Frames) -> None:
        if len(frames) == 1:
            self._dial_plain(*decode_message(frames[0], tuple[HopTicket, int | None]))
        else:
            self._on_message(frames)

    def _dial_plain(self, ticket: HopTicket, port: int | None) -> None:
        """The server names a `port` only in a simulation, whose CURVE connections take a shorter way."""
        address = self._address if port is None else f"{self._address.rpartition(':')[0]}:{port}"
        seal = HopSeal(outgoing=ticket.to_relay, incoming=ticket.from_relay)

        def on_message(frames: Frames) -> None:
            try:
                opened = seal.open(frames)
            except ProtocolError as error:
                log.warning("dropped a connection to the relay: %s", error)
                self._start_anew()
                return
            self._retry_after = FIRST_RETRY
            self._on_message(opened)

        def on_state(failure: ConnectionFailure | None) -> None:
            if failure is None:
                dialler.send(seal.seal(b"", b"", b""))  # the relay sends nothing here until the key is proven
            else:
                log.debug("no PLAIN connection to the relay: %s", failure)
                self._start_anew()

        self._close_plain()
        dialler = Dialler(self._context, address, ticket.token, BULK, on_message, on_state)
        self._plain = (dialler, seal)

    def _start_anew(self) -> None:
        self._close_plain()
        self._retry = asyncio.get_running_loop().call_later(self._retry_after, self._ask_for_ticket)
        self._retry_after = min(2 * self._retry_after, LAST_RETRY)

    def _close_plain(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        if self._plain is not None:
            self._plain[0].close()
            self._plain = None
