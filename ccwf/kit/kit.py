"""Opening a kit, with a plain reason for each way in which it can be the wrong one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from msgspec import Meta

from ..errors import ConfigError, ProtocolError
from ..trust.certificates import Identity, Kind, Root, day, expiry
from .files import KitDocument, load, reading
from .keys import KEYS, PrivateKeys

KIT = "kit.json"
FORMAT_WITH_URL = 2  # of a kit.json whose `server` is a wss:// address, which a reader of format 1 could not dial
RENEWAL_SECONDS = 30 * 86400
_RENEW = f"Ask whoever provisions the project to run 'ccwf provision' again and to send the new {KIT}."
_FETCH = "Get a new copy from whoever provisions the project."
_USES = {
    "server": "the server's kit, for 'ccwf server'",
    "site": "a site's kit, for 'ccwf site'",
    "admin": "an admin's kit, for 'ccwf admin' and 'ccwf submit'",
}
_Key = Annotated[bytes, Meta(min_length=32, max_length=32)]


class KitFile(KitDocument, frozen=True):
    """The contents of kit.json: all that is public in a kit. It is one file, so that no renewal is half copied."""

    newest_format: ClassVar[int] = FORMAT_WITH_URL

    project: str
    server: str
    server_key: _Key
    curve: _Key
    certificate: bytes
    root: bytes


@dataclass(frozen=True)
class Kit:
    """A participant's folder, opened and checked: who its owner is, and how to reach the server."""

    directory: Path
    project: str
    identity: Identity
    server: str
    """host:port or a wss:// address, as provisioned. The owner's settings may give another."""
    server_key: bytes


def open_kit(path: str | os.PathLike[str], kind: Kind) -> Kit:
    """Open the kit of a server, a site or an admin. Raises a ConfigError if it is unfit, or of another `kind`."""
    folder = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    with reading(folder, _FETCH):
        _check_folder(folder)
    public = load(folder / KIT, KitFile, _FETCH)
    with reading(folder / KIT, _FETCH):
        root = Root(public.root)
    try:
        signer, key = root.identify(public.certificate, expired_ok=True)
    except ProtocolError:
        raise ConfigError(f"the certificate in {folder / KIT} is damaged, or from another root. {_FETCH}") from None
    if signer.kind != kind:
        raise ConfigError(f"{folder} is {_USES.get(signer.kind, 'another kind of kit')}. This needs {_USES[kind]}.")
    if not (folder / KEYS).exists():
        raise ConfigError(
            f"{folder} holds no private keys ({KEYS}). Copy its files into the folder that does, and use that one: "
            f"where 'ccwf keygen' wrote them, or the kit that {signer.name} was given earlier."
        )
    keys = PrivateKeys.load(folder)
    if keys.public() != (key, public.curve):
        raise ConfigError(
            f"the keys in {folder / KEYS} do not match the certificate of {signer.name} in {KIT}. "
            "Both files must be the same participant's, and the newest if the keys were replaced."
        )
    try:
        root.identify(public.certificate)
    except ProtocolError as error:
        raise ConfigError(f"{folder}: {error}. {_RENEW}") from None
    identity = Identity(signer.name, public.certificate, public.root, keys.signing, keys.curve)
    return Kit(folder.resolve(), public.project, identity, public.server, public.server_key)


def _check_folder(folder: Path) -> None:
    """Raise a ConfigError, with advice, unless the folder holds a kit.json."""
    if not folder.is_dir():
        raise ConfigError(f"{folder}: no such folder. A kit is one of the folders that 'ccwf provision' writes.")
    if (folder / KIT).exists():
        return
    if (folder / KEYS).exists():
        raise ConfigError(f"{folder} holds keys but no {KIT}. Copy the files of the provisioned kit into it.")
    inside = sorted(str(path.parent) for path in folder.glob(f"*/{KIT}"))
    advice = f"Name a kit inside it, such as {inside[0]}." if inside else "'ccwf provision' writes kits."
    raise ConfigError(f"{folder} is not a kit: it has no {KIT}. {advice}")


def expiry_warning(identity: Identity, now: float) -> str | None:
    """Return a warning if the participant's certificate, or the root's, is due for renewal."""
    for whose, until in ((identity.name, identity.expires), ("the project's root", expiry(identity.root))):
        if until - now <= RENEWAL_SECONDS:
            return f"the certificate of {whose} {'expires' if now < until else 'expired'} on {day(until)}. {_RENEW}"
    return None
