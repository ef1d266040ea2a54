"""A participant's private keys, and the signing request that lets them stay where they were made."""

from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.serialization import Encoding

from ..config.names import name_fault
from ..config.text_file import read_text
from ..errors import ConfigError, too_new
from ..trust.certificates import CurveKeys, load_key, new_key, private_pem, subject
from .files import KitDocument, load, reading, store, write

KEYS = "keys.json"
# The extension of a signing request that carries the public CURVE key. Identifiers under 2.25 need no registration.
_CURVE_OID = x509.ObjectIdentifier("2.25.108243519476102835619204771853390264717")
_CURVE_PREFIX = bytes.fromhex("30250201010420")  # DER for SEQUENCE {format 1, an OCTET STRING of 32 bytes}


class _KeysFile(KitDocument, frozen=True):
    """The contents of keys.json: the signing key as PEM, and the secret CURVE key."""

    signing: str
    curve: bytes


class PublicKeys(NamedTuple):
    """A participant's public keys: one checks its signatures, and the other identifies its connections."""

    signing: ec.EllipticCurvePublicKey
    curve: bytes


class PrivateKeys(NamedTuple):
    """A participant's secret keys: one signs, and the other opens its connections to the server."""

    signing: ec.EllipticCurvePrivateKey
    curve: CurveKeys

    @classmethod
    def generate(cls) -> "PrivateKeys":
        return cls(new_key(), CurveKeys.generate())

    @classmethod
    def load(cls, folder: Path) -> "PrivateKeys":
        remedy = "Restore it from a backup, or get new keys with 'ccwf provision --replace NAME'."
        stored = load(folder / KEYS, _KeysFile, remedy)
        with reading(folder / KEYS, remedy):
            public = x25519.X25519PrivateKey.from_private_bytes(stored.curve).public_key().public_bytes_raw()
            return cls(load_key(stored.signing.encode()), CurveKeys(public, stored.curve))

    def save(self, folder: Path) -> None:
        store(folder / KEYS, _KeysFile(private_pem(self.signing).decode(), self.curve.secret))

    def public(self) -> PublicKeys:
        return PublicKeys(self.signing.public_key(), self.curve.public)


def keygen(name: str, out: Path) -> list[str]:
    """Write private keys and a signing request into `out`, and return the lines to print."""
    if fault := name_fault(name):
        raise ConfigError(f"the name {name!r:.80} {fault}")
    with reading(out, "Choose another folder."):
        if (out / KEYS).exists():
            raise ConfigError(f"{out} already holds keys, which are never overwritten. Choose another folder.")
    keys = PrivateKeys.generate()
    path = out / f"{name}.csr"
    curve = x509.UnrecognizedExtension(_CURVE_OID, _CURVE_PREFIX + keys.curve.public)
    request = x509.CertificateSigningRequestBuilder(subject(name)).add_extension(curve, critical=False)
    write(path, request.sign(keys.signing, hashes.SHA256()).public_bytes(Encoding.PEM))
    keys.save(out)  # last, so that an interrupted run can be repeated
    return [
        f"Wrote the private keys of {name} to {out / KEYS}. They never need to leave this machine.",
        f"Send {path} to whoever provisions the project, for 'request: {path.name}' in project.yml.",
        f"Copy the files of the kit that comes back into {out}, which is then your kit.",
    ]


def read_request(path: Path, name: str) -> PublicKeys:
    """Return the public keys in a signing request, after checking that it is intact and made for `name`."""
    remedy = f"Ask for the file that 'ccwf keygen {name}' wrote."
    try:
        request = x509.load_pem_x509_csr(read_text(path).encode())
        key = request.public_key()
        extension = request.extensions.get_extension_for_oid(_CURVE_OID).value.public_bytes()
        prefix = extension[:-32]
        curve = extension[-32:]
        has_version = extension[2:4] == _CURVE_PREFIX[2:4]  # DER for an INTEGER of one byte
        if has_version and (version := int.from_bytes(extension[4:5])) > 1:
            raise ConfigError(too_new(path, version, 1))
        if prefix != _CURVE_PREFIX or not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp256r1":
            raise ValueError
        if not request.is_signature_valid:
            raise ConfigError(f"the signature of {path} is wrong, so it was altered. {remedy}")
        if request.subject != subject(name):
            owner = request.subject.rfc4514_string().removeprefix("CN=")
            raise ConfigError(f"{path} is the request of {owner!r}, not of {name!r}. {remedy}")
    except (ValueError, UnsupportedAlgorithm, x509.ExtensionNotFound, x509.DuplicateExtension, x509.InvalidVersion):
        raise ConfigError(f"{path} is not a signing request that this release can read. {remedy}") from None
    return PublicKeys(key, curve)
