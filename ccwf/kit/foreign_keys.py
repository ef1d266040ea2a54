"""What other provisioning tools read in project.yml and ccwf does not act on, with the note that each gets.

None of these keys changes a kit. So none can loosen a site's policy, which only its owner writes. Where one would have
restricted or protected a site, its note says that it does not, and what the owner can do.
"""

from collections.abc import Collection, Iterator

from ..config.tree import Findings, Node
from ..errors import suggest

_ALWAYS_ENCRYPTED = "every connection is encrypted, and both ends prove who they are by their kits' keys"
_LOGS = "logs and error texts leave a site only if its owner sets the policy share_logs"
_RESOURCES = "no GPUs or memory are reserved. A site runs one job at a time, unless its owner sets max_jobs"
_CONTAINERS = "jobs run in no container, unless the site's owner sets sandbox or launcher"
_ATTESTATION = "nothing is attested, so jobs run on machines that have proved nothing but their keys"
_ONE_LAYOUT = "every kit has the same layout"
_NO_HIERARCHY = "every site dials the server itself"

_IGNORED_KEYS = {
    "admin_port": "admins use the same port as sites",
    "host_names": "the server is known by its key, under any host name",
    "listening_host": "a site opens no port, unless its owner sets listen",
    "enable_byoc": "a site's owner approves every job, or sets the policy code, where 'builtin' refuses all code",
    "studies": "no admin is confined to some sites. A site's owner names who may submit in the policy submitters",
    **dict.fromkeys(("builders", "packager", "gen_scripts"), _ONE_LAYOUT),
    **dict.fromkeys(("connection_security", "custom_ca_cert", "auth_identity", "scheme", "use_aio"), _ALWAYS_ENCRYPTED),
    **dict.fromkeys(("allow_error_sending", "allow_log_streaming"), _LOGS),
    **dict.fromkeys(("resource", "resources", "capacity", "components"), _RESOURCES),
    **dict.fromkeys(("run_in_docker", "docker_comm_port"), _CONTAINERS),
    **dict.fromkeys(("parent", "edge_service_port"), _NO_HIERARCHY),
    "cc_config": _ATTESTATION,
}
IGNORED_TYPES = {"overseer": "one server is all it takes", "relay": _NO_HIERARCHY}
# The builders whose absence takes a protection away, by a word in their class's path or among their arguments.
_PROTECTING_BUILDERS = {
    "HEBuilder": "there are no keys for homomorphic encryption, and a job that needs them is refused",
    "CCBuilder": _ATTESTATION,
    "app_validator": "no class of yours checks a job at the server. Each site's owner approves it",
}


def without_ignored(node: Node, known: Collection[str], findings: Findings, *, lenient: bool) -> Node:
    """The mapping without the keys that are ignored, each of which gets a note.

    In a `lenient` file, which was written for a tool that takes any key, so is every key that is not `known`, unless it
    looks like a misspelt one.
    """
    if not isinstance(node.value, dict):
        return node
    kept = {}
    for key, entry in node.value.items():
        if key in _IGNORED_KEYS:
            findings.note(entry, f"{key} is ignored: {_IGNORED_KEYS[key]}.")
        elif lenient and key not in known and not suggest(key, known):
            findings.note(entry, f"{key!r:.80} is ignored: it has no meaning here.")
        else:
            kept[key] = entry
    return Node(kept, node.source, node.line, node.tag)


def note_builders(project: Node, server_address: str, findings: Findings) -> None:
    """Note each builder that would have added a protection, or given the sites another address for the server."""
    builders = project.value.get("builders") if isinstance(project.value, dict) else None
    for key, node in _scalars(builders) if builders else ():
        text = str(node.value)
        if reason := _PROTECTING_BUILDERS.get(word := text.rpartition(".")[2] if key == "path" else key):
            findings.note(node, f"{word} is ignored: {reason}.")
        elif key == "sp_end_point" and text.rpartition(":")[0] != server_address:
            advice = "Give the server a 'host:' and a 'port:', or a site 'connect_to:'"
            findings.note(node, f"sp_end_point is ignored: the server's address is {server_address}. {advice}.")


def _scalars(node: Node, key: str = "") -> Iterator[tuple[str, Node]]:
    """Each scalar within the node, with the key that it stands under."""
    if isinstance(node.value, dict):
        for name, entry in node.value.items():
            yield from _scalars(entry, name)
    elif isinstance(node.value, list):
        for item in node.value:
            yield from _scalars(item, key)
    else:
        yield key, node
