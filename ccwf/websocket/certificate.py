"""The TLS certificate of the server's WebSocket port."""

import ssl
from pathlib import Path
from typing import NoReturn

from ..errors import ConfigError
from ..logs import log


class ServerCertificate:
    """A certificate and its key, in PEM files. They are read again when they change, so a renewal needs no restart."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self._certificate = certificate
        self._key = key
        self._stamp_read = self._file_stamp()
        self._newest = self._read()
        self.context = self._read()
        """The context to listen with, which hands each handshake over to the newest one."""
        self.context.sni_callback = self._on_handshake

    def _on_handshake(self, connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, context: object) -> None:
        if (stamp := self._file_stamp()) != self._stamp_read:
            self._stamp_read = stamp
            try:
                self._newest = self._read()
            except ConfigError as error:
                log.warning("%s The last good certificate stays in use.", error)
        connection.context = self._newest

    def _file_stamp(self) -> list[tuple[int, ...]]:
        try:
            statuses = [self._certificate.stat(), self._key.stat()]
        except OSError:
            return []
        return [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]

    def _read(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            for path in (self._certificate, self._key):
                path.open("rb").close()  # OpenSSL would not say which of them it cannot read
            context.load_cert_chain(self._certificate, self._key, password=self._refuse_passphrase)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise ConfigError(f"{self._key} is not the key of the certificate {self._certificate}.") from None
            raise ConfigError(
                f"{self._certificate} must hold a certificate, and {self._key} its private key, both in PEM format."
            ) from None
        except OSError as error:
            raise ConfigError(f"cannot read {error.filename}: {error.strerror}.") from None
        return context

    def _refuse_passphrase(self) -> NoReturn:
        """OpenSSL would ask for it at the terminal."""
        raise ConfigError(f"{self._key} has a passphrase, which a daemon cannot be asked for. Give a key without one.")
