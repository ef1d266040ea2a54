"""Sealing for one hop, between a job process and the relay, of frames whose bodies are encrypted end to end already.

Only the address and the header are encrypted here, which spares both ends a second pass over every model. A body that
is altered on the way gets past the relay, and is refused by its receiver.
"""

import secrets
from collections.abc import Sequence
from typing import Annotated

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Meta, Struct

from ..codec import decode_message, encode
from ..errors import ProtocolError
from .sealing import Buffer, Header

SECRET_BYTES = 32
_NONCE_BYTES = 12
_Secret = Annotated[bytes, Meta(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]


class HopTicket(Struct, frozen=True):
    """What a job process needs for one connection to the relay without CURVE. The server sends it under CURVE."""

    token: _Secret
    """Opens the connection, once. It crosses the network in the clear, so it proves nothing."""
    to_relay: _Secret
    """An AES-256-GCM key, as is `from_relay`."""
    from_relay: _Secret

    @classmethod
    def generate(cls) -> "HopTicket":
        return cls(*(secrets.token_bytes(SECRET_BYTES) for _ in range(3)))


class HopSeal:
    """One end's keys and counters on such a connection."""

    def __init__(self, *, outgoing: bytes, incoming: bytes) -> None:
        self._outgoing = AESGCM(outgoing)
        self._incoming = AESGCM(incoming)
        self._sent = 0
        self._seen = 0

    def seal(self, peer: Buffer, header: Buffer, body: Buffer) -> list[Buffer]:
        """Return the two frames that travel: the sealed `peer` and `header`, and the body as it is."""
        self._sent += 1
        nonce = self._sent.to_bytes(_NONCE_BYTES)
        return [nonce + self._outgoing.encrypt(nonce, encode((peer, header)), _length_of(body)), body]

    def open(self, frames: Sequence[Buffer]) -> list[Buffer]:
        """Return the peer, the header and the body. Raises a ProtocolError for what is altered or comes twice."""
        if len(frames) != 2 or len(frames[0]) < _NONCE_BYTES:
            raise ProtocolError("a frame was altered on its way")
        sealed, body = frames
        nonce = bytes(sealed[:_NONCE_BYTES])
        counter = int.from_bytes(nonce)
        if counter <= self._seen:
            raise ProtocolError("a frame was replayed on its way")
        try:
            plain = self._incoming.decrypt(nonce, sealed[_NONCE_BYTES:], _length_of(body))
        except InvalidTag:
            raise ProtocolError("a frame was altered on its way") from None
        self._seen = counter
        return [*decode_message(plain, tuple[bytes, bytes]), body]


def has_hidden_body(header: Buffer) -> bool:
    """Whether the frame with this header is encrypted end to end. No other may travel without CURVE."""
    try:
        return bool(decode_message(header, Header).hidden)
    except ProtocolError:
        return False


def _length_of(body: Buffer) -> bytes:
    return len(body).to_bytes(8)
