"""From meta.json to a spec: which app goes where, `--set` for variables, and the tree that job.yaml would give."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from ...config.tree import Findings, Node
from ...config.typed_values import INVALID, read
from ...errors import ConfigError, suggest
from ...job.overrides import apply_overrides
from ...job.spec import MIN_SITES, JobSpec, match_sites
from ...job.validate import validate
from .apps import App
from .catalog.accessories import RECEIVERS
from .components import SECTIONS, UNKNOWN, Config, entries, is_empty
from .differences import differences
from .evaluation import naming_of_models
from .executor import EVERYONE, AppExecutor
from .filters.chains import read_filters
from .syntax.files import find, read_file
from .syntax.substitutions import Substitutions
from .workflows import translate

SERVER = "server"


def load_nvflare(
    path: Path, overrides: Mapping[str, str], sites: int | Sequence[str] | None, findings: Findings
) -> JobSpec:
    """Read the job whose meta file is `path`. Raises one ConfigError that lists every fault."""
    folder = path.parent.resolve()
    root = read_file(path, path.parent, findings)
    meta = {key: node for key, node in Substitutions(root, findings).resolved().items() if not is_empty(node)}
    place = meta.get("deploy_map", root)
    deployed = _deployment(place if "deploy_map" in meta else Node({}, root.source), path.parent, findings)
    server_app = deployed.pop(SERVER, None) or deployed[EVERYONE]
    wanted = [(server_app, "server"), *((app, "client") for app in dict.fromkeys(deployed.values()))]
    (server, *clients), variables = _read_configs(wanted, path.parent, overrides, findings)

    if "scope" in meta:
        advice = "ccwf never skips a filter. Do the same in the training script, and then remove the scope."
        findings.doubt(meta["scope"], f"a scope chooses privacy filters at NVFlare's sites. {advice}")
    apps = {c.app: App(c, folder, [site for site, app in deployed.items() if app == c.app]) for c in clients}
    workflows, aliases = _workflows(server, list(apps.values()), secure=_is_made_secure(overrides))
    job = {"workflows": workflows, "params": variables, "sites": _sites(meta, place, list(deployed), findings)}
    job |= {"name": meta["name"]} if "name" in meta else {}
    keys = {key: re.sub(r"^[^.]+(?=\.)", lambda id: aliases.get(id[0], id[0]), key) for key in overrides}
    for app in apps.values():
        app.check_code()
        app.tell_trainers(server)
        app.program.filters = read_filters(server, app.config, app.program)
    programs = {site: apps[app].program for site, app in deployed.items()}
    executor = AppExecutor(folder, {SERVER: apps[clients[0].app].program} | programs)
    mandatory = read(meta.get("mandatory_clients", Node([], "")), list[str], "mandatory_clients", findings)
    renamed = {keys[key]: text for key, text in overrides.items()}
    spec = validate(Node(job, root.source), folder, renamed, sites, findings, executor)

    count = None
    if sites is not None or isinstance(spec.sites, tuple):
        names = match_sites(spec.sites, sites)
        count = len(names)
        for site in (site for site in mandatory if site not in names):
            findings.fault(meta["mandatory_clients"], f"the site {site!r} is mandatory, and is not in this run.")
        for site in (site for site in names if site not in deployed and EVERYONE not in deployed):
            findings.fault(place, f"deploy_map gives the site {site!r} no app.")
        findings.raise_faults()
    controllers = [workflow.controller for workflow in spec.workflows]
    notes = [*spec.notes, *differences(server, list(apps.values()), controllers, count)]
    if EVERYONE not in deployed and "min_clients" in meta and str(meta["min_clients"].value) != str(len(deployed)):
        notes.append(meta["min_clients"].says("ccwf needs every site in deploy_map. NVFlare starts with min_clients."))
    torch = any(app.program.persistor and app.program.persistor.torch for app in apps.values())
    present = {component.name for config in (server, *clients) for component in config.components.values()}
    return replace(
        spec,
        overrides={key: spec.overrides[ours] for key, ours in keys.items() if ours in spec.overrides},
        notes=tuple(dict.fromkeys(notes)),
        trackers=tuple(tracker for receiver, tracker in RECEIVERS.items() if receiver in present),
        layout=("nvflare/pytorch" if torch else "nvflare/numpy") + naming_of_models(server),
    )


def _deployment(node: Node, folder: Path, findings: Findings) -> dict[str, str]:
    """The app of each target: a site, the server, or everyone else."""
    deployed: dict[str, str] = {}
    present = {path.name for path in folder.glob("*/")}
    for app, listed in entries(node).items():
        targets = read(listed, list[str], f"the sites of {app!r}", findings)
        if targets and app not in present:
            hint = findings.hints.suggest(app, present)
            findings.fault(listed, f"deploy_map names the app {app!r}, which is no folder here.{hint}")
        for target in targets if targets is not INVALID else ():
            if deployed.setdefault(EVERYONE if target.upper() == EVERYONE else target, app) != app:
                findings.fault(listed, f"deploy_map gives {target!r} two apps.")
    if not findings.faults and EVERYONE not in deployed and (SERVER not in deployed or len(deployed) <= MIN_SITES):
        example = '{"app": ["@ALL"]}'
        findings.fault(node, f"deploy_map must give an app to the server and at least two sites, as {example} does.")
    findings.raise_faults()
    return deployed


def _sites(meta: dict[str, Node], place: Node, targets: list[str], findings: Findings) -> Node:
    """The job's `sites`: those that deploy_map names, or the least number if it names everyone."""
    if EVERYONE not in targets:
        return Node([Node(site, place.source, place.line, "str") for site in targets], place.source, place.line)
    node = meta.get("min_clients", Node("0", place.source))
    least = read(node, Annotated[int, Meta(ge=0)], "min_clients", findings)
    return Node(str(max(MIN_SITES, 0 if least is INVALID else least)), node.source, node.line)


def _read_configs(
    wanted: list[tuple[str, str]], folder: Path, overrides: Mapping[str, str], findings: Findings
) -> tuple[list[Config], Node]:
    """Read the config file of each (app, side) with the overrides in effect.

    Also returns the top-level variables of all files without the overrides. They become the job's params.
    """
    files = []
    configs = []
    variables: dict[str, Node] = {}
    names: dict[str, Node] = {}  # the override of each variable that has one
    for app, side in wanted:
        with _collected(findings):
            if not (path := find(folder / app / "config", f"config_fed_{side}")):
                place = Node("", str(folder / app / "config"))
                raise ConfigError(place.says(f"there is no config_fed_{side}.json, .conf, .yml or .yaml."))
            root = read_file(path, folder, findings)
            resolved = Substitutions(root, findings).resolved()
            own = {key: node for key, node in resolved.items() if key not in (*SECTIONS, "format_version")}
            variables |= own
            files.append((app, Substitutions(root, findings)))
            changed, applied = _overridden(own, overrides, findings)
            entries(root).update({name: changed[name] for name in applied})
            names |= applied

    for app, file in files:
        with _collected(findings):
            resolved = file.resolved()
            sections = {key: file.expand(resolved[key], resolved) for key in SECTIONS if key in resolved}
            for key in (key for key in resolved if key not in (*SECTIONS, *file.used)):
                if _is_section(resolved[key]):
                    findings.fault(resolved[key], f"this file has no section {key!r}.{suggest(key, SECTIONS)}")
            configs.append(Config(app, Node(sections, file.root.source), findings))
    if len(configs) < len(wanted):
        findings.raise_faults()
    for name in (name for name in names if not any(name in file.used for _, file in files)):
        findings.fault(names[name], f"no component refers to the variable {name!r}, so this would change nothing.")
    return configs, Node(variables, str(folder))


def _overridden(
    variables: dict[str, Node], overrides: Mapping[str, str], findings: Findings
) -> tuple[dict[str, Node], dict[str, Node]]:
    """One file's variables with the overrides in effect, and an override for each variable that has changed.

    Each file is changed by itself, since two may give one name to different things. `validate` applies the
    overrides again, with all variables as the job's params, and reports their faults.
    """
    changed = deepcopy(variables)
    unreported = Findings(replaced=findings.replaced)
    applied = apply_overrides({"params": Node(changed, "")}, overrides, unreported)
    names = {key.removeprefix("params.").partition(".")[0]: node for key, node in applied.items()}
    return changed, {name: node for name, node in names.items() if name in variables}


def _is_section(node: Node) -> bool:
    """Whether the node lists filters or executors. Under a misspelt key, those would pass for an unused variable."""
    return isinstance(node.value, list) and any({"filters", "executor"} & entries(item).keys() for item in node.value)


def _is_made_secure(overrides: Mapping[str, str]) -> bool:
    """Whether the overrides set job.secure. `validate` applies them again, and reports their faults."""
    unreported = Findings()
    node = apply_overrides({}, overrides, unreported).get("job.secure")
    return node is not None and read(node, bool, "secure", unreported) is True


def _workflows(server: Config, apps: list[App], *, secure: bool) -> tuple[Node, dict[str, str]]:
    """The workflows as job.yaml would list them, and the name of each whose id is another.

    A workflow is named by its kind, or by its id if two share a kind. `--set` takes the id in either case.
    """
    known = [workflow for workflow in server.workflows if workflow.kind is not UNKNOWN]
    counts = Counter(workflow.kind.use for workflow in known)
    nodes = []
    aliases = {}
    if not server.workflows:
        server.fault(server.root, "the server needs at least one entry in 'workflows' that trains or evaluates.")
    for workflow in known:
        nodes.append(translate(workflow, server, apps, secure=secure))
        if (id := entries(workflow.node).get("id")) and counts[workflow.kind.use] > 1:
            entries(nodes[-1])["name"] = id
        elif id and id.value not in ("job", "params", *counts):
            aliases[str(id.value)] = workflow.kind.use
    if not nodes:
        server.findings.raise_faults()
    return Node(nodes, server.root.source), aliases


@contextmanager
def _collected(findings: Findings) -> Iterator[None]:
    """Record the faults of a ConfigError and go on, so that one unreadable file does not hide those of the others."""
    try:
        yield
    except ConfigError as error:
        findings.placed += error.faults
