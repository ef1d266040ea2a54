"""Brings a folder of kits in line with project.yml. Whatever can be refused is refused before a kit is touched."""

import shlex
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import ConfigError, ProtocolError, suggest
from ..trust.certificates import Signer, day, expiry
from .authority_store import CA, REGISTER, AuthorityStore
from .default_settings import EXAMPLE, TEMPLATES
from .files import load, locked, reading, store, write
from .keys import KEYS, PrivateKeys, PublicKeys
from .kit import KIT, RENEWAL_SECONDS, KitFile
from .project import Participant, Project, read_project
from .roster import ROSTER, RosterFile
from .settings import SETTINGS
from .settings_in_force import REISSUED


@dataclass(frozen=True)
class _Change:
    signer: Signer
    folder: Path
    verb: str
    """made, replaced, renewed or kept."""
    keys: PublicKeys
    private: PrivateKeys | None = None


def provision(project_file: Path, out: Path, renew: bool = False, replace: Collection[str] = ()) -> list[str]:
    """Returns the lines to print. `renew` is for every certificate; those named in `replace` get new keys."""
    project = read_project(project_file)
    names = [participant.signer.name for participant in project.participants]
    if unknown := [name for name in replace if name not in names]:
        raise ConfigError(*(f"{project_file} has no {name!r} to replace.{suggest(name, names)}" for name in unknown))
    with reading(out, "Choose another folder."):
        if not (out / CA / REGISTER).exists() and any(out.glob(f"*/{KIT}")):
            raise ConfigError(f"{out} holds kits but not the {CA}/ that made them. Put it back, or use another folder.")
    with locked(out / CA, f"another 'ccwf provision' is at work in {out}. Wait for it to end."):
        register = AuthorityStore(out, project.name)
        lines = [f"note: {note}" for note in project.notes]
        root = "made" if register.is_new else "renewed" if register.outlast(project.valid_days) else "kept"
        lines.append(f"{root:9}{out / CA}: the root of {project.name}")
        listed = {member.name for member in register.membership.members}
        changes = [_decide(one, out, register, renew, one.signer.name in replace) for one in project.participants]
        for change in changes:
            if change.verb != "kept":
                register.certify(change.signer, change.keys, project.valid_days)
        register.enrol([change.signer for change in changes])
        for change in changes:
            _write_own_files(change)
        register.save()  # after the keys, so that it never lists some that exist nowhere
        lines += _write_public_files(project, register, changes, listed)
        lines += [f"removed  {name} from the roster; its folder is untouched" for name in sorted(listed - set(names))]
    return [*lines, *_next_steps(changes, out)]


def _decide(participant: Participant, out: Path, register: AuthorityStore, renew: bool, replace: bool) -> _Change:
    signer, request = participant.signer, participant.request
    name, folder = signer.name, out / signer.name
    _check_ours(folder, register)
    known = register.holder(name)
    if known is None or replace:
        verb = "replaced" if known else "made"
        if request and known and (request.signing == known[1].signing or request.curve == known[1].curve):
            raise ConfigError(f"the request of {name} holds the keys that are to be replaced. Ask for a new one.")
        if request:
            return _Change(signer, folder, verb, request)
        left = not replace and (folder / KEYS).exists()  # by a run that was interrupted
        private = PrivateKeys.load(folder) if left else PrivateKeys.generate()
        return _Change(signer, folder, verb, private.public(), private)
    if request and request != known[1]:
        raise ConfigError(f"the request of {name} holds new keys. If they are to count, add '--replace {name}'.")
    due = expiry(register.entries[name].certificate) - time.time() <= RENEWAL_SECONDS
    return _Change(signer, folder, "renewed" if renew or due or signer != known[0] else "kept", known[1])


def _check_ours(folder: Path, register: AuthorityStore) -> None:
    for name in register.entries:
        if name != folder.name and name.lower() == folder.name.lower():  # one folder, on some file systems
            raise ConfigError(f"{folder.name!r} was provisioned as {name!r}. Keep that spelling, or use a new name.")
    try:
        with suppress(ConfigError):  # a missing or damaged file is simply written again
            register.root.identify(load(folder / KIT, KitFile, "").certificate, expired_ok=True)
    except ProtocolError:
        raise ConfigError(f"{folder} is a kit from another root than that in {CA}/. Move it away.") from None


def _write_own_files(change: _Change) -> None:
    """Never a settings.yaml: it would replace its owner's when the folder is copied over the kit that is in use."""
    if _sets_nothing(settings := change.folder / SETTINGS):
        with reading(settings, "Remove it."):
            settings.replace(change.folder / EXAMPLE)
    renewed_with_keys = change.verb == "renewed" and (change.folder / KEYS).exists()
    if change.signer.kind == "site" and (renewed_with_keys or change.verb == "replaced"):
        write(change.folder / REISSUED, b"")
    if change.verb not in ("made", "replaced"):
        return
    if change.private:
        change.private.save(change.folder)
    elif change.verb == "replaced" and (change.folder / KEYS).exists():
        with suppress(ConfigError):
            if PrivateKeys.load(change.folder).public() != change.keys:
                (change.folder / KEYS).unlink()  # or the old keys would be copied over the owner's new ones
    write(change.folder / EXAMPLE, TEMPLATES[change.signer.kind].encode())


def _sets_nothing(settings: Path) -> bool:
    """Whether it is the settings file that release 0.1.0 provisioned, with nothing but comments added since."""
    try:
        text = settings.read_bytes()
    except OSError:
        return False
    lines = {line.partition(b"#")[0].strip() for line in text.splitlines()}
    return text.startswith(b"# This file is yours: provisioning again") and lines <= {b"", b"policy:"}


def _write_public_files(
    project: Project, register: AuthorityStore, changes: list[_Change], listed: set[str]
) -> Iterator[str]:
    server_key = next(change.keys.curve for change in changes if change.signer.kind == "server")
    for change in changes:
        (kind, name, _, role), verb = change.signer, change.verb
        entry = register.entries[name]
        public = KitFile(
            project.name, project.server, server_key, entry.curve, entry.certificate, register.authority.root
        )
        written = [KIT] * store(change.folder / KIT, public)
        if kind == "server":
            written += [ROSTER] * store(change.folder / ROSTER, RosterFile(register.roster))
        detail = f"{role or kind}{f' at {project.server}' * (kind == 'server')}, until {day(expiry(entry.certificate))}"
        if verb in ("made", "replaced"):
            detail += "" if change.private else "; its owner copies these files into the folder from 'ccwf keygen'"
        else:
            verb = "updated" if written and verb == "kept" else verb
            detail += "; back on the roster, with its old keys" * (kind != "server" and name not in listed)
            detail += f"; copy {' and '.join(written)} to where the kit is used" * bool(written)
        if verb not in ("made", "kept") and (change.folder / SETTINGS).exists():
            detail += f"; do not copy its {SETTINGS} over the owner's"
        yield f"{verb:9}{change.folder}: {detail}"


def _next_steps(changes: list[_Change], out: Path) -> Iterator[str]:
    yield ""
    yield f"Give each kit to its owner alone, by a channel that you trust. Owners write their own {SETTINGS},"
    yield f"for which {EXAMPLE} is a start. Then, each on its own machine:"
    for kind in ("server", "site", "admin"):
        if folders := [change.folder for change in changes if change.signer.kind == kind]:
            yield f"  ccwf {kind} {shlex.quote(str(folders[0]))}"
    yield ""
    yield f"Whoever holds {out / CA} can act as any participant. Keep it private, and back it up."
    yield "If the sites do not trust the server with the model, keep it from the server's operator too."
