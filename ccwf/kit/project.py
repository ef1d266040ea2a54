"""Reading project.yml into a checked list of participants.

The keys by which other provisioning tools describe a project are accepted too, as other names for ours or with a note
that they are ignored.
"""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from ..config.names import RESERVED, label_fault, name_fault
from ..config.section import Section, is_empty
from ..config.tree import Findings, Node
from ..errors import ConfigError, suggest
from ..trust.certificates import Signer
from ..wire.tcp import joined
from .addresses import is_host, is_wildcard, websocket_fault
from .foreign_keys import IGNORED_TYPES, note_builders, without_ignored
from .includes import read_with_includes
from .keys import PublicKeys, read_request

MAX_VALID_DAYS = 3650
_ROLES = ("project_admin", "org_admin", "lead", "member")
_Port = Annotated[int, Meta(ge=1, le=65535)]
_DEFAULT_PORT = 8002
_PROJECT = {
    "name": str,
    "participants": Node,
    "valid_days": Annotated[int, Meta(ge=1, le=MAX_VALID_DAYS)],
    **dict.fromkeys(("api_version", "description"), Node),
}
_COMMON = {"name": str, "type": str, "org": str, "request": str}
_ADDRESS = {"host": str, "port": _Port, "default_host": str, "fed_learn_port": _Port}
_TYPES: dict[str, dict[str, Any]] = {
    "server": {**_COMMON, **_ADDRESS, "url": str},
    "site": {**_COMMON, "connect_to": Node},
    "admin": {**_COMMON, "connect_to": Node, "role": Literal[_ROLES]},
}
_CONNECT_TO = {"name": str, "host": str, "port": Annotated[int, Meta(ge=0, le=65535)]}  # port 0 is the server's
# Keys that cannot be ignored, since the project would then lack participants or a site its rules.
_REFUSED = {
    "edge": "ccwf makes no tree of relays and devices. List each site under 'participants:'.",
    "policy": "A site's owner writes its policy, in the kit's settings.yaml.",
}
# The names that each type of participant may not have. A policy gives `submitter` and `any` a meaning of their own.
_RESERVED = {"server": ("ca",), "site": RESERVED, "admin": ("server", "ca", "submitter", "any")}


@dataclass(frozen=True)
class Participant:
    """One entry of project.yml. `request` holds its public keys if it made them itself, with `ccwf keygen`."""

    signer: Signer
    request: PublicKeys | None
    connect_to: str | None
    """The host:port at which this site or admin reaches the server, if that is not where the others do."""


class _Server(NamedTuple):
    """The server's entry of project.yml, as far as the other entries depend on it."""

    name: str
    host: str
    port: int
    url: str | None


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
    root = read_with_includes(path, findings)
    foreign = isinstance(root.value, dict) and "api_version" in root.value  # which other tools require
    top = _section(root, _PROJECT, "a project", findings, foreign=foreign)
    if "name" not in top.nodes:
        top.fault("name", "a project needs a 'name:'.")
    elif "name" in top.values and (fault := label_fault(top.values["name"])):
        top.fault("name", f"the project's name {fault}")
    listed = top.nodes["participants"].value if "participants" in top.nodes else None
    entries = [
        (kind, _section(node, _TYPES[kind], f"a participant of type {kind}", findings, foreign=foreign))
        for kind, node in _with_kits(listed if isinstance(listed, list) else [], findings)
    ]
    servers = [entry for kind, entry in entries if kind == "server"]
    if not isinstance(listed, list):
        top.fault("participants", "a project needs 'participants:', a list of entries like '- {name: a, type: site}'.")
    elif len(servers) != 1:
        top.fault("participants", f"a project needs exactly one participant of type server, not {len(servers)}.")
    server = _server(servers[0]) if servers else _Server("", "localhost", _DEFAULT_PORT, None)
    note_builders(root, joined(server.host, server.port), findings)

    participants: list[Participant] = []
    names = set()
    for kind, entry in entries:
        signer = _signer(entry, kind)
        if signer.name and signer.name.lower() in names:
            entry.fault("name", f"the name {signer.name!r} is taken. Names must differ by more than case.")
        names.add(signer.name.lower())
        request = _request(entry, path.parent, signer.name)
        participants.append(Participant(signer, request, _own_address(entry, kind, server, findings)))
    findings.raise_faults()
    return Project(
        name=top.values["name"],
        server=joined(server.host, server.port),
        url=server.url,
        participants=tuple(participants),
        valid_days=top.values.get("valid_days", 730),
        notes=tuple(dict.fromkeys(findings.notes)),
    )


def _section(node: Node, hints: dict[str, Any], owner: str, findings: Findings, *, foreign: bool = False) -> Section:
    known = without_ignored(node, [*hints, *_REFUSED], findings, lenient=foreign)
    section = Section(known, hints, owner, findings, _REFUSED)
    for key in section.values.keys() & {"name", "org"}:  # these are compared, and an accent has two encodings
        section.values[key] = unicodedata.normalize("NFC", section.values[key])
    return section


def _with_kits(listed: list[Node], findings: Findings) -> Iterator[tuple[str, Node]]:
    """Yield each participant that gets a kit, with its type. Each of the others gets a note or a fault."""
    typed = [(kind, node) for node in listed if (kind := _kind(node, findings))]
    has_overseer = any(kind == "overseer" for kind, _ in typed)  # which switches to a second server if the first fails
    has_server = False
    for kind, node in typed:
        if kind in IGNORED_TYPES:
            findings.note(node, f"this {kind} gets no kit: {IGNORED_TYPES[kind]}.")
        elif kind == "server" and has_server and has_overseer:
            findings.note(node, "this second server gets no kit: none stands by. Jobs go on when the first is back.")
        else:
            has_server |= kind == "server"
            yield kind, node


def _kind(node: Node, findings: Findings) -> str | None:
    """Return a participant's type, or record a fault and return None."""
    if not isinstance(node.value, dict) or "type" not in node.value or not isinstance(node.value["type"].value, str):
        findings.fault(node, "each participant needs 'type:', as in '- {name: a, type: site}'.")
        return None
    kind = "site" if node.value["type"].value == "client" else node.value["type"].value
    if kind not in _TYPES and kind not in IGNORED_TYPES:
        advice = suggest(kind, [*_TYPES, "client"])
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


def _server(entry: Section) -> _Server:
    """The server's name and addresses. The host defaults to its name."""

    def either(key: str, alias: str, default: Any) -> Any:
        if key in entry.nodes and alias in entry.nodes:
            entry.fault(alias, f"{alias} is another name for {key}. Give only one of them.")
        return entry.values.get(key, entry.values.get(alias, default))

    name = entry.values.get("name", "")
    host = either("host", "default_host", name or "localhost")
    if not is_host(host) or is_wildcard(host):
        advice = "a name or an IP address that the sites can dial, with the port under 'port:'"
        if "://" in host:
            advice += " and a wss:// address under 'url:'"
        entry.fault("host", f"the server's 'host:' must be {advice}, not {host!r:.80}.")
    url = entry.values.get("url")
    if url is not None and (fault := websocket_fault(url)):
        entry.fault("url", f"the server's 'url:' {fault}")
    return _Server(name, host, either("port", "fed_learn_port", _DEFAULT_PORT), url)


def _own_address(entry: Section, kind: str, server: _Server, findings: Findings) -> str | None:
    """The host:port that `connect_to` gives a site or an admin, or None if it dials what the others do."""
    node = entry.nodes.get("connect_to")
    if node is None or is_empty(node):
        return None
    mapping = node if isinstance(node.value, dict) else Node({"host": node}, node.source, node.line)
    target = _section(mapping, _CONNECT_TO, "connect_to", findings)
    if target.values.get("name", server.name) != server.name:
        findings.note(node, "connect_to is ignored: it names another than the server, which every site dials itself.")
        return None
    host = target.values.get("host", server.host)
    if not is_host(host) or is_wildcard(host):
        example = "connect_to: {host: inner.example.org, port: 8002}"
        target.fault(
            "host", f"connect_to must give a name or an IP address to dial, as in {example}, not {host!r:.80}."
        )
    port = target.values.get("port") or server.port
    if kind == "admin" and port != server.port:
        findings.note(
            node, f"the port {port} must lead to the server's {server.port}: admins have no port of their own."
        )
    return joined(host, port)
