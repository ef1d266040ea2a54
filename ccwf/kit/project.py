"""Reading project.yml into a checked list of participants.

The keys by which other provisioning tools describe a project are accepted too, as other names for ours or with a note
that they are ignored.
"""

import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from ..config.names import RESERVED, label_fault, name_fault
from ..config.section import Section, read_tree
from ..config.tree import Findings, Node
from ..errors import ConfigError, suggest
from ..trust.certificates import Signer
from .addresses import is_host, is_wildcard, join, websocket_fault
from .keys import PublicKeys, read_request

MAX_VALID_DAYS = 3650
_ROLES = ("project_admin", "org_admin", "lead", "member")
_Port = Annotated[int, Meta(ge=1, le=65535)]
_PROJECT = {
    "name": str,
    "participants": Node,
    "valid_days": Annotated[int, Meta(ge=1, le=MAX_VALID_DAYS)],
    **dict.fromkeys(("api_version", "description", "builders"), Node),
}
_COMMON = {"name": str, "type": str, "org": str, "request": str}
_ADDRESS = {"host": str, "port": _Port, "default_host": str, "fed_learn_port": _Port}
_TYPES: dict[str, dict[str, Any]] = {
    "server": {**_COMMON, **_ADDRESS, "url": str, "admin_port": Node, "host_names": Node},
    "site": _COMMON,
    "admin": {**_COMMON, "role": Literal[_ROLES]},
}
_IGNORED = {
    "builders": "every kit has the same layout",
    "admin_port": "admins use the same port as sites",
    "host_names": "the server is known by its key, under any host name",
}
# The names that each type of participant may not have. A policy gives `submitter` and `any` a meaning of their own.
_RESERVED = {"server": ("ca",), "site": RESERVED, "admin": ("server", "ca", "submitter", "any")}


@dataclass(frozen=True)
class Participant:
    """One entry of project.yml. `request` holds its public keys if it made them itself, with `ccwf keygen`."""

    signer: Signer
    request: PublicKeys | None


@dataclass(frozen=True)
class Project:
    """The contents of project.yml, checked."""

    name: str
    server: str
    """The server's host:port."""
    url: str | None
    """The wss:// address that sites and admins dial in its place, if there is one."""
    participants: tuple[Participant, ...]
    valid_days: int
    notes: tuple[str, ...]
    """Remarks for the user, such as which keys were ignored."""


def read_project(path: Path) -> Project:
    """Read project.yml. Raises one ConfigError that lists all of its faults."""
    findings = Findings()
    top = _section(read_tree(path, findings), _PROJECT, "a project", findings)
    if "name" not in top.nodes:
        top.fault("name", "a project needs a 'name:'.")
    elif "name" in top.values and (fault := label_fault(top.values["name"])):
        top.fault("name", f"the project's name {fault}")
    listed = top.nodes["participants"].value if "participants" in top.nodes else None
    participants: list[Participant] = []
    server_addresses = []
    url = None
    names = set()
    for node in listed if isinstance(listed, list) else ():
        if (kind := _kind(node, findings)) is None:
            continue
        entry = _section(node, _TYPES[kind], f"a participant of type {kind}", findings)
        signer = _signer(entry, kind)
        if signer.name and signer.name.lower() in names:
            entry.fault("name", f"the name {signer.name!r} is taken. Names must differ by more than case.")
        names.add(signer.name.lower())
        participants.append(Participant(signer, _request(entry, path.parent, signer.name)))
        if kind == "server":
            server_addresses.append(_address(entry, signer.name))
            url = _url(entry)
    if not isinstance(listed, list):
        top.fault("participants", "a project needs 'participants:', a list of entries like '- {name: a, type: site}'.")
    elif (count := len(server_addresses)) != 1:
        top.fault("participants", f"a project needs exactly one participant of type server, not {count}.")
    findings.raise_faults()
    return Project(
        name=top.values["name"],
        server=server_addresses[0],
        url=url,
        participants=tuple(participants),
        valid_days=top.values.get("valid_days", 730),
        notes=tuple(findings.notes),
    )


def _section(node: Node, hints: dict[str, Any], owner: str, findings: Findings) -> Section:
    section = Section(node, hints, owner, findings)
    for key in section.values.keys() & {"name", "org"}:  # these are compared, and an accent has two encodings
        section.values[key] = unicodedata.normalize("NFC", section.values[key])
    for key, entry in section.nodes.items():
        if key in _IGNORED:
            findings.note(entry, f"{key} is ignored: {_IGNORED[key]}.")
    return section


def _kind(node: Node, findings: Findings) -> str | None:
    """Return a participant's type, or record a fault and return None."""
    if not isinstance(node.value, dict) or "type" not in node.value or not isinstance(node.value["type"].value, str):
        findings.fault(node, "each participant needs 'type:', as in '- {name: a, type: site}'.")
        return None
    kind = "site" if node.value["type"].value == "client" else node.value["type"].value
    if kind not in _TYPES:
        advice = suggest(kind, [*_TYPES, "client"]) if kind != "overseer" else " Remove it: one server is all it takes."
        findings.fault(node.value["type"], f"the type {kind!r:.60} is not one of {', '.join(_TYPES)}.{advice}")
        return None
    return kind


def _signer(entry: Section, kind: str) -> Signer:
    name, org, role = (entry.values.get(key, "") for key in ("name", "org", "role"))
    if "name" not in entry.nodes:
        entry.fault("name", "each participant needs a 'name:'.")
    elif "name" in entry.values and (fault := name_fault(name)):
        entry.fault("name", f"the name {name!r:.80} {fault}")
    elif name.lower() in _RESERVED[kind]:
        entry.fault("name", f"the {kind} name {name!r} is reserved. Choose another.")
    if org and (not org.isprintable() or org != org.strip() or len(org) > 200):
        entry.fault("org", f"the org {org!r:.80} must be at most 200 printable characters, with no space around them.")
    if kind == "admin" and "role" not in entry.nodes:
        entry.fault("role", f"an admin needs a 'role:', one of {', '.join(_ROLES)}.")
    if role == "org_admin" and not org:
        entry.fault("role", "an org_admin needs an 'org:'.")
    return Signer(kind, name, org, role)


def _request(entry: Section, folder: Path, name: str) -> PublicKeys | None:
    try:
        return read_request(folder / entry.values["request"], name) if name and "request" in entry.values else None
    except ConfigError as error:
        entry.fault("request", str(error))
        return None


def _url(entry: Section) -> str | None:
    url: str | None = entry.values.get("url")
    if url is not None and (fault := websocket_fault(url)):
        entry.fault("url", f"the server's 'url:' {fault}")
    return url


def _address(entry: Section, name: str) -> str:
    """Return the server's host:port. The host defaults to the server's name."""

    def either(key: str, alias: str, default: Any) -> Any:
        if key in entry.nodes and alias in entry.nodes:
            entry.fault(alias, f"{alias} is another name for {key}. Give only one of them.")
        return entry.values.get(key, entry.values.get(alias, default))

    host = either("host", "default_host", name or "localhost")
    if not is_host(host) or is_wildcard(host):
        advice = "a name or an IP address that the sites can dial, with the port under 'port:'"
        if "://" in host:
            advice += " and a wss:// address under 'url:'"
        entry.fault("host", f"the server's 'host:' must be {advice}, not {host!r:.80}.")
    return join(host, either("port", "fed_learn_port", 8002))
