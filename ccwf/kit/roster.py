"""The sites and admins whom the server admits, as the root has signed them."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from ..errors import ConfigError, ProtocolError
from ..logs import log
from ..trust.certificates import Root, Signed, Statement, expiry, holder_of, signing_key
from .files import KitDocument, file_stamp, load
from .kit import Kit

ROSTER = "roster.json"
_FETCH = "Copy it again from the server's kit as 'ccwf provision' last wrote it."


class Member(Struct, frozen=True):
    """A site or an admin on the roster."""

    name: str
    kind: str
    org: str
    role: str
    curve: bytes
    expires: float
    signing: bytes = b""
    """The public key of its certificate. The rosters of release 0.1.0 have none."""

    @classmethod
    def of(cls, certificate: bytes, curve: bytes) -> "Member":
        kind, name, org, role = holder_of(certificate)
        return cls(name, kind, org, role, curve, expiry(certificate), signing_key(certificate))

    def holds(self, certificate: bytes) -> bool:
        """Whether a certificate in this member's name is for the member's present keys, and not replaced ones."""
        if self.signing:
            return signing_key(certificate) == self.signing
        return expiry(certificate) == self.expires  # with no key on record, only that certificate counts


class Membership(Statement, frozen=True):
    """The list of members that the root signs. `serial` rises with each change, so that no old list comes back."""

    purpose = "Membership"

    serial: int
    members: tuple[Member, ...]


class RosterFile(KitDocument, frozen=True):
    """The contents of roster.json in the server's kit: a signed `Membership`."""

    signed: Signed


class Roster:
    """The members whom the server admits, by name and by CURVE key. This base class holds a fixed list.

    An expired member is still listed, so that the server can tell it why it is refused.
    """

    def __init__(self, members: Iterable[Member]) -> None:
        self._adopt(members)

    @staticmethod
    def watch(kit: Kit) -> "Roster":
        """Return a roster that follows the file in the server's kit. Raises a ConfigError if that is bad now."""
        return _RosterFromFile(kit)

    def members(self) -> Mapping[str, Member]:
        """Return the members by name. The mapping is the same object until the roster changes."""
        self._refresh()
        return self._by_name

    def by_key(self, curve: bytes) -> Member | None:
        self._refresh()
        return self._by_key.get(curve)

    def _adopt(self, members: Iterable[Member]) -> None:
        self._by_name = {member.name: member for member in members}
        self._by_key = {member.curve: member for member in self._by_name.values()}

    def _refresh(self) -> None:
        """Take up any change of the members. A fixed list has none."""


class _RosterFromFile(Roster):
    """A roster that reads roster.json again whenever it changes, so that a new member needs no restart."""

    def __init__(self, kit: Kit) -> None:
        self._path = kit.directory / ROSTER
        self._root = Root(kit.identity.root)
        self._serial = 0
        self._stamp_read = file_stamp(self._path)
        super().__init__(self._read())

    def _refresh(self) -> None:
        if (stamp := file_stamp(self._path)) != self._stamp_read:
            self._stamp_read = stamp
            try:
                self._adopt(self._read())
            except ConfigError as error:
                log.warning("%s The last good roster stays in force.", error)

    def _read(self) -> tuple[Member, ...]:
        try:
            membership = self._root.verify_own(load(self._path, RosterFile, _FETCH).signed, Membership)
        except ProtocolError:
            raise ConfigError(f"{self._path} is not signed by this project's root. {_FETCH}") from None
        if membership.serial < self._serial:
            raise ConfigError(f"{self._path} is older than the roster that it replaced. {_FETCH}")
        self._serial = membership.serial
        return membership.members
