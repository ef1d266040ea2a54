"""The keys of one job process. They are made for it, vouched for by its site, and worthless after it."""

import hashlib
import os
from typing import Annotated

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import ed25519, mlkem, x25519
from msgspec import Meta, Struct

from ..errors import ProtocolError
from .certificates import CurveKeys, Identity, Root, Signed, Statement

SERVER = "server"  # the server's name within a job, whatever its certificate calls it
_Key = Annotated[bytes, Meta(min_length=32, max_length=32)]


class Card(Statement, frozen=True):
    """The public keys of a job process, which its site signs and the server hands to its peers."""

    purpose = "Card"

    job: str
    site: str
    mlkem: Annotated[bytes, Meta(min_length=1184, max_length=1184)]
    x25519: _Key
    signing: _Key
    curve: _Key

    def sealing_key(self) -> hpke.MLKEM768X25519PublicKey:
        return hpke.MLKEM768X25519PublicKey(
            mlkem.MLKEM768PublicKey.from_public_bytes(self.mlkem), x25519.X25519PublicKey.from_public_bytes(self.x25519)
        )


class Credential(Struct, frozen=True):
    """The private keys of a job process, with its signed `Card`. The process never has its site's own key."""

    job: str
    site: str
    root: bytes
    card: Signed
    curve: CurveKeys
    seed: bytes
    """The secret from which its sealing and signing keys are made."""

    def __repr__(self) -> str:
        return f"Credential({self.job!r}, {self.site!r})"

    def sealing_key(self) -> hpke.MLKEM768X25519PrivateKey:
        return hpke.MLKEM768X25519PrivateKey(*_keys(self.seed)[:2])

    def signing_key(self) -> ed25519.Ed25519PrivateKey:
        return _keys(self.seed)[2]


def _keys(seed: bytes) -> tuple[mlkem.MLKEM768PrivateKey, x25519.X25519PrivateKey, ed25519.Ed25519PrivateKey]:
    return (
        mlkem.MLKEM768PrivateKey.from_seed_bytes(seed[:64]),
        x25519.X25519PrivateKey.from_private_bytes(seed[64:96]),
        ed25519.Ed25519PrivateKey.from_private_bytes(seed[96:]),
    )


def make_credential(identity: Identity, job: str, site: str) -> Credential:
    seed = os.urandom(128)
    curve = CurveKeys.generate()
    lattice, elliptic, signing = (key.public_key().public_bytes_raw() for key in _keys(seed))
    card = identity.sign(Card(job, site, mlkem=lattice, x25519=elliptic, signing=signing, curve=curve.public))
    return Credential(job, site, identity.root, card, curve, seed)


def read_card(root: Root, signed: Signed, job: str, site: str, kind: str = "site", expired_ok: bool = False) -> Card:
    """Return the card, provided that `site` itself signed it for this job. `kind` is that of its certificate."""
    signer, card = root.verify(signed, Card, expired_ok)
    own = signer.kind == "server" if site == SERVER else (signer.kind, signer.name) == (kind, site)
    if not own or (card.job, card.site) != (job, site):
        raise ProtocolError(f"the keys that were given as {site}'s are not its own for this job")
    return card


def renewed_card(card: Signed, certificate: bytes) -> Signed:
    """Return the card under its site's renewed certificate. The key is the same, so signature and process id stay."""
    return Signed(card.statement, certificate, card.signature)


def download_scope(job: str) -> str:
    """Return what the cards of a download name in place of the job, so that they are of no use within the job."""
    return f"download {job}"


def process_id(card: Signed) -> bytes:
    """Identify a job process by its card. A site whose process restarts gets a new id."""
    return hashlib.sha256(card.statement).digest()[:16]
