"""The folder ca/: the root's key, and the public keys and certificate of everyone who was ever provisioned."""

import time
from pathlib import Path

from msgspec import Struct

from ..errors import ConfigError, ProtocolError
from ..trust.certificates import Authority, Root, Signed, Signer, expiry
from .files import KitDocument, load, reading, store
from .keys import PublicKeys
from .project import MAX_VALID_DAYS
from .roster import Member, Membership

CA = "ca"
AUTHORITY = "authority.json"
_ROOT_DAYS = 2 * MAX_VALID_DAYS
_RESTORE = "Restore ca/ from a backup, or provision into a new folder and hand out all kits again."


class IssuedKeys(Struct, frozen=True):
    """A participant's latest certificate and public CURVE key."""

    certificate: bytes
    curve: bytes


class _AuthorityFile(KitDocument, frozen=True):
    """The contents of ca/authority.json. `authority` holds the root's private key and certificate."""

    project: str
    authority: str
    entries: dict[str, IssuedKeys]
    roster: Signed


class AuthorityStore:
    """The project's certificate authority, with its record of whom it has certified.

    Provisioning relies on this record and not on the kits' folders, since those are handed to their owners. Nothing
    reaches the disk before `save`.
    """

    def __init__(self, out: Path, project: str) -> None:
        self._path = out / CA / AUTHORITY
        self._project = project
        self.is_new = not self._path.exists()
        if self.is_new:
            self.authority = Authority(project, _ROOT_DAYS)
            stored = _AuthorityFile(project, "", {}, self.authority.sign(Membership(0, ())))
        else:
            stored = load(self._path, _AuthorityFile, _RESTORE)
            with reading(self._path, _RESTORE):
                self.authority = Authority.load(stored.authority.encode())
        if stored.project != project:
            raise ConfigError(f"{out} belongs to the project {stored.project!r}, not {project!r}. Use another folder.")
        self.entries = stored.entries
        self.roster = stored.roster
        self.root = Root(self.authority.root)
        try:
            self.membership = self.root.verify_own(self.roster, Membership)
            self._holders = {name: self._identify(entry) for name, entry in self.entries.items()}
        except ProtocolError:
            raise ConfigError(f"{self._path} is damaged. {_RESTORE}") from None

    def holder(self, name: str) -> tuple[Signer, PublicKeys] | None:
        """Return who was last certified under that name and with which keys, or None if nobody was."""
        return self._holders.get(name)

    def renew_root_if_due(self, days: int) -> bool:
        """Renew the root if a certificate made now for `days` would outlive it. Returns whether it was renewed."""
        is_due = expiry(self.authority.root) < time.time() + days * 86400
        if is_due:
            self.authority.renew(_ROOT_DAYS)
        return is_due

    def certify(self, signer: Signer, keys: PublicKeys, days: int) -> None:
        # Refuse a CURVE key that is already another participant's. A signing request does not prove that its sender
        # owns that key, and the server identifies a caller by the key alone.
        for name, entry in self.entries.items():
            if entry.curve == keys.curve and name != signer.name:
                raise ConfigError(f"{signer.name} has the same key as {name}. Each needs its own 'ccwf keygen'.")
        self.entries[signer.name] = IssuedKeys(self.authority.certify(signer, keys.signing, days), keys.curve)
        self._holders[signer.name] = signer, keys

    def enrol(self, signers: list[Signer]) -> None:
        """Make these participants, less the server, the roster. A new roster is signed only if it differs."""
        members = tuple(self._member(signer) for signer in sorted(signers) if signer.kind != "server")
        if members != self.membership.members:
            # The clock keeps serials rising even if ca/ comes back from an old backup.
            self.membership = Membership(max(self.membership.serial + 1, int(time.time())), members)
            self.roster = self.authority.sign(self.membership)

    def save(self) -> None:
        store(self._path, _AuthorityFile(self._project, self.authority.save().decode(), self.entries, self.roster))

    def _identify(self, entry: IssuedKeys) -> tuple[Signer, PublicKeys]:
        signer, key = self.root.identify(entry.certificate, expired_ok=True)
        return signer, PublicKeys(key, entry.curve)

    def _member(self, signer: Signer) -> Member:
        entry = self.entries[signer.name]
        return Member.of(entry.certificate, entry.curve)
