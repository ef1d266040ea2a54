"""ca/: the root's key, and the public keys and certificate of everyone who was ever provisioned."""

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
REGISTER = "authority.json"
_ROOT_DAYS = 2 * MAX_VALID_DAYS
_RESTORE = "Restore ca/ from a backup, or provision into a new folder and hand out all kits again."


class Entry(Struct, frozen=True):
    certificate: bytes
    curve: bytes


class _RegisterFile(KitDocument, frozen=True):
    project: str
    authority: str
    entries: dict[str, Entry]
    roster: Signed


class AuthorityStore:
    """It outlives the kits' folders, which leave for their owners. Nothing reaches the disk before `save`."""

    def __init__(self, out: Path, project: str) -> None:
        self._path, self._project = out / CA / REGISTER, project
        self.is_new = not self._path.exists()
        if self.is_new:
            self.authority = Authority(project, _ROOT_DAYS)
            stored = _RegisterFile(project, "", {}, self.authority.sign(Membership(0, ())))
        else:
            stored = load(self._path, _RegisterFile, _RESTORE)
            with reading(self._path, _RESTORE):
                self.authority = Authority.load(stored.authority.encode())
        if stored.project != project:
            raise ConfigError(f"{out} belongs to the project {stored.project!r}, not {project!r}. Use another folder.")
        self.entries, self.roster, self.root = stored.entries, stored.roster, Root(self.authority.root)
        try:
            self.membership = self.root.verify_own(self.roster, Membership)
            self._holders = {name: self._identify(entry) for name, entry in self.entries.items()}
        except ProtocolError:
            raise ConfigError(f"{self._path} is damaged. {_RESTORE}") from None

    def holder(self, name: str) -> tuple[Signer, PublicKeys] | None:
        return self._holders.get(name)

    def outlast(self, days: int) -> bool:
        """Renews the root if a certificate made now would outlive it, and returns whether it did."""
        if short := expiry(self.authority.root) < time.time() + days * 86400:
            self.authority.renew(_ROOT_DAYS)
        return short

    def certify(self, signer: Signer, keys: PublicKeys, days: int) -> None:
        # A request does not prove that its CURVE key is its own, and the server knows a caller by that key alone.
        for name, entry in self.entries.items():
            if entry.curve == keys.curve and name != signer.name:
                raise ConfigError(f"{signer.name} has the same key as {name}. Each needs its own 'ccwf keygen'.")
        self.entries[signer.name] = Entry(self.authority.certify(signer, keys.signing, days), keys.curve)
        self._holders[signer.name] = signer, keys

    def enrol(self, signers: list[Signer]) -> None:
        """Signs a new roster if it would differ from the last one."""
        members = tuple(self._member(signer) for signer in sorted(signers) if signer.kind != "server")
        if members != self.membership.members:
            # The clock keeps serials rising even if ca/ comes back from an old backup.
            self.membership = Membership(max(self.membership.serial + 1, int(time.time())), members)
            self.roster = self.authority.sign(self.membership)

    def save(self) -> None:
        store(self._path, _RegisterFile(self._project, self.authority.save().decode(), self.entries, self.roster))

    def _identify(self, entry: Entry) -> tuple[Signer, PublicKeys]:
        signer, key = self.root.identify(entry.certificate, expired_ok=True)
        return signer, PublicKeys(key, entry.curve)

    def _member(self, signer: Signer) -> Member:
        entry = self.entries[signer.name]
        return Member.of(entry.certificate, entry.curve)
