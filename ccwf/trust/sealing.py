"""End-to-end sealing between two job processes. Every update and message is encrypted here, by `ProcessPair.seal`.

A download is sealed in the same way, with keys that are made for it (storage/model_download.py).

Each side draws a random key for what it sends, seals it to the other's card with HPKE, and signs that offer, since
HPKE alone says nothing of the sender. Every lane derives its own AES-256-GCM key from it, and counts its own
nonces. A lane delivers in order or not at all, so a counter that does not rise marks a replay.
"""

import time
from collections.abc import Collection
from enum import IntEnum
from typing import Annotated, NamedTuple, TypeAlias

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from msgspec import Meta, Struct, structs

from ..codec import decode_message, encode
from ..errors import ProtocolError
from .certificates import Root, Signed, day, expiry
from .credentials import Card, Credential, process_id, read_card

Buffer: TypeAlias = bytes | memoryview
_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
TAG = 16  # bytes that AES-GCM adds to a body


class StaleFrame(ProtocolError):
    """A duplicate, or a frame for a process that is gone. An honest network produces these too."""


class Lane(IntEnum):
    """A route between two job processes, which keeps its frames in order. Each has its own key and counter."""

    MESSAGES = 0  # through the relay
    RELAY = 1  # bulk, through the relay
    DIAL = 2  # direct, from the side that dialled
    LISTEN = 3  # direct, from the side that listens


class KeyOffer(Struct, frozen=True):
    """The key for all that one process sends to another: sealed for the receiver, and signed by the sender."""

    card: Signed
    key: bytes
    signature: bytes


class Header(Struct, frozen=True, array_like=True):
    """The first part of a frame. Anyone can read it but not alter it, since it is the body's associated data."""

    sender: bytes
    """A process id, as is `receiver`."""
    receiver: bytes
    counter: Annotated[int, Meta(ge=1)]
    hidden: bool
    """Whether the body is encrypted."""
    label: bytes
    """What the body is, in the terms of the layer above, such as which chunk of which model."""
    has_offer: bool
    """Whether the sender holds the receiver's offer. Until it says so, every frame to it carries one."""
    offer: KeyOffer | None


class ProcessPair:
    """This process and one other, with the keys and counters that seal what goes there and open what comes back."""

    def __init__(self, own: Credential, card: Card, peer_id: bytes) -> None:
        self.site = card.site
        self.peer_id = peer_id
        self._own = own
        self._own_id = process_id(own.card)
        self._card = card
        key = AESGCM.generate_key(256)
        context = _context(own.job, own.site, card.site, self._own_id, peer_id)
        try:
            sealed = _SUITE.encrypt(key, card.sealing_key(), info=context)
        except ValueError:
            raise ProtocolError(f"{card.site}'s sealing key is not a valid one") from None
        self._offer: KeyOffer | None = KeyOffer(own.card, sealed, own.signing_key().sign(context + sealed))
        self._outgoing = _lane_keys(key)
        self._incoming: list[AESGCM] = []
        self._sent = [0] * len(Lane)
        self._seen = [0] * len(Lane)

    def seal(
        self, lane: Lane, label: bytes, plain: Buffer, hidden: bool = True, into: memoryview | None = None
    ) -> tuple[bytes, memoryview]:
        """Encrypt `plain`, and return a header and a body. The body is `TAG` bytes longer, and is `into` if given.

        What is not `hidden` can be read on its way, but still not forged.
        """
        self._sent[lane] += 1
        key = self._outgoing[lane]
        counter = self._sent[lane]
        header = encode(
            Header(
                sender=self._own_id,
                receiver=self.peer_id,
                counter=counter,
                hidden=hidden,
                label=label,
                has_offer=bool(self._incoming),
                offer=self._offer,
            )
        )
        into = memoryview(bytearray(len(plain) + TAG)) if into is None else into
        if hidden:
            key.encrypt_into(counter.to_bytes(12), plain, header, into)
        else:
            into[:-TAG] = plain
            into[-TAG:] = key.encrypt(counter.to_bytes(12), b"", header + plain)
        return header, into

    def renew(self, own_card: Signed) -> None:
        """Send this card with the offer, if the peer has yet to take that."""
        if self._offer is not None:
            self._offer = structs.replace(self._offer, card=own_card)

    def accept(self, offer: KeyOffer) -> None:
        """Check the peer's offer, and take its key. Only the first counts, so that a replayed one changes nothing."""
        if self._incoming:
            return
        context = _context(self._own.job, self.site, self._own.site, self.peer_id, self._own_id)
        try:
            ed25519.Ed25519PublicKey.from_public_bytes(self._card.signing).verify(offer.signature, context + offer.key)
            self._incoming = _lane_keys(_SUITE.decrypt(offer.key, self._own.sealing_key(), info=context))
        except (InvalidSignature, InvalidTag, ValueError):
            raise ProtocolError(f"a key that was offered in {self.site}'s name is forged") from None

    def open(self, frame: "IncomingFrame", body: Buffer, into: memoryview) -> None:
        """Check a frame from the peer, and decrypt its body into `into`."""
        lane = frame.lane
        header = frame.header
        if not self._incoming:
            raise ProtocolError(f"a frame in {self.site}'s name came before its key")
        if header.counter <= self._seen[lane]:
            raise StaleFrame(f"a frame from {self.site} came twice")
        try:
            if len(body) != len(into) + TAG:
                raise InvalidTag
            nonce = header.counter.to_bytes(12)
            if header.hidden:
                self._incoming[lane].decrypt_into(nonce, body, frame.raw, into)
            else:
                self._incoming[lane].decrypt(nonce, body[-TAG:], frame.raw + body[:-TAG])
                into[:] = body[:-TAG]
        except InvalidTag:
            raise ProtocolError(f"a frame in {self.site}'s name was altered, or is not from it") from None
        self._seen[lane] = header.counter
        if header.has_offer:
            self._offer = None


class IncomingFrame(NamedTuple):
    """A frame whose header is read, but proven only once `open` or `open_into` has returned."""

    pair: ProcessPair
    lane: Lane
    header: Header
    raw: bytes

    def open_into(self, body: Buffer, into: memoryview) -> None:
        """Check the frame, and decrypt its body into `into`, which holds rubbish if this raises."""
        self.pair.open(self, body, into)

    def open(self, body: Buffer) -> memoryview:
        into = memoryview(bytearray(max(len(body) - TAG, 0)))
        self.open_into(body, into)
        return into


class Keyring:
    """All the `ProcessPair`s of one job process. It makes them only with `peers`, which come from the signed job."""

    def __init__(self, own: Credential, peers: Collection[str], kind: str = "site") -> None:
        self._own = own
        self._peers = peers
        self._kind = kind  # of the peers' certificates
        self._own_id = process_id(own.card)
        self._root = Root(own.root)
        self._pairs: dict[tuple[str, bytes], ProcessPair] = {}

    def pair(self, site: str, card: Signed, arrived: float | None = None) -> ProcessPair:
        """Return the pair with the process of that card. The card is checked when it is first met.

        Its certificate must be valid at the Unix time at which the card `arrived`, by default now. The root's expiry is
        left to the daemon, which may have a renewed root, and ends this process if it has none in time.
        """
        peer_id = process_id(card)
        key = (site, peer_id)
        if key not in self._pairs:
            if site not in self._peers or site == self._own.site:
                raise ProtocolError(f"{site!r} is not a peer in this job")
            checked = read_card(self._root, card, self._own.job, site, self._kind, expired_ok=True)
            if (until := expiry(card.certificate)) < (arrived or time.time()):
                raise ProtocolError(f"the certificate of {site} expired on {day(until)}")
            self._pairs[key] = ProcessPair(self._own, checked, peer_id)
        return self._pairs[key]

    def renew(self, card: Signed) -> None:
        """Show this process's card under a renewed certificate, which a peer that starts later may need."""
        if process_id(card) == self._own_id:
            self._own = structs.replace(self._own, card=card)
            for pair in self._pairs.values():
                pair.renew(card)

    def read(self, lane: Lane, site: str, raw: bytes) -> IncomingFrame:
        """Read the header of a frame that claims to be from `site`, and take the key that it may offer."""
        header: Header = decode_message(raw, Header)
        if header.receiver != self._own_id:
            raise StaleFrame(f"a frame from {site} is for another process")
        if header.offer is not None:
            self.pair(site, header.offer.card).accept(header.offer)
        if (site, header.sender) not in self._pairs:
            raise ProtocolError(f"a frame in {site}'s name is from no process of that site")
        return IncomingFrame(self._pairs[site, header.sender], lane, header, raw)


def _context(job: str, sender: str, receiver: str, sender_id: bytes, receiver_id: bytes) -> bytes:
    """Return what an offer is bound to, so that it is of no use in another job or between other processes."""
    return encode(("ccwf/1 offer", job, sender, receiver, sender_id, receiver_id))


def _lane_keys(key: bytes) -> list[AESGCM]:
    return [AESGCM(HKDFExpand(hashes.SHA256(), 32, b"ccwf/1 lane %d" % lane).derive(key)) for lane in Lane]
