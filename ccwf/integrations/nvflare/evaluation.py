"""NVFlare's server-controlled evaluations as the workflow `cross_site_eval`: whose models are scored."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from ...config.tree import Node
from .apps import App
from .components import Component, Config
from .executor import EVERYONE
from .persistors import Persistor

_NOBODY = "@none"


def evaluation_arguments(workflow: Component, server: Config, apps: Sequence[App]) -> dict[str, Node]:
    """The arguments that say which models are scored. Each app is told which tasks and which model it needs."""
    place = workflow.node
    arguments = {}
    if not _keep_global_models(workflow, server, apps):
        arguments["global_model_client"] = Node(_NOBODY, place.source, place.line, "str")
    task = workflow.values.get("validation_task_name", "validate")
    for app in apps:
        app.offer("evaluate", task, workflow.at("validation_task_name"))
    if (owners := _owners(workflow, server, apps)) is not None:
        names = [Node(site, place.source, place.line, "str") for site in owners]
        arguments["evaluatees"] = Node(names or _NOBODY, place.source, place.line, "" if names else "str")
    return arguments


def naming_of_models(server: Config) -> str:
    """The end of the job's `layout`, by which the last table of scores gets the names that its controller gives."""
    evaluations = [workflow for workflow in server.workflows if workflow.kind.use == "cross_site_eval"]
    if not evaluations or not evaluations[-1].kind.server_controlled:
        return ""
    return "/located" if "model_locator_id" in evaluations[-1].values else "/listed"


def _owners(workflow: Component, server: Config, apps: Sequence[App]) -> list[str] | None:
    """The sites whose own models are scored, or None for all.

    A site that has no executor for `submit_model` keeps its model from the other sites in NVFlare, and so it does here.
    """
    task = workflow.values.get("submit_model_task_name", "submit_model" if workflow.name == "CrossSiteEval" else "")
    willing = [app for app in apps if task and (executor := app.config.route(task)) and executor.name != "NPValidator"]
    for app in willing:
        app.offer("submit_model", task, workflow.at("submit_model_task_name"))
    if len(willing) == len(apps):
        return None
    sites = [site for app in willing for site in app.sites]
    if EVERYONE in sites:
        problem = f"only some apps take the task {task!r}, and ccwf cannot tell which sites {EVERYONE} stands for."
        server.fault(workflow.node, f"{problem} Name the sites in deploy_map.")
        return None
    listed = workflow.given.get("participating_clients")
    if listed and isinstance(listed.value, list):
        participants = listed.value
        return [site for site in sites if any(site == participant.value for participant in participants)]
    return sites


def _keep_global_models(workflow: Component, server: Config, apps: Sequence[App]) -> bool:
    """Give the apps the persistor of the global models. Returns whether the workflow scores any."""
    if "model_locator_id" not in workflow.values:
        if "server_models" in workflow.values and not workflow.values["server_models"]:
            return False
        for app in apps:
            if app.program.persistor is None or workflow.values["persistor_id"] in server.components:
                app.keep_model(server, workflow)
        if "server_models" in workflow.given:
            _check_files(workflow.values["server_models"], workflow.at("server_models"), apps[0])
        return True

    locator = server.referred(workflow, "model locator")
    if locator is None:
        return bool(workflow.values["model_locator_id"])  # if it names one, that fault has been recorded
    if locator.name == "NPModelLocator":
        _locate_files(locator, server, apps)
    else:
        given = {"persistor_id": locator.at("pt_persistor_id")}
        values = {"persistor_id": locator.values["pt_persistor_id"]}
        for app in apps:
            app.keep_model(server, Component(locator.name, workflow.kind, locator.node, given, values))
    return True


def _locate_files(locator: Component, server: Config, apps: Sequence[App]) -> None:
    """Take the files of an NPModelLocator: those that the training has saved, or else one that a site has."""
    named = locator.values["model_name"]
    names = list(named.values()) if isinstance(named, dict) else [named]
    paths = [PurePosixPath(locator.values["model_dir"], name) for name in names]
    place = locator.at("model_name")
    if apps[0].program.persistor is None and len(paths) == 1 and paths[0].is_absolute():
        server.findings.note(place, f"the starting site must have the model file {str(paths[0])!r}.")
        for app in apps:
            app.program.persistor = Persistor(server.app, False, "server.npy", "best_server.npy", None, str(paths[0]))
    else:
        _check_files([str(path) if path.is_absolute() else path.name for path in paths], place, apps[0])


def _check_files(names: Sequence[str], place: Node, app: App) -> None:
    """Refuse a model that the server would read from a file, unless that is the job's `last` or `best`."""
    persistor = app.program.persistor
    saved = [persistor.last_file, persistor.best_file] if persistor else []
    for name in (name for name in names if name not in saved):
        advice = f"Name {' or '.join(map(repr, saved))}" if saved else "Name one file, by its absolute path at a site"
        app.fault(place, f"ccwf scores only a job's last and best global models, and not {name!r}. {advice}.")
