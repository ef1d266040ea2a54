"""NVFlare spreads a workflow over the server's file and every site's. Here its parts are put together."""

from collections.abc import Sequence

from ..tree import Node
from ..values import free_scalar
from .apps import App
from .components import UNKNOWN, Component, Config

_TASK_ARGUMENTS = {
    "learn_task_name": "train",
    "train_task_name": "train",
    "task_name": "train",
    "validation_task_name": "evaluate",
    "submit_model_task_name": "submit_model",
}


def translate(workflow: Component, server: Config, apps: Sequence[App]) -> Node:
    """The workflow as job.yaml would have it. Each app is told which tasks and which model it needs."""
    use, place = workflow.kind.use, workflow.node
    arguments = {"use": _node(use, place), **workflow.passed()}
    if prefix := workflow.values.get("task_name_prefix"):
        arguments["task_name_prefix"] = _node(prefix, place)
    for app in apps:
        config, owner = (server, workflow) if use == "fedavg" else (app.config, _other_half(workflow, app.config))
        if owner is None:
            continue
        aggregator = config.referred(owner, "aggregator")
        config.referred(owner, "shareable generator")
        app.keep_model(config, owner)
        if use != "cross_site_eval":
            app.exclude(aggregator or owner)
        for argument in _TASK_ARGUMENTS.keys() & owner.values.keys():
            app.offer(_TASK_ARGUMENTS[argument], owner.values[argument], owner.at(argument))
        settings = owner.passed() | (aggregator.passed() if aggregator else {})
        for name, node in (settings | (_selection(config, server) if use != "cross_site_eval" else {})).items():
            if _compared(first := arguments.setdefault(name, node)) != _compared(node):
                server.fault(node, f"{name} must be the same in all apps, and differs at {first.source}:{first.line}.")
    return Node(_in_our_terms(use, arguments, workflow, server), place.source, place.line)


def _other_half(workflow: Component, client: Config) -> Component | None:
    prefix = workflow.values["task_name_prefix"]
    found = client.route(f"{prefix}_config")
    if found is None or (found.kind is not UNKNOWN and found.kind.use != workflow.kind.use):
        half = workflow.name.replace("Server", "Client")
        client.fault(client.root, f'{workflow.name} needs a {half} here, as the executor of the tasks "{prefix}_*".')
    return found if found and found.kind.use == workflow.kind.use else None


def _selection(*configs: Config) -> dict[str, Node]:
    for selector in (c for config in configs for c in config.components.values() if c.kind.role == "selector"):
        return {
            "key_metric": _node(selector.values["key_metric"], selector.at("key_metric")),
            "key_metric_mode": _node("min" if selector.values["negate_key_metric"] else "max", selector.node),
            "require_key_metric": _node("false", selector.node),
        }
    return {}


def _in_our_terms(use: str, arguments: dict[str, Node], workflow: Component, server: Config) -> dict[str, Node]:
    for name, node in list(arguments.items()):
        text = node.value.lower() if isinstance(node.value, str) else ""
        if text == "@all" or (name == "learn_task_timeout" and free_scalar(text) == 0):
            del arguments[name]
        elif text == "@none" and name == "result_clients":
            arguments["result_clients_policy"] = _node("EMPTY", arguments.pop(name))
        elif text == "@none":
            arguments[name] = _node(text, node)
        elif name == "min_clients" and text == "1":  # a site cannot federate alone
            arguments[name] = _node("2", node)
    if use == "fedavg":
        arguments.setdefault("num_rounds", _node("5", workflow.node))
    elif use != "cross_site_eval" and "num_rounds" not in arguments:
        server.fault(workflow.node, f"{workflow.name} needs the argument 'num_rounds'.")
    if workflow.name == "FedAvg":
        arguments.setdefault("sites_per_round", _node("3", workflow.node))
    return arguments


def _node(text: str, place: Node) -> Node:
    return Node(text, place.source, place.line, "str")


def _compared(node: Node) -> object:
    if isinstance(node.value, dict):
        return {key: _compared(entry) for key, entry in node.value.items()}
    return free_scalar(node.value) if isinstance(node.value, str) else list(map(_compared, node.value))
