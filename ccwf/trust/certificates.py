"""A project's root, the identities that it issues, and statements signed with them."""

import datetime
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
)
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError
from msgspec import Struct

from ..codec import decode_message, encode
from ..errors import ProtocolError

S = TypeVar("S", bound="Statement")
Kind = Literal["server", "site", "admin"]
_ECDSA = ec.ECDSA(hashes.SHA256())
_SINCE = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)  # so that a slow clock refuses no new certificate


class Statement(Struct, frozen=True):
    """The base of all that can be signed.

    Its `purpose` is signed with it, so that one kind of statement can never pass for another. Kits and job stores hold
    such signatures, so a purpose never changes.
    """

    purpose: ClassVar[str]


class Signed(Struct, frozen=True):
    """An encoded `Statement` with its signature and the signer's certificate. `Root.verify` checks and decodes it."""

    statement: bytes
    certificate: bytes
    signature: bytes


class Signer(NamedTuple):
    """The participant whom a certificate names. Its `kind` is server, site or admin, and only an admin has a `role`."""

    kind: str
    name: str
    org: str = ""
    role: str = ""


class CurveKeys(Struct, frozen=True):
    """An X25519 pair for ZeroMQ's CURVE. Such a key cannot sign, so it is never a certificate's key."""

    public: bytes
    secret: bytes

    @classmethod
    def generate(cls) -> "CurveKeys":
        key = x25519.X25519PrivateKey.generate()
        return cls(key.public_key().public_bytes_raw(), key.private_bytes_raw())

    def __repr__(self) -> str:
        return f"CurveKeys({self.public.hex()})"


@dataclass
class Identity:
    """A participant's own certificate and private keys, with the root's certificate, as its kit holds them.

    All parts of a daemon share one, so `renew` reaches them all.
    """

    name: str
    certificate: bytes
    root: bytes
    key: ec.EllipticCurvePrivateKey = field(repr=False)
    curve: CurveKeys = field(default_factory=CurveKeys.generate)

    @property
    def signer(self) -> Signer:
        return holder_of(self.certificate)

    @property
    def expires(self) -> float:
        return expiry(self.certificate)

    @cached_property
    def trusted_root(self) -> "Root":
        """The root against which to check others. It follows each renewal, so it may be kept."""
        return Root(self.root)

    def renew(self, certificate: bytes, root: bytes) -> None:
        """Take newer certificates for the same keys."""
        self.certificate = certificate
        self.root = root
        self.trusted_root.renew(root)

    def sign(self, statement: Statement) -> Signed:
        data = encode(statement)
        return Signed(data, self.certificate, self.key.sign(_prefix(type(statement)) + data, _ECDSA))


class Root:
    """A project's root certificate, against which certificates and signatures are checked. It has no private key."""

    def __init__(self, certificate: bytes) -> None:
        self.renew(certificate)

    def renew(self, certificate: bytes) -> None:
        self._root = x509.load_der_x509_certificate(certificate)
        self._store = Store([self._root])

    def verify(self, signed: Signed, kind: type[S], expired_ok: bool = False) -> tuple[Signer, S]:
        """Return who signed the statement, and what it says. Raises ProtocolError unless it is genuine."""
        signer, key = self.identify(signed.certificate, expired_ok)
        return signer, _statement(signed, kind, key)

    def verify_own(self, signed: Signed, kind: type[S]) -> S:
        """Return a statement that the root itself signed. No participant's signature will do."""
        return _statement(signed, kind, _key(self._root))

    def identify(self, certificate: bytes, expired_ok: bool = False) -> tuple[Signer, ec.EllipticCurvePublicKey]:
        """Check that the root issued `certificate`, and return whom it names and their key."""
        now = datetime.datetime.now(datetime.UTC)
        try:
            leaf = x509.load_der_x509_certificate(certificate)
            until = min(leaf.not_valid_after_utc, self._root.not_valid_after_utc)
            # Checked as of its last valid moment, so that only a genuine certificate is called expired.
            PolicyBuilder().store(self._store).time(min(now, until)).build_client_verifier().verify(leaf, [])
            signer = _signer(leaf)
            key = _key(leaf)
        except (ValueError, VerificationError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
            raise ProtocolError(f"the certificate is not a valid one of this project: {error}") from None
        if until < now and not expired_ok:
            whose = signer.name if leaf.not_valid_after_utc < now else "the project's root"
            raise ProtocolError(f"the certificate of {whose} expired on {day(until.timestamp())}")
        return signer, key


class Authority:
    """A project's root with its private key, which issues the participants' certificates.

    The key is P-256, since the X.509 verifier refuses an Ed25519 root.
    """

    def __init__(self, project: str, days: int = 3650) -> None:
        self._key = new_key()
        self._name = subject(f"{project} root")
        self._days = days
        self.renew(days)

    def save(self) -> bytes:
        """Return the private key and the certificate, as PEM."""
        return private_pem(self._key) + x509.load_der_x509_certificate(self.root).public_bytes(Encoding.PEM)

    @classmethod
    def load(cls, saved: bytes, days: int = 3650) -> "Authority":
        """Rebuild an authority. Raises a ValueError if `saved` is not what `save` returned."""
        root = x509.load_pem_x509_certificate(saved)
        authority = cls.__new__(cls)  # `__init__` would make a new root
        authority._key = load_key(saved)
        authority._name = root.subject
        authority._days = days
        authority.root = root.public_bytes(Encoding.DER)
        if authority._key.public_key() != root.public_key():
            raise ValueError("the key is not the root's")
        return authority

    def renew(self, days: int) -> None:
        """Sign the root anew. It keeps its name and key, so its old and new certificates accept the same members."""
        usage = x509.KeyUsage(
            key_cert_sign=True,
            crl_sign=True,
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        self.root = self._sign(
            self._builder(self._name, self._key.public_key(), days)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
        )

    def issue(self, kind: Kind, name: str, org: str = "", role: str = "") -> Identity:
        """Make a participant's keys and certificate."""
        key = new_key()
        return Identity(name, self.certify(Signer(kind, name, org, role), key.public_key()), self.root, key)

    def certify(self, signer: Signer, key: ec.EllipticCurvePublicKey, days: int | None = None) -> bytes:
        """Make a certificate for a key whose private half may be elsewhere."""
        uri = x509.UniformResourceIdentifier(":".join(["ccwf", *(quote(part, safe="@") for part in signer)]))
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return self._sign(
            self._builder(subject(signer.name), key, self._days if days is None else days)
            .add_extension(x509.SubjectAlternativeName([uri]), critical=False)
            .add_extension(issuer, critical=False)
        )

    def sign(self, statement: Statement) -> Signed:
        """Sign as the root itself, for `Root.verify_own` to check."""
        return Identity("", self.root, self.root, self._key).sign(statement)

    def _builder(self, name: x509.Name, key: ec.EllipticCurvePublicKey, days: int) -> x509.CertificateBuilder:
        until = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=days)
        return x509.CertificateBuilder(self._name, name, key, x509.random_serial_number(), _SINCE, until)

    def _sign(self, builder: x509.CertificateBuilder) -> bytes:
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.DER)


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not a P-256 key")
    return key


def expiry(certificate: bytes) -> float:
    """Return when a certificate expires, in Unix time."""
    return x509.load_der_x509_certificate(certificate).not_valid_after_utc.timestamp()


def holder_of(certificate: bytes) -> Signer:
    """Return whom a certificate names. `Root.identify` also checks that it is genuine."""
    return _signer(x509.load_der_x509_certificate(certificate))


def signing_key(certificate: bytes) -> bytes:
    """Return a certificate's public key, which a renewal keeps."""
    key = _key(x509.load_der_x509_certificate(certificate))
    return key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


def day(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(unix_time))


def subject(name: str) -> x509.Name:
    """Make a certificate's subject. It is a label, cut to 64 bytes: the subject alternative name is what counts."""
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name.encode()[:64].decode(errors="ignore"))])


def _signer(leaf: x509.Certificate) -> Signer:
    try:
        names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        (uri,) = names.get_values_for_type(x509.UniformResourceIdentifier)
        _, kind, name, org, role = map(unquote, uri.split(":"))
    except (x509.ExtensionNotFound, ValueError):
        raise ValueError("not a participant's certificate") from None
    return Signer(kind, name, org, role)


def _key(certificate: x509.Certificate) -> ec.EllipticCurvePublicKey:
    key = certificate.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("not a P-256 key")
    return key


def _statement(signed: Signed, kind: type[S], key: ec.EllipticCurvePublicKey) -> S:
    try:
        key.verify(signed.signature, _prefix(kind) + signed.statement, _ECDSA)
    except InvalidSignature:
        raise ProtocolError(f"the signature on this {kind.purpose.lower()} is wrong") from None
    statement: S = decode_message(signed.statement, kind)
    return statement


def _prefix(kind: type[Statement]) -> bytes:
    return f"ccwf/1 {kind.purpose}\0".encode()
