"""Reading settings.yaml, which belongs to a kit's owner.

An unknown or misplaced key is a fault and is never skipped, since the owner would rely on a rule that is not in force.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

from msgspec import Meta, Struct, ValidationError, convert

from ..config.names import name_fault, site_faults
from ..config.section import Section, is_empty, read_tree
from ..config.tree import Findings, Node
from ..config.typed_values import BOOLEANS, INVALID, read
from ..errors import ConfigError
from ..logs.job_log import MAX_LOG_MIB
from ..protocol.policy import PrivacyRule, SecureRule, SiteRules
from ..sandbox.settings import ExecutorSettings, JobFolders
from ..tables.settings import TableSettings
from .addresses import address_fault, is_wildcard, server_fault
from .keys import KEYS
from .state import STATE_FOLDERS

SETTINGS = "settings.yaml"
_LogLimit = Annotated[int, Meta(ge=1, le=10**9)]
_Days = Annotated[float, Meta(gt=0, le=10**6)]  # not 0, which would mean "for ever" to some and "at once" to others
_Reserve = Annotated[int, Meta(ge=0, le=10**9)]


class SiteSettings(Struct, frozen=True):
    """A site's settings.yaml. `default_settings` explains each key, and `SiteRules` what enforces the policy."""

    server: str | None = None
    state: str | None = None
    metrics: str | None = None
    data: str | dict[str, str] | None = None
    """A path, or one for each job's name. `load_settings` makes them absolute."""
    table: TableSettings = TableSettings()
    node_config: dict[str, bool | int | float | str] = {}
    max_jobs: Annotated[int, Meta(ge=1)] = 1
    max_log_mib: _LogLimit = MAX_LOG_MIB
    keep_days: _Days | None = None
    min_free_mib: _Reserve | None = None
    listen: str | None = None
    advertise: str | None = None
    sandbox: bool = False
    launcher: list[str] = []
    python: str | None = None
    environment: list[str] = []
    read_only: list[str] = []
    policy: SiteRules = SiteRules()

    @property
    def confines(self) -> bool:
        """Whether a job's code is kept from the site's keys, by the sandbox or a launcher."""
        return self.for_executor(()).confines

    @property
    def data_paths(self) -> list[str]:
        return list(self.data.values()) if isinstance(self.data, dict) else [self.data] if self.data else []

    def for_executor(self, private: Sequence[Path], sockets: Sequence[Path] = ()) -> ExecutorSettings:
        """How a job's code is started. `private` are the kit and the state folder, and `sockets` the daemon's."""
        # Each is named by itself, since a link or a mount may have put it on another disk, beside the data.
        secret = [folder / name for folder in private for name in (KEYS, *STATE_FOLDERS)]
        return ExecutorSettings(
            sandbox=self.sandbox,
            launcher=tuple(self.launcher),
            python=self.python,
            environment=tuple(self.environment),
            read_only=tuple(self.read_only),
            private=tuple(map(str, private)),
            secret=tuple(map(str, [*secret, *sockets])),
        )

    def data_for(self, job_name: str) -> str | None:
        """Return the path that a job of that name gets as `ctx.data`, if there is one."""
        return self.data.get(job_name) if isinstance(self.data, dict) else self.data


class ServerSettings(Struct, frozen=True):
    """The server's settings.yaml."""

    bind: str | None = None
    max_bundle_mib: Annotated[int, Meta(ge=1, le=512)] = 512
    max_log_mib: _LogLimit = MAX_LOG_MIB
    keep_days: _Days | None = None
    min_free_mib: _Reserve | None = None
    websocket: str | None = None
    certificate: str | None = None
    key: str | None = None
    state: str | None = None
    metrics: str | None = None


class AdminSettings(Struct, frozen=True):
    """An admin's settings.yaml."""

    server: str | None = None
    allow_simulation: bool = False


S = TypeVar("S", SiteSettings, ServerSettings, AdminSettings)
_OWNERS = {SiteSettings: "a site's", ServerSettings: "the server's", AdminSettings: "an admin's"}
_RULES = get_type_hints(SiteRules, include_extras=True) | {"secure": Node, "privacy": Node}
_SECURE = get_type_hints(SecureRule, include_extras=True)
_PRIVACY = get_type_hints(PrivacyRule, include_extras=True)
_TABLE = get_type_hints(TableSettings, include_extras=True)
_INDENT = "It is a rule: indent it under 'policy:'."


def load_settings(folder: Path, kind: type[S]) -> S:
    """Read a kit's settings, or return the defaults if it has none. Raises one ConfigError for all faults."""
    path = folder / SETTINGS
    if (stray := path.with_suffix(".yml")).exists():
        raise ConfigError(f"{stray} would be ignored. Move what it says into {SETTINGS}, and remove it.")
    if not os.path.lexists(path):  # a broken link is a fault, not a request for the defaults
        return kind()
    return read_settings(path, kind)


def read_settings(path: Path, kind: type[S]) -> S:
    """Read a file of settings, whose paths are relative to its own folder. Raises one ConfigError for all faults."""
    folder = path.parent
    findings = Findings()
    hints = get_type_hints(kind, include_extras=True)
    advice = {}
    if kind is SiteSettings:
        hints |= {"policy": Node, "table": Node, "node_config": Node}
        advice = dict.fromkeys(_RULES, _INDENT) | dict.fromkeys(_TABLE, "Indent it under 'table:'.")
    top = Section(read_tree(path, findings), hints, f"{_OWNERS[kind]} {SETTINGS}", findings, advice)
    _check_addresses(top)
    _check_executor_keys(top)
    _place_executor_paths(top, folder)
    _check_certificate(top)
    for key in ("state", "certificate", "key"):
        if top.values.get(key) is not None:
            top.values[key] = absolute_path(top, key, top.values[key], folder)
    if top.values.get("data") is not None:
        top.values["data"] = _data(top, folder)
    if "policy" in hints and "policy" in top.nodes:
        top.values["policy"] = _policy(Section(top.nodes["policy"], _RULES, "policy", findings), findings)
    if "table" in hints and "table" in top.nodes:
        top.values["table"] = _table(Section(top.nodes["table"], _TABLE, "table", findings))
    if "node_config" in hints and "node_config" in top.nodes:
        top.values["node_config"] = _node_config(top.nodes["node_config"], findings)
    findings.raise_faults()
    return convert(top.values, kind)


def state_setting(folder: Path) -> str | None:
    """Read `state:` alone from any kind of kit, so that a fault in another key stands in the way of no backup."""
    if not (folder / SETTINGS).exists():
        return None
    findings = Findings()
    tree = read_tree(folder / SETTINGS, findings)
    keys = tree.value if isinstance(tree.value, dict) else {}
    top = Section(tree, {**dict.fromkeys(keys, Node), "state": str | None}, SETTINGS, findings)
    state = None if top.values.get("state") is None else absolute_path(top, "state", top.values["state"], folder)
    findings.raise_faults()
    return state


def _check_addresses(top: Section) -> None:
    if (server := top.values.get("server")) is not None and (fault := server_fault(server)):
        top.fault("server", f"server {fault}")
    given = {key: top.values.get(key) for key in ("advertise", "bind", "listen", "metrics", "websocket")}
    for key, address in given.items():
        if address is not None and (fault := address_fault(address, local=key != "advertise")):
            top.fault(key, f"{key} {fault}")
    if given["listen"] and not given["advertise"] and is_wildcard(given["listen"].rpartition(":")[0]):
        top.fault("listen", f"peers cannot dial {given['listen']}. Add 'advertise:' with the host:port that they can.")
    if given["advertise"] and not given["listen"]:
        top.fault("advertise", "advertise has no effect without 'listen:'. Add that, or remove this line.")


def _check_certificate(top: Section) -> None:
    for key, other in (("certificate", "key"), ("key", "certificate")):
        if top.values.get(key) is None:
            continue
        if top.values.get("websocket") is None:
            top.fault(key, f"{key} has no effect without 'websocket:'. Add that, or remove this line.")
        elif top.values.get(other) is None:
            top.fault(key, f"{key} needs '{other}:' too. Behind a reverse proxy that ends TLS, give neither.")


def _check_executor_keys(top: Section) -> None:
    if top.values.get("sandbox") and top.values.get("launcher"):
        top.fault("launcher", "launcher takes the place of the sandbox. Give only one of the two.")
    for key in ("environment", "read_only"):
        if top.values.get(key) and not top.values.get("sandbox"):
            top.fault(key, f"{key} has no effect without 'sandbox: true'. Add that, or remove this line.")
    for entry in top.values.get("environment", ()):
        if not re.fullmatch(r"[A-Za-z_]\w*(=[^\0]*)?", entry):
            top.fault("environment", f"each entry of environment is NAME or NAME=value, and {entry!r:.60} is neither.")
    for word in top.values.get("launcher", ()):
        if "\0" in word or set(re.findall(r"(?<!\$)\{(\w+)\}", word)).difference(JobFolders._fields):
            top.fault(
                "launcher", f"launcher cannot hold {word!r:.60}. Its placeholders are {{code}}, {{work}}, {{data}}."
            )


def _place_executor_paths(top: Section, folder: Path) -> None:
    """Make paths absolute, as seen from the kit. A program's bare name stays, for PATH to find."""
    if (python := top.values.get("python")) is not None and not re.fullmatch(r"[\w.-]+", python):
        top.values["python"] = absolute_path(top, "python", python, folder)
    if "read_only" in top.values:
        top.values["read_only"] = [absolute_path(top, "read_only", path, folder) for path in top.values["read_only"]]
    if "launcher" in top.values:  # in which a word such as site.sif may name a file
        top.values["launcher"] = [
            str(folder / word) if os.path.isfile(folder / word) else word  # noqa: PTH113 (Path's can raise)
            for word in top.values["launcher"]
        ]


def absolute_path(top: Section, key: str, path: str, folder: Path) -> str:
    """Check a path that is given under `key`, and return it as seen from the kit's `folder`."""
    if not path.strip() or "\0" in path:
        top.fault(key, f"{key} must be a path, not {path!r}.")
    return str(folder / os.path.expanduser(path))  # noqa: PTH111 (Path's can raise)


def _data(top: Section, folder: Path) -> str | dict[str, str]:
    """Return the value of `data:` with its paths made absolute. A URL stays as it is."""

    def absolute(path: str) -> str:
        resolved = absolute_path(top, "data", path, folder)
        return path if "://" in path else resolved

    if isinstance(data := top.values["data"], str):
        return absolute(data)
    for rule in sorted(data.keys() & _RULES):
        top.fault("data", f"{rule!r} under data would be taken for a job's name. {_INDENT}")
    return {job: absolute(path) for job, path in data.items()}


def _table(section: Section) -> dict[str, Any]:
    """Check the section `table:`, and return its values."""
    for key, value in section.values.items():
        if value is None:  # as in {decimal: ,}
            section.fault(key, f'{key} has no value. Put text in double quotes, as in decimal: ",".')
        try:
            convert({key: value}, TableSettings)
        except ValidationError as error:
            section.fault(key, f"{error}.")
    return section.values


def _node_config(node: Node, findings: Findings) -> dict[str, Any]:
    """Check the section `node_config:`, and return its values."""
    if not isinstance(node.value, dict):
        if not is_empty(node):
            findings.fault(node, "node_config must be a mapping, as in node_config: {dataset-path: /srv/data/scans}.")
        return {}
    strict = Findings(faults=findings.faults, strict=True)  # since nobody would see a note that `yes` is text
    values = {key: read(entry, Any, key, strict) for key, entry in node.value.items()}
    for key, value in values.items():
        if value is not INVALID and not isinstance(value, int | float | str):
            findings.fault(node.value[key], f"{key!r:.60} of node_config must be a number, true, false or text.")
        elif key in _RULES:
            findings.fault(node.value[key], f"{key!r} would have no effect under node_config. {_INDENT}")
    return values


def _policy(rules: Section, findings: Findings) -> dict[str, Any]:
    """Check the section `policy:`, and return its values with the bundle hashes in lower case."""
    for key, items in rules.values.items():
        for item in items if isinstance(items, list) else ():
            word = item.lower().rstrip(".")
            if word == "any":
                rules.fault(key, f"to allow all, write exactly '{key}: any', with no list.")
            elif key == "code" and word in ("ask", "builtin"):
                rules.fault(key, f"write exactly 'code: {word}', with no list.")
            elif word == "submitter" and (key, item) != ("download", "submitter"):
                rules.fault(key, f"{item!r} is no admin's name. Only download takes it, as exactly 'submitter'.")
            elif key == "code" and not re.fullmatch(r"[0-9a-fA-F]{64}", item):
                rules.fault(key, f"{item!r:.80} is not a bundle hash: 64 hex digits, as 'ccwf check' prints them.")
            elif key != "code" and (fault := name_fault(item)):
                rules.fault(key, f"the admin's name {item!r:.80} {fault}")
    if isinstance(code := rules.values.get("code"), list):
        rules.values["code"] = [digest.lower() for digest in code]
    if "secure" in rules.nodes:
        rules.values["secure"] = _secure_rule(rules.nodes["secure"], findings)
    if "privacy" in rules.nodes:
        rules.values["privacy"] = _privacy_rule(rules.nodes["privacy"], findings)
    if rules.values.get("privacy") is not None and code == "any":
        why = "since code that nobody has read can hand over data in spite of the noise"
        rules.fault("code", f"privacy cannot go with 'code: any', {why}. Use ask, builtin or a list of bundle hashes.")
    return rules.values


def _privacy_rule(node: Node, findings: Findings) -> dict[str, Any] | None:
    """Check the rule `privacy`, which is a mapping or false. Return its values, or None if it is off."""
    example = "{epsilon: 3, delta: 1e-5, patient: mrn}"
    if not isinstance(node.value, dict):
        if not isinstance(node.value, str) or BOOLEANS.get(node.value.lower()) is not False:
            problem = "has no value. It must be" if is_empty(node) else "must be"
            findings.fault(node, f"privacy {problem} a mapping such as {example}, or false.")
        return None
    rule = Section(node, _PRIVACY, "privacy", findings)
    for key in ("epsilon", "delta"):
        if key not in rule.nodes:
            rule.fault(key, f"privacy needs {key}, as in {example}.")
    # There is no default, since a patient whose k rows counted as k patients would get k² times the budget.
    column = rule.values.get("patient")
    if "patient" not in rule.nodes or (column is not None and column.strip().lower() in ("", "true")):
        choices = "the column of patient ids in this site's tables, or false if no patient has more than one row"
        rule.fault("patient", f"privacy needs patient: {choices}.")
    elif column and column.lower() == "false":  # and no other word for it: `No` may well be a column of ids
        rule.values["patient"] = ""
    return rule.values


def _secure_rule(node: Node, findings: Findings) -> dict[str, Any] | None:
    """Check the rule `secure`, which is true, false or a mapping. Return its values, or None if it is off."""
    if not isinstance(node.value, dict):
        is_on = BOOLEANS.get(node.value.lower()) if isinstance(node.value, str) else None
        if is_on is None:
            problem = "has no value. It must be" if is_empty(node) else "must be"
            findings.fault(node, f"secure {problem} true, false, or a mapping such as {{colluders: 2}}.")
        return {} if is_on else None
    rule = Section(node, _SECURE | {"sites": list[str]}, "secure", findings)
    if (sites := rule.values.get("sites")) is not None:
        for _, fault in site_faults(sites):
            rule.fault("sites", fault)
        needed = rule.values.get("colluders", SecureRule().colluders) + 2
        if len(sites) < needed:
            rule.fault("sites", f"sites must name at least {needed} sites, two more than colluders, or no job can run.")
    return rule.values
