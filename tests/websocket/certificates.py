"""TLS certificates for tests, from an authority that nothing else trusts."""

import datetime
import os

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def without_proxies():
    """This process's environment, less any proxy or authority that the machine has."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith("SSL_CERT_")
    }


class TlsAuthority:
    """An authority whose certificate is in the file `path`."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.path = folder / "authority.pem"
        self.path.write_bytes(self._sign("authority", self._key, x509.BasicConstraints(True, None), days=30))

    def issue(self, host, days=30, key_encryption=None):
        """Write a certificate and its key, and return their paths. With negative `days` it has expired."""
        key = ec.generate_private_key(ec.SECP256R1())
        certificate_file = self._folder / "fullchain.pem"
        certificate_file.write_bytes(self._sign(host, key, x509.SubjectAlternativeName([x509.DNSName(host)]), days))
        key_file = self._folder / "privkey.pem"
        encryption = key_encryption or serialization.NoEncryption()
        key_file.write_bytes(key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, encryption))
        return certificate_file, key_file

    def _sign(self, name, key, extension, days):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=authority"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=10),
            not_valid_after=now + datetime.timedelta(days=days),
        )
        return builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256()).public_bytes(PEM)
