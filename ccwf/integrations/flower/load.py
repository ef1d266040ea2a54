"""From a Flower app to the spec of a job with one workflow."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from ...config.tree import Findings, Node
from ...errors import Error, listing, suggest
from ...job.imports import check_imports
from ...job.spec import MAX_SITES, MIN_SITES, DefaultSites, JobSpec, match_sites
from ...job.validate import validate
from ...options import option, override
from ...workflow.source_scan import defined_names
from .controller import FlowerRun
from .executor import FlowerExecutor
from .project import AppProject, Value, read_project
from .settings import HOST, NAME, WORKFLOW, read_settings

REQUIRES = ("ccwf[flower]",)  # so that setup.cfg alone says which versions of flwr work
FLOWERS_DEFAULT_NODES = 2  # what `flwr run` simulates unless told otherwise
_ROUNDS_KEYS = ("num-server-rounds", "num-rounds", "num_server_rounds")


def load_app(
    path: Path, overrides: Mapping[str, str], sites: int | Sequence[str] | None, findings: Findings
) -> JobSpec:
    """Read the app whose pyproject.toml is `path`. Raises one ConfigError that lists every fault."""
    folder = path.parent.resolve()
    project = read_project(path, findings)
    settings = read_settings(overrides, project.run_config, findings)
    for component, reference in project.components.items():
        if fault := _reference_fault(reference, folder):
            findings.fault(project.place, f"{component} is {reference!r:.100}, but {fault}")
    if findings.strict:  # the sites of a started job spare themselves what only its author needs to hear
        if not findings.faults:
            modules = [reference.partition(":")[0] for reference in project.components.values()]
            check_imports(findings, project.place, folder, folder, modules=modules)
        for note in _notes_on_packages(project.dependencies):
            findings.note(project.place, note)

    source = project.place.source
    workflow = {"use": Node(WORKFLOW, source)}
    if rounds := _expected_rounds(settings.run_config):
        workflow["expected_rounds"] = Node(str(rounds), source)
    job = {"workflows": Node([Node(workflow, source)], source)}
    if (name := settings.values.get(NAME, project.name)) is not None:
        job["name"] = Node(str(name), override(NAME) if NAME in overrides else source, tag="str")
    references = {f"{half}_app": project.components.get(f"{half}app", "") for half in ("server", "client")}
    executor = FlowerExecutor(**references)
    spec = validate(Node(job, source), folder, settings.usual, sites, findings, executor, {WORKFLOW: FlowerRun})

    known = match_sites(spec.sites, sites) if sites is not None or isinstance(spec.sites, tuple) else None
    if (host := _host(settings.values.get(HOST), known, findings)) is not None:
        controller = spec.workflows[0].controller
        controller.starting_client = host
        controller.result_clients = [host]
    return replace(
        spec,
        params=dict(settings.run_config),
        overrides={
            key: value for key in overrides if (value := (spec.overrides | settings.values).get(key)) is not None
        },
        replaced_more_than_numbers=(*spec.replaced_more_than_numbers, *settings.replaced_text),
        layout=WORKFLOW,
        requires=REQUIRES,
        default_sites=None if spec.sites_given else _default_sites(project),
    )


def _host(named: Value | None, sites: Sequence[str] | None, findings: Findings) -> str | None:
    """The site that runs the ServerApp, or None while that is the first of sites that are not known yet."""
    if named is None:
        return sites[0] if sites else None
    host = str(named)
    if not host or (sites is not None and host not in sites):
        hint = suggest(host, sites or ()) or (f" They are {listing(sites)}." if sites else "")
        findings.fault(Node(host, override(HOST)), f"{host!r:.80} is not one of the job's sites.{hint}")
        findings.raise_faults()
    return host


def _reference_fault(reference: str, folder: Path) -> str | None:
    """What the source shows to be wrong with "module:attribute". Of a dotted attribute only the first part shows."""
    module, _, attribute = reference.partition(":")
    if not module or not all(part.isidentifier() for part in attribute.split(".")):
        return 'it must be module:attribute, as in "my_app.client_app:app".'
    try:
        names = defined_names(folder, module)
    except Error as error:
        return str(error)
    name = attribute.partition(".")[0]
    return None if names is None or name in names else f"that module does not define {name!r}.{suggest(name, names)}"


def _expected_rounds(run_config: Mapping[str, Value]) -> int | None:
    counts = (run_config.get(key) for key in _ROUNDS_KEYS)
    return next((count for count in counts if type(count) is int and 1 <= count <= FlowerRun.num_rounds), None)


def _default_sites(project: AppProject) -> DefaultSites:
    advice = f"Choose another number with {option('-n', 'N')}."
    if project.supernodes is None:
        return DefaultSites(FLOWERS_DEFAULT_NODES, f"as `flwr run` has by default. {advice}")
    count = min(max(project.supernodes, MIN_SITES), MAX_SITES)
    nearest = "" if count == project.supernodes else "the nearest that it can have to "
    return DefaultSites(count, f"{nearest}the num-supernodes of the app's [tool.flwr.federations]. {advice}")


def _notes_on_packages(dependencies: Sequence[str]) -> Iterator[str]:
    """Name what this Python lacks. Versions and extras are not held against an app, which pins what its author had."""
    from ...execution.requirements import check_requirements, named_packages

    try:
        check_requirements(REQUIRES)
    except Error as error:
        yield f"it can be submitted from here, but not run, as {error}."
    if missing := [name for name in named_packages(dependencies) if name != "flwr" and not _is_installed(name)]:
        yield f"of its dependencies, this Python lacks {listing(missing)}. ccwf installs none, here or at a site."


def _is_installed(package: str) -> bool:
    try:
        distribution(package)
    except PackageNotFoundError:
        return False
    return True
