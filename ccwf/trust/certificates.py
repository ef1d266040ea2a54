"""A project's root, the identities that it issues, and statements signed with them."""

import datetime
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError
from msgspec import Struct

from ..errors import ProtocolError
from .encoding import decode, encode

S = TypeVar("S", bound=Struct)
Kind = Literal["server", "site", "admin"]
_ECDSA = ec.ECDSA(hashes.SHA256())
_CLOCK_SKEW = datetime.timedelta(days=1)


class Signed(Struct, frozen=True):
    statement: bytes
    certificate: bytes
    signature: bytes


class Signer(NamedTuple):
    kind: str
    name: str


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


@dataclass(frozen=True)
class Identity:
    name: str
    certificate: bytes
    root: bytes
    key: ec.EllipticCurvePrivateKey = field(repr=False)
    curve: CurveKeys = field(default_factory=CurveKeys.generate)

    def sign(self, statement: Struct) -> Signed:
        data = encode(statement)
        return Signed(data, self.certificate, self.key.sign(_purpose(type(statement)) + data, _ECDSA))


class Root:
    def __init__(self, certificate: bytes) -> None:
        self._store = Store([x509.load_der_x509_certificate(certificate)])

    def verify(self, signed: Signed, kind: type[S]) -> tuple[Signer, S]:
        """Who signed the statement, and what it says."""
        try:
            leaf = x509.load_der_x509_certificate(signed.certificate)
            subjects = PolicyBuilder().store(self._store).build_client_verifier().verify(leaf, []).subjects
            key = leaf.public_key()
            if not subjects or not isinstance(key, ec.EllipticCurvePublicKey):
                raise ValueError("not a participant's certificate")
            key.verify(signed.signature, _purpose(kind) + signed.statement, _ECDSA)
            _, role, name = str(subjects[0].value).split(":")
        except InvalidSignature:
            raise ProtocolError(f"the signature on this {kind.__name__.lower()} is wrong") from None
        except (ValueError, VerificationError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
            raise ProtocolError(f"the certificate is not a valid one of this project: {error}") from None
        return Signer(role, unquote(name)), decode(signed.statement, kind)


def _purpose(kind: type[Struct]) -> bytes:
    """Signed with each statement, so that one kind can never pass for another."""
    return f"ccwf/1 {kind.__name__}\0".encode()


class Authority:
    """A root that lives in memory. P-256, since the X.509 verifier refuses an Ed25519 root."""

    def __init__(self, project: str, days: int = 3650) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _subject(f"{project} root")
        self._days = days
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # certificates and CRLs
        self.root = self._sign(
            self._builder(self._name, self._key.public_key())
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
        )

    def issue(self, kind: Kind, name: str) -> Identity:
        key = ec.generate_private_key(ec.SECP256R1())
        uri = x509.UniformResourceIdentifier(f"ccwf:{kind}:{quote(name, safe='@')}")
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = self._sign(
            self._builder(_subject(name), key.public_key())
            .add_extension(x509.SubjectAlternativeName([uri]), critical=False)
            .add_extension(issuer, critical=False)
        )
        return Identity(name, certificate, self.root, key)

    def _builder(self, subject: x509.Name, key: ec.EllipticCurvePublicKey) -> x509.CertificateBuilder:
        now = datetime.datetime.now(datetime.UTC)
        until = now + datetime.timedelta(days=self._days)
        return x509.CertificateBuilder(self._name, subject, key, x509.random_serial_number(), now - _CLOCK_SKEW, until)

    def _sign(self, builder: x509.CertificateBuilder) -> bytes:
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)


def _subject(name: str) -> x509.Name:
    """Only a label: a common name holds 64 bytes, and the name that counts is the alternative one."""
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name.encode()[:64].decode(errors="ignore"))])
