"""`ccwf provision`, which brings a folder of kits in line with project.yml.

Whatever can be refused is refused before a kit is touched.
"""

import shlex
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..errors import ConfigError, ProtocolError, suggest
from ..trust.certificates import Signer, day, expiry
from .authority_store import AUTHORITY, CA, AuthorityStore
from .default_settings import EXAMPLE, TEMPLATES
from .files import FORMAT, load, locked, reading, store, write
from .keys import KEYS, PrivateKeys, PublicKeys
from .kit import FORMAT_WITH_URL, KIT, RENEWAL_SECONDS, KitFile
from .project import Participant, Project, read_project
from .roster import ROSTER, RosterFile
from .settings import SETTINGS
from .settings_in_force import REISSUED

_Verb = Literal["made", "replaced", "renewed", "kept"]


@dataclass(frozen=True)
class _Change:
    """What this run of provisioning does to one participant's kit."""

    signer: Signer
    folder: Path
    verb: _Verb
    keys: PublicKeys
    private: PrivateKeys | None = None
    """New private keys to write into the kit. None if they stay as they are, or if their owner made them."""


def provision(project_file: Path, out: Path, renew: bool = False, replace: Collection[str] = ()) -> list[str]:
    """Write or update the kits in `out`, and return the lines to print.

    `renew` renews every certificate, and the participants named in `replace` get new keys.
    """
    project = read_project(project_file)
    names = [participant.signer.name for participant in project.participants]
    if unknown := [name for name in replace if name not in names]:
        raise ConfigError(*(f"{project_file} has no {name!r} to replace.{suggest(name, names)}" for name in unknown))
    with reading(out, "Choose another folder."):
        if not (out / CA / AUTHORITY).exists() and any(out.glob(f"*/{KIT}")):
            raise ConfigError(f"{out} holds kits but not the {CA}/ that made them. Put it back, or use another folder.")
    with locked(out / CA, f"another 'ccwf provision' is at work in {out}. Wait for it to end."):
        ca = AuthorityStore(out, project.name)
        lines = [f"note: {note}" for note in project.notes]
        root = "made" if ca.is_new else "kept"
        if ca.renew_root_if_due(project.valid_days):
            root = "renewed"
        lines.append(f"{root:9}{out / CA}: the root of {project.name}")
        on_last_roster = {member.name for member in ca.membership.members}
        changes = [
            _decide(participant, out, ca, renew=renew, replace=participant.signer.name in replace)
            for participant in project.participants
        ]
        for change in changes:
            if change.verb != "kept":
                ca.certify(change.signer, change.keys, project.valid_days)
        ca.enrol([change.signer for change in changes])
        for change in changes:
            _write_own_files(change)
        ca.save()  # after the private keys are written, so that ca/ never lists keys that exist nowhere
        lines += _write_public_files(project, ca, changes, on_last_roster)
        lines += [
            f"removed  {name} from the roster; its folder is untouched" for name in sorted(on_last_roster - set(names))
        ]
    return [*lines, *_next_steps(changes, out)]


def _decide(participant: Participant, out: Path, ca: AuthorityStore, *, renew: bool, replace: bool) -> _Change:
    """Decide what becomes of a participant's kit. Writes nothing."""
    signer = participant.signer
    request = participant.request
    name = signer.name
    folder = out / name
    _check_ours(folder, ca)
    known_signer, known_keys = ca.holder(name) or (None, None)
    if known_keys is None or replace:
        verb: _Verb = "replaced" if known_keys else "made"
        if request and known_keys and (request.signing == known_keys.signing or request.curve == known_keys.curve):
            raise ConfigError(f"the request of {name} holds the keys that are to be replaced. Ask for a new one.")
        if request:
            return _Change(signer, folder, verb, request)
        left_by_interrupted_run = not replace and (folder / KEYS).exists()
        private = PrivateKeys.load(folder) if left_by_interrupted_run else PrivateKeys.generate()
        return _Change(signer, folder, verb, private.public(), private)
    if request and request != known_keys:
        raise ConfigError(f"the request of {name} holds new keys. If they are to count, add '--replace {name}'.")
    due = expiry(ca.entries[name].certificate) - time.time() <= RENEWAL_SECONDS
    return _Change(signer, folder, "renewed" if renew or due or signer != known_signer else "kept", known_keys)


def _check_ours(folder: Path, ca: AuthorityStore) -> None:
    """Refuse a folder that may be another participant's, or that holds a kit of another project."""
    for name in ca.entries:
        if name != folder.name and name.lower() == folder.name.lower():  # some file systems ignore case
            raise ConfigError(f"{folder.name!r} was provisioned as {name!r}. Keep that spelling, or use a new name.")
    try:
        with suppress(ConfigError):  # a missing or damaged file is simply written again
            ca.root.identify(load(folder / KIT, KitFile, "").certificate, expired_ok=True)
    except ProtocolError:
        raise ConfigError(f"{folder} is a kit from another root than that in {CA}/. Move it away.") from None


def _write_own_files(change: _Change) -> None:
    """Write a kit's private keys, its example of settings, and the mark of a reissued site's kit.

    No settings.yaml is ever written: it would replace the owner's when this folder is copied over the kit that is in
    use.
    """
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
    """Whether this is the settings.yaml that release 0.1.0 provisioned, with nothing but comments added since."""
    try:
        text = settings.read_bytes()
    except OSError:
        return False
    lines = {line.partition(b"#")[0].strip() for line in text.splitlines()}
    return text.startswith(b"# This file is yours: provisioning again") and lines <= {b"", b"policy:"}


def _write_public_files(
    project: Project, ca: AuthorityStore, changes: list[_Change], on_last_roster: set[str]
) -> Iterator[str]:
    """Write each kit.json and the server's roster, and yield a line to print for each kit."""
    server_key = next(change.keys.curve for change in changes if change.signer.kind == "server")
    for change, participant in zip(changes, project.participants, strict=True):
        entry = ca.entries[change.signer.name]
        url = None if change.signer.kind == "server" or participant.connect_to else project.url
        public = KitFile(
            format=FORMAT if url is None else FORMAT_WITH_URL,
            project=project.name,
            server=participant.connect_to or url or project.server,
            server_key=server_key,
            curve=entry.curve,
            certificate=entry.certificate,
            root=ca.authority.root,
        )
        written = [KIT] if store(change.folder / KIT, public) else []
        if change.signer.kind == "server" and store(change.folder / ROSTER, RosterFile(ca.roster)):
            written.append(ROSTER)
        yield _describe(change, project, expiry(entry.certificate), written, on_last_roster)


def _describe(change: _Change, project: Project, until: float, written: list[str], on_last_roster: set[str]) -> str:
    """Return the line that says what became of a kit, and what its owner has to do. `written` names changed files."""
    kind, name, _, role = change.signer
    verb = "updated" if written and change.verb == "kept" else change.verb
    address = f" at {project.server}" if kind == "server" else ""
    details = [f"{role or kind}{address}, until {day(until)}"]
    if kind == "server" and project.url:
        details.append(f"the others dial {project.url}, so its {SETTINGS} needs 'websocket:'")
    if verb in ("made", "replaced"):
        if not change.private:
            details.append("its owner copies these files into the folder from 'ccwf keygen'")
    else:
        if kind != "server" and name not in on_last_roster:
            details.append("back on the roster, with its old keys")
        if written:
            details.append(f"copy {' and '.join(written)} to where the kit is used")
    if verb not in ("made", "kept") and (change.folder / SETTINGS).exists():
        details.append(f"do not copy its {SETTINGS} over the owner's")
    return f"{verb:9}{change.folder}: {'; '.join(details)}"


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
